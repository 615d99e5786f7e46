"""A blocking MQTT 5 connection for use by one thread. Every failure raises BrokerError."""

import contextlib
import random
import select
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

from shoutwatch.reporting.broker_errors import (
    BrokerError,
    check_connack,
    make_missing_connack_error,
    translate_connect_error,
)
from shoutwatch.reporting.login import Login
from shoutwatch.reporting.payloads import OFFLINE_EXPIRY_S

KEEPALIVE_S = 30
RESPONSE_TIMEOUT_S = 10.0
# From MQTT 5 section 3.2.2.2.
_RETAIN_NOT_SUPPORTED, _QOS_NOT_SUPPORTED = 154, 155
_MAX_PUBLISH_OVERHEAD_BYTES = 15  # header, length fields, packet id and expiry property

Message = paho.MQTTMessage


@dataclass(frozen=True)
class BrokerLimits:
    """The limits in the broker's CONNACK (MQTT 5 section 3.2.2.3).

    Its other limits are never reached, with few messages in flight and no topic aliases.
    """

    retain_available: bool
    max_qos: int
    max_packet_bytes: int
    wildcards_available: bool
    subscription_ids_available: bool
    keepalive_s: int
    session_expiry_s: int


class Connection:
    """Connects on construction, or raises BrokerError. The caller retries unconfirmed messages.

    The broker publishes `offline` to `will_topic` if the connection breaks. With
    `session_expiry_s`, it queues messages for `client_id` for that long after a disconnection.
    These options, and those of `publish`, are reduced to what the broker's `limits` allow.
    """

    def __init__(
        self,
        login: Login,
        client_id: str = "",
        will_topic: str | None = None,
        session_expiry_s: int = 0,
        keepalive_s: int = KEEPALIVE_S,
    ) -> None:
        self._login = login
        self._messages: deque[Message] = deque()
        self._responses: dict[int, list[Any]] = {}  # reason codes by packet id; 0 is the CONNACK's
        self._last_error_log = ""  # paho logs socket errors without raising them
        # If set, it gets the messages that arrive during a wait for the broker's response.
        self.on_message_while_waiting: Callable[[Message], None] | None = None
        self._subscription_id = random.randrange(1, 2**28)
        retain, qos = True, 1
        try:
            while True:  # each retry requests fewer features
                self._client = self._create_client(client_id)
                if will_topic:
                    properties = _make_expiry_properties(PacketTypes.WILLMESSAGE, OFFLINE_EXPIRY_S)
                    self._client.will_set(will_topic, "offline", qos, retain, properties)
                reason, connack_properties = self._connect(session_expiry_s, keepalive_s)
                if reason.value == _RETAIN_NOT_SUPPORTED and retain:
                    retain = False
                elif reason.value == _QOS_NOT_SUPPORTED and qos:
                    qos = 0
                elif 0 < getattr(connack_properties, "ServerKeepAlive", 0) < keepalive_s:
                    # paho 2.1 ignores ServerKeepAlive, so reconnect with that value.
                    keepalive_s = connack_properties.ServerKeepAlive
                else:
                    break
                self.close()
            check_connack(login, reason)
        except BrokerError:
            self.abort()
            raise
        self.limits = BrokerLimits(
            retain_available=bool(getattr(connack_properties, "RetainAvailable", retain)),
            max_qos=min(getattr(connack_properties, "MaximumQoS", qos), 1),
            max_packet_bytes=getattr(connack_properties, "MaximumPacketSize", 2**28),
            wildcards_available=bool(
                getattr(connack_properties, "WildcardSubscriptionAvailable", True)
            ),
            subscription_ids_available=bool(
                getattr(connack_properties, "SubscriptionIdentifierAvailable", True)
            ),
            keepalive_s=keepalive_s,
            session_expiry_s=getattr(connack_properties, "SessionExpiryInterval", session_expiry_s),
        )

    def is_within_size_limit(self, topic: str, payload: bytes) -> bool:
        return (
            len(topic.encode()) + len(payload) + _MAX_PUBLISH_OVERHEAD_BYTES
            <= self.limits.max_packet_bytes
        )

    def send(self, topic: str, payload: bytes, retain: bool = False, expiry_s: int = 0) -> int:
        """Publish without waiting, and return the packet id for `publish`."""
        properties = _make_expiry_properties(PacketTypes.PUBLISH, expiry_s)
        retain = retain and self.limits.retain_available
        return self._client.publish(topic, payload, self.limits.max_qos, retain, properties).mid

    def publish(
        self,
        topic: str,
        payload: bytes,
        retain: bool = False,
        expiry_s: int = 0,
        packet_id: int = 0,
    ) -> str | None:
        """Publish and wait for the PUBACK. Returns None, or the broker's reason for refusal.

        With the `packet_id` of a message that `send` has already published, it only waits.
        """
        limits = self.limits
        if not self.is_within_size_limit(topic, payload):  # the broker would disconnect
            return f"Packet too large, over its limit of {limits.max_packet_bytes} bytes"
        (reason,) = self._wait_for_response(
            packet_id or self.send(topic, payload, retain, expiry_s)
        )
        # QoS 0 has no PUBACK, but the response to a later packet confirms its receipt.
        if not limits.max_qos:
            self.unsubscribe([topic])
        return str(reason) if reason.is_failure else None

    def subscribe(
        self,
        qos_by_filter: Mapping[str, int],
        retain_as_published: bool = True,
        identify: bool = False,
    ) -> dict[str, str]:
        """Subscribe, and return the reason for each filter that the broker refused.

        With `retain_as_published`, `Message.retain` is the publisher's flag. Without it, the flag
        is set only on stored messages that the broker sends because of this subscription.
        `identify` enables `is_from_earlier_connection` for the messages of these filters.
        """
        options = [
            (topic_filter, SubscribeOptions(qos, retainAsPublished=retain_as_published))
            for topic_filter, qos in qos_by_filter.items()
        ]
        properties = Properties(PacketTypes.SUBSCRIBE)
        if identify and self.limits.subscription_ids_available:
            properties.SubscriptionIdentifier = self._subscription_id
        packet_id = self._client.subscribe(options, properties=properties)[1]
        reasons = self._wait_for_response(packet_id or -1)
        return {
            requested_filter: str(reason)
            for requested_filter, reason in zip(qos_by_filter, reasons, strict=False)
            if reason.is_failure
        }

    def is_from_earlier_connection(self, message: Message) -> bool:
        """Return whether the broker queued `message` before this connection subscribed.

        A message carries the identifier that its subscription had when the message was published
        (MQTT 5 section 3.3.4), and each connection uses a new identifier.
        """
        identifiers = getattr(message.properties, "SubscriptionIdentifier", ())
        return self.limits.subscription_ids_available and self._subscription_id not in identifiers

    def unsubscribe(self, topic_filters: list[str]) -> None:
        """Remove the subscriptions to `topic_filters`, and wait for the UNSUBACK."""
        self._wait_for_response(self._client.unsubscribe(topic_filters)[1] or -1)

    def fileno(self) -> int:
        """Return the socket's descriptor, for use as another connection's `wake_fd`."""
        sock = self._client.socket()
        if not sock or sock.fileno() < 0:
            raise BrokerError(f"{self._login.broker}: connection lost")
        return sock.fileno()

    def receive(self, timeout_s: float, wake_fd: int | None = None) -> Message | None:
        """Return the next message, or None after `timeout_s` or when `wake_fd` is readable."""
        if not self._messages:
            # paho pings only when polled, and a broker tolerates half a keep-alive of delay.
            self._poll_network(min(timeout_s, self.limits.keepalive_s / 5), wake_fd)
        return self._messages.popleft() if self._messages else None

    def acknowledge(self, message: Message) -> None:
        """Send the PUBACK. The broker resends unacknowledged messages when a session resumes."""
        self._client.ack(message.mid, message.qos)

    def close(self) -> None:
        """Send DISCONNECT, so that the broker does not publish the will."""
        self._client.disconnect()
        self.abort()

    def abort(self) -> None:
        """Close the socket without DISCONNECT."""
        if sock := self._client.socket():
            sock.close()

    def _create_client(self, client_id: str) -> paho.Client:
        client = paho.Client(
            CallbackAPIVersion.VERSION2, client_id, protocol=paho.MQTTv5, manual_ack=True
        )
        responses, messages = self._responses, self._messages
        client.on_connect = lambda _c, _u, _f, reason, connack_properties: responses.update(
            {0: [reason, connack_properties]}
        )
        client.on_publish = lambda _c, _u, mid, reason, _p: responses.update({mid: [reason]})
        client.on_subscribe = lambda _c, _u, mid, reasons, _p: responses.update({mid: reasons})
        client.on_unsubscribe = client.on_subscribe
        client.on_message = lambda _c, _u, message: messages.append(message)
        client.on_log = self._on_log
        if self._login.username:
            client.username_pw_set(self._login.username, self._login.password)
        if self._login.tls:
            client.tls_set_context(self._login.tls)
        return client

    def _on_log(self, _client: Any, _userdata: Any, level: int, text: str) -> None:
        if level == paho.MQTT_LOG_ERR:
            self._last_error_log = text

    def _connect(self, session_expiry_s: int, keepalive_s: int) -> list[Any]:
        """Return the CONNACK's reason code and properties."""
        broker, properties = self._login.broker, Properties(PacketTypes.CONNECT)
        if session_expiry_s:
            properties.SessionExpiryInterval = session_expiry_s
        try:
            self._client.connect(
                broker.host,
                broker.port,
                keepalive_s,
                clean_start=not session_expiry_s,
                properties=properties,
            )
            sock: Any = self._client.socket()
            if sock:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError as error:
            raise translate_connect_error(self._login, error) from None
        try:
            response = self._wait_for_response(0)
        except BrokerError:
            raise make_missing_connack_error(self._login, self._last_error_log) from None
        self._client.on_log = None
        return response

    def _wait_for_response(self, packet_id: int) -> list[Any]:
        deadline = time.monotonic() + RESPONSE_TIMEOUT_S
        while packet_id not in self._responses:
            if time.monotonic() > deadline:
                raise BrokerError(f"{self._login.broker}: no answer in {RESPONSE_TIMEOUT_S:.0f} s")
            try:
                self._poll_network(1.0)
            except BrokerError:
                if packet_id not in self._responses:  # a refusal precedes the disconnection
                    raise
            while self.on_message_while_waiting and self._messages:
                self.on_message_while_waiting(self._messages.popleft())
                deadline = time.monotonic() + RESPONSE_TIMEOUT_S  # the response is behind these
        return self._responses.pop(packet_id)

    def _poll_network(self, timeout_s: float, wake_fd: int | None = None) -> None:
        client = self._client
        sock: Any = client.socket()
        if sock:
            if not (isinstance(sock, ssl.SSLSocket) and sock.pending()):
                readers = [sock] if wake_fd is None else [sock, wake_fd]
                select.select(readers, [sock] if client.want_write() else [], [], timeout_s)
            steps: list[Callable[[], int]] = [client.loop_read, client.loop_write, client.loop_misc]
            with contextlib.suppress(Exception):  # paho raises many types on non-MQTT data
                if not any(step() for step in steps):
                    return
        raise BrokerError(f"{self._login.broker}: connection lost")


def compute_message_age_s(message: Message, expiry_s: int) -> int | None:
    """Return the age of a message that was published with `expiry_s`, or None if unknown.

    The broker forwards the remaining expiry (MQTT 5 section 3.3.2.3.3), unless it has capped it.
    """
    remaining_s = getattr(message.properties, "MessageExpiryInterval", None)
    return (
        expiry_s - remaining_s if remaining_s and expiry_s / 2 < remaining_s <= expiry_s else None
    )


def _make_expiry_properties(packet_type: int, expiry_s: int) -> Properties | None:
    if not expiry_s:
        return None
    properties = Properties(packet_type)
    properties.MessageExpiryInterval = expiry_s
    return properties
