"""Detects loops, noise, hum and LSB-only signals in a few seconds of audio."""

from typing import NamedTuple

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.sources.pcm import AudioBlock

CAUSE_BY_STATE = {
    "looping": "it repeats the same buffer",
    "noise": "it gives steady noise near full scale",
    "silent": "only its least significant bit changes",
    "hum": "it gives mains hum and nothing else",
}
# The longest loop as a fraction of the window: 3 s of 5 s, which exceeds ALSA's whole buffer.
MAX_LOOP_FRACTION = 0.6
LOOP_SEARCH_FRAMES = 256
MIN_NOISE_DBFS = -9.0  # no shout can rise over steady sound at this level
MIN_WHITE_NOISE_DBFS = -16.0  # Gaussian noise whose peaks just reach full scale has -13
MAX_STEADY_RANGE_DB = 3.0
MIN_LSB_FRACTION = 0.99  # of samples on three values; 16-bit room noise at -92 dBFS has 93%
MIN_HUM_RATIO_DB = 25.0  # of the mains harmonics over all else
MAINS_HZ = np.add.outer([50, 60], np.linspace(-0.5, 0.5, 21)).ravel()
MAX_HUM_PEAK_HZ = 400  # a higher tone is an alarm
SOUND_MARGIN_DB = 6.0


class SignalAnomaly(NamedTuple):
    state: str
    floor_db: float = 0.0  # the level without the hum, which falls if a humming microphone fails


def detect_anomaly(blocks: list[AudioBlock]) -> SignalAnomaly | None:
    """Return the anomaly in `blocks` (at least 1 s), or None.

    Hum and silence are decided by a majority of 1 s segments, so that a click does not hide them.
    """
    raw = np.concatenate([block.raw for block in blocks])
    full_scale = blocks[0].full_scale
    segments = _split_into_frames(np.concatenate([block.samples for block in blocks]), RATE_HZ)
    # About 2000 frames of each second, counted in 16-bit steps if the device gives floats.
    decimated = raw[:: len(raw) // (2000 * len(segments)) | 1]
    if full_scale == 1:
        decimated = np.rint(decimated * 2**15)
        full_scale = 2**15
    raw_segments = np.array_split(decimated, len(segments))
    if _is_noise(raw_segments, full_scale, segments[0]):
        return SignalAnomaly("noise")
    silent_count = sum(all(map(_has_three_values, segment.T)) for segment in raw_segments)
    if 2 * silent_count > len(raw_segments):
        return SignalAnomaly("silent")
    if (floor_db := _measure_floor_under_hum(segments)) is not None:
        return SignalAnomaly("hum", floor_db)
    return SignalAnomaly("looping") if _is_looping(raw) else None


def has_sound(blocks: list[AudioBlock]) -> bool:
    """Return whether 0.3 s of `blocks` is SOUND_MARGIN_DB above the lower quartile level."""
    frames = _split_into_frames(np.concatenate([block.samples for block in blocks]), RATE_HZ // 10)
    levels_db = _to_db(frames.var(axis=1))
    is_loud = levels_db > np.sort(levels_db)[len(levels_db) // 4] + SOUND_MARGIN_DB
    return bool(np.any(is_loud[:-2] & is_loud[1:-1] & is_loud[2:]))


def _is_noise(raw_segments: list[np.ndarray], full_scale: int, segment: np.ndarray) -> bool:
    levels_db = _to_db(
        np.array([(raw_segment / full_scale).var(axis=0).max() for raw_segment in raw_segments])
    )
    if levels_db.min() < MIN_WHITE_NOISE_DBFS or np.ptp(levels_db) > MAX_STEADY_RANGE_DB:
        return False
    power = _compute_power_spectrum(segment)[:3400]  # a telephone's band, which every source has
    return bool(levels_db.min() > MIN_NOISE_DBFS or _compute_median(power) > power.mean() / 2)


def _has_three_values(values: np.ndarray) -> bool:
    sorted_values = np.sort(values)
    counts = np.diff(np.flatnonzero(np.r_[True, sorted_values[1:] != sorted_values[:-1], True]))
    return bool(np.sort(counts)[-3:].sum() >= MIN_LSB_FRACTION * len(values))


def _measure_floor_under_hum(segments: np.ndarray) -> float | None:
    floors_db = []
    for index, segment in enumerate(segments):
        power = _compute_power_spectrum(segment)
        power[:3] = 0  # a DC offset
        total_power = power.sum()
        residual_power = np.inf
        peak_hz = power.argmax()
        is_harmonic = np.abs((peak_hz + 2) % MAINS_HZ - 2) <= 1
        for mains_hz in MAINS_HZ[is_harmonic & (peak_hz < MAX_HUM_PEAK_HZ)]:
            harmonics = np.rint(np.arange(mains_hz, len(power) - 5, mains_hz)).astype(int)
            hum_power = power[harmonics[:, None] + np.arange(-3, 4)].sum()
            residual_power = min(residual_power, total_power - hum_power)
        if total_power > 0 and _to_db(residual_power) < _to_db(total_power) - MIN_HUM_RATIO_DB:
            floors_db.append(_to_db(residual_power))
        if 2 * (index + 1 - len(floors_db)) > len(segments):
            return None
    return float(_compute_median(np.array(floors_db)))


def _is_looping(raw: np.ndarray) -> bool:
    """Return whether `raw` repeats exactly. Real audio never does, because of self-noise."""
    data = raw.tobytes()
    frame_bytes = raw[0].nbytes
    first_change_index = int((raw[:, 0] != raw[0, 0]).argmax())  # silence would match anywhere
    start = first_change_index * frame_bytes
    max_lag_bytes = round(MAX_LOOP_FRACTION * len(raw)) * frame_bytes
    pattern = data[start : start + LOOP_SEARCH_FRAMES * frame_bytes]
    lag_bytes = data.find(pattern, start + 1, start + max_lag_bytes + len(pattern)) - start
    return lag_bytes > 0 and data.startswith(memoryview(data)[lag_bytes:])


def _compute_power_spectrum(segment: np.ndarray) -> np.ndarray:
    """Return the power spectrum of a 1 s `segment`, in bins of 1 Hz."""
    return np.abs(np.fft.rfft((segment - segment.mean()) * np.hanning(len(segment)))) ** 2


def _split_into_frames(samples: np.ndarray, frame_length: int) -> np.ndarray:
    return samples[: len(samples) // frame_length * frame_length].reshape(-1, frame_length)


def _compute_median(values: np.ndarray) -> float:
    return np.sort(values)[len(values) // 2]  # np.median would import numpy.ma


def _to_db(power: np.ndarray | float) -> np.ndarray:
    return 10 * np.log10(np.maximum(power, 1e-20))
