"""Wall-clock time and its synchronisation state. A Pi's clock is wrong until NTP sets it."""

import ctypes
import time
from pathlib import Path

TIMESYNCD_FLAG = Path("/run/systemd/timesync/synchronized")
TIME_ERROR = 5  # from adjtimex(2): the kernel's clock is not synchronised


class Clock:
    def __init__(self) -> None:
        self._synced = False
        self._adjtimex = ctypes.CDLL(None).adjtimex

    def get_time(self) -> float:
        return time.time()

    def is_synced(self) -> bool:
        """Return whether NTP has set the clock since this process started.

        The result stays True, because the kernel clears its flag after hours without NTP, when
        the clock is still approximately correct.
        """
        self._synced = (
            self._synced
            or TIMESYNCD_FLAG.exists()
            # A zeroed struct timex queries the state without changing it.
            or 0 <= self._adjtimex(ctypes.create_string_buffer(512)) < TIME_ERROR
        )
        return self._synced


def format_rfc3339(epoch_s: float) -> str:
    """Format the Unix time `epoch_s` in UTC, with milliseconds."""
    seconds, milliseconds = divmod(int(epoch_s * 1000), 1000)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{milliseconds:03}Z"
