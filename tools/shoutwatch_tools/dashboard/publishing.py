"""Publishes the acknowledgements and marks that are queued in the database."""

import logging
import sqlite3
from collections.abc import Callable, Container

from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch.reporting.payloads import Payload
from shoutwatch.subscriber.responses import make_acknowledgement, make_feedback
from shoutwatch_tools.dashboard.database import Database
from shoutwatch_tools.dashboard.marks import MARK_VALUES, MarkStore

RETRY_INTERVAL_S = 30.0
_MAX_MESSAGES_PER_CALL = 10  # of each kind; no alert is received while they are published

# Takes the sensor id, the topic under it and the payload. Returns the broker's reason to refuse.
PublishFunction = Callable[[str, str, Payload], str | None]

log = logging.getLogger(__name__)


class QueuePublisher:
    """A message stays queued until the broker accepts it, so it survives a restart."""

    def __init__(self, database: Database, marks: MarkStore) -> None:
        self._database = database
        self._marks = marks
        self.refusals: dict[str, str] = {}  # the broker's reason, by topic under the sensor
        self._next_retry_s = 0.0

    def publish_queued(
        self, publish: PublishFunction, online_sensors: Container[str], now_s: float
    ) -> None:
        """Publish some queued messages. `now_s` is on a monotonic clock.

        Every RETRY_INTERVAL_S, also repeat what the broker refused, and the marks that one of
        `online_sensors` has not answered.
        """
        is_retry_due = now_s >= self._next_retry_s
        if is_retry_due:
            self._next_retry_s = now_s + RETRY_INTERVAL_S
            unanswered = [
                episode
                for episode in self._marks.list_unanswered()
                if episode["sensor"] in online_sensors
            ]
            self._publish_marks(publish, unanswered[:_MAX_MESSAGES_PER_CALL])
        if is_retry_due or "acknowledge" not in self.refusals:
            self._publish_acknowledgements(publish)
        if is_retry_due or "set/feedback" not in self.refusals:
            self._publish_marks(publish, self._marks.list_queued(_MAX_MESSAGES_PER_CALL))

    def _publish_acknowledgements(self, publish: PublishFunction) -> None:
        query = "SELECT * FROM unsent_acknowledgements ORDER BY key LIMIT ?"
        for row in self._database.read(query, _MAX_MESSAGES_PER_CALL).fetchall():
            payload = make_acknowledgement(row["episode"], row["alert_id"], "dashboard")
            payload["time"] = format_rfc3339(row["time_s"])
            if self._try_publish(publish, row["sensor"], "acknowledge", payload):
                with self._database.open_transaction() as connection:
                    connection.execute(
                        "DELETE FROM unsent_acknowledgements WHERE key = ?", (row["key"],)
                    )

    def _publish_marks(self, publish: PublishFunction, episodes: list[sqlite3.Row]) -> None:
        for episode in episodes:
            payload = make_feedback(episode["episode"], MARK_VALUES[episode["verdict"]])
            if self._try_publish(publish, episode["sensor"], "set/feedback", payload):
                self._marks.record_sent(episode)

    def _try_publish(
        self, publish: PublishFunction, sensor: str, leaf: str, payload: Payload
    ) -> bool:
        """Publish `payload` on the topic `leaf` of `sensor`; return whether it was accepted."""
        reason = publish(sensor, leaf, payload)
        if reason and leaf not in self.refusals:
            log.error(
                "the broker refused shoutwatch/%s/%s (%s); allow that topic in its ACL",
                *(sensor, leaf, reason),
            )
        # Replace the dictionary, because request threads read it.
        others = {name: text for name, text in self.refusals.items() if name != leaf}
        self.refusals = others | {leaf: reason} if reason else others
        return not reason
