"""Writes the subscriber's messages to the history, and reports when it cannot."""

import contextlib
import logging
import sqlite3
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from shoutwatch.reporting.login import Login
from shoutwatch.reporting.payloads import Payload
from shoutwatch.subscriber.fleet import Fleet
from shoutwatch.subscriber.session import Session, Subscriber
from shoutwatch_tools.dashboard.database import Database
from shoutwatch_tools.dashboard.gaps import add_gap
from shoutwatch_tools.dashboard.history import AlertHistory
from shoutwatch_tools.dashboard.marks import MarkStore
from shoutwatch_tools.dashboard.periods import DAY_S, HOUR_S
from shoutwatch_tools.dashboard.publishing import PublishFunction, QueuePublisher
from shoutwatch_tools.dashboard.rooms import get_or_create_room
from shoutwatch_tools.dashboard.sounds import SoundHistory
from shoutwatch_tools.dashboard.uptime import Observation, UptimeTracker

DEFAULT_KEEP_DAYS = 365
TICK_INTERVAL_S = 0.2  # changes of many rooms within one tick share a write
_RETRY_DELAY_S = 2.0
_STALL_TIMEOUT_S = 10.0
_MESSAGE_KINDS = (
    *("alert", "ended", "suppressed", "sound", "sound_ended"),
    *("acknowledge", "set/feedback", "feedback"),
)
_CONNECTED_CONDITIONS = ("ok", "trouble", "deaf", "disarmed")
# Without a roster, a sensor that was not heard for this long has no tile after a restart.
_ROOM_RETENTION_S = 7 * DAY_S

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecorderProblem:
    heading: str
    detail: str


class Recorder:
    """Follows the broker. `roster` maps each expected sensor's id to its location, or to None."""

    def __init__(
        self, database: Database, roster: Mapping[str, str | None], keep_days: int | None = None
    ) -> None:
        self.database = database
        self.history = AlertHistory(database)
        self.marks = MarkStore(self.history)
        self.sounds = SoundHistory(database)
        self.uptime = UptimeTracker(database)
        self.publisher = QueuePublisher(database, self.marks)
        # The value is stored, so that one start without the option does not delete years.
        self.keep_days = database.get_or_set_setting(
            "keep_days", keep_days or DEFAULT_KEEP_DAYS, replace=bool(keep_days)
        )
        with database.open_transaction() as connection:
            for sensor, location in roster.items():
                get_or_create_room(connection, sensor, location, make_current=False)
        self._expected_sensors = set(roster) or self.uptime.get_recent_sensors(
            time.time() - _ROOM_RETENTION_S
        )
        self._observations: dict[str, Observation] = {}
        self._broker_problem: str | None = "Still connecting."
        self._storage_problems: dict[str, str] = {}  # by the name of the thread that failed
        self._last_tick_s = time.monotonic()
        self._next_deletion_s = 0.0
        self._stop_event = threading.Event()
        self.fleet = Fleet(roster, known=self._expected_sensors & self.uptime.get_seen_sensors())
        self._subscriber = Subscriber(
            self.fleet, _MESSAGE_KINDS, self.handle_message, on_poll=self.publish_queued
        )

    def get_problem(self) -> RecorderProblem | None:
        """Return the reason why new alerts cannot be shown, if there is one."""
        if storage_problems := list(self._storage_problems.values()):
            detail = f"{storage_problems[0]}. The broker keeps them meanwhile."
            return RecorderProblem("Alerts cannot be stored", detail)
        if time.monotonic() - self._last_tick_s > _STALL_TIMEOUT_S:
            return RecorderProblem("The dashboard is stuck", "Its disk does not respond.")
        if broker_problem := self._broker_problem:
            return RecorderProblem("No connection to the broker", broker_problem)
        return None

    def get_expected_sensors(self) -> set[str]:
        """Return the ids of the sensors that have a tile."""
        return self._expected_sensors

    def handle_message(self, kind: str, payload: Payload) -> None:
        """Store a message from the subscriber. The broker keeps it until this has returned."""
        now_s = time.time()
        match kind:
            case "alert" | "suppressed":
                self._add_expected_sensor(payload["sensor"])
                self.history.add_alert(payload, now_s, is_suppressed=kind == "suppressed")
            case "ended":
                self.history.add_event_end(payload)
            case "sound" | "sound_ended":
                self.sounds.add_bout(payload, now_s)
            case "acknowledge":
                self.history.add_acknowledgement(payload, now_s)
            case "set/feedback":
                self.marks.add_published_mark(payload)
            case "feedback":
                self.marks.add_feedback(payload)
            case "notice":
                self._handle_notice(payload)
        if kind != "notice":  # its write succeeded
            self._storage_problems.pop("subscriber", None)

    def publish_queued(self, publish: PublishFunction) -> None:
        """Publish queued acknowledgements and marks with `publish`, on the subscriber's thread."""
        online_sensors = {
            sensor
            for sensor, observation in self._observations.items()
            if observation.condition in _CONNECTED_CONDITIONS
        }
        self.publisher.publish_queued(publish, online_sensors, time.monotonic())

    def run_periodic_tasks(self, now_s: float) -> None:
        """Record each room's condition at `now_s`, and delete a batch of expired history."""
        observations = self._observations.copy()
        if self._broker_problem:
            self.uptime.stop()
        else:
            self.uptime.record_observations(observations, now_s)
        cutoff_s = now_s - self.keep_days * DAY_S
        if now_s >= self._next_deletion_s and not self.history.delete_expired_batch(cutoff_s):
            self.uptime.delete_expired(cutoff_s)
            self.sounds.delete_expired(cutoff_s)
            self._next_deletion_s = now_s + HOUR_S
        self._last_tick_s = time.monotonic()

    def run(self, login: Login, session: Session) -> None:
        """Follow the broker until `stop`. Raise LoginRefusedError if it refuses the first login."""
        tick_thread = threading.Thread(target=self._run_tick_loop, daemon=True)
        tick_thread.start()
        try:
            while not self._stop_event.is_set():
                try:
                    self._subscriber.run(login, session)
                except sqlite3.Error as error:
                    self._broker_problem = "Connecting again."
                    self._handle_storage_error("subscriber", error)
        finally:
            self._stop_event.set()
            tick_thread.join(_STALL_TIMEOUT_S)
        with contextlib.suppress(sqlite3.Error):  # the next start closes the spans instead
            self.uptime.stop()

    def stop(self) -> None:
        self._stop_event.set()
        self._subscriber.stop()

    def _handle_notice(self, notice: Payload) -> None:
        """Apply `notice` to the broker's state, a sensor's condition or the list of gaps."""
        name = notice["notice"]
        sensor = notice["sensor"]
        if name == "broker_ok":
            self._observations = {}
            self._broker_problem = None
        elif name == "broker_lost":
            self._observations = {}
            self._broker_problem = notice["detail"] or "The connection was lost."
        elif name == "missing":
            add_gap(self.database, sensor, notice["first"], notice["count"], time.time())
        else:
            self._observations[sensor] = _make_observation(notice)
            if name == "retired":
                self._expected_sensors = self._expected_sensors - {sensor}
            else:
                self._add_expected_sensor(sensor)

    def _add_expected_sensor(self, sensor: str) -> None:
        if sensor not in self._expected_sensors:  # a new set, because other threads read the old
            self._expected_sensors = self._expected_sensors | {sensor}

    def _run_tick_loop(self) -> None:
        """Call `run_periodic_tasks` every TICK_INTERVAL_S until the recorder stops."""
        while not self._stop_event.wait(TICK_INTERVAL_S):
            try:
                self.run_periodic_tasks(time.time())
                self._storage_problems.pop("ticker", None)
            except sqlite3.Error as error:
                self._handle_storage_error("ticker", error)

    def _handle_storage_error(self, thread_name: str, error: sqlite3.Error) -> None:
        """Record `error` as the problem of `thread_name`, log it once, and wait to retry."""
        problem = f"{self.database.path}: {error}"
        if problem not in self._storage_problems.values():
            log.error("%s (still trying)", problem)
        self._storage_problems[thread_name] = problem
        self._stop_event.wait(_RETRY_DELAY_S)


def _make_observation(notice: Payload) -> Observation:
    name = notice["notice"]
    details = {"ok": "", "never_seen": "", "deaf": f"microphone {notice['detail']}"}
    return Observation(
        # An unresponsive sensor is offline too, although the broker has not noticed yet.
        condition="offline" if name == "silent" else name,
        detail=details.get(name, str(notice["detail"])),
        location=notice["location"],
        since_s=datetime.fromisoformat(notice["time"]).timestamp(),
        is_start_known=not notice["earlier"],
    )
