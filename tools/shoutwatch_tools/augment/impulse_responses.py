"""Impulse responses of rooms, measured and synthetic."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.files import read_audio
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.augment.effects import Rng, sample_log_uniform


def read_impulse_responses(directory: Path) -> list[np.ndarray]:
    """Return the audio of each WAV or FLAC file in `directory`, at 16 kHz."""
    paths = [p for p in sorted(directory.glob("[!.]*")) if p.suffix.lower() in (".wav", ".flac")]
    if not paths:
        raise ShoutwatchError(f"{directory}: this directory has no WAV or FLAC impulse response")
    responses = [read_audio(path) for path in paths]
    for path, response in zip(paths, responses, strict=True):
        if not response.any():
            raise ShoutwatchError(f"{path}: this impulse response is silent; remove it")
    return responses


def build_impulse_responses(measured_responses: Sequence[np.ndarray], rng: Rng) -> np.ndarray:
    """Return `[rooms, RATE_HZ]`: synthetic responses, and measured ones with a faster decay."""
    impulse_responses = [synthesize_impulse_response(rng) for _ in range(384)]
    time_s = np.arange(RATE_HZ) / RATE_HZ
    for index in range(192 if measured_responses else 0):
        response = measured_responses[index % len(measured_responses)]
        response = response[max(np.abs(response).argmax() - 16, 0) :][:RATE_HZ]
        decay = np.exp(-time_s * max(rng.uniform(-5, 20), 0))
        impulse_responses.append(np.pad(response, (0, RATE_HZ - len(response))) * decay)
    return np.array([x / np.linalg.norm(x) for x in impulse_responses], np.float32)


def synthesize_impulse_response(rng: Rng) -> np.ndarray:
    """Return 1 s of direct sound, sparse early echoes and a tail whose treble decays first."""
    time_s = np.arange(RATE_HZ) / RATE_HZ
    t60_s, t60_ratio_per_octave = sample_log_uniform(0.15, 1.5, rng), rng.uniform(0.7, 1)
    octave = np.log2(np.arange(RATE_HZ // 2 + 1).clip(250, 7999) / 250).astype(int)
    noise = rng.standard_normal(RATE_HZ)
    density = (time_s / rng.uniform(0.01, 0.08)).clip(0.15, 1) ** 2
    spectrum = np.fft.rfft(noise * (rng.random(RATE_HZ) < density) / np.sqrt(density))
    tail = sum(
        np.fft.irfft(spectrum * (octave == i))
        * 10 ** (-3 * time_s / (t60_s * t60_ratio_per_octave**i))
        for i in range(5)
    ) * (time_s > rng.uniform(0.001, 0.01))
    response = tail / np.linalg.norm(tail)
    response[0] = 10 ** (rng.uniform(-15, 10) / 20)  # the direct-to-reverberant ratio
    return response.astype(np.float32)
