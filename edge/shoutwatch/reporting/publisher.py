"""Sends a sensor's messages to a broker through the outboxes, or prints them."""

import logging
import threading
from collections.abc import Callable

from shoutwatch.config import Settings
from shoutwatch.reporting.outbox import Outbox, get_outbox_path
from shoutwatch.reporting.payloads import HEALTH_EXPIRY_S, Payload, encode_payload
from shoutwatch.reporting.topics import make_discovery_topic, make_topic

MAX_QUEUED_LOW_PRIORITY_EVENTS = 500  # of each kind

ThreadSpawner = Callable[[Callable[[], None]], threading.Thread]

log = logging.getLogger(__name__)


def _print_payload(payload: Payload) -> None:
    # One write, so that the lines of sensors that share a process cannot interleave.
    print(encode_payload(payload).decode() + "\n", end="", flush=True)


class Publisher:
    """The publisher without a broker: prints each alert and sound as a line of JSON."""

    def start(self, spawn: ThreadSpawner, on_command: Callable[[str, bytes], None]) -> None:
        """Start delivery. `on_command` is called in the delivery thread, and must not block."""

    def publish_alert(
        self, alert: Payload, interrupted_end: Payload, episode: list[object]
    ) -> None:
        """Publish `alert`. `interrupted_end` is its `ended` if the process dies during the event.

        `episode` is persisted, so that the episode can continue after a restart.
        """
        _print_payload(alert)

    def publish_ended(self, ended: Payload) -> None:
        if "speaker" in ended:
            log.info("speaker: %s", ended["speaker"] or "unknown")

    def publish_sound(self, sound: Payload, interrupted_end: Payload) -> None:
        _print_payload(sound)

    def publish_sound_ended(self, ended: Payload) -> None:
        pass

    def publish_suppressed(self, suppressed: Payload) -> None:
        pass

    def publish_health(self, health: Payload) -> None:
        pass

    def publish_feedback(self, feedback: Payload) -> None:
        pass

    def get_refusal_summary(self) -> str | None:
        """Return the topics that the broker refuses, with its reasons."""
        return None

    def flush(self) -> None:
        """Write pending changes of the outboxes to disk."""

    def finish(self, timeout_s: float) -> None:
        """Deliver queued messages for up to `timeout_s`, then disconnect."""

    def join(self) -> None:
        """After `finish`, wait until the delivery thread has ended."""


class BrokerPublisher(Publisher):
    """Sounds and suppressed events each have their own outbox file.

    They can therefore never evict an alert, and an earlier release never reads them.
    """

    def __init__(self, settings: Settings, outbox: Outbox) -> None:
        # paho and ssl take a tenth of the start-up time, and only a broker needs them.
        from shoutwatch.reporting.delivery import Delivery
        from shoutwatch.reporting.login import read_login
        from shoutwatch.reporting.replay import ReplayBuffer

        self._sensor_id, self._outbox = settings.id, outbox
        self._thread: threading.Thread | None = None
        path = get_outbox_path(settings)
        self._sound_outbox = Outbox(
            path.with_suffix(".sound.queue"), MAX_QUEUED_LOW_PRIORITY_EVENTS, "sound", "sound_ended"
        )
        self._suppressed_outbox = Outbox(
            path.with_suffix(".suppressed.queue"), MAX_QUEUED_LOW_PRIORITY_EVENTS, "suppressed"
        )
        self._delivery = Delivery(
            settings.id,
            read_login(settings),
            outbox,
            [self._suppressed_outbox, self._sound_outbox],
            ReplayBuffer(path.with_suffix(".replay")) if settings.mqtt.home_assistant else None,
        )
        outbox.reserve_disk_space()
        if settings.mqtt.home_assistant:
            self._publish_discovery(settings)

    def start(self, spawn: ThreadSpawner, on_command: Callable[[str, bytes], None]) -> None:
        self._thread = spawn(lambda: self._delivery.run(on_command))

    def publish_alert(
        self, alert: Payload, interrupted_end: Payload, episode: list[object]
    ) -> None:
        self._outbox.add_alert(alert, interrupted_end, episode=episode)
        self._delivery.notify_thread()

    def publish_ended(self, ended: Payload) -> None:
        self._outbox.add_ended(ended)
        self._delivery.notify_thread()

    def publish_sound(self, sound: Payload, interrupted_end: Payload) -> None:
        self._sound_outbox.add_event(sound, interrupted_end)
        self._delivery.notify_thread()

    def publish_sound_ended(self, ended: Payload) -> None:
        self._sound_outbox.add_ended(ended)
        self._delivery.notify_thread()

    def publish_suppressed(self, suppressed: Payload) -> None:
        self._suppressed_outbox.add_event(suppressed)
        self._delivery.notify_thread()

    def publish_health(self, health: Payload) -> None:
        topic = make_topic(self._sensor_id, "health")
        self._delivery.set_retained(topic, encode_payload(health), HEALTH_EXPIRY_S)

    def publish_feedback(self, feedback: Payload) -> None:
        topic = make_topic(self._sensor_id, "feedback")
        self._delivery.set_retained(topic, encode_payload(feedback))

    def get_refusal_summary(self) -> str | None:
        return self._delivery.refusal_summary

    def flush(self) -> None:
        for outbox in self._outbox, self._sound_outbox, self._suppressed_outbox:
            outbox.flush()

    def finish(self, timeout_s: float) -> None:
        self._delivery.finish(timeout_s - 0.2)
        if self._thread and (self._delivery.connected or self._delivery.has_queued_events):
            self._thread.join(timeout_s)

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _publish_discovery(self, settings: Settings) -> None:
        from shoutwatch.reporting.discovery import build_discovery_payload

        # Home Assistant removes an entity only when discovery names it, so past labels are stored.
        labels = {label.name for label in settings.labels}
        announced_labels = sorted({*self._outbox.metadata.get("labels", ()), *labels})
        self._outbox.set_metadata("labels", announced_labels or None)
        discovery = build_discovery_payload(settings, announced_labels)
        self._delivery.set_retained(make_discovery_topic(settings.id), encode_payload(discovery))
