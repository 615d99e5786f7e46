"""Conversion of any sample rate and channel count to 16 kHz mono."""

from collections.abc import Iterator

import numpy as np

from shoutwatch.audio import MAX_BLOCK_VALUES, MIN_RATE_HZ, RATE_HZ
from shoutwatch.errors import UsageError

# A channel whose correlation with the loudest is below this has inverted polarity. A voice 3 dB
# below each microphone's self-noise still reaches this value.
INVERTED_CORRELATION = -0.3
# Polarity is estimated per segment. In longer segments, noise would outweigh a short scream.
POLARITY_SEGMENT_S = 0.25
MAX_CHANNELS = 64
MAX_FLOAT = 32_768.0  # 16-bit values saved unscaled; much more would overflow in the graph


def to_float32(values: np.ndarray) -> np.ndarray:
    """Return integer or float `values` as a new float32 array with full scale at 1."""
    if values.dtype.kind == "f":
        clipped = values.clip(-MAX_FLOAT, MAX_FLOAT).astype(np.float32, copy=False)
        clipped[np.isnan(clipped)] = 0  # a NaN would persist in the graph's state
        return clipped
    scaled = np.multiply(values, 2.0 ** (1 - 8 * values.itemsize), dtype=np.float32)
    return scaled - 1 if values.dtype.kind == "u" else scaled


def mix_to_mono(frames: np.ndarray) -> np.ndarray:
    """Average `[frames, channels]`, inverting the channels that would cancel the loudest."""
    channel_count = frames.shape[1]
    offsets = np.ones(len(frames), np.float32) @ frames / len(frames)
    centered = np.ascontiguousarray(frames.T) - offsets[:, None]
    rms = np.sqrt(np.einsum("ij,ij->i", centered, centered))
    loudest_channel = rms.argmax()
    covariances = centered @ centered[loudest_channel]
    is_inverted = covariances < INVERTED_CORRELATION * rms * rms[loudest_channel]
    signs = np.where(is_inverted, -1, 1)
    # The first channel sets the polarity, or it would flip whenever another became the loudest.
    # A DC offset is never inverted, because the step would click.
    return (signs * signs[0] / channel_count).astype(np.float32) @ centered + offsets.mean()


class MonoResampler:
    """Converts one continuous recording at `rate_hz` to 16 kHz mono, block by block."""

    def __init__(self, rate_hz: int) -> None:
        self._segment_frames = POLARITY_SEGMENT_S * rate_hz
        self._resampler = None
        if rate_hz != RATE_HZ:
            import soxr  # a 16 kHz sensor starts sooner without it

            self._resampler = soxr.ResampleStream(rate_hz, RATE_HZ, 1)

    def convert(self, frames: np.ndarray, is_last: bool = False) -> np.ndarray:
        """Convert float32 `[frames, channels]` to `[samples]`. `is_last` flushes the resampler."""
        mono = frames[:, 0]
        if frames.shape[1] > 1 and len(frames):
            segments = np.array_split(frames, round(len(frames) / self._segment_frames) or 1)
            mono = np.concatenate([mix_to_mono(segment) for segment in segments])
        return self._resampler.resample_chunk(mono, is_last) if self._resampler else mono


def iter_array_blocks(samples: np.ndarray, rate_hz: int) -> Iterator[np.ndarray]:
    """Yield `samples`, `[samples]` or `[samples, channels]`, as blocks of 16 kHz mono.

    Raises UsageError for an unsupported shape, dtype or `rate_hz`.
    """
    frames = np.asarray(samples)
    frames = frames[:, None] if frames.ndim == 1 else frames
    if frames.ndim != 2 or not 0 < frames.shape[1] <= MAX_CHANNELS:
        raise UsageError(f"give [samples] or [samples, channels], not {list(frames.shape)}")
    if frames.dtype.kind != "f" and frames.dtype.name not in ("uint8", "int16", "int32"):
        raise UsageError(f"give floats, uint8, int16 or int32; {frames.dtype} has no full scale")
    if rate_hz < MIN_RATE_HZ:
        raise UsageError(f"sampled at {rate_hz} Hz; at least {MIN_RATE_HZ} is needed")
    resampler = MonoResampler(rate_hz)
    block_frames = MAX_BLOCK_VALUES // frames.shape[1]
    return (
        resampler.convert(
            to_float32(frames[start : start + block_frames]),
            is_last=start + block_frames >= len(frames),
        )
        for start in range(0, len(frames), block_frames)
    )
