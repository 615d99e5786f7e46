"""Follows a fleet through a persistent MQTT session, and delivers each event once."""

import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shoutwatch.reporting.broker_errors import BrokerError, LoginRefusedError
from shoutwatch.reporting.connection import BrokerLimits, Message, compute_message_age_s
from shoutwatch.reporting.login import Login
from shoutwatch.reporting.messages import parse_message
from shoutwatch.reporting.payloads import HEALTH_EXPIRY_S, OFFLINE_EXPIRY_S, Payload
from shoutwatch.subscriber.connections import EVENT_KINDS, ConsumerConnections
from shoutwatch.subscriber.deduplication import MAX_DEDUPLICATION_KEYS, Deduplicator
from shoutwatch.subscriber.fleet import RECONNECT_TIMEOUT_S, UNKNOWN, Fleet, make_notice
from shoutwatch.subscriber.known_sensors import KnownSensorStore
from shoutwatch.subscriber.ownership import lock_session

SESSION_EXPIRY_S = 7 * 86_400
TEMPORARY_SESSION_EXPIRY_S = 600
NO_SENSOR_TIMEOUT_S = 10.0
BACKLOG_IDLE_S = 1.0  # after this long without an event, the broker's queue is probably empty
_RESPONSE_KINDS = ("acknowledge", "set/feedback")  # from other consumers; they have no id

# Takes a sensor id, a topic leaf and a payload. Returns None, or the broker's refusal.
PublishFunction = Callable[[str, str, Payload], str | None]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    client_id: str
    expiry_s: int
    deduplicator: Deduplicator
    path: Path | None = None  # of its files, without a suffix


def open_session(
    state_directory: Path,
    session_key: str,
    max_keys: int = MAX_DEDUPLICATION_KEYS,
    group: str | None = None,
) -> Session:
    """Lock and resume the session of this machine, `state_directory` and `session_key`.

    If another process holds it, return a temporary session. For `group`, see `lock_session`.
    """
    if path := lock_session(state_directory, session_key, group):
        deduplicator = Deduplicator(path.with_suffix(".seen"), max_keys)
        return Session(f"shoutwatch.alerts.{path.name}", SESSION_EXPIRY_S, deduplicator, path)
    log.warning(
        "another process holds this session in %s, so this one gets no backlog and saves nothing",
        state_directory,
    )
    temporary_client_id = f"shoutwatch.alerts.{os.urandom(6).hex()}"
    return Session(temporary_client_id, TEMPORARY_SESSION_EXPIRY_S, Deduplicator(None, max_keys))


class Subscriber:
    """Calls `on_message(kind, payload)` for each message of `kinds`, and with kind "notice".

    `kinds` may hold any of `EVENT_KINDS`, and "feedback". An event is acknowledged to the broker
    only after `on_message` returns. Notices are those of `fleet`, and `broker_ok`, `broker_lost`
    and `missing`. While connected and past the backlog, `on_poll(publish)` is called after each
    message and at least every 0.25 s. Both callbacks run on the thread that calls `run`.
    """

    def __init__(
        self,
        fleet: Fleet,
        kinds: tuple[str, ...],
        on_message: Callable[[str, Payload], None],
        on_poll: Callable[[PublishFunction], None] | None = None,
    ) -> None:
        self._fleet = fleet
        self._kinds = kinds
        self._on_message = on_message
        self._on_poll = on_poll
        self._stopping = False
        self._was_connected = False
        self._broker_state = UNKNOWN
        # The monotonic clock starts at boot, which may have followed a power cut.
        self._outage_start_s = 0.0 if time.monotonic() < HEALTH_EXPIRY_S else None
        # By sensor: a `last_alert` that has not arrived on the `alert` topic.
        self._unconfirmed_alerts: dict[str, Payload] = {}
        self._last_event_s = 0.0

    def stop(self) -> None:
        """Make `run` return. Safe in a signal handler."""
        self._stopping = True

    def run(self, login: Login, session: Session) -> None:
        """Follow the broker until `stop`, reconnecting as needed.

        Raises LoginRefusedError if the broker refuses the first connection.
        """
        sensors_path = session.path.with_suffix(".sensors") if session.path else None
        self._known_sensors = KnownSensorStore(sensors_path, self._fleet)
        last_error = None
        while not self._stopping:
            try:
                with ConsumerConnections(
                    login, session.client_id, session.expiry_s, self._kinds, self._fleet.expected
                ) as connections:
                    self._was_connected = True
                    last_error = None
                    log.info("following %s", login.broker)
                    _warn_of_limits(connections.limits, session)
                    self._report_broker_state("broker_ok", login.broker)
                    self._reset_fleet(connections.limits)
                    self._receive_messages(connections, session.deduplicator)
            except BrokerError as error:
                if isinstance(error, LoginRefusedError) and not self._was_connected:
                    raise
                if str(error) != last_error:
                    log.warning("%s (still trying)", error)
                last_error = str(error)
                if self._broker_state != "broker_lost":
                    was_following = self._broker_state == "broker_ok"
                    self._outage_start_s = time.monotonic() if was_following else 0.0
                    self._report_broker_state("broker_lost", error)
                time.sleep(0.5)
        self._known_sensors.save_changes()

    def _report_broker_state(self, broker_state: str, detail: object) -> None:
        self._on_message("notice", make_notice(broker_state, self._broker_state, detail))
        self._broker_state = broker_state

    def _reset_fleet(self, limits: BrokerLimits) -> None:
        """After an outage, trust only the health that a sensor published on reconnecting."""
        now_s = time.monotonic()
        max_retained_age_s = math.inf
        if self._outage_start_s is not None:
            outage_s = now_s - self._outage_start_s + 1  # brokers count whole seconds
            # The cap holds where the broker's clock stood still during a power cut.
            max_retained_age_s = min(outage_s, RECONNECT_TIMEOUT_S)
        self._fleet.reset_connection_state(now_s, limits.retain_available, max_retained_age_s)

    def _receive_messages(
        self, connections: ConsumerConnections, deduplicator: Deduplicator
    ) -> None:
        start_s = next_check_s = subscribed_s = time.monotonic()
        self._last_event_s = 0.0
        is_caught_up = has_warned = False
        while not self._stopping:
            is_idle = True
            for message in connections.receive_messages(0.25):
                self._handle_message(message, deduplicator)
                is_idle = False
            now_s = time.monotonic()
            is_past_timeout = now_s > start_s + NO_SENSOR_TIMEOUT_S
            if self._on_poll and (is_caught_up or is_past_timeout):
                self._on_poll(connections.publish)
            if now_s < next_check_s:
                continue
            next_check_s = now_s + 0.5
            is_drained = now_s > max(subscribed_s, self._last_event_s) + BACKLOG_IDLE_S
            if is_drained and (self._unconfirmed_alerts or not is_caught_up):
                if subscribed_s < self._last_event_s:
                    # A full queue may have dropped the retained `last_alert` too. If no event
                    # arrives with the broker's response, the pause was not a network stall.
                    connections.subscribe_to_events()
                    subscribed_s = time.monotonic()
                elif is_idle:
                    self._recover_unconfirmed_alerts(deduplicator)
                    is_caught_up = True
            if is_caught_up or is_past_timeout:
                self._emit_fleet_notices(self._fleet.check_timeouts(now_s))
            self._known_sensors.save_changes()
            if is_past_timeout and not has_warned and not self._fleet:
                log.warning("no sensor yet; check that the broker's ACL lets this user read them")
                has_warned = True

    def _handle_message(self, message: Message, deduplicator: Deduplicator) -> None:
        """Validate `message`, and pass it to the fleet's state or to `on_message` by its kind."""
        try:
            sensor_id, kind, payload = parse_message(message.topic, bytes(message.payload))
        except ValueError as error:
            log.warning("skipped a message on %.100a: %s", message.topic, error)
            return
        now_s = time.monotonic()
        if kind in ("status", "health"):
            age_s = _get_age_s(message, kind)
            notices = self._fleet.process_message(sensor_id, kind, payload, now_s, age_s)
            self._emit_fleet_notices(notices)
        elif kind == "last_alert":
            if payload and _make_deduplication_key("alert", payload) not in deduplicator:
                self._unconfirmed_alerts[sensor_id] = payload
        elif kind in self._kinds and payload:
            location = payload.get("location") or self._fleet.get_location(sensor_id)
            payload |= {"sensor": sensor_id, "location": location}
            if kind in EVENT_KINDS:
                self._last_event_s = now_s
            if kind in _RESPONSE_KINDS and message.retain:
                # At every reconnection it would answer the alerts that have arrived since.
                log.warning("skipped a retained message on %.100a", message.topic)
            elif kind in (*_RESPONSE_KINDS, "feedback"):
                self._on_message(kind, payload)
            else:
                self._deliver_once(kind, payload, deduplicator)

    def _recover_unconfirmed_alerts(self, deduplicator: Deduplicator) -> None:
        """Deliver each `last_alert` that was dropped, since no later alert may reveal the gap."""
        for sensor_id, alert in self._unconfirmed_alerts.items():
            if deduplicator.find_missing_numbers(alert) is not None:
                location = alert.get("location") or self._fleet.get_location(sensor_id)
                recovered_alert = alert | {"late": True, "location": location}
                self._deliver_once("alert", recovered_alert, deduplicator)
            elif "number" in alert and _make_deduplication_key("alert", alert) not in deduplicator:
                # It predates this session. Record its number, so that later gaps are detected.
                deduplicator.add(_make_deduplication_key("last_alert", alert), alert)
        self._unconfirmed_alerts = {}

    def _deliver_once(self, kind: str, payload: Payload, deduplicator: Deduplicator) -> None:
        """Pass `payload` to `on_message` unless it is a repeat, after any notice of a gap."""
        if (key := _make_deduplication_key(kind, payload)) in deduplicator:
            return
        if kind == "alert" and (gap := deduplicator.find_missing_numbers(payload)):
            detail = f"{len(gap)} of its alerts never arrived (numbers {gap[0]} to {gap[-1]})"
            notice = make_notice("missing", UNKNOWN, detail, None)
            notice |= {"sensor": payload["sensor"], "location": payload["location"]}
            notice |= {"count": len(gap), "first": gap[0], "last": gap[-1]}
            self._on_message("notice", notice)
        self._on_message(kind, payload)
        deduplicator.add(key, payload if kind == "alert" else None)

    def _emit_fleet_notices(self, notices: list[Payload]) -> None:
        for notice in notices:
            self._known_sensors.record_notice(notice)
            self._on_message("notice", notice)


def _get_age_s(message: Message, kind: str) -> float | None:
    """Return 0 for a live status or health, else its time in the broker, or None if unknown."""
    if not message.retain:
        return 0.0
    expiry_s = HEALTH_EXPIRY_S if kind == "health" else OFFLINE_EXPIRY_S
    age_s = compute_message_age_s(message, expiry_s)
    return None if age_s is None else age_s + 0.5  # brokers count whole seconds


def _make_deduplication_key(kind: str, payload: Payload) -> str:
    return f"{payload['sensor']} {kind} {payload['id']}"


def _warn_of_limits(limits: BrokerLimits, session: Session) -> None:
    """Log a warning if the broker queues alerts for less time than `session` asks."""
    retention_s = limits.session_expiry_s if limits.max_qos else 0
    if retention_s < session.expiry_s:
        log.warning("this broker keeps alerts for only %d s while nobody is following", retention_s)
