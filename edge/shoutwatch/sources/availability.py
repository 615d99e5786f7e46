"""Detects a source that delivers audio for too small a fraction of the time."""

from collections import deque
from dataclasses import dataclass

WINDOW_S = 300.0
MAX_MISSING_S = 30.0  # a tenth of the window
BUCKET_S = 5.0


@dataclass
class _Bucket:
    """The blocks that arrived in about BUCKET_S, and the wait for the first of them."""

    start_s: float
    end_s: float
    audio_s: float = 0.0
    longest_wait_s: float = 0.0


class AvailabilityMonitor:
    """Compares the audio received in the last WINDOW_S with the monotonic clock.

    The longest outage is not counted: it is reported as `stalled` or `absent` while it lasts, and
    one reboot of a camera must not leave a fault behind. Audio that arrives late is not missing.
    """

    def __init__(self) -> None:
        self._buckets: deque[_Bucket] = deque(maxlen=round(WINDOW_S / BUCKET_S) + 1)
        self._is_intermittent = False

    def add_audio(self, duration_s: float, now_s: float) -> None:
        """Record that `duration_s` of audio arrived at the time `now_s`."""
        if not self._buckets:
            self._buckets.append(_Bucket(now_s - duration_s, now_s))
        bucket = self._buckets[-1]
        wait_s = now_s - bucket.end_s
        if bucket.end_s - bucket.start_s >= BUCKET_S:
            bucket = _Bucket(bucket.end_s, bucket.end_s)
            self._buckets.append(bucket)
        bucket.longest_wait_s = max(bucket.longest_wait_s, wait_s)
        bucket.audio_s += duration_s
        bucket.end_s = now_s

    def is_intermittent(self, now_s: float) -> bool:
        """Return whether too much audio is missing at the time `now_s`."""
        # Copy the deque, because the capture thread appends to it.
        buckets = [bucket for bucket in self._buckets.copy() if bucket.end_s > now_s - WINDOW_S]
        if not buckets:
            self._is_intermittent = False
            return False
        waits_s = [now_s - buckets[-1].end_s, *(bucket.longest_wait_s for bucket in buckets)]
        received_s = sum(bucket.audio_s for bucket in buckets)
        missing_s = now_s - buckets[0].start_s - received_s - max(waits_s)
        # Hysteresis keeps the state steady while outages enter and leave the window.
        limit_s = MAX_MISSING_S / 3 if self._is_intermittent else MAX_MISSING_S
        self._is_intermittent = missing_s >= limit_s
        return self._is_intermittent
