"""Stores bouts of sounds that are no emergency, under whatever labels the sensors report."""

import sqlite3
from collections import defaultdict
from dataclasses import dataclass

from shoutwatch.reporting.payloads import Payload
from shoutwatch_tools.dashboard.database import Database
from shoutwatch_tools.dashboard.fields import get_number, parse_trusted_time
from shoutwatch_tools.dashboard.periods import DAY_S
from shoutwatch_tools.dashboard.rooms import SENSOR_ROOMS_SQL, get_or_create_room

_MAX_OPEN_BOUT_S = 31 * 60  # a sensor ends a bout after 30 minutes and starts another
_MAX_DURATION_S = DAY_S  # bounds the search for bouts that overlap a period


@dataclass(frozen=True)
class SoundTotal:
    duration_s: float
    open_count: int  # bouts whose end has not arrived, which `duration_s` leaves out


class SoundHistory:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_bout(self, message: Payload, now_s: float) -> None:
        """Store a `sound` or a `sound_ended` message. Either may be the first or only to arrive."""
        sensor = message["sensor"]
        duration_s = get_number(message, "duration_s")
        if duration_s is not None:
            duration_s = min(max(duration_s, 0), _MAX_DURATION_S)
        start_s = parse_trusted_time(message, now_s) or now_s - (duration_s or 0)
        with self._database.open_transaction() as connection:
            cursor = connection.execute(
                "UPDATE sounds SET duration_s = coalesce(:duration, duration_s) "
                f"WHERE id = :id AND room IN {SENSOR_ROOMS_SQL}",
                {"duration": duration_s, "id": message["id"], "sensor": sensor},
            )
            if not cursor.rowcount:
                room = get_or_create_room(connection, sensor, message.get("location"), False)
                connection.execute(
                    "INSERT INTO sounds VALUES (?, ?, ?, ?, ?)",
                    (room, message["id"], message["event_type"], start_s, duration_s),
                )

    def compute_totals(self, start_s: float, end_s: float) -> dict[str, dict[int, SoundTotal]]:
        """Return how long each sound lasted between `start_s` and `end_s`, by label and room."""
        totals: dict[str, dict[int, SoundTotal]] = defaultdict(dict)
        for label, room, duration_s, open_count in self._database.read(
            f"""SELECT label, room, total(min(start_s + duration_s, :end) - max(start_s, :start)),
                count(*) - count(duration_s)
            FROM sounds WHERE start_s >= :start - {_MAX_DURATION_S} AND start_s < :end
                AND (start_s >= :start OR start_s + duration_s > :start)
            GROUP BY label, room""",
            start=start_s,
            end=end_s,
        ):
            totals[label][room] = SoundTotal(duration_s, open_count)
        return dict(totals)

    def list_open_bouts(self, now_s: float) -> list[sqlite3.Row]:
        """Return the `sensor`, `label` and `start_s` of the bouts that may still be going on."""
        return self._database.read(
            "SELECT sensor, label, max(start_s) AS start_s, duration_s FROM sounds "
            "JOIN rooms ON number = room WHERE start_s > ? GROUP BY sensor, label "
            "HAVING duration_s IS NULL",
            now_s - _MAX_OPEN_BOUT_S,
        ).fetchall()

    def delete_expired(self, before_s: float) -> None:
        with self._database.open_transaction() as connection:
            connection.execute("DELETE FROM sounds WHERE start_s < ?", (before_s,))
