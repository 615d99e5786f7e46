"""A queue through which other threads pass calls and exceptions to the main thread."""

import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any


class CallQueue:
    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def enqueue(self, function: Callable[..., object], *args: Any) -> None:
        """Queue `function(*args)`. Never blocks, and is safe in a signal handler."""
        self._calls.put(functools.partial(function, *args))

    def notify(self) -> None:
        """Wake the main thread with an empty call."""
        self.enqueue(lambda: None)

    def run_next_call(self, timeout_s: float) -> bool:
        """Run the next call. Returns False if none arrives within `timeout_s`."""
        call = None
        with contextlib.suppress(queue.Empty):
            call = self._calls.get(timeout=timeout_s)
        if call:
            call()
        return call is not None

    def spawn_thread(self, target: Callable[[], None]) -> threading.Thread:
        """Run `target` in a daemon thread. `run_next_call` re-raises its exception, if any."""

        def run_target() -> None:
            try:
                target()
            except BaseException as error:
                self.enqueue(_raise_error, error)

        # The context identifies the sensor in log records.
        context = contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=[run_target], daemon=True)
        thread.start()
        return thread


def _raise_error(error: BaseException) -> None:
    raise error
