"""Synthetic voices from a source-filter model, and room noise. No recording is used."""

import numpy as np

from shoutwatch.audio import RATE_HZ

# Formant centres in Hz of vowels like "ah", "eh" and "oh", with the jaw wide open.
VOWEL_FORMANTS_HZ = ((850, 1350, 2750, 3700), (700, 1850, 2650, 3700), (650, 1050, 2700, 3500))
BANDWIDTHS_HZ = (130, 160, 220, 300)


def synthesize_room_noise(duration_s: float, seed: int = 0) -> np.ndarray:
    """Return `duration_s` of pink noise at -56 dBFS."""
    spectrum = np.fft.rfft(np.random.default_rng(seed).standard_normal(round(duration_s * RATE_HZ)))
    pink_noise = np.fft.irfft(spectrum / np.sqrt(np.linspace(40, 8000, len(spectrum))))
    return _scale_to_level(pink_noise, -56)


def synthesize_scream(duration_s: float = 1.4, seed: int = 0) -> np.ndarray:
    """Return one high, rough, sustained vowel at -18 dBFS."""
    rng = np.random.default_rng(seed)
    pitch_hz = _interpolate_contour(duration_s, [491, 1339, 1277, 1344, 1268, 1419, 644])
    formants_hz = (1499, 1508, 4184, 4199)
    vowel = _synthesize_vowel(pitch_hz, formants_hz, tilt=2.21, jitter=0.018, rng=rng)
    return _scale_to_level(vowel, -18)


def synthesize_shout(seed: int = 0) -> np.ndarray:
    """Return pressed, open syllables at the pitch of a shouting voice, at -18 dBFS."""
    durations_s = (0.1, 0.08, 0.14, 0.23, 0.15, 0.09, 0.21)
    return _scale_to_level(_synthesize_syllables(438, durations_s, tilt=0.0, seed=seed), -18)


def synthesize_speech(seed: int = 0) -> np.ndarray:
    """Return relaxed syllables at the shout's -18 dBFS: level alone must not raise an alert."""
    durations_s = (0.16, 0.12, 0.2, 0.14, 0.18, 0.12, 0.25)
    return _scale_to_level(_synthesize_syllables(115, durations_s, tilt=1.6, seed=seed), -18)


def synthesize_beeps() -> np.ndarray:
    """Return three beeps of a smoke alarm, at -18 dBFS."""
    time_s = np.arange(3 * RATE_HZ) / RATE_HZ
    return _scale_to_level(np.sin(2 * np.pi * 3100 * time_s) * (time_s % 1 < 0.5), -18)


def synthesize_demo_scene() -> tuple[np.ndarray, list[tuple[float, str]]]:
    """Return 21 s of audio, and the start time in seconds and name of each sound in it."""
    schedule = [(2.0, "talk", synthesize_speech()), (6.0, "shout", synthesize_shout())]
    schedule += [(11.0, "smoke alarm", synthesize_beeps()), (16.0, "scream", synthesize_scream())]
    audio = synthesize_room_noise(21)
    for start_s, _, sound in schedule:
        audio[round(start_s * RATE_HZ) :][: len(sound)] += sound
    return audio, [(start_s, name) for start_s, name, _ in schedule]


def _synthesize_syllables(
    pitch_hz: float, durations_s: tuple[float, ...], tilt: float, seed: int
) -> np.ndarray:
    """Return a fricative and a vowel for each of `durations_s`. `tilt` is as for a vowel."""
    rng = np.random.default_rng(seed)
    segments = []
    for index, duration_s in enumerate(durations_s):
        is_last = index == len(durations_s) - 1
        contour = pitch_hz * _interpolate_contour(
            duration_s, [0.85, 1.05, 1.1, 1.05, 0.65 if is_last else 0.9]
        )
        fricative = np.diff(rng.standard_normal(round(0.05 * RATE_HZ)))
        vowel = _synthesize_vowel(
            contour, VOWEL_FORMANTS_HZ[index % len(VOWEL_FORMANTS_HZ)], tilt, 0.012, rng
        )
        segments += [0.04 * fricative * np.hanning(len(fricative)), vowel / vowel.std()]
    return np.concatenate(segments)


def _synthesize_vowel(
    pitch_hz: np.ndarray,
    formants_hz: tuple[int, ...],
    tilt: float,
    jitter: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Filter harmonics with amplitudes k ** -tilt, plus breath noise, through `formants_hz`."""
    sample_count = len(pitch_hz)
    jitter_contour = _interpolate_contour(
        sample_count / RATE_HZ, rng.standard_normal(sample_count // 80)
    )
    phase = 2 * np.pi * np.cumsum(pitch_hz * (1 + jitter * jitter_contour)) / RATE_HZ
    harmonics = range(1, int(RATE_HZ / 2 / pitch_hz.max()))
    source = sum(
        (np.sin(k * phase) / k**tilt for k in harmonics), rng.normal(0, 3 * jitter, sample_count)
    )
    frequencies_hz = np.fft.rfftfreq(sample_count, 1 / RATE_HZ)
    tract_response = sum(
        1 / (1 + 1j * (frequencies_hz - center_hz) / bandwidth_hz) / formant_number
        for formant_number, (center_hz, bandwidth_hz) in enumerate(
            zip(formants_hz, BANDWIDTHS_HZ, strict=True), 1
        )
    )
    fade = np.hanning(sample_count) ** 0.35
    return np.fft.irfft(np.fft.rfft(source) * tract_response, sample_count) * fade


def _interpolate_contour(duration_s: float, points: list[float] | np.ndarray) -> np.ndarray:
    """Return `duration_s` of samples that pass linearly through the evenly spaced `points`."""
    positions = np.linspace(0, len(points) - 1, round(duration_s * RATE_HZ))
    return np.interp(positions, np.arange(len(points)), points)


def _scale_to_level(audio: np.ndarray, level_dbfs: float) -> np.ndarray:
    return (audio * 10 ** (level_dbfs / 20) / audio.std()).astype(np.float32)
