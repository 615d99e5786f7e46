import json
import shutil
import stat

import numpy as np
import pytest

from rigs.microphone import mix_with_room_noise
from rigs.voices import enroll_screams, run_enroll, save_wav, synthesize_voice
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.speakers.voices import read_voice
from shoutwatch_tools.cli import main


@pytest.fixture
def voices_directory(tmp_path):
    return tmp_path / "voices"


@pytest.fixture
def scream_path(tmp_path):
    return save_wav(tmp_path / "scream.wav", synthesize_voice("ana"))


def read_profile_durations(directory):
    (path,) = directory.iterdir()
    return {profile.kind: profile.seconds for profile in read_voice(path).compute_profiles()}


def test_separates_speech_scream_and_silence(voices_directory, tmp_path):
    speech = np.concatenate([synthesis.synthesize_speech(seed) for seed in range(3)])
    audio = mix_with_room_noise(speech, synthesis.synthesize_scream(2.5), gap_s=9)
    path = save_wav(tmp_path / "both.wav", audio)
    assert run_enroll(voices_directory, "ana", path, flags=["--model=paper"]) == 0
    assert read_profile_durations(voices_directory) == pytest.approx(
        {"speech": 3.8, "scream": 2.5}, abs=0.7
    )


def test_warns_on_speech_only_enrollment(voices_directory, tmp_path, caplog):
    path = save_wav(tmp_path / "speech.wav", synthesis.synthesize_speech())
    assert run_enroll(voices_directory, "ana", path) == 0
    assert "no raised voice" in caplog.text
    assert "too little audio" in caplog.text


@pytest.mark.parametrize(
    "audio",
    [
        np.zeros(0),
        np.zeros(3 * RATE_HZ),
        synthesis.synthesize_room_noise(6),
        np.sin(np.arange(6 * RATE_HZ) * 2 * np.pi * 100 / RATE_HZ) / 10,
        synthesis.synthesize_scream()[:4000],
    ],
    ids=["empty", "silent", "noise", "hum", "brief"],
)
def test_rejects_insufficient_voice(voices_directory, tmp_path, audio, capsys):
    assert run_enroll(voices_directory, "ana", save_wav(tmp_path / "take.wav", audio)) == 1
    assert "too little audio" in capsys.readouterr().err
    assert not list(voices_directory.iterdir())


def test_deduplicates_recordings_and_normalizes_name(voices_directory, scream_path, tmp_path):
    assert run_enroll(voices_directory, "Zo\u00eb", scream_path) == 0
    single_recording_s = sum(read_profile_durations(voices_directory).values())
    other_path = save_wav(tmp_path / "other.wav", synthesize_voice("ana", 1))
    assert run_enroll(voices_directory, " zoe\u0308 ", scream_path, other_path) == 0
    assert sum(read_profile_durations(voices_directory).values()) == pytest.approx(
        2 * single_recording_s, abs=0.1
    )


def test_unreadable_file_changes_nothing(voices_directory, scream_path, tmp_path):
    assert run_enroll(voices_directory, "ana", scream_path, tmp_path / "missing.wav") == 1
    assert not voices_directory.exists()


@pytest.mark.parametrize("name", ["", "a" * 65, "a\x1bb", "take1.wav"])
def test_rejects_invalid_name(voices_directory, scream_path, name):
    assert run_enroll(voices_directory, name, scream_path) == 2


@pytest.mark.parametrize("name", ["ana", "../Ana María/#", "李雷"])
def test_voice_file_is_private_and_fully_removed(voices_directory, scream_path, name, capsys):
    voices_directory.mkdir(0o755)
    assert run_enroll(voices_directory, name, scream_path) == 0
    (path,) = voices_directory.iterdir()
    assert stat.S_IMODE(voices_directory.stat().st_mode) == 0o700
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    capsys.readouterr()
    assert main(["speakers", "list", f"--speakers={voices_directory}"]) == 0
    assert capsys.readouterr().out.startswith(f"{name}: ")
    shutil.copy(path, voices_directory / "copy.voice")
    shutil.copy(path, voices_directory / f".{path.name}.partial")
    assert main(["speakers", "remove", name.upper(), f"--speakers={voices_directory}"]) == 0
    assert not list(voices_directory.iterdir())
    assert main(["speakers", "remove", name, f"--speakers={voices_directory}"]) == 1


def test_corrupt_voice_blocks_enroll_but_not_remove(voices_directory, scream_path):
    assert run_enroll(voices_directory, "ana", scream_path) == 0
    next(voices_directory.iterdir()).write_text("[]")
    assert run_enroll(voices_directory, "ana", scream_path) == 1
    assert main(["speakers", "remove", "ana", f"--speakers={voices_directory}"]) == 0


def test_verify_prints_line_per_readable_file(voices_directory, scream_path, tmp_path, capsys):
    for name in "ana", "ben":
        enroll_screams(voices_directory, name)
    files = [
        scream_path,
        save_wav(tmp_path / "x.wav", synthesize_voice("stranger")),
        tmp_path / "missing.wav",
    ]
    files.append(save_wav(tmp_path / "noise.wav", synthesis.synthesize_room_noise(2)))
    capsys.readouterr()
    assert main(["verify", "--json", f"--speakers={voices_directory}", *map(str, files)]) == 1
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["speaker"] for line in lines] == ["ana", None, None]
    assert lines[0]["file"] == str(scream_path)
    assert lines[0]["scores"]["ana"] > lines[0]["threshold"] > lines[0]["scores"]["ben"]
    assert lines[2]["kind"] is None


def test_verify_requires_enrolled_speaker(voices_directory, scream_path, capsys):
    assert main(["verify", f"--speakers={voices_directory}", str(scream_path)]) == 1
    assert "nobody is enrolled" in capsys.readouterr().err
