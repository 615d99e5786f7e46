"""Non-blocking capture from an ALSA device."""

import contextlib
import ctypes
import errno
import functools
import logging
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

import alsaaudio

from shoutwatch.audio import RATE_HZ
from shoutwatch.config import MicrophoneSettings
from shoutwatch.sources import file_plugin
from shoutwatch.sources.agc import disable_agc
from shoutwatch.sources.faults import MicrophoneFault, Overrun
from shoutwatch.sources.pcm import SAMPLE_FORMATS, AudioBlock, PcmConverter, PcmFormat
from shoutwatch.sources.sound_cards import choose_device, is_access_denied

BLOCK_S = 0.24  # the default model's step: waking more often would only cost CPU
PERIOD_S = 0.125  # so that a block is two reads, and the second empties the buffer
PERIOD_COUNT = 16  # about 2 s: a busy Pi can delay the reader for that long
MAX_PERIOD_FRAMES = 8192  # so that a period fits in a FIFO
RESAMPLER_DELAY_S = 0.04
STALL_TIMEOUT_S = 2.0
OPEN_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


class AlsaSource:
    """An AudioSource. Create it in the main thread, because only that one receives signals."""

    read_timeout_s = STALL_TIMEOUT_S + 1
    fault = None

    def __init__(self, settings: MicrophoneSettings) -> None:
        _load_libasound()
        self._settings = settings
        self.device = choose_device(settings)
        descriptors_before = file_plugin.find_library_descriptors()
        try:
            with (
                _set_interrupt_timer(OPEN_TIMEOUT_S),
                _probe_device(self.device, descriptors_before),
            ):
                self._pcm, info = _open_pcm(self.device, settings)
        except alsaaudio.ALSAAudioError as error:
            raise _to_microphone_fault(error) from None
        try:
            self.pcm_format = PcmFormat(info["rate"], info["channels"], info["format_name"])
            self._validate_format(settings)
            self._plugin_input = self._find_file_input(descriptors_before)
        except MicrophoneFault:
            self.close()
            raise
        self.mixer_device = f"hw:{info['card_no']}" if info["card_no"] >= 0 else self.device
        for control in [] if settings.keep_agc else disable_agc(self.mixer_device):
            log.info("switched off %r on %s, because it distorts levels", control, self.device)
        self._deadline = time.monotonic() + STALL_TIMEOUT_S
        self._period_frames = info["period_size"]
        self._buffer_emptied_at: float | None = None
        self._max_sleep_s = info["buffer_size"] / self.pcm_format.rate_hz / 3
        # Read ahead by the resampler's delay, or the detector would wait one more block for it.
        read_ahead_s = 0 if self.pcm_format.rate_hz == RATE_HZ else RESAMPLER_DELAY_S
        self._read_ahead_frames = round(read_ahead_s * self.pcm_format.rate_hz)
        self._pending_frames = self._read_ahead_frames

    def __str__(self) -> str:
        return f"{self.device} ({self.pcm_format})"

    @property
    def is_persistent(self) -> bool:
        """Reopening the `file` plugin would replay its file, or break its FIFO."""
        return self._plugin_input is not None

    def iter_blocks(self) -> Iterator[AudioBlock]:
        converter = PcmConverter(self.pcm_format, self._settings)
        while True:
            yield converter.convert(self.read())

    def read(self) -> bytes:
        """Return about BLOCK_S of interleaved frames. Raises Overrun or MicrophoneFault."""
        self._pending_frames += round(BLOCK_S * self.pcm_format.rate_hz)
        chunks: list[bytes] = []
        try:
            while self._pending_frames > 0 or not chunks:
                if data := self._read_period():
                    chunks.append(data)
                elif time.monotonic() > self._deadline:
                    if chunks:  # return the remaining audio; the next call raises
                        break
                    raise MicrophoneFault("stalled", f"{self.device} has stopped sending audio")
        except (Overrun, MicrophoneFault):
            self._pending_frames = self._read_ahead_frames
            self._deadline = time.monotonic() + STALL_TIMEOUT_S
            raise
        return b"".join(chunks)

    def cancel_read(self) -> None:
        self._deadline = 0.0

    def close(self) -> None:
        self._pcm.close()

    def _read_period(self) -> bytes:
        """Read up to one period. If ALSA's buffer was empty, first sleep until the block is due."""
        if self._plugin_input:
            period_bytes = self._period_frames * self.pcm_format.frame_bytes
            if not self._plugin_input.wait_for_bytes(period_bytes):
                return b""
        elif self._buffer_emptied_at:
            pending_s = max(self._pending_frames, 0) / self.pcm_format.rate_hz
            sleep_s = min(pending_s + 0.003, self._max_sleep_s)
            time.sleep(max(self._buffer_emptied_at + sleep_s - time.monotonic(), 0))
        try:
            frame_count, data = self._pcm.read()
        except alsaaudio.ALSAAudioError as error:
            raise _to_microphone_fault(error) from None
        if frame_count < 0:
            raise Overrun
        now = time.monotonic()
        self._pending_frames -= frame_count
        self._buffer_emptied_at = now if frame_count < self._period_frames else None
        if frame_count:
            self._deadline = now + STALL_TIMEOUT_S
        return data

    def _validate_format(self, settings: MicrophoneSettings) -> None:
        pcm_format = self.pcm_format
        if pcm_format.format not in SAMPLE_FORMATS or (settings.channel or 1) > pcm_format.channels:
            raise MicrophoneFault("unsupported", f"{self.device} gives {pcm_format}")

    def _find_file_input(self, descriptors_before: set[int]) -> file_plugin.FilePluginInput | None:
        polled_descriptors = {descriptor for descriptor, _ in self._pcm.polldescriptors()}
        if not any(map(file_plugin.is_null_device, polled_descriptors)):
            return None
        input_descriptors = (
            file_plugin.find_library_descriptors() - descriptors_before - polled_descriptors
        )
        if not input_descriptors:
            raise MicrophoneFault("absent", f"{self.device} is ALSA's null device")
        return file_plugin.FilePluginInput(min(input_descriptors))


def _open_pcm(device: str, settings: MicrophoneSettings) -> tuple[Any, dict[str, Any]]:
    """Return the PCM and its `info()`, since ALSA may grant other parameters than requested."""

    def try_open(rate_hz: int, sample_format: int) -> tuple[Any, dict[str, Any]]:
        pcm = alsaaudio.PCM(
            alsaaudio.PCM_CAPTURE,
            alsaaudio.PCM_NONBLOCK,
            device=device,
            rate=rate_hz,
            channels=max(settings.channel, 2) if settings.channel else 1,
            format=sample_format,
            periodsize=min(round(PERIOD_S * rate_hz), MAX_PERIOD_FRAMES),
            periods=PERIOD_COUNT,
        )
        return pcm, pcm.info()

    pcm, info = try_open(settings.rate_hz or RATE_HZ, alsaaudio.PCM_FORMAT_S16_LE)
    if info["card_no"] >= 0 and not device.startswith("hw:"):
        # ALSA's own conversion would alias, and cut a quiet I2S microphone down to a few bits.
        pcm.close()
        return try_open(settings.rate_hz or 48_000, alsaaudio.PCM_FORMAT_S32_LE)
    if info["rate"] != (settings.rate_hz or RATE_HZ):  # the period was sized for another rate
        rate_hz = info["rate"]
        supported_rates_hz = pcm.getrates()
        if not settings.rate_hz and rate_hz < RATE_HZ and isinstance(supported_rates_hz, list):
            rate_hz = min((hz for hz in supported_rates_hz if hz > RATE_HZ), default=rate_hz)
        pcm.close()
        return try_open(rate_hz, alsaaudio.PCM_FORMAT_S16_LE)
    return pcm, info


@contextlib.contextmanager
def _probe_device(device: str, descriptors_before: set[int]) -> Iterator[None]:
    """Open `device` through libasound first: pyalsaaudio 0.11 leaks memory at each failed open."""
    library = _load_libasound()
    handle = ctypes.c_void_p()
    mode = alsaaudio.PCM_CAPTURE, alsaaudio.PCM_NONBLOCK
    if (error_code := library.snd_pcm_open(ctypes.byref(handle), device.encode(), *mode)) < 0:
        raise alsaaudio.ALSAAudioError(f"{os.strerror(-error_code)} [{device}]")
    with contextlib.ExitStack() as stack:
        for descriptor in file_plugin.find_library_descriptors() - descriptors_before:
            stack.callback(os.close, os.dup(descriptor))  # a FIFO with no reader kills its writer
        library.snd_pcm_close(handle)
        yield


def _to_microphone_fault(error: Exception) -> MicrophoneFault:
    state_by_errno = {errno.EBUSY: "busy", errno.EACCES: "denied", errno.EINTR: "stalled"}
    matching_states = (
        state
        for error_code, state in state_by_errno.items()
        if os.strerror(error_code) in str(error)
    )
    state = next(matching_states, "absent")
    if state == "absent" and is_access_denied():  # ALSA reports such a card as absent
        return MicrophoneFault("denied", "this user may not open the sound cards")
    return MicrophoneFault(state, str(error))


@contextlib.contextmanager
def _set_interrupt_timer(timeout_s: float) -> Iterator[None]:
    """Interrupt system calls after `timeout_s`.

    pyalsaaudio holds the GIL while it opens a device, so a blocked open would stop every thread.
    """
    previous_handler = signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, timeout_s, timeout_s)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


_NULL_ERROR_HANDLER = ctypes.CFUNCTYPE(None)(lambda: None)


@functools.cache
def _load_libasound() -> ctypes.CDLL:
    """Load libasound with its error output disabled: it prints several lines per failed open."""
    library = ctypes.CDLL(alsaaudio.__file__)
    library.snd_lib_error_set_handler(_NULL_ERROR_HANDLER)
    return library
