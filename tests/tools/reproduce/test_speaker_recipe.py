import numpy as np
import pytest
from scipy.linalg import toeplitz
from scipy.signal import lfilter

from shoutwatch.audio import synthesis
from shoutwatch_tools.models.gmm import Gmm
from shoutwatch_tools.reproduce.speakers.recipe import estimate_kl_divergence
from shoutwatch_tools.training import cepstra as paper

RADIANS = np.linspace(0, np.pi, paper.FFT_SIZE // 2 + 1)


def test_mvdr_spectrum_matches_capon_formula():
    signal = lfilter([1], [1, -1.2, 0.8], np.random.default_rng(0).standard_normal(400))
    lags = np.correlate(signal, signal, "full")[399 : 399 + 25]
    steering = np.exp(1j * np.outer(RADIANS, np.arange(25)))
    quadratic_form = np.einsum(
        "fi,ij,fj->f", steering.conj(), np.linalg.inv(toeplitz(lags)), steering
    )
    assert paper.compute_mvdr_spectrum(lags[None])[0] == pytest.approx(1 / quadratic_form.real)


@pytest.mark.parametrize("frequency_hz", [400, 1000, 2500])
def test_pmvdr_peak_is_at_warped_frequency(frequency_hz):
    resonance_radians = np.pi * frequency_hz / 4000
    cepstrum = paper.compute_pmvdr(1 / ((RADIANS[None] - resonance_radians) ** 2 + 0.002))[0]
    envelope = np.cos(np.outer(RADIANS, np.arange(1, 13))) @ cepstrum
    delay = np.exp(-1j * resonance_radians)
    warped = -np.angle((delay - paper.WARP_FACTOR) / (1 - paper.WARP_FACTOR * delay))
    assert RADIANS[envelope.argmax()] == pytest.approx(warped, abs=0.05)


@pytest.mark.parametrize("front_end", paper.FRONT_ENDS)
def test_features_are_normalized_and_exclude_silence(front_end):
    audio = np.pad(synthesis.synthesize_scream(1.5), 16000) + synthesis.synthesize_room_noise(3.5)
    frames = paper.compute_features(audio, front_end)
    assert frames.shape == (pytest.approx(150, abs=6), 36)
    assert frames.mean(axis=0) == pytest.approx(0, abs=1e-4)
    assert frames.std(axis=0) == pytest.approx(1, abs=1e-3)
    assert paper.compute_features(audio / 64, front_end) == pytest.approx(frames, abs=1e-3)


def test_low_level_frames_need_low_zero_crossing_rate():
    time_s = np.arange(8000) / 8000
    low, high = (np.sin(2 * np.pi * frequency_hz * time_s) for frequency_hz in (200, 3000))
    active = paper.detect_active_frames(np.concatenate([low, low / 30, high / 30, high, low / 100]))
    assert active[50::100].tolist() == [True, True, False, True, False]


def test_kl_divergence_matches_closed_form():
    f = Gmm(np.array([0.5, 0.5]), np.array([[0.0], [100.0]]), np.ones((2, 1)))
    g = Gmm(np.array([0.2, 0.8]), np.array([[1.0], [100.0]]), np.array([[1.0], [4.0]]))
    weights = 0.5 * np.log(0.5 / 0.2) + 0.5 * np.log(0.5 / 0.8)
    components = 0.5 * 0.5 + 0.5 * (np.log(2) + 1 / 8 - 0.5)
    assert estimate_kl_divergence(f, g) == pytest.approx(weights + components)
    assert estimate_kl_divergence(f, f) == 0
