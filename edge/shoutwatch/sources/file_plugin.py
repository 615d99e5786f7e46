"""Makes ALSA's `file` plugin safe to capture from.

It returns a whole period even when its input had less, and the rest is uninitialised memory. So
its input is found among this process's descriptors, and a period is read only once it is there.
"""

import array
import contextlib
import fcntl
import os
import select
import stat
import termios
import time
from pathlib import Path


def find_library_descriptors() -> set[int]:
    """Return the read-only descriptors opened by C libraries. Python's are never inheritable."""
    descriptors = set()
    for descriptor in (int(entry.name) for entry in Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if mode == os.O_RDONLY and os.get_inheritable(descriptor):
                descriptors.add(descriptor)
    return descriptors


def is_null_device(poll_descriptor: int) -> bool:
    """Return whether `poll_descriptor` belongs to ALSA's `null` PCM, which has no clock."""
    return Path(f"/proc/self/fd/{poll_descriptor}").readlink() == Path("/dev/full")


class FilePluginInput:
    """The file or FIFO that the plugin reads through `descriptor`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._mode = os.fstat(descriptor).st_mode

    def wait_for_bytes(self, byte_count: int) -> bool:
        """Return whether `byte_count` bytes can be read, waiting up to about 0.2 s for them."""
        if self._has_bytes(byte_count):
            return True
        select.select([self._descriptor], [], [], 0.2)
        if not self._has_bytes(byte_count):
            time.sleep(0.02)
        return self._has_bytes(byte_count)

    def _has_bytes(self, byte_count: int) -> bool:
        if stat.S_ISFIFO(self._mode):
            available_bytes = array.array("i", [0])
            fcntl.ioctl(self._descriptor, termios.FIONREAD, available_bytes)
            return available_bytes[0] >= byte_count
        if stat.S_ISREG(self._mode):
            position = os.lseek(self._descriptor, 0, os.SEEK_CUR)
            return os.fstat(self._descriptor).st_size - position >= byte_count
        return True
