import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rigs.voices import (
    FORMAT_1_THRESHOLDS,
    copy_format_1_background,
    enroll_screams,
    synthesize_voice,
)
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.detection.runtime import RUNTIMES
from shoutwatch.errors import ShoutwatchError
from shoutwatch.package_data import get_data_directory
from shoutwatch.speakers.background import BackgroundModel, find_background_model
from shoutwatch.speakers.matcher import Match, SpeakerMatcher
from shoutwatch.speakers.voices import KINDS, SpeakerEmbedding
from shoutwatch_tools.enrolment import registry


@pytest.fixture(scope="module")
def enrolled_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("enrolled") / "voices"
    for name in "ana", "ben":
        enroll_screams(directory, name)
    return directory


@pytest.fixture
def voices_directory(enrolled_directory, tmp_path):
    return shutil.copytree(enrolled_directory, tmp_path / "voices")


def update_voice_file(directory, **fields):
    path = next(directory.glob("ana*"))
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_missing_directory_has_no_speakers(tmp_path):
    matcher = SpeakerMatcher(tmp_path / "none")
    assert not matcher
    assert matcher.match(synthesis.synthesize_scream(), "scream") == Match(None, None)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_identifies_only_enrolled_speakers(voices_directory, runtime):
    matcher = SpeakerMatcher(voices_directory, runtime)
    names = [
        matcher.match(synthesize_voice(n), "scream").speaker for n in ("ana", "ben", "stranger")
    ]
    assert names == ["ana", "ben", None]


def test_reads_voice_file_of_earlier_release(tmp_path):
    shutil.copy(Path(__file__).with_name("ana-format-1.voice"), tmp_path)
    matcher = SpeakerMatcher(tmp_path)
    assert matcher.match(synthesize_voice("ana"), "scream").speaker == "ana"
    assert matcher.match(synthesize_voice("ben"), "scream").speaker is None


def test_format_1_background_keeps_its_decision_rule(voices_directory):
    """Its thresholds were calibrated without normalisation by the other speakers' scores."""
    enroll_screams(voices_directory, "ana's twin", seeds=range(6, 11))
    registry.remove_speaker(voices_directory, "ben")
    copy_format_1_background(voices_directory)
    scream = np.pad(synthesize_voice("ana"), RATE_HZ // 2)
    match = SpeakerMatcher(voices_directory).match(scream, "scream")
    assert min(match.scores.values()) > 0.5
    assert match.threshold == pytest.approx(FORMAT_1_THRESHOLDS[1], abs=0.01)


def test_score_ignores_gain_offset_and_padding(voices_directory):
    matcher = SpeakerMatcher(voices_directory)
    sound = synthesize_voice("ana")
    score = matcher.match(sound, "scream").score
    for variant in sound / 300, sound + 0.2, np.pad(sound, 14 * RATE_HZ):
        assert matcher.match(variant, "scream").score == pytest.approx(score, abs=0.04)


def test_rejects_non_voice_and_short_audio(voices_directory):
    matcher = SpeakerMatcher(voices_directory)
    for silence in np.zeros(0), np.ones(5), np.zeros(RATE_HZ):
        assert matcher.match(silence, "scream") == Match(None, None)
    for sound in (
        synthesis.synthesize_room_noise(2),
        synthesis.synthesize_beeps(),
        synthesize_voice("ana")[8000:11000],
    ):
        assert matcher.match(sound, "scream").speaker is None


def test_noise_penalty_rejects_impostor(tmp_path):
    def synthesize_with_tone(name):
        sound = np.pad(
            synthesize_voice(name, generate_sound=synthesis.synthesize_shout), RATE_HZ // 2
        )
        return sound + 0.12 * np.sin(2 * np.pi * 3000 / RATE_HZ * np.arange(len(sound)))

    background = BackgroundModel(find_background_model(tmp_path))
    embedding = background.compute_embedding(synthesize_with_tone("ben"))
    embeddings = [SpeakerEmbedding("shout", embedding.seconds, embedding.voice)]
    registry.add_speaker(tmp_path / "voices", "ben", {"take": embeddings}, background)
    matcher = SpeakerMatcher(tmp_path / "voices")
    clean_match = matcher.match(
        synthesize_voice("stranger", generate_sound=synthesis.synthesize_shout), "shout"
    )
    noisy_match = matcher.match(synthesize_with_tone("stranger"), "shout")
    assert clean_match.score < clean_match.threshold < noisy_match.score < noisy_match.threshold
    assert noisy_match.speaker is None


def test_rejects_ambiguous_match(voices_directory):
    enroll_screams(voices_directory, "ana's twin", seeds=range(6, 11))
    match = SpeakerMatcher(voices_directory).match(synthesize_voice("ana"), "scream")
    assert match.score > match.threshold
    assert match.speaker is None


def test_speaker_count_changes_threshold_only(voices_directory):
    small_group_match = SpeakerMatcher(voices_directory).match(synthesize_voice("ana"), "scream")
    background = BackgroundModel(find_background_model(voices_directory))
    rng = np.random.default_rng(0)
    for index in range(25):
        vectors = rng.standard_normal((len(KINDS), background.dimensions))
        embeddings = [
            SpeakerEmbedding(kind, 5, vector / np.linalg.norm(vector))
            for kind, vector in zip(KINDS, vectors, strict=True)
        ]
        registry.add_speaker(voices_directory, f"a{index}", {"take": embeddings}, background)
    large_group_match = SpeakerMatcher(voices_directory).match(synthesize_voice("ana"), "scream")
    assert len(large_group_match.scores) == 27
    assert large_group_match.threshold > small_group_match.threshold
    assert large_group_match.scores["ana"] == pytest.approx(
        small_group_match.scores["ana"], abs=1e-5
    )


def test_refresh_handles_removal_and_corruption(voices_directory):
    matcher = SpeakerMatcher(voices_directory)
    registry.remove_speaker(voices_directory, "ben")
    matcher.refresh()
    assert matcher.match(synthesize_voice("ben"), "scream").scores.keys() == {"ana"}
    next(voices_directory.glob("ana*")).write_text("{")
    for _ in range(2):
        with pytest.raises(ShoutwatchError, match="damaged"):
            matcher.refresh()
        assert not matcher


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": 2}, "newer"),
        ({"background": "0" * 64}, "another background model"),
        ({"recordings": {}}, "damaged"),
        ({"recordings": {"a": [{"kind": "shout", "seconds": 1, "vector": [np.nan]}]}}, "damaged"),
    ],
)
def test_rejects_invalid_voice_file(voices_directory, fields, message):
    update_voice_file(voices_directory, **fields)
    with pytest.raises(ShoutwatchError, match=message):
        SpeakerMatcher(voices_directory)


def test_rejects_corrupt_background_model(voices_directory):
    model_directory = shutil.copytree(
        get_data_directory("models") / "voices", voices_directory / "background"
    )
    (model_directory / "voice.tflite").write_bytes(b"")
    with pytest.raises(ShoutwatchError, match=r"voice\.tflite does not match"):
        SpeakerMatcher(voices_directory)


def test_matcher_imports_no_workstation_packages(voices_directory):
    script = (
        "import pathlib, sys; from shoutwatch.audio import synthesis;"
        "from shoutwatch.speakers.matcher import SpeakerMatcher;"
        "matcher = SpeakerMatcher(pathlib.Path(sys.argv[1]));"
        "print(matcher.match(synthesis.synthesize_scream(), 'scream').speaker, *sys.modules)"
    )
    name, *loaded_modules = subprocess.check_output(
        [sys.executable, "-c", script, voices_directory], text=True
    ).split()
    assert name == "ana"
    assert not {"scipy", "shoutwatch_tools", "onnx", "torch", "parselmouth"} & set(loaded_modules)
