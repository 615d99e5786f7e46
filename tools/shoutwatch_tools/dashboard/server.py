"""The web server, with limits on slow requests so that threads stay free for alert polling."""

import contextlib
import ctypes
import logging
import socket
import sys
import threading
from collections.abc import Iterator

import waitress
from flask import Flask, abort

from shoutwatch.errors import ShoutwatchError

MAX_REQUEST_BYTES = 32_768  # two notes of 4-byte characters, percent-encoded
MAX_CONCURRENT_EXPORTS = 2  # each holds a thread until it is downloaded
MAX_QUEUED_REQUESTS = 10  # slow requests, each of which holds a thread while it waits
_RESERVED_THREADS = 4
_M_ARENA_MAX = -8  # from glibc's malloc.h


class SlowRequestQueue:
    """Runs slow requests one at a time, which also bounds their memory use."""

    def __init__(self) -> None:
        self._semaphore = threading.Semaphore(MAX_QUEUED_REQUESTS)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def acquire_slot(self) -> Iterator[None]:
        """Wait for the running request, or abort with status 503 if the queue is full."""
        if not self._semaphore.acquire(blocking=False):
            abort(503, "The dashboard is busy with other reports. Try again in a moment.")
        try:
            with self._lock:
                yield
        finally:
            self._semaphore.release()


def create_listener(host: str, port: int) -> socket.socket:
    """Return a TCP socket that listens on `host` and `port`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise ShoutwatchError(
            f"cannot listen on {host} port {port}: {error.strerror}; check --host and --port"
        ) from None


def start_server(app: Flask, listener: socket.socket) -> None:
    """Serve `app` on `listener` in a daemon thread."""
    if sys.platform == "linux":  # otherwise each thread's malloc arena keeps its peak size
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    # SQLite releases the GIL at each row, and by default waits 5 ms to reacquire it.
    sys.setswitchinterval(0.0005)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    server = waitress.create_server(
        app,
        sockets=[listener],
        threads=MAX_CONCURRENT_EXPORTS + MAX_QUEUED_REQUESTS + _RESERVED_THREADS,
        connection_limit=900,  # under the usual limit of 1,024 open files
        asyncore_use_poll=True,
        clear_untrusted_proxy_headers=False,  # access.py reads X-Forwarded-For, untrusted
        channel_timeout=30,
        cleanup_interval=10,
        max_request_body_size=4 * MAX_REQUEST_BYTES,
        outbuf_high_watermark=1 << 20,
    )
    threading.Thread(target=server.run, daemon=True).start()
