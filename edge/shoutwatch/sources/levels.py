"""The peak and mean level of the audio between two health reports."""

import threading
from typing import NamedTuple

from shoutwatch.sources.pcm import AudioBlock, to_level_dbfs

# The peak is the highest RMS over this long, whatever the source's block size. It is a little
# under ALSA's 0.24 s block, so that each of those is one window.
PEAK_WINDOW_S = 0.2


class LevelSummary(NamedTuple):
    peak_dbfs: float  # the highest RMS level of any window of about PEAK_WINDOW_S
    mean_dbfs: float  # the level of the mean power (Leq)


class LevelMeter:
    """Accumulates levels in the capture thread, for another thread to take."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._window_energy = self._window_s = 0.0
        self._total_energy = self._total_s = self._peak_power = 0.0

    def add_block(self, block: AudioBlock) -> None:
        """Include `block` in the next summary."""
        self._window_energy += 10 ** (block.level_dbfs / 10) * block.duration_s
        self._window_s += block.duration_s
        if self._window_s >= PEAK_WINDOW_S:
            with self._lock:
                self._peak_power = max(self._peak_power, self._window_energy / self._window_s)
                self._total_energy += self._window_energy
                self._total_s += self._window_s
            self._window_energy = self._window_s = 0.0

    def take_summary(self) -> LevelSummary | None:
        """Return the levels of the windows completed since the last call, or None if none was."""
        with self._lock:
            if not self._total_s:
                return None
            mean_power = self._total_energy / self._total_s
            summary = LevelSummary(to_level_dbfs(self._peak_power), to_level_dbfs(mean_power))
            self._total_energy = self._total_s = self._peak_power = 0.0
        return summary
