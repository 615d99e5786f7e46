from dataclasses import replace

import numpy as np
import pytest
import soundfile
from scipy.optimize import approx_fprime

import shoutwatch
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.labels import SoundHead
from shoutwatch_tools.adaptation import own_sounds, recordings, sound_head
from shoutwatch_tools.cli import main


def synthesize_chime(seed):
    time_s = np.arange(RATE_HZ) / RATE_HZ
    pitch_hz = (660 + 3 * seed) * np.where(time_s < 0.5, 1, 0.8)
    return 0.2 * np.sin(2 * np.pi * pitch_hz * time_s) * np.exp(-4 * (time_s % 0.5))


def write_clips(directory, synthesize, count):
    directory.mkdir(parents=True)
    for seed in range(count):
        soundfile.write(directory / f"{seed}.wav", synthesize(seed), RATE_HZ)


def make_head(rng):
    return SoundHead(*(np.array(rng.normal(size=shape)) for shape in ((3, 4), 4, 4, ())))


def test_adapt_adds_sound_and_keeps_alert_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(own_sounds, "MIN_SCENES", 40)
    monkeypatch.setattr(recordings, "MAX_AUGMENTATIONS_PER_CHUNK", 2)
    write_clips(tmp_path / "site/doorbell", synthesize_chime, 6)
    write_clips(tmp_path / "site/speech", synthesis.synthesize_speech, 10)
    model = tmp_path / "model"
    assert main(["adapt", str(tmp_path / "site"), "--out", str(model)]) == 0
    audio = np.concatenate(
        [synthesis.synthesize_demo_scene()[0], synthesis.synthesize_room_noise(16)]
    )
    audio[33 * RATE_HZ :][:RATE_HZ] += synthesize_chime(9)
    events = shoutwatch.scan(audio, model=model, labels=["doorbell"])
    assert 33 < events[-1].alert_s < 35
    assert not [event for event in events if event.alert_s < 10]  # speech and a shout
    # The added sound opens the gate more often, so only the background's scores may differ.
    assert shoutwatch.scan(audio, model=model) == shoutwatch.scan(audio) != []
    adapted, original = (Detector(load_bundle(x), gate=False) for x in (model, "default"))
    assert adapted.feed(audio) == original.feed(audio)


@pytest.mark.parametrize(
    ("doorbell_count", "speech_count", "message"),
    [(2, 10, "doorbell has 2 recordings"), (5, 2, "must be compared with other sounds")],
)
def test_rejects_too_few_recordings(tmp_path, capsys, doorbell_count, speech_count, message):
    write_clips(tmp_path / "site/doorbell", synthesize_chime, doorbell_count)
    write_clips(tmp_path / "site/speech", synthesis.synthesize_speech, speech_count)
    assert main(["adapt", str(tmp_path / "site"), "--out", str(tmp_path / "model")]) == 1
    assert message in capsys.readouterr().err


def test_gradient_matches_finite_differences(monkeypatch):
    monkeypatch.setattr(sound_head, "WEIGHT_DECAY", 0)
    rng = np.random.default_rng(0)
    head = make_head(rng)
    features = rng.normal(size=(10, 3))
    is_positive = np.arange(10) < 4

    def compute_loss(values, name):
        changed = replace(head, **{name: values.reshape(vars(head)[name].shape)})
        return np.logaddexp(
            0, np.where(is_positive, -1, 1) * changed.compute_log_odds(features)
        ).mean()

    for name, gradient in sound_head.compute_gradients(head, features, is_positive).items():
        expected = approx_fprime(vars(head)[name].ravel(), compute_loss, 1e-7, name)
        np.testing.assert_allclose(np.ravel(gradient), expected, atol=1e-5)


def test_averaged_head_gives_mean_log_odds():
    rng = np.random.default_rng(0)
    heads = [make_head(rng), make_head(rng)]
    features = rng.normal(size=(10, 3))
    expected = np.mean([head.compute_log_odds(features) for head in heads], axis=0)
    actual = sound_head.average_heads(heads).compute_log_odds(features)
    np.testing.assert_allclose(actual, expected, atol=0.01)
