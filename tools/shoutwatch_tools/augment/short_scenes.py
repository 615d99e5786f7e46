"""Mixes one sound into a short scene: after some background, in a room, at a fixed level."""

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.synthesis import synthesize_room_noise
from shoutwatch_tools.augment.effects import (
    Rng,
    apply_random_impulse_response,
    change_speed,
    compute_active_rms,
    sample_looped_segment,
)
from shoutwatch_tools.augment.impulse_responses import synthesize_impulse_response

LEAD_IN_S = (1.44, 1.68)  # varied by one call of the graph, so that onsets fall anywhere in one
TAIL_S = 0.72
TARGET_RMS = 0.04


class SceneAugmenter:
    """Varies sounds of every label in the same way, so that the variation gives no label away."""

    def __init__(self, rng: Rng) -> None:
        self._rng, pink_noise = rng, synthesize_room_noise(30)
        self._impulse_responses = np.array([synthesize_impulse_response(rng) for _ in range(40)])
        self._noises = [pink_noise + tilt * np.roll(pink_noise, 1) for tilt in (-1, -0.7, 0, 1)]

    def augment(self, audio: np.ndarray) -> np.ndarray:
        """Return a scene of `audio` at a random speed, in a random room and noise."""
        rng = self._rng
        audio = change_speed(audio, np.exp(rng.uniform(-0.15, 0.15)))
        noise = self._noises[rng.integers(len(self._noises))]
        return mix_short_scene(audio, self._impulse_responses, noise, rng.uniform(0, 30), rng)


def mix_short_scene(
    audio: np.ndarray,
    impulse_responses: np.ndarray,
    background: np.ndarray,
    snr_db: float,
    rng: Rng,
) -> np.ndarray:
    """Return `audio` at `snr_db` over `background`, after 1.5 s of the background alone.

    Half of the time it is convolved with one of `impulse_responses`.
    """
    audio = np.pad(audio - audio.sum() / max(len(audio), 1), (0, round(TAIL_S * RATE_HZ)))
    audio = apply_random_impulse_response(audio, impulse_responses, 0.5, rng)
    audio = np.pad(audio / compute_active_rms(audio), (round(rng.uniform(*LEAD_IN_S) * RATE_HZ), 0))
    noise = sample_looped_segment(background, len(audio), rng)
    mix = audio + noise / (noise.std() + 1e-12) * 10 ** (-snr_db / 20)
    return (TARGET_RMS * mix).astype(np.float32)
