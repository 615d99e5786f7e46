"""Approximate measures of vocal effort, for data sets that label emotions but not shouts."""

import numpy as np
import parselmouth

from shoutwatch.audio import RATE_HZ

_FRAME_SAMPLES = RATE_HZ // 40
_PITCH_STEP_S = 0.02


def compute_active_level_dbfs(samples: np.ndarray) -> float:
    """Return the level of the 25 ms frames within 20 dB of the loudest, which excludes pauses."""
    frames = np.pad(samples, (0, -len(samples) % _FRAME_SAMPLES)).reshape(-1, _FRAME_SAMPLES)
    powers = frames.var(axis=1)
    return float(10 * np.log10(powers[powers >= powers.max() / 100].mean() + 1e-12))


def is_scream_like(samples: np.ndarray) -> bool:
    """Return whether most power is above 1 kHz, and F0 exceeds 300 Hz for at least 0.3 s."""
    if len(samples) < 0.3 * RATE_HZ:
        return False
    power = np.abs(np.fft.rfft(samples)) ** 2
    frequencies_hz = np.fft.rfftfreq(len(samples), 1 / RATE_HZ)
    high_power = power[(frequencies_hz > 1000) & (frequencies_hz <= 5000)].sum()
    low_power = power[(frequencies_hz > 50) & (frequencies_hz <= 1000)].sum()
    if high_power <= low_power:
        return False
    sound = parselmouth.Sound(samples.astype(np.float64), RATE_HZ)
    pitch = sound.to_pitch_ac(_PITCH_STEP_S, pitch_floor=100, pitch_ceiling=2000)
    return bool((pitch.selected_array["frequency"] > 300).sum() * _PITCH_STEP_S >= 0.3)
