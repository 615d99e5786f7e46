"""Synthesizes the non-alerting sounds that a corpus has too few of."""

from collections.abc import Sequence

import numpy as np
from scipy.signal import sawtooth

from shoutwatch.audio import RATE_HZ
from shoutwatch_tools.augment.effects import (
    Rng,
    change_speed,
    sample_log_uniform,
    sample_looped_segment,
)


def synthesize_tonal_sound(rng: Rng) -> np.ndarray:
    """Return 1 to 5 s of a siren, beeper, whistle, motor or melody: high, but not a voice."""
    time_s = np.arange(int(rng.uniform(1, 5) * RATE_HZ)) / RATE_HZ
    contour_samplers = (
        _sample_siren_contour,
        _sample_beeper_contour,
        _sample_whistle_contour,
        _sample_motor_contour,
        _sample_melody_contour,
    )
    pitch_hz, gate = contour_samplers[rng.integers(len(contour_samplers))](time_s, rng)
    tilt, even_harmonic_gain = rng.uniform(0, 2.5), rng.choice([1, 1, 0.1])
    sound = np.zeros(len(time_s), np.float32)
    for ratio in (1, rng.uniform(1.01, 1.5))[: 1 + (rng.random() < 0.25)]:
        phase = (2 * np.pi * (np.cumsum(ratio * pitch_hz) / RATE_HZ % 1)).astype(np.float32)
        for harmonic in range(1, min(int(7800 / ratio / pitch_hz.min()), 24) + 1):
            gain = harmonic**-tilt * (1 if harmonic % 2 else even_harmonic_gain)
            gain *= 10 ** rng.normal(0, 0.25)
            is_under_nyquist = harmonic * ratio * pitch_hz < 7900
            sound += np.float32(gain) * np.sin(harmonic * phase) * is_under_nyquist
    noise = rng.standard_normal(len(sound)) * sound.std() * 10 ** rng.uniform(-2.5, -0.2)
    ramp = np.hanning(rng.integers(16, 200))
    return ((sound + noise) * np.convolve(gate, ramp / ramp.sum(), "same")).astype(np.float32)


def _sample_siren_contour(time_s: np.ndarray, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    phase = 2 * np.pi * (sample_log_uniform(0.1, 8, rng) * time_s + rng.random())
    shapes = np.sin(phase), sawtooth(phase, rng.random()), np.sign(np.sin(phase))
    sweep = rng.uniform(0.15, 0.7) * shapes[rng.integers(3)]
    return rng.uniform(500, 1400) * 2**sweep, np.ones(len(time_s))


def _sample_beeper_contour(time_s: np.ndarray, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    gate = time_s * sample_log_uniform(0.4, 8, rng) % 1 < rng.uniform(0.3, 1)
    return np.full(len(time_s), sample_log_uniform(300, 4000, rng)), gate


def _sample_whistle_contour(time_s: np.ndarray, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    drift = rng.uniform(0.01, 0.2) * _sample_smooth_noise(time_s, 3, rng)
    trill = rng.choice([0, 0.04]) * np.sin(2 * np.pi * rng.uniform(15, 60) * time_s)
    pitch_hz = rng.uniform(1700, 3800) * 2 ** (drift + trill)
    return pitch_hz, _sample_smooth_noise(time_s, 2, rng).clip(-0.9) + 1


def _sample_motor_contour(time_s: np.ndarray, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    speed = 1 - 0.8 * np.exp(-time_s / rng.uniform(0.05, 0.8))
    load = 2 ** (rng.uniform(0, 0.08) * _sample_smooth_noise(time_s, 2, rng))
    return sample_log_uniform(150, 1800, rng) * speed * load, speed


def _sample_melody_contour(time_s: np.ndarray, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    note_index, note_phase = np.divmod(time_s * sample_log_uniform(0.7, 6, rng), 1)
    semitones = rng.integers(-5, 6, int(note_index[-1]) + 1)[note_index.astype(int)]
    vibrato = rng.uniform(0, 0.4) * np.sin(2 * np.pi * rng.uniform(4.5, 7) * time_s)
    pitch_hz = sample_log_uniform(250, 1400, rng) * 2 ** ((semitones + vibrato) / 12)
    return pitch_hz, np.exp(-rng.choice([0, 3]) * note_phase)


def synthesize_crowd(
    voices: Sequence[np.ndarray], raised_voices: Sequence[np.ndarray], rng: Rng
) -> np.ndarray:
    """Return 8 s of overlapping `voices`. A dense crowd includes some `raised_voices`."""
    sample_count = 8 * RATE_HZ
    speaker_count = round(sample_log_uniform(3, 24, rng))
    raised_fraction = rng.uniform(0, 0.4) if raised_voices and speaker_count >= 8 else 0
    mix = np.zeros(sample_count, np.float32)
    for _ in range(speaker_count):
        segments: list[np.ndarray] = []
        while sum(map(len, segments)) < 1.25 * sample_count:
            pool = raised_voices if rng.random() < raised_fraction else voices
            segment = pool[int(rng.integers(len(pool)))][:sample_count]
            segments.append(segment / (segment.std() + 1e-9))
        track = change_speed(np.concatenate(segments), rng.uniform(0.95, 1.2))[:sample_count]
        mix += np.roll(track, rng.integers(sample_count)) * np.float32(10 ** rng.uniform(-0.4, 0))
    return mix


def synthesize_song(
    singing: Sequence[np.ndarray], music: Sequence[np.ndarray], rng: Rng
) -> np.ndarray:
    """Return 6 s of `singing`, often pitched up and overdriven, over a clip of `music`."""
    sample_count = 6 * RATE_HZ
    phrases = [singing[int(index)][:sample_count] for index in rng.integers(len(singing), size=3)]
    voice = change_speed(np.concatenate(phrases), rng.uniform(0.9, 1.45))
    voice = np.tanh(
        np.resize(voice, sample_count) / (voice.std() + 1e-9) * sample_log_uniform(0.1, 2, rng)
    )
    accompaniment = sample_looped_segment(music[int(rng.integers(len(music)))], sample_count, rng)
    voice_gain = 10 ** (rng.uniform(-4, 10) / 20) / (voice.std() + 1e-9)
    return (voice * voice_gain + accompaniment / (accompaniment.std() + 1e-9)).astype(np.float32)


def _sample_smooth_noise(time_s: np.ndarray, rate_hz: float, rng: Rng) -> np.ndarray:
    knots = rng.standard_normal(int(time_s[-1] * rate_hz) + 2)
    return np.interp(time_s * rate_hz, np.arange(len(knots)), knots)
