"""Conversion of PyAV's decoded frames to float32 samples."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np
from av import AudioFrame

from shoutwatch.audio.mono import MonoResampler, to_float32


class FrameConverter:
    """Converts frames to 16 kHz mono. Format, rate and channels may change between frames."""

    def __init__(self) -> None:
        self._rate_hz = 0
        self._resampler: MonoResampler | None = None

    def convert(self, frames: Iterable[AudioFrame]) -> np.ndarray:
        """Return float32 `[samples]`. The resampler holds back up to 40 ms for the next call."""
        chunks = []
        for (rate_hz, _, channel_count), frame_group in groupby(frames, get_frame_format):
            if self._resampler and rate_hz != self._rate_hz:
                chunks.append(self.flush())
            if not self._resampler:
                self._rate_hz = rate_hz
                self._resampler = MonoResampler(rate_hz)
            samples = to_float_samples(list(frame_group), channel_count)
            chunks.append(self._resampler.convert(samples))
        return chunks[0] if len(chunks) == 1 else np.concatenate([np.zeros(0, np.float32), *chunks])

    def flush(self) -> np.ndarray:
        """Return the samples that the resampler holds, and start a new segment."""
        resampler = self._resampler
        self._resampler = None
        empty_frames = np.zeros((0, 1), np.float32)
        return resampler.convert(empty_frames, is_last=True) if resampler else empty_frames[:, 0]


def get_frame_format(frame: AudioFrame) -> tuple[int, str, int]:
    """Return the sample rate, sample format and channel count of `frame`."""
    return frame.sample_rate, frame.format.name, frame.layout.nb_channels


def to_float_samples(frames: list[AudioFrame], channel_count: int) -> np.ndarray:
    """Concatenate `frames` of one format into float32 `[samples, channels]`."""
    values = np.concatenate([frame.to_ndarray() for frame in frames], axis=1)
    return to_float32(values.T if frames[0].format.is_planar else values.reshape(-1, channel_count))
