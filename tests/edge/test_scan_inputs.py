"""`shoutwatch scan` on the files that people really record."""

import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import soxr

from rigs import media
from shoutwatch.audio import synthesis
from shoutwatch.audio.files import read_audio
from shoutwatch.cli import main

SCREAM_ONSET_S = 3


@pytest.fixture(scope="module")
def scene_audio():
    audio = synthesis.synthesize_room_noise(8)
    audio[SCREAM_ONSET_S * 16_000 :][: len(synthesis.synthesize_scream())] += (
        synthesis.synthesize_scream()
    )
    return audio


@pytest.fixture
def save_audio(tmp_path, scene_audio):
    def write_audio(name, audio=scene_audio, rate_hz=16_000, **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        soundfile.write(
            os.fsencode(path), soxr.resample(audio, 16_000, rate_hz), rate_hz, **options
        )
        return path

    return write_audio


@pytest.fixture
def run_scan(capfd):
    """Return a function that gives (exit status, events, stderr lines including C libraries')."""

    def run_command(*arguments):
        status = main(["scan", "--json", *map(str, arguments)])
        stdout, stderr = capfd.readouterr()
        return status, [json.loads(line) for line in stdout.splitlines()], stderr.splitlines()

    return run_command


def measure_gain(sound, audio):
    """Return the least-squares gain of `sound` in the start of `audio`."""
    return abs(audio[: len(sound)] @ sound) / (sound @ sound)


def assert_one_event(result):
    status, events, error_lines = result
    assert (status, error_lines, len(events)) == (0, [], 1)
    assert SCREAM_ONSET_S < events[0]["alert_s"] < SCREAM_ONSET_S + 2.1


@pytest.mark.parametrize(
    ("name", "rate_hz", "options"),
    [
        *(("a.wav", 44_100, {"subtype": f"PCM_{depth}"}) for depth in ("U8", 16, 24, 32)),
        *(("a.wav", 48_000, {"subtype": subtype}) for subtype in ("FLOAT", "DOUBLE")),
        *(("a.wav", 8_000, {"subtype": s}) for s in ("ULAW", "ALAW", "IMA_ADPCM", "GSM610")),
        *(("a.wav", rate_hz, {}) for rate_hz in (8_000, 11_025, 22_050, 96_000, 192_000)),
        *(("a.wav", 48_000, {"format": container}) for container in ("WAVEX", "RF64", "MP3")),
        ("a.flac", 96_000, {"subtype": "PCM_24"}),
        ("a.ogg", 44_100, {}),
        ("a.opus", 48_000, {"format": "OGG", "subtype": "OPUS"}),
        ("a.MP3", 44_100, {}),
        ("no suffix", 16_000, {"format": "WAV"}),
    ],
)
def test_scans_formats_depths_and_rates(save_audio, run_scan, scene_audio, name, rate_hz, options):
    path = save_audio(name, rate_hz=rate_hz, **options)
    assert measure_gain(scene_audio, read_audio(path)) == pytest.approx(1, abs=0.2)
    status, events, error_lines = run_scan(path)
    assert (status, error_lines) == (0, [])
    if rate_hz >= 16_000:  # what a model makes of a narrower band is in its card
        assert_one_event((status, events, error_lines))


@pytest.mark.parametrize(
    "gains", [(1, 1), (0, 1), (1, -1), (1, -0.9), (1, 1, -1, -1), (0, 0, 0, 0, 0, 0, 0, 1)]
)
def test_detects_with_silent_or_inverted_channel(save_audio, run_scan, scene_audio, gains):
    assert_one_event(run_scan(save_audio("a.wav", np.outer(scene_audio, gains), 48_000)))


def test_noisy_inverted_channel_does_not_cancel(save_audio, scene_audio):
    """Over the whole file the channels hardly correlate: the voice is a small part of each."""
    channels = 25 * np.stack(
        [synthesis.synthesize_room_noise(30, seed=1), synthesis.synthesize_room_noise(30, seed=2)],
        axis=1,
    )
    channels[: len(scene_audio)] += np.outer(scene_audio, (1, -1))
    assert measure_gain(scene_audio, read_audio(save_audio("a.wav", channels))) > 0.7


@pytest.mark.parametrize(("gain", "offset"), [(0.01, 0), (1, 0.05), (30_000, 0)])
def test_detects_despite_gain_or_dc_offset(save_audio, run_scan, scene_audio, gain, offset):
    assert_one_event(run_scan(save_audio("a.wav", scene_audio * gain + offset, subtype="FLOAT")))


@pytest.mark.filterwarnings("error")
def test_tolerates_non_finite_samples(save_audio, run_scan, scene_audio, tmp_path):
    audio = scene_audio.copy()
    audio[[100, 200, 300, 400]] = np.nan, np.inf, -np.inf, 1e30
    soundfile.write(tmp_path / "a.wav", audio, 16_000, "FLOAT")
    assert_one_event(run_scan("--scores", tmp_path, tmp_path / "a.wav"))
    assert np.isfinite(np.loadtxt(tmp_path / "a.csv", delimiter=",", skiprows=1)).all()


@pytest.mark.parametrize("sample_count", [1, 100, 8_000, 80_000])
@pytest.mark.parametrize("value", [0, 0.5])
def test_constant_audio_gives_finite_scores(save_audio, run_scan, tmp_path, sample_count, value):
    assert run_scan(
        "--scores", tmp_path, save_audio("a.wav", np.full(sample_count, value, float))
    ) == (0, [], [])
    rows = np.loadtxt(tmp_path / "a.csv", delimiter=",", skiprows=1, ndmin=2)
    assert len(rows) >= max(sample_count // 16_000, 1) and np.isfinite(rows).all()


def test_detects_scream_at_file_boundaries(save_audio, run_scan, scene_audio):
    files = (
        save_audio("alone.wav", synthesis.synthesize_scream(0.8)),
        save_audio("end.wav", scene_audio[: round(3.9 * 16_000)]),
    )
    assert [event["file"] for event in run_scan(*files)[1]] == list(map(str, files))


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3"])
def test_detects_in_truncated_file(save_audio, run_scan, name):
    path = save_audio(name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    status, events, error_lines = run_scan(path)
    assert len(events) == 1
    assert sum(name in line for line in error_lines) == status


def test_accepts_trailing_wav_tag(save_audio, run_scan):
    path = save_audio("a.wav")
    data = bytearray(path.read_bytes() + b"id3 " + struct.pack("<I", 100_000) + bytes(100_000))
    struct.pack_into("<I", data, 4, len(data) - 8)
    path.write_bytes(data)
    assert_one_event(run_scan(path))


def test_scans_flac_without_sample_count(save_audio, run_scan):
    path = save_audio("a.flac")
    data = bytearray(path.read_bytes())
    data[22:42] = bytes(20)  # STREAMINFO's sample count and checksum, which a stream cannot know
    path.write_bytes(data)
    assert_one_event(run_scan(path))


def test_scans_vbr_mp3_without_length_header(save_audio, run_scan, scene_audio):
    """From the loud, large frames at its start, a decoder would guess a much shorter file."""
    audio = np.concatenate(
        [100 * synthesis.synthesize_room_noise(1), np.zeros(20 * 16_000), scene_audio]
    )
    path = save_audio("a.mp3", audio, bitrate_mode="VARIABLE", compression_level=0)
    data = path.read_bytes()
    path.write_bytes(data[data.index(data[:2], data.index(b"Xing") + 200) :])
    status, events, _ = run_scan(path)
    assert status == 0 and 24 < events[-1]["alert_s"] < 26.2


def test_reports_unreadable_files_and_continues(save_audio, run_scan, tmp_path):
    contents = {
        "empty.wav": (b"", "empty"),
        "notes.wav": (b"not audio\n" * 50, "not a recording"),
        "noise.mp3": (b"ID3\3\0\0\0\0\0\0" + np.random.default_rng(0).bytes(5000), "damaged"),
        "header.wav": (save_audio("x.wav").read_bytes()[:20], "damaged"),
        "no samples.wav": (save_audio("x.wav", np.zeros(0)).read_bytes(), "no audio"),
        "slow.wav": (save_audio("x.wav", rate_hz=4_000).read_bytes(), "4000 Hz"),
        "voice memo.M4A": (b"\0\0\0\x18ftypM4A " + bytes(200), "damaged"),
    }
    for name, (data, _) in contents.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "subdirectory").mkdir()
    causes = {name: cause for name, (_, cause) in contents.items()}
    causes |= {"missing.wav": "No such file", "subdirectory": "Is a directory"}
    status, events, error_lines = run_scan(
        *(tmp_path / name for name in causes), save_audio("good.wav")
    )
    assert (status, len(events)) == (1, 1)
    for line, (name, cause) in zip(error_lines, causes.items(), strict=True):
        assert name in line and cause in line


@pytest.mark.parametrize(
    "name", ["Hof 2, Zoë 叫.wav", "a\"b'$c.wav", "a\nb\x1b[2J.wav", "a.b.c.wav", "caf\udce9.wav"]
)
def test_accepts_special_characters_in_filename(save_audio, run_scan, tmp_path, capfd, name):
    path = save_audio(name)
    assert run_scan("--scores", tmp_path / "scores", path)[1][0]["file"] == str(path)
    assert (tmp_path / "scores" / f"{path.stem}.csv").is_file()
    assert main(["scan", str(path)]) == 0
    assert capfd.readouterr().out.removesuffix("\n").isprintable()


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
@pytest.mark.parametrize(("container", "codec"), [("ipod", "aac"), ("ogg", "libopus")])
def test_scans_concatenated_files_from_stdin(tmp_path, scene_audio, name, container, codec):
    data = media.write_media(tmp_path / "a", scene_audio, container, codec, 48_000).read_bytes()
    command = [sys.executable, "-m", "shoutwatch", "scan", "--json", "--scores", ".", name]
    stdout = subprocess.check_output(command, input=2 * data, cwd=tmp_path)
    assert [json.loads(line)["alert_s"] // 8 for line in stdout.splitlines()] == [0, 1]
    assert (tmp_path / "stdin.csv").is_file()


def test_overwrites_only_score_files(save_audio, run_scan, tmp_path):
    path, scores_path = save_audio("yard.wav"), tmp_path / "yard.csv"
    for labels in ("path,label\nyard.wav,scream\n", "time_s,shout,scream\n3,0,1\n"):
        scores_path.write_text(labels)
        status, _, (error_line,) = run_scan("--scores", tmp_path, path)
        assert status == 2 and "yard.csv" in error_line and scores_path.read_text() == labels
    scores_path.write_text("time_s,shout,scream\n0.480,-9.125,-12.500\n")  # as format 1 has them
    for _ in range(2):
        assert_one_event(run_scan("--scores", tmp_path, path))
    assert len(scores_path.read_text().splitlines()) > 8


def test_demo_overwrites_only_demo_file(save_audio, tmp_path):
    original_bytes = save_audio("own.wav").read_bytes()
    assert main(["demo", "--save", str(tmp_path / "own.wav")]) == 2
    assert (tmp_path / "own.wav").read_bytes() == original_bytes
    assert [main(["demo", "--save", str(tmp_path / "scene.wav")]) for _ in range(2)] == [0, 0]
    assert (
        np.abs(read_audio(tmp_path / "scene.wav") - synthesis.synthesize_demo_scene()[0]).max()
        < 1e-4
    )


def test_rejects_missing_speakers_directory(save_audio, run_scan, tmp_path):
    status, _, (error_line,) = run_scan("--speakers", tmp_path / "voicse", save_audio("a.wav"))
    assert status == 1 and "voicse: no such" in error_line


def test_rejects_score_filename_collision(save_audio, run_scan, tmp_path):
    files = save_audio("may/a.wav"), save_audio("june/a.flac")
    status, _, (error_line,) = run_scan("--scores", tmp_path / "scores", *files)
    assert status == 2 and all(str(file) in error_line for file in files)
    assert len(run_scan(*files)[1]) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_is_independent_of_duration(tmp_path, scene_audio):
    def measure_peak_memory_mb(minutes):
        minute_audio = np.concatenate([scene_audio, synthesis.synthesize_room_noise(52)])
        with soundfile.SoundFile(tmp_path / "long.wav", "w", 16_000, 1) as file:
            for _ in range(minutes):
                file.write(minute_audio)
        script = "from shoutwatch.cli import main; main(); print(open('/proc/self/status').read())"
        command = [sys.executable, "-c", script, "scan", "--json", "--scores", ".", "long.wav"]
        stdout = subprocess.check_output(command, cwd=tmp_path, text=True)
        (tmp_path / "long.wav").unlink()
        assert stdout.count('"alert_s"') == minutes
        return int(stdout.split("VmHWM:")[1].split()[0]) / 1024

    assert measure_peak_memory_mb(60) < measure_peak_memory_mb(2) + 10
