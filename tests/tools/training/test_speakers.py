import json

import numpy as np
import pytest

from rigs.voices import enroll_screams, save_wav, synthesize_voice, write_speaker_manifest
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.speakers.matcher import SpeakerMatcher
from shoutwatch_tools.cli import main
from shoutwatch_tools.corpus.acoustic_measures import FREQUENCIES_HZ
from shoutwatch_tools.training.speakers.dataset import simulate_shout


def test_trained_model_matches_enrolled_speakers(tmp_path, capsys):
    pytest.importorskip("torch")
    manifest_path = write_speaker_manifest(tmp_path / "data.csv", range(10))
    voices_directory = tmp_path / "voices"
    train_arguments = [
        "speakers",
        "train",
        str(manifest_path),
        f"--out={voices_directory}/background",
        "--steps=10",
    ]
    assert main(train_arguments) == 0
    for name in "ana", "ben":
        enroll_screams(voices_directory, name)
    scores = SpeakerMatcher(voices_directory).match(synthesize_voice("ben"), "scream").scores
    assert scores["ben"] > scores["ana"]
    manifest = json.loads((voices_directory / "background" / "background.json").read_text())
    assert manifest["files"]["parameters.npz"] in next(voices_directory.glob("ana*")).read_text()
    assert main(train_arguments) == 1
    assert "would invalidate the voices" in capsys.readouterr().err


def test_training_requires_speaker_column(tmp_path, capsys):
    (tmp_path / "shout").mkdir()
    save_wav(tmp_path / "shout" / "a.wav", synthesis.synthesize_shout())
    assert main(["speakers", "train", str(tmp_path), f"--out={tmp_path}/_model"]) == 1
    assert "`speaker` column" in capsys.readouterr().err


def test_simulated_shout_raises_pitch_and_flattens_slope():
    harmonics = 1.05 + np.cos(2 * np.pi * FREQUENCIES_HZ / 125)
    speech_spectrum = harmonics / (1 + FREQUENCIES_HZ / 300) ** 2
    shout_spectrum = simulate_shout(speech_spectrum[None], np.random.default_rng(0))[0]
    pitch_hz = RATE_HZ / (20 + np.fft.irfft(np.log(shout_spectrum))[20:200].argmax())
    assert 1.3 < pitch_hz / 125 < 2.2
    assert (
        shout_spectrum[32:].sum() / shout_spectrum.sum()
        > 1.5 * speech_spectrum[32:].sum() / speech_spectrum.sum()
    )
