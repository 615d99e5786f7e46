"""A pool of processes that ends with its command: at Ctrl-C, at an error, or when it is killed."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import active_children, get_context, parent_process
from typing import TypeVar

from shoutwatch.errors import ShoutwatchError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Forked workers start at once, with the loaded model and the command's logging.
_CONTEXT = get_context("fork" if sys.platform == "linux" else None)
_is_busy = _is_interrupted = False  # the state of a worker process


def map_in_processes(
    function: Callable[[Item], Result], items: Sequence[Item], worker_count: int
) -> Iterator[Result]:
    """Like `map`, in `worker_count` processes. `function` and `items` must be picklable."""
    existing_children = set(active_children())
    chunk_size = min(len(items) // (8 * worker_count) + 1, 16)
    pool = ProcessPoolExecutor(worker_count, _CONTEXT, initializer=_initialize_worker)
    try:
        yield from pool.map(partial(_run_job, function), items, chunksize=chunk_size)
    except BrokenProcessPool:
        raise ShoutwatchError("a worker process was killed, perhaps for lack of memory") from None
    except BaseException:  # waiting for the workers to finish their files could take hours
        workers = set(active_children()) - existing_children
        for pid in [worker.pid for worker in workers if worker.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT)
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, _on_sigint)
    threading.Thread(target=_wait_for_parent_and_exit, daemon=True).start()


def _on_sigint(*_: object) -> None:
    """Interrupt only a running job: a partial result in the pipe would deadlock the pool."""
    global _is_interrupted
    is_first_signal = not _is_interrupted
    _is_interrupted = True
    if _is_busy and is_first_signal:
        raise KeyboardInterrupt


def _run_job(function: Callable[[Item], Result], item: Item) -> Result:
    global _is_busy
    try:
        _is_busy = True
        if _is_interrupted:
            raise KeyboardInterrupt
        return function(item)
    finally:
        _is_busy = False


def _wait_for_parent_and_exit() -> None:
    if parent := parent_process():
        parent.join()
        os._exit(1)
