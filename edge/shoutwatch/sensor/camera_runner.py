"""Runs one camera's sensor in a thread, and restarts it as systemd restarts a process."""

import contextvars
import gc
import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoutwatch.addresses import CameraAddress
from shoutwatch.config import load_config
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.sensor.service import Sensor, open_sensor

RESTART_DELAYS_S = (1, 2, 4, 8, 15)
STABLE_RUN_S = 60.0  # a run that lasts this long resets the restart delay
# Checks, a second apart, without a heartbeat. A clock would count a suspended process as hung.
MAX_MISSED_CHECKS = 30

_camera_name: contextvars.ContextVar[str] = contextvars.ContextVar("camera_name")

log = logging.getLogger(__name__)


def prefix_camera_name(record: logging.LogRecord) -> bool:
    """A logging filter that prefixes `record` with the name of the current thread's camera."""
    if name := _camera_name.get(None):
        record.msg = f"{name}: {record.getMessage()}"
        record.args = None
    return True


class CameraRunner:
    """The supervisor, and the ServiceNotifier, of the sensor in `config_path`.

    `flags` override the config, as in `load_config`. The config is read again at each restart.
    """

    watchdog_interval_s = MAX_MISSED_CHECKS / 6

    def __init__(self, config_path: Path, flags: Mapping[str, Any]) -> None:
        self.name = config_path.stem
        self.problem: str | None = "starting"  # why the camera is not listening
        self.has_started = False
        self.error_type: type[Exception] | None = None  # of the latest failure
        self.hang_count = 0
        self.first_attempt_done = threading.Event()
        self._config_path = config_path
        self._flags = flags
        self._sensor: Sensor | None = None
        self._missed_check_count = 0
        self._logged_error: str | None = None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_until_stopped, daemon=True)

    @property
    def is_hung(self) -> bool:
        return self._missed_check_count >= MAX_MISSED_CHECKS

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Request a shutdown, without waiting for it."""
        self._stop_event.set()
        if sensor := self._sensor:
            sensor.stop()

    def join(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def check_heartbeat(self) -> None:
        """Take a hung sensor offline, and request its restart. Call it once a second.

        A thread cannot be killed, so the restart waits for those that write to the state directory.
        """
        self._missed_check_count += 1
        if self._missed_check_count == MAX_MISSED_CHECKS:
            self.hang_count += 1
            self.problem = f"no response for {MAX_MISSED_CHECKS} s"
            log.error("%s: %s; it is offline until it can be restarted", self.name, self.problem)
            if sensor := self._sensor:
                sensor.abandon()

    def notify_ready(self) -> None:
        self.has_started = True
        self._logged_error = None
        self.first_attempt_done.set()

    def notify_stopping(self) -> None:
        self.problem = "stopping"

    def notify_status(self, text: str, is_fault: bool) -> None:
        self.problem = text if is_fault else None

    def notify_watchdog(self) -> None:
        self._missed_check_count = 0

    def _run_until_stopped(self) -> None:
        _camera_name.set(self.name)
        failure_count = 0
        while True:
            start_s = time.monotonic()
            try:
                self._run_sensor()
            except Exception as error:  # no failure may reach the other cameras
                self._report_failure(error)
            if self._stop_event.is_set():
                return
            self.first_attempt_done.set()
            gc.collect()  # reference cycles hold the sensor's interpreter and descriptors
            if time.monotonic() - start_s >= STABLE_RUN_S:
                failure_count = 0
            self.notify_watchdog()
            delay_s = RESTART_DELAYS_S[min(failure_count, len(RESTART_DELAYS_S) - 1)]
            if self._stop_event.wait(delay_s):
                return
            self.notify_watchdog()
            failure_count += 1

    def _run_sensor(self) -> None:
        settings = load_config(self._config_path, self._flags)
        # ALSA needs the process's main thread for SIGALRM, and there is only one standard input.
        if not isinstance(settings.source, CameraAddress):
            raise UsageError(
                f"{self._config_path}: source must be a camera's URL; "
                "run a microphone or a pipe with --config"
            )
        with open_sensor(settings, self) as sensor:
            self._sensor = sensor
            self.problem = "starting"
            try:
                if not self._stop_event.is_set():
                    sensor.run()
            finally:
                sensor.join_workers()
                self._sensor = None

    def _report_failure(self, error: Exception) -> None:
        is_expected = isinstance(error, ShoutwatchError | OSError)
        self.problem = str(error) if is_expected else f"crashed with {type(error).__name__}"
        self.error_type = type(error)
        if not is_expected:
            log.error("%s; restarting it", self.problem, exc_info=error)
        elif self.problem != self._logged_error:
            log.error("%s", self.problem)
        self._logged_error = self.problem
