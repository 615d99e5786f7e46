"""Reads the audio packets of a file through PyAV, and reports what it left unread."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import av
from av.container import InputContainer

from shoutwatch.audio import MIN_RATE_HZ
from shoutwatch.audio.boundaries import HEADER_BYTES, MAX_SIGNATURE_BYTES, BoundaryFinder
from shoutwatch.audio.ffmpeg_log import capture_ffmpeg_errors
from shoutwatch.errors import ShoutwatchError

MAX_TAG_BYTES = 16_384  # this much may follow the last packet without being audio
_SEARCH_BYTES = 1 << 20
_MAX_RETRIES = 200  # each skips 64 KB of damage

_FORMATS_WITHOUT_TIMESTAMPS = {"aac", "ac3", "amr", "eac3", "loas", "mp3"}
# The header holds the size of the samples, which a recorder writes last.
_FORMATS_WITH_SIZE_HEADER = {"aiff", "au", "caf", "w64", "wav"}
# Nothing large follows the last packet.
_FORMATS_WITHOUT_INDEX = {*_FORMATS_WITHOUT_TIMESTAMPS, "mpegts", "ogg"}
# How much earlier than declared the packets may end. Elsewhere 1 s, for a long last video frame.
_DURATION_TOLERANCES_S = {"flac": 0.01, "ogg": 0.25}


@dataclass(frozen=True)
class FilePart:
    """The byte range of one recording in an open file. Concatenated files have several."""

    descriptor: int
    start: int
    size: int

    def read(self, offset: int, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes from `offset` in this part."""
        byte_count = max(min(byte_count, self.size - offset), 0)
        return os.pread(self.descriptor, byte_count, self.start + offset)


def split_into_parts(descriptor: int) -> Iterator[FilePart]:
    """Yield each recording that was concatenated into the file open as `descriptor`."""
    remainder = FilePart(descriptor, 0, os.fstat(descriptor).st_size)
    while remainder.size:
        size = _find_part_size(remainder)
        yield FilePart(descriptor, remainder.start, size)
        remainder = FilePart(descriptor, remainder.start + size, remainder.size - size)


def _find_part_size(remainder: FilePart) -> int:
    """Return the size in bytes of the first recording in `remainder`."""
    finder = BoundaryFinder(remainder.read(0, HEADER_BYTES))
    for offset in range(0, remainder.size if finder.can_find_boundary else 0, _SEARCH_BYTES):
        data = remainder.read(offset, _SEARCH_BYTES + MAX_SIGNATURE_BYTES)
        if (index := finder.find_boundary(data, offset)) is not None:
            return offset + index
    return remainder.size


class AudioTrack(ExitStack):
    """A context manager for the first audio track of `part`.

    Its errors and `faults` are worded to follow the file's name.
    """

    def __init__(self, part: FilePart) -> None:
        super().__init__()
        self._part = part
        self._container = _open_container(part)
        self._format = self._container.format.name
        self.faults: list[str] = []
        if self._format == "aac":  # its parser hides how many bytes it skipped
            self._container.close()
            self._container = _open_container(part, fflags="+noparse")
        self.callback(self._container.close)
        self.has_timestamps = self._format not in _FORMATS_WITHOUT_TIMESTAMPS
        self.origin_s = (self._container.start_time or 0) / av.time_base
        # An Ogg excerpt starts late too, so only the checksum errors show that pages were lost.
        if self._format == "ogg" and 0 < self.origin_s < 60 and _has_checksum_error(part):
            self.faults.append(f"its first {self.origin_s:.1f} s are damaged")
            self.origin_s = 0.0

    def __enter__(self) -> Self:
        try:
            self.stream = _choose_stream(self._container)
        except ShoutwatchError:
            self.close()
            raise
        return self

    def iter_packets(self) -> Iterator[av.Packet]:
        """Yield the track's packets, continuing after damage. Adds to `faults` at the end."""
        last_packets: dict[int, av.Packet] = {}  # by stream index
        position = end_offset = max_packet_bytes = failure_count = 0
        while failure_count < _MAX_RETRIES:
            try:
                for packet in self._container.demux():
                    if not packet.size:
                        continue
                    failure_count = 0
                    last_packets[packet.stream_index] = packet
                    if packet.pos not in (None, position):  # an Ogg page's packets share one
                        position = end_offset = packet.pos or 0
                    end_offset += packet.size
                    max_packet_bytes = max(max_packet_bytes, packet.size)
                    if packet.stream_index == self.stream.index:
                        yield packet
                break
            except av.FFmpegError:
                failure_count += 1
        track_count = sum(track.index in last_packets for track in self._container.streams.audio)
        if track_count > (self.stream.index in last_packets):
            self.faults.append(f"only the first of its {max(track_count, 2)} sound tracks was read")
        end_s = max(map(get_packet_end_s, last_packets.values()), default=0.0)
        if self._format in _FORMATS_WITH_SIZE_HEADER:
            yield from self._read_past_declared_size(end_offset, end_s)
        elif fault := self._describe_early_end(end_offset, end_s, max_packet_bytes):
            self.faults.append(fault)
        elif failure_count >= _MAX_RETRIES:
            self.faults.append("its end could not be read")

    def _describe_early_end(
        self, end_offset: int, end_s: float, max_packet_bytes: int
    ) -> str | None:
        """Return a fault if the packets end at `end_offset` or `end_s` well before the file."""
        # An Ogg has no trailing tags, only page headers and a packet that spans two pages.
        tolerance_bytes = 600 + 2 * max_packet_bytes if self._format == "ogg" else MAX_TAG_BYTES
        unread_bytes = self._part.size - end_offset
        if self._format in _FORMATS_WITHOUT_INDEX and unread_bytes > tolerance_bytes:
            return _describe_unread_bytes(unread_bytes)
        declared_s = (self._container.duration or 0) / av.time_base
        tolerance_s = _DURATION_TOLERANCES_S.get(self._format, 1.0)
        if self.has_timestamps and 0 < end_s < declared_s - tolerance_s:
            return f"it breaks off at {end_s:.1f} s, of {declared_s:.1f} s"
        return None

    def _read_past_declared_size(self, end_offset: int, end_s: float) -> Iterator[av.Packet]:
        """After a power failure the declared size is too small, and samples follow, not tags."""
        unread_bytes = self._part.size - end_offset
        if not end_offset and unread_bytes <= MAX_TAG_BYTES:
            return
        if end_offset and _is_metadata(self._part.read(end_offset, 32), unread_bytes):
            return
        if self._format != "wav":  # only that demuxer can ignore the size
            self.faults.append(_describe_unread_bytes(unread_bytes))
            return
        container = self.enter_context(_open_container(self._part, ignore_length="1"))
        stream = container.streams[self.stream.index]
        try:
            container.seek(round(end_s / float(stream.time_base or 1)), stream=stream)
            yield from (packet for packet in container.demux(stream) if packet.size)
        except av.FFmpegError:
            self.faults.append("its end could not be read")


def get_packet_end_s(packet: av.Packet) -> float:
    """Return the time at which `packet` ends, in seconds on its container's time axis."""
    end = (packet.pts or packet.dts or 0) + (packet.duration or 0)
    return end * float(packet.time_base or 0)


def _open_container(part: FilePart, **options: str) -> InputContainer:
    """FFmpeg gets no file name, and no protocol with which a playlist could open a file or host."""
    end = part.start + part.size
    url = f"subfile,,start,{part.start},end,{end},,:fd:"
    protocols = "subfile,fd"
    if part.read(8, 4) == b"WAVE":
        # Large packets are faster, provided that FFmpeg does not probe each of them for DTS.
        options |= {"max_size": "65536", "max_probe_packets": "1"}
        # If it could seek, it would search all bytes after a stale size for tags, ignoring Ctrl-C.
        if end == os.fstat(part.descriptor).st_size and "ignore_length" not in options:
            os.lseek(part.descriptor, part.start, os.SEEK_SET)
            url = "pipe:"
            protocols = "pipe"
    options |= {"fd": str(part.descriptor), "protocol_whitelist": protocols}
    try:
        return av.open(url, "r", options=options)
    except av.FFmpegError as error:
        raise ShoutwatchError("not a recording, or too damaged to read") from error


def _choose_stream(container: InputContainer) -> av.AudioStream:
    """Return the first audio stream that can be decoded, or raise ShoutwatchError."""
    for stream in container.streams.audio:
        decoder = stream.codec_context
        if decoder and decoder.sample_rate and not decoder.name.startswith("pcm_s64"):
            if decoder.sample_rate < MIN_RATE_HZ:
                raise ShoutwatchError(
                    f"sampled at {decoder.sample_rate} Hz; at least {MIN_RATE_HZ} is needed"
                )
            return stream
    if container.streams.audio:
        raise ShoutwatchError("its audio is damaged, or in an unsupported codec")
    raise ShoutwatchError("there is no audio in it")


def _has_checksum_error(part: FilePart) -> bool:
    with capture_ffmpeg_errors() as errors, _open_container(part):
        return any("CRC" in message for _, _, message in errors)


def _describe_unread_bytes(byte_count: int) -> str:
    return f"its last {byte_count / 1000:.0f} KB could not be read"


def _is_metadata(header: bytes, remaining_bytes: int) -> bool:
    """Return whether `header` starts a tag, or a chunk whose size fits in `remaining_bytes`."""
    if chunk := re.match(rb"\0?[A-Za-z_][\w ]{3}(....)", header, re.DOTALL):
        sizes = int.from_bytes(chunk[1], "little"), int.from_bytes(chunk[1], "big")
        if min(sizes) <= remaining_bytes:
            return True
    return remaining_bytes < 8 or header.lstrip(b"\0").startswith((b"ID3", b"TAG", b"APETAGEX"))
