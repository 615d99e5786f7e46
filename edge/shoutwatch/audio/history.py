"""An in-memory buffer of the most recent audio."""

from collections import deque

import numpy as np

from shoutwatch.audio import RATE_HZ


class AudioHistory:
    """Holds `capacity_s` of 16 kHz audio on the detector's time axis.

    The default covers the longest event and its margins.
    """

    def __init__(self, capacity_s: float = 36.0) -> None:
        self._capacity = round(capacity_s * RATE_HZ)
        # Each item is (index of the first sample, samples).
        self._chunks: deque[tuple[int, np.ndarray]] = deque()
        self._end_index = 0

    def append(self, samples: np.ndarray) -> None:
        """Store `samples` without copying, so the caller must not modify them afterwards."""
        oldest_index = self._end_index - self._capacity
        while self._chunks and self._chunks[0][0] + len(self._chunks[0][1]) < oldest_index:
            self._chunks.popleft()
        self._chunks.append((self._end_index, samples))
        self._end_index += len(samples)

    def skip(self, lost_samples: int) -> None:
        """Advance the time axis by `lost_samples` without storing audio."""
        self._end_index += lost_samples

    def get_segment(self, start_s: float, end_s: float) -> np.ndarray:
        """Return the stored `[samples]` between `start_s` and `end_s`, omitting any gaps."""
        start = round(start_s * RATE_HZ)
        end = round(end_s * RATE_HZ)
        overlaps = [
            chunk[max(start - chunk_start, 0) : max(end - chunk_start, 0)]
            for chunk_start, chunk in self._chunks
        ]
        return np.concatenate([np.zeros(0, np.float32), *overlaps])
