"""Standard input as an AudioSource. It follows a writer that restarts, in any format."""

import os
import select
import time
from types import SimpleNamespace

import av
import numpy as np

from shoutwatch.audio.boundaries import HEADER_BYTES, MAX_SIGNATURE_BYTES, BoundaryFinder
from shoutwatch.audio.files import MAX_GAP_S
from shoutwatch.config import MicrophoneSettings
from shoutwatch.errors import UsageError
from shoutwatch.sources.faults import EndOfInput, MicrophoneFault, Overrun
from shoutwatch.sources.stream import DEFAULT_TIMEOUTS, StreamSource, StreamTimeouts
from shoutwatch.sources.stream_decoder import (
    MIN_GAP_S,
    DecodedChunk,
    StreamDecoder,
    StreamError,
    make_probe_options,
)

READ_BYTES = 65_536
MIN_HEADER_BYTES = 16  # the longest signature that must be at the very start
PROBE_S = 0.1  # FFmpeg's default would delay the first audio by 5 s
MAX_SKIPPED_BYTES = 65_536  # after the last packet; more is not an index or a tag
MIN_ALIGNMENT_BYTES = 64
MIN_MISALIGNMENT_RATIO = 10  # reading the low byte as the high one amplifies up to 256 times

FORMAT_ADVICE = "send WAV or another container, or give --rate-hz for raw 16-bit mono"


class PipeSource(StreamSource):
    """Reads `descriptor`. With `settings.rate_hz`, input without a header is raw 16-bit mono."""

    def __init__(
        self,
        settings: MicrophoneSettings,
        descriptor: int = 0,
        timeouts: StreamTimeouts = DEFAULT_TIMEOUTS,
    ) -> None:
        if os.isatty(descriptor):
            raise UsageError(
                "--source - reads a pipe, as in: arecord -f cd | shoutwatch run --source -"
            )
        super().__init__("standard input", settings, timeouts)
        self._reader = _RecordingReader(descriptor, accepts_raw=bool(settings.rate_hz))
        self._skipped_bytes = 0  # read since the last packet

    def _start_decoder(self) -> StreamDecoder:
        return StreamDecoder(self._read_recordings)

    def _read_recordings(self, decoder: StreamDecoder) -> None:
        """Decode each recording that a writer sends. Runs in the decoder's thread."""
        reader = self._reader
        packet_count = 0

        def read_bytes(byte_count: int) -> bytes:
            nonlocal packet_count
            if decoder.packet_count != packet_count:
                packet_count = decoder.packet_count
                self._skipped_bytes = 0
            data = reader.read(byte_count)
            self._skipped_bytes += len(data)
            return data

        file = SimpleNamespace(read=read_bytes)
        common_options = make_probe_options(PROBE_S)
        common_options |= {"protocol_whitelist": "none", "formatprobesize": "65536"}
        while decoder.is_active and reader.start_recording():
            if decoder.decoded_s:
                decoder.enqueue(Overrun())
            options = dict(common_options)
            if reader.is_wav:
                options["ignore_length"] = "1"  # a recorder cannot know the length in advance
            elif reader.is_raw:
                options["sample_rate"] = str(self._settings.rate_hz)
            try:
                container_format = "s16le" if reader.is_raw else None
                with av.open(file, "r", container_format, container_options=options) as container:
                    decoder.decode_container(container)
            except (av.FFmpegError, StreamError):
                # A writer may be killed anywhere, even inside its header.
                if not reader.is_exhausted or not (decoder.decoded_s or reader.has_next):
                    raise
            # Demuxers skip data in another format without an error, or stop at it.
            while read_bytes(READ_BYTES) and self._skipped_bytes <= MAX_SKIPPED_BYTES:
                pass
            if self._skipped_bytes > MAX_SKIPPED_BYTES:
                raise StreamError("its format changed")
            self._skipped_bytes = 0
        if not decoder.decoded_s:
            raise StreamError("it ended without any audio")

    def _handle_error(self, error: Exception) -> Exception:
        if type(error) is TimeoutError:
            if self._skipped_bytes <= MAX_SKIPPED_BYTES or self._cancel_event.is_set():
                return self._describe_stall()
            error = StreamError("its data no longer contains any audio")
        if type(error) is EOFError:
            return EndOfInput()
        if isinstance(error, MicrophoneFault):
            return EndOfInput(error)
        if isinstance(error, StreamError):
            cause = str(error)
        elif isinstance(error, av.FFmpegError):
            has_decoded = self._decoder and self._decoder.decoded_s
            cause = "its format changed" if has_decoded else "it is not audio in a known format"
        else:
            return error
        return EndOfInput(MicrophoneFault("unsupported", f"{self.device}: {cause}", FORMAT_ADVICE))

    def _measure_gap_s(self, jump_s: float | None) -> float | None:
        """A pipe may be faster than real time, so its timestamps count if they are plausible."""
        if jump_s is not None and jump_s < MAX_GAP_S:
            return jump_s
        lag_s = self._lag_tracker.get_lag_s(time.monotonic())
        return lag_s if lag_s > MIN_GAP_S else 0.0

    def _check_pace(self, chunk: DecodedChunk) -> None:
        """Only --rate-hz is checked: a header is reliable, and a file may be piped at any speed."""
        if self._reader.is_raw:
            super()._check_pace(chunk)

    def _describe_stall(self) -> MicrophoneFault:
        advice = "check the program that writes to the pipe"
        return MicrophoneFault("stalled", f"{self.device}: it is sending no audio", advice)

    def _describe_wrong_rate(self, declared_hz: int, measured_hz: int) -> MicrophoneFault:
        cause = f"{self.device}: it sends about {measured_hz} samples a second, not {declared_hz}"
        return MicrophoneFault("wrong_rate", cause, "send 16-bit mono at the rate in --rate-hz")


class _RecordingReader:
    """Reads a pipe as a series of files, each of which ends where the next recording starts."""

    def __init__(self, descriptor: int, accepts_raw: bool) -> None:
        self._descriptor = descriptor
        self._accepts_raw = accepts_raw
        self._buffer = b""
        self._readable_bytes = 0  # at the start of `_buffer`, known to belong to this recording
        self._has_ended = False
        self.position = 0  # bytes of this recording that were read
        self.is_wav = self.is_raw = self.has_next = False

    @property
    def is_exhausted(self) -> bool:
        """Whether all of this recording has been read."""
        return not self._readable_bytes and (self.has_next or self._has_ended)

    def start_recording(self) -> bool:
        """Continue with the next recording. Returns False at the end of the pipe."""
        self.is_raw = False
        while len(self._buffer) < MIN_HEADER_BYTES and not self._has_ended:
            self._fill_buffer()
        self._finder = BoundaryFinder(self._buffer[:HEADER_BYTES], any_format=True)
        self.is_wav = self._finder.is_wav
        self.is_raw = self._accepts_raw and not self._finder.has_header
        self.position = 0
        self._find_boundary()
        return bool(self._buffer)

    def read(self, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes as soon as any are available, or none at the end."""
        while not self._readable_bytes and not self.is_exhausted:
            self._fill_buffer()
            self._find_boundary()
        data = self._buffer[: min(byte_count, self._readable_bytes)]
        self._buffer = self._buffer[len(data) :]
        self._readable_bytes -= len(data)
        self.position += len(data)
        return data

    def _fill_buffer(self) -> None:
        data = os.read(self._descriptor, READ_BYTES)
        self._has_ended = not data
        if self.is_raw and (self.position + len(self._buffer)) % 2 and _starts_with_sample(data):
            # The previous writer was killed inside a sample, whose first byte is still buffered.
            self._buffer = self._buffer[:-1]
        self._buffer += data

    def _find_boundary(self) -> None:
        index = self._finder.find_boundary(self._buffer, self.position)
        self.has_next = index is not None
        if index is not None:
            self._readable_bytes = max(index, 0)
        elif not self._has_ended and select.select([self._descriptor], [], [], 0)[0]:
            # A header may continue in the next read. Holding it back adds no latency here.
            self._readable_bytes = max(len(self._buffer) - MAX_SIGNATURE_BYTES, 0)
        else:
            self._readable_bytes = len(self._buffer)
        if self.is_raw and not self.has_next:
            self._readable_bytes -= self._readable_bytes % 2


def _starts_with_sample(data: bytes) -> bool:
    """Return whether 16-bit `data` is far smoother from its first byte than from its second."""
    if len(data) < MIN_ALIGNMENT_BYTES:
        return False
    sample_count = (len(data) - 1) // 2
    aligned_step, shifted_step = (
        np.abs(np.diff(np.frombuffer(data, "<i2", sample_count, offset).astype(float))).mean()
        for offset in (0, 1)
    )
    return bool(shifted_step > MIN_MISALIGNMENT_RATIO * aligned_step)
