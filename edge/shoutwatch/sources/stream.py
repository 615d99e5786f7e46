"""What a camera and a pipe have in common as an AudioSource."""

import contextlib
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from shoutwatch.audio import MIN_RATE_HZ
from shoutwatch.config import MicrophoneSettings
from shoutwatch.sources.faults import MicrophoneFault, Overrun
from shoutwatch.sources.pacing import LagTracker, RateMonitor
from shoutwatch.sources.pcm import AudioBlock, PcmConverter, PcmFormat
from shoutwatch.sources.stream_decoder import MAX_QUEUED_BLOCKS, DecodedChunk, StreamDecoder

POLL_INTERVAL_S = 0.25
MAX_ON_TIME_LAG_S = 0.5


@dataclass(frozen=True)
class StreamTimeouts:
    """Each wait is first reported as `stalled`, and only later abandoned."""

    start_report_s: float = 8.0
    start_s: float = 35.0  # go2rtc may take 30 s to reach a camera
    stall_report_s: float = 3.0  # leaves time to publish it within 5 s
    stall_s: float = 20.0  # Wi-Fi can pause for seconds, and then deliver everything


DEFAULT_TIMEOUTS = StreamTimeouts()


class StreamSource(ABC):
    """Converts the chunks of a StreamDecoder to blocks.

    A pause shorter than `timeouts.stall_s` only sets `fault`. It does not end the segment, so
    audio that arrives late is scored exactly as if it had been on time.
    """

    is_persistent = True
    _candidate_rates_hz: tuple[int, ...] = ()  # true rates that replace a wrongly declared one

    def __init__(self, device: str, settings: MicrophoneSettings, timeouts: StreamTimeouts) -> None:
        self.device = self._description = device
        self.read_timeout_s = timeouts.start_s + 5
        self.rate_monitor: RateMonitor | None = None
        self._settings = settings
        self._timeouts = timeouts
        self._decoder: StreamDecoder | None = None
        self._lag_tracker = LagTracker()
        self._unconverted_chunk: DecodedChunk | None = None
        self._report_stall_at = time.monotonic() + timeouts.start_report_s
        self._deadline = time.monotonic() + timeouts.start_s
        self._cancel_event = threading.Event()

    def __str__(self) -> str:
        return self._description

    @property
    def fault(self) -> MicrophoneFault | None:
        if time.monotonic() > self._report_stall_at:
            return self._describe_stall()
        monitor = self.rate_monitor
        if monitor and monitor.unexplained_hz:
            return self._describe_wrong_rate(monitor.declared_hz, monitor.unexplained_hz)
        return None

    def iter_blocks(self) -> Iterator[AudioBlock]:
        segment_format = None
        pending_blocks = []
        while True:
            chunk = self._unconverted_chunk or self._read_chunk()
            self._unconverted_chunk = None
            pcm_format = chunk.pcm_format._replace(rate_hz=self._get_rate_monitor(chunk).rate_hz)
            if segment_format is None:
                segment_format = pcm_format
                converter = self._create_converter(chunk, pcm_format)
            elif pcm_format != segment_format:
                self._unconverted_chunk = chunk
                raise Overrun(0.0)
            pending_blocks.append(converter.convert(chunk.data))
            if pending_blocks[-1].duration_s:  # the resampler returns nothing for up to 0.1 s
                yield AudioBlock.concatenate(pending_blocks)
                pending_blocks.clear()
            self._lag_tracker.advance(chunk.frame_count / pcm_format.rate_hz, time.monotonic())
            self._check_pace(chunk)

    def cancel_read(self) -> None:
        self._cancel_event.set()
        if decoder := self._decoder:  # it must disconnect even if the reader thread has hung
            decoder.is_active = False

    def close(self) -> None:
        if self._decoder:
            self._decoder.is_active = False
            self._decoder = None

    @abstractmethod
    def _start_decoder(self) -> StreamDecoder:
        """Open the input, or raise the MicrophoneFault that prevents it for now."""

    @abstractmethod
    def _handle_error(self, error: Exception) -> Exception:
        """Return what to raise for a decoder's `error`, a TimeoutError or a MicrophoneFault."""

    @abstractmethod
    def _measure_gap_s(self, jump_s: float | None) -> float | None:
        """Return the audio lost at a timestamp jump of `jump_s`, or None to splice over it."""

    @abstractmethod
    def _describe_stall(self) -> MicrophoneFault: ...

    @abstractmethod
    def _describe_wrong_rate(self, declared_hz: int, measured_hz: int) -> MicrophoneFault: ...

    def _check_pace(self, chunk: DecodedChunk) -> None:
        is_late = self._lag_tracker.get_lag_s(time.monotonic()) > MAX_ON_TIME_LAG_S
        # While the queue is backed up, this process sets the pace and not the sender.
        is_late |= bool(self._decoder and self._decoder.items.qsize() > MAX_QUEUED_BLOCKS // 2)
        self._get_rate_monitor(chunk).add_frames(chunk.frame_count, chunk.received_at, is_late)

    def _check_waiting_decoder(self, decoder: StreamDecoder) -> None:
        if self._cancel_event.is_set() or time.monotonic() > self._deadline:
            self._deadline = time.monotonic() + self._timeouts.stall_s
            raise self._handle_error(TimeoutError())

    def _get_rate_monitor(self, chunk: DecodedChunk) -> RateMonitor:
        declared_hz = chunk.pcm_format.rate_hz
        if not self.rate_monitor or self.rate_monitor.declared_hz != declared_hz:
            self.rate_monitor = RateMonitor(declared_hz, self._candidate_rates_hz)
        return self.rate_monitor

    def _read_chunk(self) -> DecodedChunk:
        decoder = self._decoder = self._decoder or self._start_decoder()
        while not isinstance(item := self._read_item(decoder), DecodedChunk):
            if not isinstance(item, Overrun):
                raise self._handle_error(item)
            if (lost_s := self._measure_gap_s(item.lost_s)) is not None:
                self._lag_tracker.advance(lost_s, time.monotonic())
                if self.rate_monitor:
                    self.rate_monitor.handle_gap()
                raise Overrun(lost_s)
        self._report_stall_at = time.monotonic() + self._timeouts.stall_report_s
        self._deadline = time.monotonic() + self._timeouts.stall_s
        return item

    def _read_item(self, decoder: StreamDecoder) -> DecodedChunk | Exception:
        while True:
            with contextlib.suppress(queue.Empty):
                return decoder.items.get(timeout=POLL_INTERVAL_S)
            self._check_waiting_decoder(decoder)

    def _create_converter(self, chunk: DecodedChunk, pcm_format: PcmFormat) -> PcmConverter:
        format_description = f"{pcm_format.rate_hz} Hz, {pcm_format.channels} ch, {chunk.codec}"
        if pcm_format.rate_hz != chunk.pcm_format.rate_hz:
            format_description += f", declared as {chunk.pcm_format.rate_hz} Hz"
        channel = self._settings.channel or 1
        if pcm_format.rate_hz < MIN_RATE_HZ or channel > pcm_format.channels:
            cause = f"{self.device}: it gives {format_description}"
            advice = f"it needs {MIN_RATE_HZ} Hz or more, and microphone.channel {channel}"
            raise self._handle_error(MicrophoneFault("unsupported", cause, advice))
        self._description = f"{self.device} ({format_description})"
        return PcmConverter(pcm_format, self._settings)
