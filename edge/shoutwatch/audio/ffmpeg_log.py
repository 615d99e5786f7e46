"""Access to FFmpeg's error log, which names causes that its error codes do not."""

import contextlib
import threading
from collections.abc import Iterator

import av.logging

LogEntry = tuple[int, str, str]  # PyAV's (level, component, message)

_lock = threading.Lock()
_original_levels: list[int | None] = []  # one item per active capture; the first is restored


@contextlib.contextmanager
def capture_ffmpeg_errors() -> Iterator[list[LogEntry]]:
    """Yield a list that receives the errors and warnings logged in this thread.

    They can contain a URL with its password, so they must never be shown. PyAV's log level is
    global, and is restored when the last thread stops capturing.
    """
    with _lock:
        _original_levels.append(av.logging.get_level())
        av.logging.set_level(av.logging.WARNING)
        av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture(local=True) as entries:
            yield entries
    finally:
        with _lock:
            original_level = _original_levels.pop()
            if not _original_levels:
                av.logging.set_level(original_level)
