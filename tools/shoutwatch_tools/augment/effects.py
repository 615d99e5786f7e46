"""What happens to a sound on its way to a recording: speed, room, noise and clipping."""

import numpy as np
import soxr
from scipy.signal import fftconvolve

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.chunks import split_into_chunks

Rng = np.random.Generator
LEVEL_FRAME_SAMPLES = RATE_HZ // 40


def sample_log_uniform(low: float, high: float, rng: Rng) -> float:
    """Return a number from `low` to `high` whose logarithm is uniformly distributed."""
    return float(low * (high / low) ** rng.random())


def change_speed(audio: np.ndarray, speed: float) -> np.ndarray:
    """Resample `audio` so that its pitch and tempo are both multiplied by `speed`."""
    return soxr.resample(audio, speed, 1, "LQ")


def apply_impulse_response(audio: np.ndarray, impulse_response: np.ndarray) -> np.ndarray:
    """Convolve the two. The result has the whole echo, so it is longer than `audio`."""
    return fftconvolve(audio, impulse_response)


def apply_random_impulse_response(
    audio: np.ndarray, impulse_responses: np.ndarray, probability: float, rng: Rng
) -> np.ndarray:
    """With `probability`, convolve `audio` with a random row of `impulse_responses`.

    The length is kept, so `audio` should end in silence to hold the echo.
    """
    if rng.random() >= probability:
        return audio
    impulse_response = impulse_responses[rng.integers(len(impulse_responses))]
    return apply_impulse_response(audio, impulse_response)[: len(audio)]


def compute_active_rms(audio: np.ndarray) -> float:
    """Return the RMS of those 25 ms frames of `audio` that are within 20 dB of the loudest."""
    power = np.square(split_into_chunks(audio, LEVEL_FRAME_SAMPLES)).mean(axis=1)
    return float(np.sqrt(power[power >= power.max() / 100].mean())) + 1e-12


def sample_looped_segment(noise: np.ndarray, sample_count: int, rng: Rng) -> np.ndarray:
    """Return `sample_count` samples of `noise` from a random index, wrapping at its end."""
    start = int(rng.integers(len(noise)))
    head = noise[start : start + sample_count]
    return np.concatenate([head, np.resize(noise, sample_count - len(head))])


def apply_random_clipping(audio: np.ndarray, probability: float, rng: Rng) -> np.ndarray:
    """With `probability`, clip `audio` at 2 to 60% of its peak."""
    limit = np.abs(audio).max() * np.float32(sample_log_uniform(0.02, 0.6, rng))
    return audio.clip(-limit, limit) if rng.random() < probability else audio
