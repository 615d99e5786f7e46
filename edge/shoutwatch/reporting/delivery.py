"""The sensor's MQTT client: drains the outboxes, updates retained topics, and receives commands."""

import contextlib
import logging
import math
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from shoutwatch.reporting.broker_errors import BrokerError
from shoutwatch.reporting.connection import Connection, Message
from shoutwatch.reporting.login import Login
from shoutwatch.reporting.outbox import Outbox
from shoutwatch.reporting.payloads import OFFLINE_EXPIRY_S, Payload, encode_payload
from shoutwatch.reporting.replay import ReplayBuffer
from shoutwatch.reporting.topics import HOME_ASSISTANT_STATUS_TOPIC, make_topic

RECONNECT_DELAYS_S = (0.2, 0.5, 1, 1, 2, 2, 4)
STABLE_CONNECTION_S = 30  # a connection that lasts this long resets the reconnection delay
REFUSED_RETRY_S = 5.0
# Some brokers refuse a message by disconnecting. After MAX_DISCONNECTS consecutive ones, a
# non-essential topic is skipped for DISCONNECT_RETRY_S.
MAX_DISCONNECTS = 3
DISCONNECT_RETRY_S = 600.0
IDLE_TIMEOUT_S = 5.0  # affects only the retry of refused messages
SESSION_EXPIRY_S = 7 * 86_400  # as long as the site store keeps an episode's features
# A flood of commands delays every PUBACK. After this many messages during one wait, alerts are sent
# without waiting for the earlier PUBACKs.
FLOOD_MESSAGE_COUNT = 20
MAX_ALERTS_IN_FLIGHT = 8
COMMANDS = ("test", "sensitivity", "disarm", "feedback")

log = logging.getLogger(__name__)


class _RetainedMessage(NamedTuple):
    payload: bytes
    expiry_s: int = 0


def make_client_id(sensor_id: str) -> str:
    return f"shoutwatch-{sensor_id}"


def connect_as_sensor(login: Login, sensor_id: str, client_id: str) -> Connection:
    """Connect as `client_id`, with the last will and subscriptions of the sensor `sensor_id`.

    The sensor's own client id gets a persistent session, in which the broker queues feedback. That
    requires subscription identifiers, without which a queued command would look like a new one.
    """
    will_topic = make_topic(sensor_id, "status")
    session_expiry_s = SESSION_EXPIRY_S if client_id == make_client_id(sensor_id) else 0
    connection = Connection(login, client_id, will_topic, session_expiry_s)
    if session_expiry_s and not connection.limits.subscription_ids_available:
        connection.close()
        connection = Connection(login, client_id, will_topic)
    commands = ("+",) if connection.limits.wildcards_available else COMMANDS
    command_filters = {make_topic(sensor_id, f"set/{command}"): 1 for command in commands}
    try:
        refusals = connection.subscribe(command_filters, identify=True)
        refusals |= connection.subscribe(
            {HOME_ASSISTANT_STATUS_TOPIC: 0}, retain_as_published=False, identify=True
        )
    except BrokerError:
        connection.abort()
        raise
    for topic_filter, reason in refusals.items():
        log.warning("the broker refused a subscription to %s: %s", topic_filter, reason)
    return connection


class Delivery:
    """`run` occupies a thread, and only that thread uses the connection and `replay_buffer`.

    Messages in `outbox` go first. Those in `low_priority_outboxes` go when nothing else waits.
    """

    def __init__(
        self,
        sensor_id: str,
        login: Login,
        outbox: Outbox,
        low_priority_outboxes: Sequence[Outbox],
        replay_buffer: ReplayBuffer | None,
    ) -> None:
        self._sensor_id, self._login = sensor_id, login
        self._outbox, self._low_priority_outboxes = outbox, low_priority_outboxes
        self._replay_buffer = replay_buffer
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._wake_fd).atexit = False  # `run` may still use it
        # These five are keyed by topic.
        self._retained = {self._make_topic("status"): _RetainedMessage(b"online")}
        self._sent_retained: dict[str, _RetainedMessage] = {}
        self._refusals: dict[str, str] = {}
        self._retry_at_s: dict[str, float] = {}
        self._disconnect_counts: Counter[str] = Counter()
        self._in_flight: dict[str, int] = {}  # by alert id: its packet id if it was sent early
        self._received_count = 0  # since the last publication began
        self._finish_deadline_s = math.inf
        self._offline_published = False
        self._error: str | None = None
        self.connected = False
        self.refusal_summary: str | None = None

    @property
    def has_queued_events(self) -> bool:
        return any(outbox.queued_count for outbox in (self._outbox, *self._low_priority_outboxes))

    def set_retained(self, topic: str, payload: bytes, expiry_s: int = 0) -> None:
        """Publish `payload` now and after each reconnection, until it is replaced."""
        # A new dict, because `run` may be iterating over the old one.
        self._retained = self._retained | {topic: _RetainedMessage(payload, expiry_s)}
        self.notify_thread()

    def notify_thread(self) -> None:
        os.eventfd_write(self._wake_fd, 1)

    def finish(self, timeout_s: float) -> None:
        """Make `run` send queued messages for up to `timeout_s`, publish `offline` and return."""
        self._finish_deadline_s = time.monotonic() + timeout_s
        self.notify_thread()

    def run(self, on_command: Callable[[str, bytes], None]) -> None:
        """Stay connected until `finish`. `on_command` gets each `set/<name>`'s name and payload."""
        self._on_command = on_command
        failure_count = 0
        while self._finish_deadline_s == math.inf or self._should_keep_draining():
            start_s = time.monotonic()
            try:
                self._run_connection()
            except BrokerError as error:
                if str(error) != self._error:
                    log.warning("%s (alerts wait in the outbox)", error)
                was_stable = time.monotonic() - start_s >= STABLE_CONNECTION_S
                failure_count = 0 if was_stable else failure_count + 1
                if failure_count == len(RECONNECT_DELAYS_S) and not self._error:
                    log.warning(
                        "the connection keeps breaking; does another sensor have the id %s?",
                        self._sensor_id,
                    )
                self._error = str(error)
                time.sleep(RECONNECT_DELAYS_S[min(failure_count, len(RECONNECT_DELAYS_S) - 1)])
                for outbox in self._outbox, *self._low_priority_outboxes:
                    outbox.mark_late()

    def _make_topic(self, leaf: str) -> str:
        return make_topic(self._sensor_id, leaf)

    def _should_keep_draining(self) -> bool:
        """True while events wait after `finish`, as when a pipe ends before the first connect."""
        return (
            self.has_queued_events
            and not self._offline_published
            and time.monotonic() < self._finish_deadline_s
        )

    def _run_connection(self) -> None:
        sensor_id, replay_buffer = self._sensor_id, self._replay_buffer
        connection = connect_as_sensor(self._login, sensor_id, make_client_id(sensor_id))
        try:
            log.info("connected to %s as %s", self._login.broker, sensor_id)
            self.connected = True
            self._error = None
            self._sent_retained = {}
            self._in_flight = {}
            connection.on_message_while_waiting = partial(self._handle_while_waiting, connection)
            if replay_buffer:
                replay_buffer.handle_connect()
            self._send_retained(connection)  # `online` precedes any alert
            while time.monotonic() < self._finish_deadline_s:
                is_busy = self._send_next(connection)
                if not is_busy and self._finish_deadline_s < math.inf:
                    break
                self._receive_message(connection, 0 if is_busy else self._get_idle_timeout_s())
            connection.publish(self._make_topic("status"), b"offline", True, OFFLINE_EXPIRY_S)
            self._offline_published = True
            connection.close()
        finally:
            self.connected = False
            connection.abort()
            if replay_buffer:
                replay_buffer.handle_disconnect()
                replay_buffer.save()

    def _get_idle_timeout_s(self) -> float:
        # A replay that is due while the connection is idle is waiting for a refusal to expire.
        replay_wait_s = self._replay_buffer.get_wait_s() if self._replay_buffer else math.inf
        return min(IDLE_TIMEOUT_S, max(replay_wait_s, 0.1))

    def _send_next(self, connection: Connection) -> bool:
        """Send the message of highest priority. Returns False if there is none."""
        return (
            self._send_queued(connection, self._outbox)
            or self._send_retained(connection)
            or self._send_replayed(connection)
            or any(self._send_queued(connection, outbox) for outbox in self._low_priority_outboxes)
        )

    def _send_queued(self, connection: Connection, outbox: Outbox) -> bool:
        # A refused kind is skipped until its retry time, so that it cannot block the other.
        kinds = [kind for kind in outbox.kinds if self._can_publish(self._make_topic(kind))]
        if not (queued := outbox.get_oldest(kinds)):
            return False
        kind, payload = queued
        packet_id = self._in_flight.setdefault(payload["id"], 0) if kind == "alert" else 0
        if self._publish_event(connection, kind, payload, packet_id=packet_id):
            if kind == "alert":
                if self._can_publish(self._make_topic("last_alert")):
                    self._publish_event(connection, "last_alert", payload, retain=True)
                if self._replay_buffer:
                    self._replay_buffer.add(payload)
            outbox.remove(kind, payload["id"])
        self._in_flight.pop(payload["id"], None)
        return True

    def _handle_while_waiting(self, connection: Connection, message: Message) -> None:
        self._handle_message(connection, message)
        self._received_count += 1
        topic = self._make_topic("alert")
        if (
            self._received_count >= FLOOD_MESSAGE_COUNT
            and len(self._in_flight) < min(self._outbox.queued_count, MAX_ALERTS_IN_FLIGHT)
            and topic not in self._refusals
            and (queued := self._outbox.get_oldest(["alert"], self._in_flight))
            and connection.is_within_size_limit(topic, data := encode_payload(queued[1]))
        ):
            self._in_flight[queued[1]["id"]] = connection.send(topic, data)

    def _send_replayed(self, connection: Connection) -> bool:
        if not self._replay_buffer:
            return False
        self._replay_buffer.save()
        return self._can_publish(self._make_topic("alert")) and self._replay_buffer.replay_next(
            lambda alert: self._publish_event(connection, "alert", alert)
        )

    def _send_retained(self, connection: Connection) -> bool:
        for topic, message in self._retained.items():
            if self._sent_retained.get(topic) is not message and self._can_publish(topic):
                if self._publish(connection, topic, message.payload, True, message.expiry_s):
                    self._sent_retained[topic] = message
                if topic == self._make_topic("health") and not connection.limits.retain_available:
                    # Repeat the status with each heartbeat, for consumers that connect later.
                    self._sent_retained.pop(self._make_topic("status"), None)
                return True
        return False

    def _can_publish(self, topic: str) -> bool:
        return time.monotonic() >= self._retry_at_s.get(topic, 0)

    def _publish_event(
        self,
        connection: Connection,
        kind: str,
        payload: Payload,
        retain: bool = False,
        packet_id: int = 0,
    ) -> bool:
        topic = self._make_topic(kind)
        data = encode_payload(payload)
        if not connection.is_within_size_limit(topic, data):
            data = encode_payload(payload | {"location": None})  # the only field that can be long
        return self._publish(connection, topic, data, retain, packet_id=packet_id)

    def _publish(
        self,
        connection: Connection,
        topic: str,
        data: bytes,
        retain: bool = False,
        expiry_s: int = 0,
        packet_id: int = 0,
    ) -> bool:
        """Return whether the broker accepted the message, and record the reason if it did not."""
        self._received_count = 0
        try:
            reason = connection.publish(topic, data, retain, expiry_s, packet_id)
        except BrokerError:
            self._disconnect_counts[topic] += 1
            if self._disconnect_counts[topic] >= MAX_DISCONNECTS:
                is_essential = topic.rpartition("/")[2] in ("alert", "status", "health")
                retry_s = REFUSED_RETRY_S if is_essential else DISCONNECT_RETRY_S
                self._record_publish_result(topic, "the broker disconnects", retry_s)
            raise
        del self._disconnect_counts[topic]
        self._record_publish_result(topic, reason, REFUSED_RETRY_S)
        return not reason

    def _record_publish_result(self, topic: str, reason: str | None, retry_s: float) -> None:
        if reason:
            if topic not in self._refusals:
                log.error("the broker refused %s: %s; check its ACL and limits", topic, reason)
            self._refusals[topic] = reason
            self._retry_at_s[topic] = time.monotonic() + retry_s
        else:
            self._refusals.pop(topic, None)
        self.refusal_summary = "; ".join(map(": ".join, sorted(self._refusals.items()))) or None
        if topic == self._make_topic("alert"):
            self._outbox.set_metadata("refused", reason)  # for `doctor`

    def _receive_message(self, connection: Connection, timeout_s: float) -> None:
        message = connection.receive(timeout_s, self._wake_fd)
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wake_fd)
        if message:
            self._handle_message(connection, message)

    def _handle_message(self, connection: Connection, message: Message) -> None:
        was_queued = connection.is_from_earlier_connection(message)
        name = message.topic.rpartition("/")[2]
        if message.topic == HOME_ASSISTANT_STATUS_TOPIC:
            if not (message.retain or was_queued):
                self._handle_home_assistant_status(bytes(message.payload))
        elif message.retain:
            log.warning("ignoring the retained command on %a", message.topic)
        elif was_queued and name != "feedback":
            log.warning("ignoring the command %.40a, sent while the sensor was offline", name)
        else:
            self._on_command(name, bytes(message.payload))
        connection.acknowledge(message)

    def _handle_home_assistant_status(self, status: bytes) -> None:
        if status == b"online":
            self._sent_retained = {}
        if self._replay_buffer and status == b"online":
            self._replay_buffer.handle_birth()
        elif self._replay_buffer and status == b"offline":
            self._replay_buffer.handle_will()
