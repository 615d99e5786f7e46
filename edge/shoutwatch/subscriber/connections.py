"""A consumer's two connections to the broker: one for events, one for the sensors' state.

Events use a persistent session, so the broker queues them while the consumer is stopped. State
uses a clean session, because EMQX queues QoS 0 messages too (`mqueue_store_qos0`), and its older
releases evict the oldest message of a full queue even if that is an alert behind heartbeats.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack

from shoutwatch.reporting.broker_errors import LoginRefusedError
from shoutwatch.reporting.connection import Connection, Message
from shoutwatch.reporting.login import Login
from shoutwatch.reporting.payloads import Payload, encode_payload
from shoutwatch.reporting.topics import make_topic

KEEPALIVE_S = 5  # a frozen broker is detected after twice this
EVENT_KINDS = (
    *("alert", "ended", "suppressed", "sound", "sound_ended"),
    *("acknowledge", "set/feedback"),
)
# Health comes before status, so that the first notice has the location.
_STATE_KINDS = ("health", "status", "feedback")
_REQUIRED_KINDS = ("alert", "health", "status")

log = logging.getLogger(__name__)


class ConsumerConnections(ExitStack):
    """A context manager that connects and subscribes to `kinds`, or raises BrokerError.

    `expected_ids` are subscribed one by one if the broker allows no wildcards.
    """

    def __init__(
        self,
        login: Login,
        client_id: str,
        session_expiry_s: int,
        kinds: Collection[str],
        expected_ids: Collection[str],
    ) -> None:
        super().__init__()
        self._kinds = {*kinds, *_REQUIRED_KINDS}
        self._refused_filters: set[str] = set()
        with ExitStack() as stack:
            self._events = Connection(login, client_id, None, session_expiry_s, KEEPALIVE_S)
            stack.callback(self._events.close)
            self._state = Connection(login, f"{client_id}.state", None, 0, KEEPALIVE_S)
            stack.callback(self._state.close)
            self.limits = self._events.limits
            self._sensor_ids = ["+"] if self.limits.wildcards_available else list(expected_ids)
            if not self._sensor_ids:
                raise LoginRefusedError(
                    f"{login.broker} allows no wildcards; list the sensors with --expect, "
                    "or under [sensors] in the config"
                )
            self._subscribe(self._state, {k: 0 for k in _STATE_KINDS if k in self._kinds})
            self.subscribe_to_events()
            self._unsubscribe_from_unused_kinds()
            self.push(stack.pop_all())

    def subscribe_to_events(self) -> None:
        """Subscribe, which also makes the broker send each retained `last_alert` again."""
        qos_by_kind = {kind: 1 for kind in EVENT_KINDS if kind in self._kinds}
        self._subscribe(self._events, {"last_alert": 0} | qos_by_kind)

    def receive_messages(self, timeout_s: float) -> Iterator[Message]:
        """Yield at most one message of each connection, waiting up to `timeout_s` for one.

        An event is acknowledged to the broker only when the caller resumes the iterator.
        """
        if state_message := self._state.receive(0):
            yield state_message
        wait_s = 0 if state_message else timeout_s
        if event_message := self._events.receive(wait_s, self._state.fileno()):
            yield event_message
            self._events.acknowledge(event_message)

    def publish(self, sensor_id: str, leaf: str, payload: Payload) -> str | None:
        """Publish to `shoutwatch/<sensor_id>/<leaf>`. Return None, or the broker's refusal."""
        return self._state.publish(make_topic(sensor_id, leaf), encode_payload(payload))

    def _subscribe(self, connection: Connection, qos_by_kind: dict[str, int]) -> None:
        for sensor_id in self._sensor_ids:
            filters = {make_topic(sensor_id, kind): qos for kind, qos in qos_by_kind.items()}
            refused = set(connection.subscribe(filters, retain_as_published=False))
            if required := refused & {make_topic(sensor_id, kind) for kind in _REQUIRED_KINDS}:
                raise LoginRefusedError(
                    f"the broker refused a subscription to {', '.join(sorted(required))}; "
                    "check its ACL"
                )
            for topic_filter in sorted(refused - self._refused_filters):
                log.warning("the broker refused a subscription to %s; check its ACL", topic_filter)
            self._refused_filters |= refused

    def _unsubscribe_from_unused_kinds(self) -> None:
        """A persistent session keeps the subscriptions of earlier runs and earlier releases."""
        unused_kinds = [*_STATE_KINDS, *(kind for kind in EVENT_KINDS if kind not in self._kinds)]
        for sensor_id in self._sensor_ids:
            self._events.unsubscribe([make_topic(sensor_id, kind) for kind in unused_kinds])
