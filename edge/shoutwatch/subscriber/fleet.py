"""Tracks the condition of each sensor, and emits a notice when it changes."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch.reporting.payloads import HEALTH_EXPIRY_S, HEARTBEAT_INTERVAL_S, Payload
from shoutwatch.subscriber.outages import MIN_AVAILABILITY, WINDOW_S, OutageHistory

RETAINED_TIMEOUT_S = 3.0  # a broker sends its retained messages immediately after a subscription
RECONNECT_TIMEOUT_S = 15.0  # for a sensor to reconnect to a broker that has restarted
HEARTBEAT_OVERDUE_S = HEARTBEAT_INTERVAL_S + RECONNECT_TIMEOUT_S
MAX_SENSORS = 20_000  # for further sensors, alerts are delivered but no state is kept
UNKNOWN = "unknown"
_DISCONNECTED_CONDITIONS = ("offline", "silent")
_OUTAGE_CONDITIONS = (*_DISCONNECTED_CONDITIONS, "deaf")
_HEALTH_FIELDS = ("microphone", "microphone_error", "refused", "storage_error", "armed")
_INTERMITTENT_DETAIL = (
    f"intermittent (listening for under {MIN_AVAILABILITY:.0%} "
    f"of the last {WINDOW_S / 60:.0f} minutes)"
)


def make_notice(
    condition: str, previous: str, detail: object = "", age_s: float | None = 0
) -> Payload:
    """Build a notice of a `condition` that began `age_s` ago. None (unknown) sets `earlier`."""
    return {
        "time": format_rfc3339(time.time() - (age_s or 0)),
        "earlier": age_s is None,
        "notice": condition,
        "previous": previous,
        "sensor": None,
        "location": None,
        "detail": str(detail),
    }


class _Condition(NamedTuple):
    name: str
    detail: str = ""


@dataclass
class _ConnectionState:
    """What a sensor has published during the current connection to the broker."""

    start_s: float
    last_heartbeat_s: float
    status: str | None = None
    health: Payload = field(default_factory=dict)
    has_live_message: bool = False
    has_current_health: bool = False  # retained, but recent enough to show that the sensor runs
    last_announcement: tuple[str, str | None, bool] | None = None


@dataclass
class _SensorState:
    connection: _ConnectionState
    location: str | None = None
    is_known: bool = False  # it has published at some time, possibly before this process started
    reported_condition: str = UNKNOWN
    has_fault: bool = False
    last_outage_condition: str = "offline"
    outages: OutageHistory = field(default_factory=OutageHistory)

    def get_condition(self, now_s: float, retain_available: bool) -> _Condition:
        """Return the most severe condition that applies at `now_s`, regardless of history."""
        state = self.connection
        if state.status == "offline":
            return _Condition("offline")
        if timeout_condition := self._get_timeout_condition(now_s, retain_available):
            return timeout_condition
        health = state.health
        heartbeat_age_s = now_s - state.last_heartbeat_s
        is_settled = heartbeat_age_s > RETAINED_TIMEOUT_S
        if not (health and (state.status or state.has_live_message or is_settled)):
            return _Condition("ok" if state.has_live_message and is_settled else UNKNOWN)
        if health["microphone"] not in ("ok", "starting"):
            parts = (health["microphone"], health["microphone_error"])
            return _Condition("deaf", ": ".join(str(part) for part in parts if part))
        if not (state.has_live_message or state.has_current_health):
            return _Condition(UNKNOWN)
        if delivery_error := health["refused"] or health["storage_error"]:
            return _Condition("trouble", str(delivery_error))
        return _Condition("disarmed" if health["armed"] is False else "ok")

    def _get_timeout_condition(self, now_s: float, retain_available: bool) -> _Condition | None:
        """Return the sensor's condition if its heartbeat is overdue at `now_s`, or else None."""
        state = self.connection
        was_disconnected = self.reported_condition in _DISCONNECTED_CONDITIONS
        if state.has_live_message or not retain_available:
            deadline_s = state.last_heartbeat_s + HEALTH_EXPIRY_S
        elif state.health:
            deadline_s = max(
                state.last_heartbeat_s + HEARTBEAT_OVERDUE_S, state.start_s + RECONNECT_TIMEOUT_S
            )
        elif self.is_known and not was_disconnected:
            deadline_s = state.start_s + RECONNECT_TIMEOUT_S
        else:
            deadline_s = state.start_s + RETAINED_TIMEOUT_S
        if now_s <= deadline_s:
            return None
        if not self.is_known:
            return _Condition("never_seen", "expected, but unknown to the broker")
        if self.reported_condition == "offline" and state.status is None:
            return _Condition("offline")  # the broker has lost the retained last will
        return _Condition("silent", "its heartbeat has stopped")

    def record_availability(self, condition: str, now_s: float) -> None:
        """Update `outages`. `starting` prolongs an outage, and the next fault begins a new one."""
        had_fault = self.has_fault
        self.has_fault = condition in _OUTAGE_CONDITIONS
        if self.has_fault:
            self.last_outage_condition = condition
            if not had_fault:
                self.outages.start_outage(now_s)
        elif self.connection.health.get("microphone") != "starting":
            self.outages.end_outage(now_s)


class Fleet:
    """Derives each sensor's condition from its status and health.

    `expected` maps sensor ids to locations. `known` lists ids that have published before, so that
    they are reported even if the broker has lost its retained messages. Times are seconds on a
    monotonic clock. A condition is announced once per connection, and then whenever it or the
    sensor's location changes.
    """

    def __init__(
        self, expected: Mapping[str, str | None] | None = None, known: Iterable[str] = ()
    ) -> None:
        self.expected = dict(expected or {})
        self._sensors = {
            sensor_id: _SensorState(_ConnectionState(0.0, 0.0), location or None)
            for sensor_id, location in self.expected.items()
        }
        self._retain_available = True
        self._max_retained_age_s = math.inf
        for sensor_id in known:
            self.add_known_sensor(sensor_id)

    def __bool__(self) -> bool:
        return any(sensor.is_known for sensor in self._sensors.values())

    def add_known_sensor(self, sensor_id: str, location: str | None = None) -> None:
        """Add to `known`. Call this before connecting."""
        sensor = self._sensors.setdefault(sensor_id, _SensorState(_ConnectionState(0.0, 0.0)))
        sensor.location = sensor.location or location
        sensor.is_known = True

    def reset_connection_state(
        self, now_s: float, retain_available: bool = True, max_retained_age_s: float = math.inf
    ) -> None:
        """Discard status and health after a reconnection; retained messages restore them.

        A retained health older than `max_retained_age_s` may have been saved before a power cut.
        It does not count as evidence that its sensor is running.
        """
        self._retain_available = retain_available
        self._max_retained_age_s = max_retained_age_s
        for sensor in self._sensors.values():
            sensor.connection = _ConnectionState(now_s, now_s)

    def get_location(self, sensor_id: str) -> str | None:
        """Return the last known location of `sensor_id`, or None."""
        return self._sensors[sensor_id].location if sensor_id in self._sensors else None

    def process_message(
        self, sensor_id: str, kind: str, payload: Payload, now_s: float, age_s: float | None = 0
    ) -> list[Payload]:
        """Apply a validated message, and return the notices that it causes.

        `age_s` is 0 for a live message. For a retained one it is positive, or None if unknown.
        """
        if kind not in ("status", "health") or not payload:
            return []
        if kind == "status" and not payload["status"]:
            return self._remove_sensor(sensor_id, now_s)
        if sensor_id not in self._sensors:
            if len(self._sensors) >= MAX_SENSORS:
                return []
            self._sensors[sensor_id] = _SensorState(_ConnectionState(now_s, now_s))
        sensor = self._sensors[sensor_id]
        sensor.location = payload.get("location") or sensor.location
        sensor.is_known = True
        state = sensor.connection
        is_live = age_s == 0
        if kind == "health":
            state.last_heartbeat_s = now_s - (age_s or 0)
            state.health = {key: payload.get(key) for key in _HEALTH_FIELDS}
            state.has_current_health = self._is_current(age_s)
        else:
            if is_live and payload["status"] != state.status:
                state.last_heartbeat_s = now_s
                if state.status == "offline":
                    state.health = {}  # it describes the sensor's previous run
            state.status = payload["status"]
        state.has_live_message |= is_live
        condition_age_s = age_s if kind == "status" or is_live else None
        return self._report_condition(sensor_id, now_s, condition_age_s)

    def check_timeouts(self, now_s: float) -> list[Payload]:
        """Return the notices that the passage of time causes. Call this about once a second."""
        notices = []
        for sensor_id, sensor in self._sensors.items():
            age_s = 0 if sensor.connection.last_announcement else None
            notices += self._report_condition(sensor_id, now_s, age_s)
        return notices

    def _is_current(self, age_s: float | None) -> bool:
        """Return whether a retained `health` of age `age_s` (None if unknown) is still trusted."""
        if age_s is None:
            return self._max_retained_age_s == math.inf
        return age_s <= min(self._max_retained_age_s, HEARTBEAT_OVERDUE_S)

    def _remove_sensor(self, sensor_id: str, now_s: float) -> list[Payload]:
        if not (sensor := self._sensors.pop(sensor_id, None)):
            return []
        if sensor_id in self.expected:
            self._sensors[sensor_id] = _SensorState(
                _ConnectionState(now_s, now_s),
                sensor.location,
                reported_condition=sensor.reported_condition,
            )
            return []
        notice = make_notice("retired", sensor.reported_condition)
        return [notice | {"sensor": sensor_id, "location": sensor.location}]

    def _report_condition(self, sensor_id: str, now_s: float, age_s: float | None) -> list[Payload]:
        """Return a list with one notice if the sensor's condition or location has changed."""
        sensor = self._sensors[sensor_id]
        condition, detail = sensor.get_condition(now_s, self._retain_available)
        if condition == UNKNOWN:
            return []
        sensor.record_availability(condition, now_s)
        is_intermittent = sensor.outages.is_intermittent(now_s)
        if is_intermittent:
            condition = sensor.last_outage_condition
            detail = f"{_INTERMITTENT_DETAIL}; {detail}" if detail else _INTERMITTENT_DETAIL
        announcement = (condition, sensor.location, is_intermittent)
        if announcement == sensor.connection.last_announcement:
            return []
        sensor.connection.last_announcement = announcement
        previous = sensor.reported_condition
        sensor.reported_condition = condition
        if condition == "ok" and previous not in ("ok", UNKNOWN):
            detail = f"no longer {previous.replace('_', ' ')}"
        if age_s and condition != "offline":  # a retained status dates only `offline`
            age_s = None
        notice = make_notice(condition, previous, detail, age_s)
        return [notice | {"sensor": sensor_id, "location": sensor.location}]
