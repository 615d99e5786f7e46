"""Rooms. A room is a sensor under one location name, and a sensor has one current room."""

import re
import sqlite3
from dataclasses import dataclass

from shoutwatch_tools.dashboard.database import Database

# An SQL subquery: the numbers of all rooms of the sensor in the parameter `:sensor`.
SENSOR_ROOMS_SQL = "(SELECT number FROM rooms WHERE sensor = :sensor)"


@dataclass(frozen=True)
class Room:
    number: int
    sensor: str
    name: str
    current_name: str  # of its sensor
    is_current: bool
    since_s: float | None  # when the sensor entered its last recorded condition
    is_start_known: bool  # if false, that condition began at or before `since_s`


def list_rooms(database: Database) -> list[Room]:
    """Return all current and former rooms, sorted by name, with Room 9 before Room 10."""
    rows = database.read(
        "SELECT rooms.number, rooms.sensor, rooms.name, current.name AS current_name, "
        "rooms.number = current_room AS is_current, since_s, is_start_known FROM rooms "
        "JOIN sensors USING (sensor) JOIN rooms AS current ON current.number = current_room"
    )
    return sorted((Room(**row) for row in rows), key=_get_natural_sort_key)


def get_or_create_room(
    connection: sqlite3.Connection, sensor: str, location: str | None, make_current: bool = True
) -> int:
    """Return the number of the room of `sensor` at `location`. None means its current room.

    Pass `make_current=False` if `location` may be out of date, as in a late alert.
    """
    current = connection.execute(
        "SELECT number, location FROM sensors JOIN rooms ON number = current_room "
        "WHERE sensors.sensor = ?",
        (sensor,),
    ).fetchone()
    location = location or None
    if current and location in (None, current["location"]):
        return current["number"]
    if current and current["location"] is None and not _has_episodes(connection, current["number"]):
        # The sensor was not renamed: its location was only unknown so far.
        connection.execute(
            "UPDATE rooms SET location = ? WHERE number = ? "
            "AND NOT EXISTS (SELECT 1 FROM rooms WHERE sensor = ? AND location = ?)",
            (location, current["number"], sensor, location),
        )
    ((number,),) = connection.execute(
        "INSERT INTO rooms (sensor, location) VALUES (?, ?) ON CONFLICT (sensor, location) "
        "DO UPDATE SET location = location RETURNING number",
        (sensor, location),
    ).fetchall()
    connection.execute(
        "INSERT INTO sensors (sensor, current_room) VALUES (?, ?) ON CONFLICT (sensor) "
        "DO UPDATE SET current_room = excluded.current_room WHERE ?",
        (sensor, number, make_current),
    )
    return number


def _has_episodes(connection: sqlite3.Connection, room: int) -> bool:
    return bool(connection.execute("SELECT 1 FROM episodes WHERE room = ?", (room,)).fetchone())


def _get_natural_sort_key(room: Room) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), room.name.casefold())
