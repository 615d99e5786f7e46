"""Conversion of a device's PCM bytes to 16 kHz mono."""

import math
from typing import NamedTuple

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.mono import MonoResampler
from shoutwatch.config import MicrophoneSettings

# By ALSA format name: bytes per sample, the decoded numpy dtype, and full scale in that dtype.
SAMPLE_FORMATS = {
    "S16_LE": (2, "<i2", 2**15),
    "S24_LE": (4, "<i4", 2**31),
    "S24_3LE": (3, "<i4", 2**31),
    "S32_LE": (4, "<i4", 2**31),
    "FLOAT_LE": (4, "<f4", 1),
}
MIN_LEVEL_DBFS = -140.0
MIN_DC_OFFSET = 1e-3
DC_UPDATE_INTERVAL_BLOCKS = 8
DC_UPDATE_RATE = 0.25


class PcmFormat(NamedTuple):
    rate_hz: int
    channels: int
    format: str

    @property
    def frame_bytes(self) -> int:
        return self.channels * SAMPLE_FORMATS[self.format][0]

    def __str__(self) -> str:
        return f"{self.rate_hz} Hz, {self.channels} ch, {self.format}"


class AudioBlock(NamedTuple):
    samples: np.ndarray  # 16 kHz mono, after DC removal and gain
    flat: bool  # all of the device's frames were equal
    raw: np.ndarray  # [frames, selected channels], before any conversion
    full_scale: int  # of `raw`

    @staticmethod
    def concatenate(blocks: "list[AudioBlock]") -> "AudioBlock":
        """Join consecutive `blocks` of one format."""
        samples, flat, raw, full_scale = zip(*blocks, strict=True)
        return AudioBlock(np.concatenate(samples), all(flat), np.concatenate(raw), full_scale[0])

    @property
    def duration_s(self) -> float:
        return len(self.samples) / RATE_HZ

    @property
    def level_dbfs(self) -> float:
        """The RMS level after removing the mean. A full-scale square wave is 0 dBFS."""
        samples = self.samples
        sample_count = max(len(samples), 1)
        power = float(samples @ samples) / sample_count - (float(samples.sum()) / sample_count) ** 2
        return MIN_LEVEL_DBFS if self.flat else to_level_dbfs(power)

    @property
    def clipped_fraction(self) -> float:
        """The fraction of samples at full scale, in the device or after the gain."""
        device_fraction = np.mean(np.abs(self.raw / self.full_scale) >= 0.999)
        amplified_fraction = np.sum(np.abs(self.samples) >= 1) / max(len(self.samples), 1)
        return float(max(device_fraction, amplified_fraction))


def to_level_dbfs(power: float) -> float:
    """Convert a mean square to dBFS, at least MIN_LEVEL_DBFS."""
    return max(10 * math.log10(power), MIN_LEVEL_DBFS) if power > 0 else MIN_LEVEL_DBFS


class PcmConverter:
    """Converts one continuous segment of capture.

    The CPU's caches are cold at each call, so its cost is proportional to the numpy call count.
    """

    def __init__(self, pcm_format: PcmFormat, settings: MicrophoneSettings) -> None:
        self._pcm_format = pcm_format
        self._channel = settings.channel
        _, self._dtype, self._full_scale = SAMPLE_FORMATS[pcm_format.format]
        self._scale = np.float32(10 ** (settings.gain_db / 20) / self._full_scale)
        self._resampler = MonoResampler(pcm_format.rate_hz)
        self._dc_offsets: dict[int, float] = {}  # by channel, once an offset has been detected
        self._block_count = 0

    def convert(self, data: bytes) -> AudioBlock:
        """Convert `data`, which holds one or more whole interleaved frames."""
        raw = self._decode(data).reshape(-1, self._pcm_format.channels)
        if self._channel:
            raw = raw[:, self._channel - 1 : self._channel]
            data = raw.tobytes()
        flat = data.startswith(memoryview(data)[len(data) // len(raw) :])
        frames = np.multiply(raw, self._scale, dtype=np.float32)
        if self._block_count % DC_UPDATE_INTERVAL_BLOCKS == 0:
            self._update_dc_offsets(frames)
        self._block_count = 0 if flat else self._block_count + 1
        for channel, offset in self._dc_offsets.items():
            frames[:, channel] -= offset
        return AudioBlock(self._resampler.convert(frames), flat, raw, self._full_scale)

    def _decode(self, data: bytes) -> np.ndarray:
        if self._pcm_format.format == "S24_3LE":
            # Read 4 bytes per sample, and mask the low byte, which belongs to the previous one.
            return np.ndarray(len(data) // 3, "<i4", b"\0" + data, strides=3) & -256
        values = np.frombuffer(data, self._dtype)
        if self._pcm_format.format == "FLOAT_LE":
            return np.nan_to_num(values).clip(-1, 1)
        return values << 8 if self._pcm_format.format == "S24_LE" else values  # top byte: undefined

    def _update_dc_offsets(self, frames: np.ndarray) -> None:
        """Track DC offsets: an I2S microphone's would exceed full scale after the gain."""
        for channel, column in enumerate(frames.T):
            current_offset = self._dc_offsets.get(channel, 0.0)
            residual = column - current_offset
            mean = float(residual.sum()) / len(residual)
            power = float(residual @ residual) / len(residual)
            # A mean that holds most of the power is an offset, and not a low-frequency sound.
            if abs(mean) > MIN_DC_OFFSET and mean**2 > power / 2:
                self._dc_offsets[channel] = current_offset + mean
            elif channel in self._dc_offsets:
                self._dc_offsets[channel] += DC_UPDATE_RATE * mean
