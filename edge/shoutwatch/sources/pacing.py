"""Compares the arrival of a stream's samples with the clock. Times are monotonic seconds."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

STANDARD_RATES_HZ = (8_000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000)

CLOCK_TOLERANCE = 0.01  # how far a correct sample clock may run slow
MAX_LAG_S = 2.0
LAG_CHECK_S = 4.0  # a lag over MAX_LAG_S must shrink within this much steady streaming
MIN_CATCH_UP_S = 0.25
MIN_PAUSE_S = 1.0
MAX_BACKLOG_S = 60.0

WINDOW_S = 1.0
SETTLING_S = 0.2  # a connection starts with a burst of what was buffered
MAX_WINDOW_DEVIATION = 0.15  # of each window's rate from their mean; allows for network jitter
# A network can slow a stream down but cannot speed it up for long, and a congested network is not
# as steady as a sample clock. So a lower rate needs more windows and a closer match.
QUICK_WINDOW_COUNT = 3
QUICK_TOLERANCE = 0.06
MIN_QUICK_CHANGE = 1.2
FULL_WINDOW_COUNT = 10
FULL_TOLERANCE = 0.02
MAX_RATE_ERROR = 0.1  # a larger error that no standard rate explains is a fault


class LagTracker:
    """Tracks how far the audio received is behind the clock."""

    def __init__(self) -> None:
        self._last_sample_s = math.inf  # when the newest sample was due
        self._last_arrival_s = self._check_started_s = self._check_lag_s = 0.0
        self.is_sustained = False  # the stream is late, and is not catching up

    def get_lag_s(self, now_s: float) -> float:
        """Return the age of the newest sample at the time `now_s`."""
        return max(now_s - self._last_sample_s, 0.0)

    def advance(self, duration_s: float, now_s: float) -> None:
        """Record that `duration_s` of audio, received or lost, is accounted for at `now_s`."""
        self._last_sample_s = min(now_s, self._last_sample_s + (1 + CLOCK_TOLERANCE) * duration_s)
        lag_s = self.get_lag_s(now_s)
        has_paused = now_s - self._last_arrival_s > MIN_PAUSE_S
        self._last_arrival_s = now_s
        if has_paused or lag_s < MAX_LAG_S or lag_s < self._check_lag_s - MIN_CATCH_UP_S:
            self._check_started_s = now_s
            self._check_lag_s = lag_s
        is_overdue = now_s - self._check_started_s > LAG_CHECK_S
        self.is_sustained = is_overdue or lag_s > MAX_BACKLOG_S


class _Window(NamedTuple):
    frame_count: int
    duration_s: float
    was_late: bool  # it may contain a backlog that is catching up


class RateMonitor:
    """Measures the true sample rate of a stream that declares `declared_hz`.

    `rate_hz` is the rate to use: the declared one, or one of `candidate_rates_hz` that the
    measurement matches. `unexplained_hz` is a steady measurement that matches none of them.
    """

    def __init__(self, declared_hz: int, candidate_rates_hz: Sequence[int] = ()) -> None:
        self.declared_hz = self.rate_hz = declared_hz
        self.unexplained_hz: int | None = None
        self.is_measured = False
        self._candidate_rates_hz = (declared_hz, *candidate_rates_hz)
        self._windows: deque[_Window] = deque(maxlen=FULL_WINDOW_COUNT)
        self.start_connection()

    def start_connection(self) -> None:
        """Discard the incomplete window. The complete ones still count."""
        self._window_started_s: float | None = None
        self._frame_count = 0
        self._was_late = False
        self._is_settling = True

    def handle_gap(self) -> None:
        """Discard all windows, because lost audio would look like a lower rate."""
        self._windows.clear()
        self.start_connection()

    def add_frames(self, frame_count: int, now_s: float, is_late: bool = False) -> None:
        """Record that `frame_count` frames arrived at `now_s`, with `is_late` behind the clock."""
        if self._window_started_s is None:
            self._window_started_s = now_s
        self._frame_count += frame_count
        self._was_late |= is_late
        duration_s = now_s - self._window_started_s
        if duration_s < (SETTLING_S if self._is_settling else WINDOW_S):
            return
        if not self._is_settling:
            self._windows.append(_Window(self._frame_count, duration_s, self._was_late))
            self._update_rate()
        self._window_started_s = now_s
        self._frame_count = 0
        self._was_late = self._is_settling = False

    def _update_rate(self) -> None:
        if quick_hz := self._measure_steady_rate_hz(QUICK_WINDOW_COUNT):
            matching_hz = self._find_candidate_hz(quick_hz, QUICK_TOLERANCE)
            if abs(quick_hz / self.rate_hz - 1) < QUICK_TOLERANCE:
                self._accept_rate(self.rate_hz)
            elif matching_hz and (
                matching_hz == self.declared_hz or matching_hz > MIN_QUICK_CHANGE * self.rate_hz
            ):
                self._accept_rate(matching_hz)
        if full_hz := self._measure_steady_rate_hz(FULL_WINDOW_COUNT):
            if matching_hz := self._find_candidate_hz(full_hz, FULL_TOLERANCE):
                self._accept_rate(matching_hz)
            elif abs(full_hz / self.rate_hz - 1) > MAX_RATE_ERROR:
                # Keep the first value, so that the fault's text does not change every second.
                self.unexplained_hz = self.unexplained_hz or int(round(full_hz, -2))
                self.is_measured = True

    def _accept_rate(self, rate_hz: int) -> None:
        self.rate_hz = rate_hz
        self.unexplained_hz = None
        self.is_measured = True

    def _measure_steady_rate_hz(self, window_count: int) -> float | None:
        windows = list(self._windows)[-window_count:]
        if len(windows) < window_count:
            return None
        frame_count = sum(window.frame_count for window in windows)
        mean_hz = frame_count / sum(window.duration_s for window in windows)
        is_fast = mean_hz > (1 + FULL_TOLERANCE) * self.rate_hz
        for window in windows:
            deviation = abs(window.frame_count / window.duration_s / mean_hz - 1)
            if deviation > MAX_WINDOW_DEVIATION or (is_fast and window.was_late):
                return None
        return mean_hz

    def _find_candidate_hz(self, measured_hz: float, tolerance: float) -> int | None:
        nearest_hz = min(self._candidate_rates_hz, key=lambda hz: abs(measured_hz / hz - 1))
        return nearest_hz if abs(measured_hz / nearest_hz - 1) < tolerance else None
