"""Synthetic audio for calibrating and verifying graphs, so that export needs no recordings."""

from functools import cache

import numpy as np

from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch_tools.graph.builder import FULL_SCALE

SCENE_SAMPLES = 2**17  # 8 s
SCENE_COUNT = 24


def _quantize_to_pcm(segments: list[np.ndarray]) -> np.ndarray:
    steps = np.round(np.concatenate(segments) * FULL_SCALE).clip(-FULL_SCALE, FULL_SCALE - 1)
    audio = (steps / FULL_SCALE).astype(np.float32)
    audio.flags.writeable = False  # it is cached
    return audio


@cache
def generate_calibration_audio() -> np.ndarray:
    """Return voices, tones, clicks and noise up to clipping, over silence and over room noise."""
    time_s = np.arange(RATE_HZ) / RATE_HZ
    sweep = np.sin(2 * np.pi * 3950 * time_s**2)
    noise = np.random.default_rng(1).uniform(-1, 1, RATE_HZ // 2)
    clicks = (np.arange(RATE_HZ // 2) % 1700 == 0).astype(float)
    hum = np.sign(np.sin(2 * np.pi * 100 * time_s[: RATE_HZ // 2]))
    voices = [
        synthesis.synthesize_scream(seed=1),
        synthesis.synthesize_shout(seed=1),
        synthesis.synthesize_speech(seed=1),
    ]
    sounds = [
        *voices,
        20 * voices[0],
        synthesis.synthesize_beeps()[:RATE_HZ],
        sweep,
        noise,
        clicks,
        hum,
    ]
    dry = np.concatenate([np.pad(sound, (RATE_HZ // 2, 0)) for sound in sounds])
    room_noise = synthesis.synthesize_room_noise(len(dry) / RATE_HZ + 1, seed=1)[: len(dry)]
    return _quantize_to_pcm([dry, dry / 4 + room_noise])


@cache
def generate_typical_audio() -> np.ndarray:
    """Return the calibration audio and random scenes, to activate every channel of a network."""
    rng = np.random.default_rng(0)
    scenes = [_quantize_to_pcm([_generate_random_scene(rng)]) for _ in range(SCENE_COUNT)]
    return np.concatenate([generate_calibration_audio(), *scenes])


def _generate_random_scene(rng: np.random.Generator) -> np.ndarray:
    """Return reverberant random sounds and pauses, at 0 to 50 dB above a background."""
    dry = np.zeros(SCENE_SAMPLES)
    start = 0
    while start < SCENE_SAMPLES - 2 * RATE_HZ:
        sample_count = 1024 * int(rng.integers(2, 28))
        sound = _generate_random_sound(rng, sample_count)
        dry[start : start + sample_count] = sound * 10 ** rng.uniform(-1, 0)
        start += sample_count + int(rng.exponential(0.2) * RATE_HZ)
    decay = np.exp(-np.linspace(0, rng.uniform(8, 60), RATE_HZ))
    impulse_response = np.append(1, rng.normal(0, rng.uniform(0, 0.1), RATE_HZ) * decay)
    wet = np.fft.irfft(np.fft.rfft(dry) * np.fft.rfft(impulse_response, len(dry)))
    noise = _apply_random_filter(rng, rng.standard_normal(len(dry)), 0.5)
    background = noise * 10 ** rng.uniform(-2.5, 0)
    return (wet / wet.std() + background) * 10 ** rng.uniform(-2.3, -0.5)


def _generate_random_sound(rng: np.random.Generator, sample_count: int) -> np.ndarray:
    """Return noise with a random envelope, usually with the harmonics of a varying pitch."""

    def sample_modulation(max_log_std: float, knot_count: int) -> np.ndarray:
        knots = rng.normal(0, rng.uniform(0, max_log_std), knot_count)
        positions = np.linspace(0, knot_count - 1, sample_count)
        return np.exp(np.interp(positions, np.arange(knot_count), knots))

    base_pitch_hz = 90 * 20 ** rng.random()
    contour = sample_modulation(0.2, 5)
    jitter = sample_modulation(0.02, sample_count // 80)
    pitch_hz = base_pitch_hz * contour * jitter
    half_phase = np.pi * np.cumsum(pitch_hz) / RATE_HZ
    harmonic_count = max(int(RATE_HZ / 2 / pitch_hz.max()), 1)
    pulses = np.sin((2 * harmonic_count + 1) * half_phase) / np.sin(half_phase) - 1
    source = pulses / pulses.std() * (rng.random() < 0.75)
    source += rng.normal(0, 10 ** rng.uniform(-2, 0), sample_count)
    envelope = sample_modulation(1.5, 2 + int(rng.integers(sample_count // 1000)))
    envelope *= np.hanning(sample_count) ** rng.uniform(0, 0.5)
    sound = _apply_random_filter(rng, source, 1.2) * envelope
    return sound / sound.std()


def _apply_random_filter(
    rng: np.random.Generator, audio: np.ndarray, gain_log_std: float
) -> np.ndarray:
    """Apply a random filter whose gain falls with frequency, and normalize to unit variance."""
    spectrum = np.fft.rfft(audio)
    mel = np.log1p(np.linspace(0, RATE_HZ / 2 / 700, len(spectrum)))
    knots = np.linspace(0, mel[-1], rng.integers(4, 24))
    gains = rng.normal(0, gain_log_std, len(knots)) - rng.uniform(0, 2) * knots
    filtered = np.fft.irfft(spectrum * np.exp(np.interp(mel, knots, gains)), len(audio))
    return filtered / filtered.std()


@cache
def generate_verification_audio() -> np.ndarray:
    """Return the demo scene at full level and 24 dB lower, then silence, then a clipped excerpt.

    The calibration audio contains none of it.
    """
    demo, _ = synthesis.synthesize_demo_scene()
    return _quantize_to_pcm(
        [demo, demo / 16, np.zeros(RATE_HZ), 30 * demo[5 * RATE_HZ : 9 * RATE_HZ]]
    )
