"""Runs every camera of a directory in one process, and reports to systemd for all of them."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.sensor.call_queue import CallQueue
from shoutwatch.sensor.camera_runner import CameraRunner
from shoutwatch.sensor.systemd import SystemdNotifier

CHECK_INTERVAL_S = 1.0
START_TIMEOUT_S = 5.0  # then the next camera starts, without waiting for this one
STOP_TIMEOUT_S = 3.0
# Restarting the process interrupts the healthy cameras, so one camera may not cause it more often.
MIN_PROCESS_UPTIME_S = 600.0
MAX_HANGS = 4  # of one camera; each may leave a thread and its detector in memory

log = logging.getLogger(__name__)


def list_camera_configs(directory: Path) -> list[Path]:
    """Return the `.toml` files in `directory`, sorted, except hidden ones. Raises UsageError."""
    try:
        paths = [path for path in directory.iterdir() if path.suffix == ".toml"]
    except OSError as error:
        raise UsageError(f"--cameras {directory}: {error.strerror}; give a directory") from None
    paths = [path for path in paths if not path.name.startswith(".")]
    if not paths:
        raise UsageError(f"--cameras {directory}: no config found; write NAME.toml for each camera")
    return sorted(paths)


def requires_process_restart(runners: Sequence[CameraRunner], uptime_s: float) -> bool:
    """Return whether systemd's watchdog should restart a process that has run for `uptime_s`."""
    if all(runner.is_hung for runner in runners):
        return True
    return uptime_s >= MIN_PROCESS_UPTIME_S and any(
        runner.is_hung or runner.hang_count >= MAX_HANGS for runner in runners
    )


class CameraGroup:
    """One sensor for each config in `directory`. `flags` override every config."""

    def __init__(self, directory: Path, flags: Mapping[str, Any]) -> None:
        self._directory = directory
        self._runners = [CameraRunner(path, flags) for path in list_camera_configs(directory)]
        self._notifier = SystemdNotifier()
        self._call_queue = CallQueue()
        self._stopping = False

    def stop(self) -> None:
        """Make `run` return. Safe in a signal handler."""
        self._stopping = True
        self._call_queue.notify()

    def run(self) -> None:
        """Run until `stop`. Raises ShoutwatchError if no camera can start."""
        log.info("starting the cameras %s", ", ".join(runner.name for runner in self._runners))
        try:
            # In sequence, so that of two configs with one id, the same one runs every time.
            for runner in self._runners:
                runner.start()
                runner.first_attempt_done.wait(0 if self._stopping else START_TIMEOUT_S)
            self._supervise_runners()
        finally:
            self._notifier.notify_stopping()
            for runner in self._runners:
                runner.stop()
        deadline = time.monotonic() + STOP_TIMEOUT_S
        for runner in self._runners:
            runner.join(max(deadline - time.monotonic(), 0))

    def _supervise_runners(self) -> None:
        start_s = time.monotonic()
        reported_status = None
        is_ready = False
        while not self._stopping:
            if not is_ready and (is_ready := self._check_any_started()):
                self._notifier.notify_ready()
            for runner in self._runners:
                runner.check_heartbeat()
            if not requires_process_restart(self._runners, time.monotonic() - start_s):
                self._notifier.notify_watchdog()
            if (status := self._format_status()) != reported_status:
                self._notifier.notify_status(status)
                reported_status = status
            self._call_queue.run_next_call(CHECK_INTERVAL_S)

    def _check_any_started(self) -> bool:
        """Return whether a camera has started. Raises if each one has failed to."""
        error_types = {runner.error_type for runner in self._runners}
        if any(runner.has_started for runner in self._runners):
            return True
        if None in error_types:
            return False
        error_type = UsageError if error_types == {UsageError} else ShoutwatchError
        raise error_type(f"no camera in {self._directory} could start")

    def _format_status(self) -> str:
        problems = [
            f"{runner.name}: {runner.problem}" for runner in self._runners if runner.problem
        ]
        total_count = len(self._runners)
        summary = f"listening to {total_count - len(problems)} of {total_count} cameras"
        return ". ".join([summary, *problems])
