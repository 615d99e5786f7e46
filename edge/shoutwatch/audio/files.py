"""Reads any recording as 16 kHz mono, with each sample at its true time."""

import math
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple

import av
import numpy as np

from shoutwatch.addresses import redact_urls
from shoutwatch.audio import MAX_BLOCK_VALUES, RATE_HZ
from shoutwatch.audio.containers import (
    MAX_TAG_BYTES,
    AudioTrack,
    get_packet_end_s,
    split_into_parts,
)
from shoutwatch.audio.decoding import FrameConverter
from shoutwatch.errors import ShoutwatchError

STDIN = Path("-")
MAX_JITTER_S = 0.2  # timestamps may deviate this much without any audio being lost
CLOCK_RESET_S = 2.0  # a longer backward jump is a clock reset, as in joined transport streams
MAX_GAP_S = 3600.0  # a longer forward jump is a clock reset too
_MAX_FRAME_BYTES = 4096  # of MP3 or AC-3; their parsers prepend damaged bytes to the next frame


class _Gap(NamedTuple):
    start_s: float
    duration_s: float


def read_blocks(path: Path) -> Iterator[np.ndarray]:
    """Yield the file `path`, or stdin for `-`, as float32 `[samples]` blocks of bounded size.

    Damaged audio is replaced by silence of the same duration. If anything could not be read,
    ShoutwatchError is raised after the last block.
    """
    faults: list[str] = []
    gaps: list[_Gap] = []
    sample_count = 0
    for track in _iter_tracks(path, faults):
        decoder = _TrackDecoder(track, sample_count / RATE_HZ, gaps)
        for block in _convert_to_blocks(decoder.iter_frames()):
            sample_count += len(block)
            yield block
    if gaps:
        later_gaps = f" and at {len(gaps) - 1} later times" if gaps[1:] else ""
        lost_s = sum(gap.duration_s for gap in gaps)
        faults.insert(
            0, f"damaged at {gaps[0].start_s:.1f} s{later_gaps}, with {lost_s:.1f} s lost"
        )
    if faults:
        raise ShoutwatchError(f"{path}: {'; '.join(dict.fromkeys(faults))}")


def read_audio(path: Path) -> np.ndarray:
    """Return all of the file `path` as float32 `[samples]`. Raises as `read_blocks` does."""
    return np.concatenate([np.zeros(0, np.float32), *read_blocks(path)])


def estimate_duration_s(path: Path, limit_s: float = math.inf) -> float:
    """Estimate the duration of `path` without decoding it, stopping once `limit_s` is reached."""
    faults: list[str] = []
    total_s = 0.0
    for track in _iter_tracks(path, faults):
        packet_end_s = track.origin_s
        for packet in track.iter_packets():
            previous_end_s = packet_end_s
            packet_end_s = get_packet_end_s(packet)
            if -CLOCK_RESET_S < packet_end_s - previous_end_s < MAX_GAP_S:
                total_s += packet_end_s - previous_end_s
            if total_s >= limit_s:
                return total_s
    if faults and not total_s:
        raise ShoutwatchError(f"{path}: {faults[0]}")
    return total_s


def _iter_tracks(path: Path, faults: list[str]) -> Iterator[AudioTrack]:
    """Yield one track for each recording concatenated into `path`, and add to `faults`."""
    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(open(os.dup(0) if path == STDIN else path, "rb"))  # noqa: PTH123
            mode = os.fstat(file.fileno()).st_mode
            if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):  # an MP4's index is at its end
                import shutil
                import tempfile

                pipe = file
                file = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.flush()
            elif not stat.S_ISREG(mode):
                raise ShoutwatchError(f"{path}: neither a file nor a pipe")
            if not (size := os.fstat(file.fileno()).st_size):
                raise ShoutwatchError(f"{path}: the file is empty")
            for part in split_into_parts(file.fileno()):
                try:
                    with AudioTrack(part) as track:
                        yield track
                        faults += track.faults
                except ShoutwatchError as error:
                    if part.size == size:
                        faults.append(str(error))
                    elif part.read(0, 3) != b"ID3":  # a tag need not have audio after it
                        faults.append(f"the part joined on at byte {part.start}: {error}")
    except OSError as error:
        if (redacted_url := redact_urls(str(path))) != str(path):
            advice = "give a file, or for a camera use `shoutwatch run --source URL`"
            raise ShoutwatchError(f"{redacted_url}: {error.strerror}; {advice}") from None
        raise ShoutwatchError(f"{path}: {error.strerror}") from error


class _TrackDecoder:
    """Decodes `track`, which starts at `start_s` in its file, and appends lost audio to `gaps`."""

    def __init__(self, track: AudioTrack, start_s: float, gaps: list[_Gap]) -> None:
        self._track = track
        self._gaps = gaps
        self._time_s = start_s
        self._offset_s = start_s  # from the track's time axis to the file's
        self._lag_s = 0.0  # how far the last timestamp was ahead of the samples
        self._failed_packet_count = 0  # since the last decoded packet
        self._lost_bytes = self._decoded_bytes = 0
        self._decoded_s = 0.0

    def iter_frames(self) -> Iterator[av.AudioFrame | float]:
        """Yield the frames, and between them the duration in seconds of any gap."""
        decoder = self._track.stream.codec_context
        previous_end_offset = None
        for packet in self._track.iter_packets():
            if not self._track.has_timestamps:
                if previous_end_offset and packet.pos:
                    self._lost_bytes += max(packet.pos - previous_end_offset, 0)
                previous_end_offset = (packet.pos or 0) + packet.size
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                self._failed_packet_count += 1
                self._lost_bytes += packet.size
                continue
            if frames:
                if self._track.has_timestamps:
                    gap_s = self._measure_gap_from_timestamp(frames[0])
                else:
                    gap_s = self._estimate_gap_from_size(packet)
                if gap_s:
                    yield gap_s
                duration_s = sum([frame.samples for frame in frames]) / frames[0].sample_rate
                self._time_s += gap_s + duration_s
                self._decoded_s += duration_s
                self._failed_packet_count = self._lost_bytes = 0
                yield from frames
        # One bad packet at the end is a recorder that stopped in mid-frame.
        if self._failed_packet_count > 1 or (
            not self._track.has_timestamps and self._lost_bytes > MAX_TAG_BYTES
        ):
            self._track.faults.append(f"damaged from {self._time_s:.1f} s to its end")
        with suppress(av.FFmpegError):
            yield from decoder.decode(None)

    def _measure_gap_from_timestamp(self, frame: av.AudioFrame) -> float:
        """Return the seconds of silence that put `frame` at its timestamp, and record any loss."""
        timestamp_s = None if frame.pts is None else (frame.time or 0) - self._track.origin_s
        lag_s = self._lag_s if timestamp_s is None else timestamp_s + self._offset_s - self._time_s
        step_s = lag_s - self._lag_s
        gap_s = 0.0
        if not -CLOCK_RESET_S < step_s < MAX_GAP_S:
            self._offset_s -= lag_s
            lag_s = 0.0
        elif lag_s > MAX_JITTER_S or self._failed_packet_count:
            gap_s = max(lag_s, 0.0)
        # Audio that starts after the video, or whose clock runs slow, has lost nothing.
        if self._failed_packet_count > (not self._decoded_s) or (
            self._decoded_s and min(step_s, gap_s) > MAX_JITTER_S
        ):
            self._record_gap(gap_s)
        self._lag_s = lag_s - gap_s
        return gap_s

    def _estimate_gap_from_size(self, packet: av.Packet) -> float:
        """Without timestamps, assume that the lost bytes had the mean bit rate so far."""
        is_oversized = packet.size > _MAX_FRAME_BYTES
        lost_bytes = self._lost_bytes + packet.size * is_oversized
        gap_s = lost_bytes * self._decoded_s / self._decoded_bytes if self._decoded_bytes else 0.0
        self._decoded_bytes += packet.size * (not is_oversized)
        if gap_s:
            self._record_gap(gap_s)
        return gap_s

    def _record_gap(self, duration_s: float) -> None:
        self._gaps.append(_Gap(self._time_s, duration_s))


def _convert_to_blocks(frames: Iterator[av.AudioFrame | float]) -> Iterator[np.ndarray]:
    """Yield `frames` as 16 kHz mono blocks. A float among them is that many seconds of silence."""
    converter = FrameConverter()
    batch: list[av.AudioFrame] = []
    remaining_capacity = 0
    for frame in frames:
        if isinstance(frame, float):
            yield np.concatenate([converter.convert(batch), converter.flush()])
            batch = []
            for remaining_samples in range(round(frame * RATE_HZ), 0, -MAX_BLOCK_VALUES):
                yield np.zeros(min(remaining_samples, MAX_BLOCK_VALUES), np.float32)
            continue
        if not batch:
            remaining_capacity = MAX_BLOCK_VALUES // frame.layout.nb_channels
        batch.append(frame)
        if (remaining_capacity := remaining_capacity - frame.samples) <= 0:
            yield converter.convert(batch)
            batch = []
    yield np.concatenate([converter.convert(batch), converter.flush()])
