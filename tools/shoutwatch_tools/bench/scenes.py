"""Synthetic scenes for the speed benchmarks."""

import numpy as np
import soxr

from shoutwatch.audio import RATE_HZ, synthesis

LOOP_S = 20


def synthesize_scenes() -> dict[str, np.ndarray]:
    """Return room noise alone, with continuous speech, and with continuous shouts and screams."""
    background = synthesis.synthesize_room_noise(LOOP_S)
    speech = [synthesis.synthesize_speech(seed) for seed in range(4)]
    shouting = [
        synthesize(seed=seed)
        for seed in range(4)
        for synthesize in (synthesis.synthesize_shout, synthesis.synthesize_scream)
    ]
    return {
        "quiet": background,
        "speech": background + loop_audio(np.concatenate(speech), LOOP_S),
        "shouting": background + loop_audio(np.concatenate(shouting), LOOP_S),
    }


def loop_audio(audio: np.ndarray, duration_s: float) -> np.ndarray:
    """Repeat or truncate 16 kHz `audio` to `duration_s`."""
    return np.resize(audio, round(duration_s * RATE_HZ))


def encode_pcm16(audio: np.ndarray, rate_hz: int) -> bytes:
    """Resample 16 kHz `audio` to `rate_hz`, and encode it as little-endian 16-bit PCM."""
    return (soxr.resample(audio, RATE_HZ, rate_hz).clip(-1, 1) * 32767).astype("<i2").tobytes()
