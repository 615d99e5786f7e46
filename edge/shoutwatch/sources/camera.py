"""A camera's RTSP, HTTP or RTMP stream as an AudioSource, which reconnects after any fault."""

import errno
import logging
import time

import av

from shoutwatch.addresses import CameraAddress
from shoutwatch.config import Settings
from shoutwatch.sources import camera_faults
from shoutwatch.sources.camera_connection import CameraConnector
from shoutwatch.sources.camera_faults import CameraFailure
from shoutwatch.sources.faults import EndOfInput, MicrophoneFault, Overrun
from shoutwatch.sources.pacing import STANDARD_RATES_HZ, LagTracker
from shoutwatch.sources.stream import DEFAULT_TIMEOUTS, StreamSource, StreamTimeouts
from shoutwatch.sources.stream_decoder import (
    MAX_FAILED_PACKETS,
    MIN_GAP_S,
    DecodedChunk,
    NoAudioTrackError,
    StreamDecoder,
    StreamError,
)

MAX_SLEEP_S = 1.0  # a backoff is slept in steps, so that the reader never looks hung


log = logging.getLogger(__name__)


class _FiniteStreamError(Exception):
    """The URL is a file, and all of it has been read."""


class CameraSource(StreamSource):
    """Reads the camera at `address`. After a fault, reading again reconnects."""

    _candidate_rates_hz = STANDARD_RATES_HZ

    def __init__(
        self,
        address: CameraAddress,
        settings: Settings,
        timeouts: StreamTimeouts = DEFAULT_TIMEOUTS,
    ) -> None:
        super().__init__(str(address), settings.microphone, timeouts)
        timeouts_s = timeouts.start_s, timeouts.stall_s
        self._connector = CameraConnector(address, settings.camera, timeouts_s)
        # Not the exception itself, whose traceback would keep the last segment's buffers alive.
        self._last_failure: CameraFailure | None = None
        self._last_attempt_at = 0.0
        self.retry_delay_s = 0.0  # from the start of the last attempt to the next

    def _start_decoder(self) -> StreamDecoder:
        wait_s = self._last_attempt_at + self.retry_delay_s - time.monotonic()
        is_canceled = self._cancel_event.wait(min(max(wait_s, 0), MAX_SLEEP_S))
        if self._last_failure and (is_canceled or wait_s > MAX_SLEEP_S):
            raise self._to_fault(self._last_failure)
        self._last_attempt_at = time.monotonic()
        self._deadline = self._last_attempt_at + self._timeouts.start_s
        self._lag_tracker = LagTracker()
        if self.rate_monitor:
            self.rate_monitor.start_connection()
        return StreamDecoder(self._read_connection)

    def _read_connection(self, decoder: StreamDecoder) -> None:
        """Decode one connection. Runs in the decoder's thread."""
        started_at = time.monotonic()
        with self._connector.open_container(decoder.ffmpeg_errors) as container:
            has_size = (container.size or 0) > 0
            decoder.decode_container(container)
        # Some cameras declare a size too, but they cannot send faster than real time.
        if has_size and decoder.decoded_s > 2 * (time.monotonic() - started_at):
            raise _FiniteStreamError

    def _handle_error(self, error: Exception) -> Exception:
        if isinstance(error, _FiniteStreamError):  # reconnecting would repeat its alerts forever
            cause = f"{self.device}: it is a recording, not a live stream"
            advice = "download it, and use `shoutwatch scan`"
            return EndOfInput(MicrophoneFault("unsupported", cause, advice))
        if isinstance(error, NoAudioTrackError):
            self._connector.extend_probing()
        if not (failure := self._classify_error(error)):
            return error
        self._last_failure = failure
        backoff = failure.backoff
        self.retry_delay_s = min(max(2 * self.retry_delay_s, backoff.first_s), backoff.max_s)
        self.close()
        return self._to_fault(failure)

    def _classify_error(self, error: Exception) -> CameraFailure | None:
        if type(error) is TimeoutError or isinstance(error, av.error.ExitError):
            return self._classify_stall()
        if isinstance(error, MicrophoneFault):
            cause = error.cause.removeprefix(f"{self.device}: ")
            return CameraFailure(error.state, cause, error.advice, camera_faults.REFUSAL_BACKOFF)
        if isinstance(error, StreamError):
            is_missing = isinstance(error, NoAudioTrackError)
            advice = camera_faults.AUDIO_ADVICE if is_missing else camera_faults.CODEC_ADVICE
            return CameraFailure("unsupported", str(error), advice, camera_faults.REFUSAL_BACKOFF)
        if isinstance(error, av.FFmpegError | EOFError):
            # The login is known to be right once any audio has arrived.
            may_hide_login = self._connector.protocol != "rtsp" and not self.rate_monitor
            decoder = self._decoder
            if decoder and decoder.decoded_s and getattr(error, "errno", None) == errno.EIO:
                error = EOFError()  # FFmpeg's HTTP client reports a closed connection as EIO
            log_entries = decoder.ffmpeg_errors if decoder else []
            return camera_faults.classify_error(error, log_entries, may_hide_login)
        return None

    def _classify_stall(self) -> CameraFailure:
        decoder = self._decoder
        if decoder and time.monotonic() - decoder.last_video_at < self._timeouts.stall_report_s:
            return CameraFailure(
                "stalled", "it is sending video but no audio", camera_faults.AUDIO_ADVICE
            )
        cause = "it is sending no audio" + (" over UDP" if self._connector.uses_udp else "")
        return CameraFailure("stalled", cause, camera_faults.NETWORK_ADVICE)

    def _check_waiting_decoder(self, decoder: StreamDecoder) -> None:
        """Raise a MicrophoneFault if `decoder`, which has no audio ready, should be abandoned."""
        # FFmpeg drops RTP packets that it cannot parse, and only logs an error for each.
        parse_error_count = sum(
            level <= av.logging.ERROR and component == "rtsp"
            for level, component, _ in decoder.ffmpeg_errors
        )
        if parse_error_count >= MAX_FAILED_PACKETS:
            raise self._handle_error(StreamError("its audio arrives, but cannot be decoded"))
        super()._check_waiting_decoder(decoder)

    def _measure_gap_s(self, jump_s: float | None) -> float | None:
        """Some cameras' timestamps jump although no audio is missing, so the clock limits it."""
        lost_s = min(jump_s or 0.0, self._lag_tracker.get_lag_s(time.monotonic()))
        return lost_s if lost_s > MIN_GAP_S else None

    def _check_pace(self, chunk: DecodedChunk) -> None:
        self.retry_delay_s = 0.0
        self._last_failure = None
        super()._check_pace(chunk)
        if self._lag_tracker.is_sustained:
            lag_s = self._lag_tracker.get_lag_s(time.monotonic())
            log.info("reconnecting to %s, because its audio stays %.1f s late", self.device, lag_s)
            self.close()  # only reconnecting discards the stale audio that the network has queued
            raise Overrun

    def _describe_stall(self) -> MicrophoneFault:
        return self._to_fault(self._classify_stall())

    def _describe_wrong_rate(self, declared_hz: int, measured_hz: int) -> MicrophoneFault:
        cause = f"it declares {declared_hz} Hz, but sends about {measured_hz} samples a second"
        return MicrophoneFault("wrong_rate", f"{self.device}: {cause}")

    def _to_fault(self, failure: CameraFailure) -> MicrophoneFault:
        return MicrophoneFault(failure.state, f"{self.device}: {failure.cause}", failure.advice)
