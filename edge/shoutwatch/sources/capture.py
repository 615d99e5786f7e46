"""Reads an audio source in a thread, reopens it after faults, and reports its state."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.config import Settings
from shoutwatch.sources import availability
from shoutwatch.sources.faults import EndOfInput, MicrophoneFault, Overrun
from shoutwatch.sources.levels import LevelMeter, LevelSummary
from shoutwatch.sources.pcm import AudioBlock
from shoutwatch.sources.signal_faults import MonitorStateStore, SignalFaultMonitor
from shoutwatch.sources.source import AudioSource, compute_source_key, open_source

RETRY_INTERVAL_S = 0.5
# Delays before reopening a flat device. They increase, because it may only be gating silence.
FLAT_REOPEN_BACKOFF_S = (1, 4, 4, 4, 8, 15, 30)
STUCK_STATES = ("looping", "noise", "silent")  # a driver fault can cause these
STUCK_REOPEN_S = 30
NOISE_FLOOR_SAVE_DELAY_S = 600  # the estimate has settled by then
MAX_HUNG_READERS = 4
OVERLOAD_OVERRUN_COUNT = 5
OVERLOAD_WINDOW_S = 60.0
OVERLOADED_FAULT = MicrophoneFault(
    "overloaded", f"audio was lost {OVERLOAD_OVERRUN_COUNT} times in {OVERLOAD_WINDOW_S:.0f} s"
)
# A stream is buffered by the network or the pipe, so its gaps do not come from CPU load.
STREAM_GAPS_FAULT = MicrophoneFault("intermittent", OVERLOADED_FAULT.cause)
MISSING_AUDIO_FAULT = MicrophoneFault(
    "intermittent",
    f"repeated outages lost audio in the last {availability.WINDOW_S / 60:.0f} minutes",
)


class AudioSink(Protocol):
    def feed(self, samples: np.ndarray) -> None: ...

    def handle_gap(self, lost_samples: int) -> None: ...


@dataclass
class _ReaderState:
    source: AudioSource
    is_active: bool = True
    # Checks, a second apart, since the last block. A clock would count a suspended process as hung.
    missed_check_count: int = 0
    lost_s: float | None = None  # audio lost before the next segment, if the source knows
    thread: threading.Thread | None = None


class CaptureSupervisor:
    """Feeds `sink` from a reader thread, which holds `lock` during each call to it.

    The main thread calls `supervise_reader` about once a second. `wake_main_thread` requests an
    earlier call. `clock` returns monotonic seconds.
    """

    def __init__(
        self,
        settings: Settings,
        sink: AudioSink,
        spawn_thread: Callable[[Callable[[], None]], threading.Thread],
        wake_main_thread: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings = settings
        self._sink = sink
        self._spawn_thread = spawn_thread
        self._wake_main_thread = wake_main_thread
        self._clock = clock
        self._level_meter = LevelMeter()
        self._availability = availability.AvailabilityMonitor()
        self.lock = threading.Lock()
        self.overrun_count = 0
        self._latest_block: AudioBlock | None = None
        self.device: str | None = None  # with the format of its audio
        self.end_of_input: EndOfInput | None = None
        self._fault_monitor = SignalFaultMonitor(settings.microphone)
        path = settings.state / f"microphone-{settings.id}.json"
        self._state_store = MonitorStateStore(
            path, compute_source_key(settings), self._fault_monitor
        )
        self._started_at = self._clock()
        self._fault: MicrophoneFault | None = None
        self._reader: _ReaderState | None = None
        self._hung_threads: list[threading.Thread] = []
        self._last_sample_at: float | None = None  # monotonic time of the last sample fed
        self._overrun_times: deque[float] = deque(maxlen=OVERLOAD_OVERRUN_COUNT)
        self._next_open_at = self._next_check_at = 0.0
        self._flat_reopen_count = 0
        self._faulty_since: float | None = None

    @property
    def fault(self) -> MicrophoneFault | None:
        """The current fault, or None."""
        reader = self._reader
        fault = self._fault or (reader.source.fault if reader else None)
        # Outages alternate with audio, so report one steady state instead of both in turn.
        is_outage = fault is not None and fault.state in ("stalled", "absent")
        if (not fault or is_outage) and self._availability.is_intermittent(self._clock()):
            return MISSING_AUDIO_FAULT
        if not fault and self._has_frequent_overruns():
            return STREAM_GAPS_FAULT if self._settings.source else OVERLOADED_FAULT
        return fault or self._fault_monitor.fault

    @property
    def status(self) -> tuple[str, str | None]:
        """The state for `health.microphone`, and its cause if it is a fault."""
        if fault := self.fault:
            return fault.state, fault.cause
        return "starting" if self._last_sample_at is None else "ok", None

    @property
    def level_dbfs(self) -> float | None:
        """The level of the latest block, or None while no audio arrives."""
        reader = self._reader
        source_fault = reader.source.fault if reader else None
        if self._fault or (source_fault and source_fault.state == "stalled"):
            return None
        return self._latest_block.level_dbfs if self._latest_block else None

    @property
    def is_responsive(self) -> bool:
        """False when only a restart can help: ALSA or the detector does not return."""
        if (reader := self._reader) and reader.missed_check_count >= reader.source.read_timeout_s:
            return False
        return not (self._hung_threads and self._fault)

    def take_level_summary(self) -> LevelSummary | None:
        """Return the peak and mean level since the previous call, or None if no audio came."""
        return self._level_meter.take_summary()

    def supervise_reader(self) -> None:
        """Open the source if it is closed, and replace a reader that is blocked inside ALSA."""
        now = self._clock()
        if (reader := self._reader) and now >= self._next_check_at:
            self._next_check_at = now + 0.9
            self._check_reader_timeout(reader)
        self._hung_threads = [thread for thread in self._hung_threads if thread.is_alive()]
        should_open = not self._reader and not self.end_of_input and now >= self._next_open_at
        if should_open and len(self._hung_threads) < MAX_HUNG_READERS:
            self._next_open_at = now + RETRY_INTERVAL_S
            self._start_reader()
        self._state_store.save(
            include_noise_floor=now - self._started_at > NOISE_FLOOR_SAVE_DELAY_S
        )

    def stop(self) -> None:
        """End any open event. The sink is not called after this."""
        if (reader := self._reader) and reader.thread:
            try:
                self._try_detach_reader(reader)
            finally:  # also if the sink hangs or raises
                reader.is_active = False
                reader.source.cancel_read()
            reader.thread.join(0.3)
        self._state_store.save(include_noise_floor=True)

    def _has_frequent_overruns(self) -> bool:
        if len(self._overrun_times) < OVERLOAD_OVERRUN_COUNT:
            return False
        return self._clock() - self._overrun_times[0] < OVERLOAD_WINDOW_S

    def _start_reader(self) -> None:
        try:
            source = open_source(self._settings)
        except MicrophoneFault as fault:
            self._fault = fault
            return
        self.device = str(source)
        reader = self._reader = _ReaderState(source)
        reader.thread = self._spawn_thread(lambda: self._run_reader(reader))

    def _check_reader_timeout(self, reader: _ReaderState) -> None:
        reader.missed_check_count += 1
        if reader.missed_check_count > reader.source.read_timeout_s:
            self._fault = MicrophoneFault("stalled", f"{reader.source.device} is hanging")
            if self._try_detach_reader(reader) and reader.thread:
                self._hung_threads.append(reader.thread)

    def _try_detach_reader(self, reader: _ReaderState) -> bool:
        if not self.lock.acquire(timeout=0.4):
            return False
        try:
            self._finish_segment(reader)
            reader.is_active = False
            self._reader = None
        finally:
            self.lock.release()
        return True

    def _run_reader(self, reader: _ReaderState) -> None:
        with contextlib.closing(reader.source):
            end_of_input = self._read_segments(reader)
        with self.lock:
            if reader.is_active:
                self.end_of_input = end_of_input
                self._reader = None
        self._wake_main_thread()

    def _read_segments(self, reader: _ReaderState) -> EndOfInput | None:
        """Read until the source should be closed. Returns its EndOfInput, if it raised one."""
        while reader.is_active:
            try:
                self._read_segment(reader)
                break
            except EndOfInput as end:
                self._fault = end.fault or self._fault
                return end
            except Overrun as overrun:
                reader.lost_s = overrun.lost_s
                if overrun.lost_s != 0:
                    self.overrun_count += 1
                    self._overrun_times.append(self._clock())
            except MicrophoneFault as fault:
                if reader.is_active:
                    self._fault = fault
                reader.lost_s = None
                if not reader.source.is_persistent:
                    break
            finally:
                reader.missed_check_count = 0
                with self.lock:
                    self._finish_segment(reader)
                self._wake_main_thread()
        return None

    def _read_segment(self, reader: _ReaderState) -> None:
        """Feed the sink until the source raises. Returns when the source should be closed."""
        for block_index, block in enumerate(reader.source.iter_blocks()):
            reader.missed_check_count = 0
            with self.lock:
                if not reader.is_active:
                    return
                self._feed_block(reader, block, is_first=not block_index)
            if not block_index:
                self._wake_main_thread()
            if not reader.source.is_persistent and self._should_reopen(block):
                return

    def _feed_block(self, reader: _ReaderState, block: AudioBlock, is_first: bool) -> None:
        now = self._clock()
        block_s = block.duration_s
        if is_first:
            self.device = str(reader.source)
            self._fault_monitor.start_segment()
        if self._last_sample_at is None:
            self._last_sample_at = now
        elif is_first:
            lost_s = reader.lost_s
            if lost_s is None:
                lost_s = max(now - block_s - self._last_sample_at, 0)
            self._sink.handle_gap(round(lost_s * RATE_HZ))
            self._last_sample_at = min(now, self._last_sample_at + lost_s + block_s)
        else:  # behind `now` while a backlog is read; 1% allows for a slow sample clock
            self._last_sample_at = min(now, self._last_sample_at + 1.01 * block_s)
        self._fault = None
        self._latest_block = block
        self._level_meter.add_block(block)
        self._availability.add_audio(block_s, now)
        self._fault_monitor.process_block(block)
        self._sink.feed(block.samples)

    def _finish_segment(self, reader: _ReaderState) -> None:
        if reader.is_active:
            self._sink.handle_gap(0)

    def _should_reopen(self, block: AudioBlock) -> bool:
        fault = self._fault_monitor.fault
        state = fault.state if fault else "ok"
        if state == "flat" and block.flat:
            backoff_index = min(self._flat_reopen_count, len(FLAT_REOPEN_BACKOFF_S) - 1)
            reopen_delay_s = FLAT_REOPEN_BACKOFF_S[backoff_index]
        elif state in STUCK_STATES:
            reopen_delay_s = STUCK_REOPEN_S
        else:
            self._faulty_since = None
            self._flat_reopen_count *= block.flat
            return False
        now = self._clock()
        self._faulty_since = self._faulty_since or now
        if now - self._faulty_since < reopen_delay_s:
            return False
        self._flat_reopen_count += block.flat
        self._faulty_since = None
        return True
