"""Verdicts on episodes, and their delivery to the sensor as marks that it learns from.

An episode's `mark_state` is one of:

    NULL      the verdict is only for the history: it is on a test, or older than this feature
    queued    it must be published as `set/feedback`
    sent      the broker accepted it, and the sensor has not yet confirmed or rejected it
    answered  the sensor has; it is never sent again, so that a sensor can be made to forget
"""

import json
import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass

from shoutwatch.reporting.payloads import Payload
from shoutwatch_tools.dashboard.history import AlertHistory, find_episode_key
from shoutwatch_tools.dashboard.rooms import SENSOR_ROOMS_SQL, get_or_create_room
from shoutwatch_tools.dashboard.schema import KINDS, VERDICTS

# What `set/feedback` calls each of VERDICTS.
MARK_VALUES = ("none", *VERDICTS[1:])


@dataclass(frozen=True)
class SensorFeedback:
    """A sensor's `feedback` message."""

    is_enabled: bool
    state: object  # "active", "inactive" or "limited"
    marks: Mapping[str, object]  # by episode id
    rejections: Mapping[str, object]  # reasons, by episode id

    @classmethod
    def from_payload(cls, payload: Payload) -> "SensorFeedback":
        marks, rejections = payload.get("marks"), payload.get("rejected")
        return cls(
            is_enabled=payload.get("enabled") is not False,
            state=payload.get("state"),
            marks=marks if isinstance(marks, dict) else {},
            rejections=rejections if isinstance(rejections, dict) else {},
        )

    def has_verdict(self, episode: sqlite3.Row) -> bool:
        """Return whether the sensor's mark for `episode` equals the stored verdict."""
        return self.marks.get(episode["episode"], "none") == MARK_VALUES[episode["verdict"]]


@dataclass(frozen=True)
class MarkStatus:
    text: str
    level: str  # "ok", "pending" or "warning"


class MarkStore:
    """Stores verdicts in `history`, and compares them with each sensor's latest `feedback`."""

    def __init__(self, history: AlertHistory) -> None:
        self._history = history
        self._database = history.database
        rows = self._database.read("SELECT sensor, feedback FROM sensors WHERE feedback NOT NULL")
        self._feedback = {
            sensor: SensorFeedback.from_payload(json.loads(text)) for sensor, text in rows
        }

    def set_verdict(self, episode_key: int, verdict: str) -> bool:
        """Store a user's `verdict` and queue it. Return False if there is no such episode."""
        with self._history.update_episodes() as (connection, keys):
            rows = connection.execute(
                "UPDATE episodes SET verdict = ?, mark_rejection = NULL, "
                "mark_state = iif(kind = ?, NULL, 'queued') WHERE key = ? RETURNING key",
                (VERDICTS.index(verdict), KINDS.index("test"), episode_key),
            )
            keys += [key for (key,) in rows]
        return bool(keys)

    def add_published_mark(self, message: Payload) -> None:
        """Store the verdict of any consumer's `set/feedback`, unless a newer one is queued here."""
        if message.get("verdict") not in MARK_VALUES:
            return
        with self._history.update_episodes() as (connection, keys):
            rows = connection.execute(
                "UPDATE episodes SET verdict = ?1, mark_state = 'sent', mark_rejection = NULL "
                "WHERE key = ?2 AND mark_state IS NOT 'queued' "
                "AND (mark_state IS NULL OR verdict != ?1) RETURNING key",
                (
                    MARK_VALUES.index(message["verdict"]),
                    find_episode_key(connection, message["sensor"], message["episode"]),
                ),
            )
            keys += [key for (key,) in rows]

    def add_feedback(self, payload: Payload) -> None:
        """Store a sensor's `feedback` message, and settle the marks that it answers."""
        sensor = payload["sensor"]
        feedback = SensorFeedback.from_payload(payload)
        with self._database.open_transaction() as connection:
            get_or_create_room(connection, sensor, None)
            connection.execute(
                "UPDATE sensors SET feedback = ? WHERE sensor = ?", (json.dumps(payload), sensor)
            )
            for episode in self._list_sent(sensor):
                is_confirmed = feedback.has_verdict(episode)
                reason = None if is_confirmed else feedback.rejections.get(episode["episode"])
                if is_confirmed or reason:
                    connection.execute(
                        "UPDATE episodes SET mark_state = 'answered', mark_rejection = ? "
                        "WHERE key = ?",
                        (reason and str(reason), episode["key"]),
                    )
            self._feedback[sensor] = feedback

    def list_queued(self, limit: int) -> list[sqlite3.Row]:
        """Return up to `limit` episodes whose verdict must be published."""
        return self._database.read(
            "SELECT key, sensor, episode, verdict FROM episodes JOIN rooms ON number = room "
            "WHERE mark_state = 'queued' LIMIT ?",
            limit,
        ).fetchall()

    def record_sent(self, episode: sqlite3.Row) -> None:
        """Record that a row of `list_queued` was published, unless its verdict changed since."""
        with self._database.open_transaction() as connection:
            connection.execute(
                "UPDATE episodes SET mark_state = 'sent' WHERE key = ? AND verdict = ?",
                (episode["key"], episode["verdict"]),
            )

    def list_unanswered(self) -> list[sqlite3.Row]:
        """Return the sent marks that are missing from a sensor which accepts marks."""
        return [
            episode
            for sensor, feedback in self._feedback.copy().items()
            if feedback.is_enabled
            for episode in self._list_sent(sensor)
            if not feedback.has_verdict(episode)
        ]

    def get_status(self, episode: sqlite3.Row) -> MarkStatus | None:
        """Describe what the sensor has done with the verdict of `episode`, if it has one."""
        state = episode["mark_state"]
        feedback = self._feedback.get(episode["sensor"])
        if state is None:
            return MarkStatus("Not sent to the sensor", "pending") if episode["verdict"] else None
        if state == "queued":
            return MarkStatus("Waiting to be sent to the sensor", "pending")
        if feedback and not feedback.is_enabled:
            return MarkStatus("The sensor accepts no marks (control.feedback is off)", "warning")
        if feedback and feedback.has_verdict(episode):
            return _describe_confirmed_mark(VERDICTS[episode["verdict"]], feedback.state)
        if reason := episode["mark_rejection"]:
            return MarkStatus(f"The sensor refused it: {reason}", "warning")
        if state == "sent" or not feedback:
            return MarkStatus("Waiting for the sensor to answer", "pending")
        if (other_mark := feedback.marks.get(episode["episode"])) in VERDICTS:
            return MarkStatus(f"The sensor has it marked as {other_mark}", "warning")
        return MarkStatus("The sensor no longer has this mark", "warning")

    def _list_sent(self, sensor: str) -> list[sqlite3.Row]:
        """Return the episodes whose mark was sent to `sensor`, and is not yet answered."""
        return self._database.read(
            "SELECT key, :sensor AS sensor, episode, verdict FROM episodes "
            f"WHERE mark_state = 'sent' AND room IN {SENSOR_ROOMS_SQL}",
            sensor=sensor,
        ).fetchall()


def _describe_confirmed_mark(verdict: str, site_model_state: object) -> MarkStatus:
    if verdict == "unmarked":
        return MarkStatus("Mark withdrawn from the sensor", "ok")
    if site_model_state == "inactive":
        return MarkStatus("The sensor keeps this mark for a model that is not running", "warning")
    if site_model_state == "limited" and verdict == "false":
        return MarkStatus(
            "The sensor has reached its limit, so this sound may still alert", "warning"
        )
    return MarkStatus("The sensor learned this", "ok")
