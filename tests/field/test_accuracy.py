"""Error bounds on real audio of the dev split, which a much worse model exceeds."""

import numpy as np
import pytest

from rigs.real_audio import detect_alerts, load_recordings, make_segments
from shoutwatch.audio import RATE_HZ
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector

# The fractions of shouts and screams that are missed, and of other clips that alert.
MAX_ERROR_RATES = {"shouts": 0.4, "screams": 0.3, "others": 0.02}


def measure_error_rate(corpus, model, name):
    """Return the error rate `name` of `model` without loudness, at 26 dB SNR."""
    count, filters = {
        "shouts": (118, {"label": "shout"}),
        "screams": (150, {"kind": "wild-scream curated-scream"}),
        "others": (500, {"label": "speech other"}),
    }[name]
    segments = make_segments(load_recordings(corpus, count, **filters), 0, 3)
    alert_rate = detect_alerts(Detector(load_bundle(model), loudness=False), segments).mean()
    return alert_rate if name == "others" else 1 - alert_rate


@pytest.mark.parametrize("name", MAX_ERROR_RATES)
def test_default_model_meets_error_bound(corpus, name):
    assert measure_error_rate(corpus, "default", name) <= MAX_ERROR_RATES[name]


def test_bound_rejects_paper_model(corpus):
    """The paper's method misses most real shouts, so it shows that a bound can fail."""
    assert measure_error_rate(corpus, "paper", "shouts") > MAX_ERROR_RATES["shouts"]


def test_scream_recall_with_faulty_microphone(corpus):
    rng = np.random.default_rng(0)
    clean = make_segments(load_recordings(corpus, 60, kind="wild-scream curated-scream"), 0, 3)

    def add_static(audio):
        """Add 0.1 s of noise in each second, 5 dB above the screams."""
        is_burst = (np.arange(len(audio)) + rng.integers(RATE_HZ)) % RATE_HZ < RATE_HZ / 10
        return audio + is_burst * rng.normal(0, 10 ** (-37 / 20), len(audio))

    def apply_noise_gate(audio):
        frames = audio[: len(audio) // 320 * 320].reshape(-1, 320)
        return (frames * (frames.std(1, keepdims=True) > 10 ** (-56 / 20))).ravel()

    clean_count, static_count, gated_count = (
        detect_alerts(Detector(load_bundle("default"), loudness=False), segments).sum()
        for segments in (clean, map(add_static, clean), map(apply_noise_gate, clean))
    )
    assert min(static_count, gated_count) >= 0.85 * clean_count
