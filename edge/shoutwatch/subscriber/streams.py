"""Keeps a blocked, full or closed stdout or stderr from stopping the pager."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

MAX_BUFFERED_LINES = 10_000
MAX_LINE_BYTES = 65_536
FLUSH_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


@contextlib.contextmanager
def decouple_stream(name: str) -> Iterator[None]:
    """Route "stdout" or "stderr" through a buffer, for this process and its children.

    Writes then never block or fail. Lines that the real stream does not take are dropped.
    """
    stream = getattr(sys, name)
    if stream is None:  # its descriptor was closed before Python started
        setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        yield
        return
    stream_fd = stream.fileno()
    original_fd = os.dup(stream_fd)
    read_fd, write_fd = os.pipe()
    os.dup2(write_fd, stream_fd)
    os.close(write_fd)
    relay = _LineRelay(name, read_fd, original_fd)
    try:
        yield
    finally:
        stream.flush()
        os.dup2(original_fd, stream_fd)  # closes the pipe, which ends the relay
        relay.writer.join(FLUSH_TIMEOUT_S)


class _LineRelay:
    def __init__(self, name: str, read_fd: int, write_fd: int) -> None:
        self._name = name
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()  # b"" ends it
        self._has_warned = False
        self.writer = threading.Thread(target=self._write_lines, args=[write_fd], daemon=True)
        self.writer.start()
        threading.Thread(target=self._read_lines, args=[read_fd], daemon=True).start()

    def _read_lines(self, read_fd: int) -> None:
        with os.fdopen(read_fd, "rb") as pipe:
            while line := pipe.readline(MAX_LINE_BYTES):
                if self._lines.qsize() < MAX_BUFFERED_LINES:
                    self._lines.put(line)
                else:
                    self._warn_once("nothing reads it")
        self._lines.put(b"")

    def _write_lines(self, write_fd: int) -> None:
        while line := self._lines.get():
            try:
                while line:
                    line = line[os.write(write_fd, line) :]
            except OSError as error:
                self._warn_once(error.strerror)

    def _warn_once(self, cause: str | None) -> None:
        """Log, the first time only, that stdout cannot be written because of `cause`."""
        if self._name == "stdout" and not self._has_warned:
            self._has_warned = True
            log.warning("cannot write to stdout (%s); dropping lines, but still paging", cause)
