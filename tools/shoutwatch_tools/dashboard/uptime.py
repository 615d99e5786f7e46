"""Records each room's condition as time spans, as far as the dashboard observed it."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shoutwatch_tools.dashboard.database import Database
from shoutwatch_tools.dashboard.rooms import SENSOR_ROOMS_SQL, get_or_create_room

# Spans with this room number record when the dashboard was connected to the broker.
DASHBOARD_ROOM_NUMBER = 0
LISTENING_CONDITIONS = ("ok", "trouble")
# A crash turns at most this much observed time into unknown time. Each heartbeat costs a write.
HEARTBEAT_INTERVAL_S = 15.0
# A longer gap between two observations means that the machine was suspended or its clock was set.
_MAX_OBSERVATION_GAP_S = 30.0
_OVERLAP_DURATION_SQL = "min(coalesce(end_s, :now), :end) - max(start_s, :start)"
_OVERLAP_CONDITION_SQL = "start_s < :end AND coalesce(end_s, :now) > :start"


@dataclass(frozen=True)
class Observation:
    condition: str  # as the subscriber names it
    detail: str = ""
    location: str | None = None
    since_s: float = 0.0
    is_start_known: bool = True  # if false, the condition began at or before `since_s`


class UptimeTracker:
    """Only one thread may call `record_observations` and `stop`. Any thread may read."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.observations: Mapping[str, Observation] = {}
        self._last_observation_s: float | None = None
        self._last_save_s = 0.0
        self._close_spans(database.get_or_set_setting("heartbeat_s", 0.0))

    def record_observations(self, observations: Mapping[str, Observation], now_s: float) -> None:
        """Store the changes in `observations`, which is keyed by sensor id.

        Call it periodically while connected to the broker. An omitted sensor is unknown.
        """
        if (
            self._last_observation_s
            and not 0 <= now_s - self._last_observation_s < _MAX_OBSERVATION_GAP_S
        ):
            self.stop()
        if (
            observations != self.observations
            or not self._last_observation_s
            or now_s - self._last_save_s > HEARTBEAT_INTERVAL_S
        ):
            with self._database.open_transaction() as connection:
                if not self._last_observation_s:
                    _open_span(connection, DASHBOARD_ROOM_NUMBER, Observation("ok"), now_s)
                for sensor in {*self.observations, *observations}:
                    if observations.get(sensor) != self.observations.get(sensor):
                        self._record_transition(connection, sensor, observations.get(sensor), now_s)
                connection.execute(
                    "UPDATE settings SET value = ? WHERE name = 'heartbeat_s'", (now_s,)
                )
            self.observations, self._last_save_s = observations, now_s
            self._database.version += 1
        self._last_observation_s = now_s

    def stop(self) -> None:
        """Close all open spans at the last observation, so that later time counts as unknown."""
        if self._last_observation_s:
            self.observations = {}
            self._close_spans(self._last_observation_s)
            self._last_observation_s = None

    def delete_expired(self, before_s: float) -> None:
        with self._database.open_transaction() as connection:
            connection.execute("DELETE FROM spans WHERE end_s < ?", (before_s,))

    def get_seen_sensors(self) -> set[str]:
        """Return the sensors that were ever heard from, and are not retired."""
        query = "SELECT sensor FROM sensors WHERE condition NOT IN ('never_seen', 'retired')"
        return {sensor for (sensor,) in self._database.read(query)}

    def get_recent_sensors(self, since_s: float) -> set[str]:
        """Return the sensors observed after `since_s`, unless retired or offline all that time."""
        rows = self._database.read(
            "SELECT sensor FROM sensors WHERE condition != 'retired' "
            "AND (condition != 'offline' OR since_s >= ?1) "
            "AND current_room IN (SELECT room FROM spans WHERE coalesce(end_s, ?1) >= ?1)",
            since_s,
        )
        return {sensor for (sensor,) in rows}

    def aggregate_durations(
        self, start_s: float, end_s: float, now_s: float, room: int | None = None
    ) -> dict[int, dict[str, float]]:
        """Return the seconds between `start_s` and `end_s`, by room number and condition."""
        totals: dict[int, dict[str, float]] = defaultdict(dict)
        for number, condition, seconds in self._database.read(
            f"SELECT room, condition, total({_OVERLAP_DURATION_SQL}) FROM spans "
            f"WHERE {_OVERLAP_CONDITION_SQL} "
            f"{'' if room is None else 'AND room = :room'} GROUP BY room, condition",
            room=room,
            start=start_s,
            end=end_s,
            now=now_s,
        ):
            totals[number][condition] = seconds
        return totals

    def list_outages(
        self, start_s: float, end_s: float, now_s: float, rooms: Sequence[int] | None, limit: int
    ) -> list[sqlite3.Row]:
        """Return the `limit` longest spans in which one of `rooms`, or any, was not listening."""
        return self._database.read(
            f"""SELECT longest.*, name FROM (
                SELECT *, {_OVERLAP_DURATION_SQL} AS duration_s FROM spans
                WHERE {_OVERLAP_CONDITION_SQL} AND condition NOT IN {LISTENING_CONDITIONS}
                    AND (:rooms IS NULL OR room IN (SELECT value FROM json_each(:rooms)))
                ORDER BY duration_s DESC LIMIT :limit
            ) AS longest JOIN rooms ON number = room ORDER BY duration_s DESC""",
            start=start_s,
            end=end_s,
            now=now_s,
            rooms=None if rooms is None else json.dumps(rooms),
            limit=limit,
        ).fetchall()

    def _record_transition(
        self,
        connection: sqlite3.Connection,
        sensor: str,
        observation: Observation | None,
        now_s: float,
    ) -> None:
        """End the open span of `sensor` at `now_s`, and start one for any `observation`."""
        room = get_or_create_room(connection, sensor, observation.location if observation else None)
        previous = self.observations.get(sensor)
        is_same_condition = False
        if previous and observation and previous.condition == observation.condition:
            if previous.location == observation.location:
                return
            is_same_condition = True
        connection.execute(
            "UPDATE spans INDEXED BY open_spans SET end_s = :now "
            f"WHERE room IN {SENSOR_ROOMS_SQL} AND end_s IS NULL",
            {"now": now_s, "sensor": sensor},
        )
        if observation and observation.condition != "retired":
            _open_span(connection, room, observation, now_s)
        if observation and not is_same_condition:
            connection.execute(
                "UPDATE sensors SET condition = ?1, since_s = ?2, is_start_known = ?3 "
                "WHERE sensor = ?4 AND (?3 OR condition IS NOT ?1)",
                (
                    observation.condition,
                    observation.since_s or now_s,
                    observation.is_start_known,
                    sensor,
                ),
            )

    def _close_spans(self, end_s: float) -> None:
        with self._database.open_transaction() as connection:
            connection.execute(
                "UPDATE spans SET end_s = max(?, start_s) WHERE end_s IS NULL", (end_s,)
            )


def _open_span(
    connection: sqlite3.Connection, room: int, observation: Observation, now_s: float
) -> None:
    connection.execute(
        "INSERT INTO spans VALUES (?, ?, ?, NULL, ?)",
        (room, observation.condition, now_s, observation.detail),
    )
