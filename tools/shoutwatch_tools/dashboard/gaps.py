"""Alerts that a sensor numbered but that never arrived, and when it can have raised them."""

import sqlite3
from dataclasses import dataclass

from shoutwatch_tools.dashboard.database import Database
from shoutwatch_tools.dashboard.rooms import SENSOR_ROOMS_SQL, get_or_create_room


@dataclass(frozen=True)
class AlertGap:
    room: int
    name: str
    alert_count: int
    start_s: float  # time of the last alert that arrived before the gap
    end_s: float  # time of the first alert that arrived after it
    is_certain: bool  # whether all of the gap lies within the requested period


def add_gap(database: Database, sensor: str, first_number: int, count: int, now_s: float) -> None:
    """Record that `count` alerts from `first_number` on are missing.

    A repeat of the sensor's latest gap, which the subscriber may send after a crash, is ignored.
    """
    with database.open_transaction() as connection:
        room = get_or_create_room(connection, sensor, None)
        connection.execute(
            f"""INSERT INTO gaps SELECT :room, :first, :count, :now, coalesce(
                (SELECT time_s FROM alerts WHERE key = (
                    SELECT max(last_alert) FROM episodes
                    WHERE room IN {SENSOR_ROOMS_SQL} AND NOT is_suppressed
                )),
                (SELECT min(start_s) FROM spans WHERE room = 0),
                :now
            ), NULL WHERE (:first, :count) IS NOT (
                SELECT first_number, alert_count FROM gaps WHERE room IN {SENSOR_ROOMS_SQL}
                ORDER BY rowid DESC LIMIT 1
            )""",
            {"room": room, "sensor": sensor, "first": first_number, "count": count, "now": now_s},
        )


def close_gaps(connection: sqlite3.Connection, sensor: str, time_s: float) -> None:
    """End the open gaps of `sensor` at `time_s`, the time of the alert that revealed them."""
    connection.execute(
        f"UPDATE gaps SET end_s = :time WHERE end_s IS NULL AND room IN {SENSOR_ROOMS_SQL}",
        {"time": time_s, "sensor": sensor},
    )


def list_gaps(database: Database, start_s: float, end_s: float) -> list[AlertGap]:
    """Return the gaps whose alerts may have been raised between `start_s` and `end_s`."""
    rows = database.read(
        """SELECT room, name, alert_count, earliest_s AS start_s, latest_s AS end_s,
            earliest_s >= :start AND latest_s < :end AS is_certain
        FROM (
            SELECT *, coalesce(end_s, found_s) AS latest_s,
                min(start_s, coalesce(end_s, found_s)) AS earliest_s FROM gaps
        ) JOIN rooms ON number = room
        WHERE earliest_s < :end AND latest_s >= :start ORDER BY latest_s DESC""",
        start=start_s,
        end=end_s,
    )
    return [AlertGap(**row) for row in rows]


def count_missing_alerts(database: Database, found_after_s: float) -> dict[str, int]:
    """Return, by sensor, how many alerts were found to be missing since `found_after_s`."""
    rows = database.read(
        "SELECT sensor, total(alert_count) FROM gaps JOIN rooms ON number = room "
        "WHERE found_s >= ? GROUP BY sensor",
        found_after_s,
    )
    return {sensor: int(count) for sensor, count in rows}
