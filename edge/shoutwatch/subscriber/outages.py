"""Detects a sensor or broker that recovers from each outage but is unavailable much of the time."""

from collections import deque

WINDOW_S = 600.0
# One long outage, or a reboot and a restart, must not delay the notice of recovery.
MIN_OUTAGE_COUNT = 3
# A camera on Wi-Fi reports short stalls that lose no audio, so the limit is well under 1.
MIN_AVAILABILITY = 2 / 3


class OutageHistory:
    """The outages of the last `WINDOW_S` seconds. Times are seconds on a monotonic clock."""

    def __init__(self) -> None:
        self._start_s: float | None = None  # of the outage in progress
        self._end_times_s: deque[float] = deque()
        self._start_times_s: deque[float] = deque()

    def start_outage(self, now_s: float) -> None:
        """Start an outage. One that is in progress ends at the same moment."""
        self.end_outage(now_s)
        self._start_s = now_s

    def end_outage(self, now_s: float) -> None:
        """End the outage in progress, if any."""
        if self._start_s is not None:
            self._start_times_s.append(self._start_s)
            self._end_times_s.append(now_s)
            self._start_s = None

    def is_intermittent(self, now_s: float) -> bool:
        """Return whether repeated outages have taken availability below `MIN_AVAILABILITY`."""
        window_start_s = now_s - WINDOW_S
        while self._end_times_s and self._end_times_s[0] <= window_start_s:
            self._start_times_s.popleft()
            self._end_times_s.popleft()
        if len(self._end_times_s) + (self._start_s is not None) < MIN_OUTAGE_COUNT:
            return False
        downtime_s = sum(self._end_times_s) - sum(self._start_times_s)
        downtime_s -= max(window_start_s - self._start_times_s[0], 0)
        if self._start_s is not None:
            downtime_s += now_s - self._start_s
        return 1 - downtime_s / WINDOW_S < MIN_AVAILABILITY
