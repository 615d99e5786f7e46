"""Parses the query string that selects episodes on History, the Report and the export."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from shoutwatch.errors import UsageError
from shoutwatch_tools.dashboard import periods
from shoutwatch_tools.dashboard.index import EPISODE_TYPES, EpisodeFilter
from shoutwatch_tools.dashboard.rooms import Room
from shoutwatch_tools.dashboard.schema import VERDICTS

_FILTER_NAMES = ("sensor", "room", "type", "verdict")


@dataclass(frozen=True)
class Selection:
    period: periods.LocalPeriod | None
    episode_filter: EpisodeFilter
    all_rooms: list[Room]
    filters: dict[str, str]  # the query parameters other than the period

    @property
    def rooms(self) -> list[Room]:
        """The selected rooms."""
        return [room for room in self.all_rooms if self.episode_filter.matches_room(room.number)]

    def to_query(self, **changes: object) -> dict[str, object]:
        """Return the query parameters for this selection with `changes` applied."""
        return {**self.filters, **(self.period.to_query() if self.period else {}), **changes}


def parse_selection(
    query: Mapping[str, str],
    rooms: list[Room],
    default_range: str | None,
    default_types: tuple[str, ...],
) -> Selection:
    """Parse `query`, or raise UsageError. Without a period or `default_range`, select all time.

    `sensor` selects a sensor under all its names, and `room` one name by its room number.
    `type` is a comma-separated list.
    """
    filters = {name: query[name] for name in _FILTER_NAMES if query.get(name)}
    types = tuple(filters["type"].split(",")) if "type" in filters else default_types
    for episode_type in types:
        _check_choice("type", episode_type, EPISODE_TYPES)
    _check_choice("verdict", filters.get("verdict"), VERDICTS)
    _check_choice("sensor", filters.get("sensor"), [room.sensor for room in rooms])
    _check_choice("room", filters.get("room"), [str(room.number) for room in rooms])
    room_numbers = tuple(
        room.number
        for room in rooms
        if filters.get("sensor") in (None, room.sensor)
        and filters.get("room") in (None, str(room.number))
    )
    episode_filter = EpisodeFilter(
        rooms=room_numbers if {"sensor", "room"} & set(filters) else None,
        types=types,
        verdict=filters.get("verdict"),
        room_count=max((room.number for room in rooms), default=0) + 1,
    )
    if period := _parse_period(query, default_range):
        episode_filter = replace(episode_filter, start_s=period.start_s, end_s=period.end_s)
    return Selection(period, episode_filter, rooms, filters)


def _check_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    """Raise UsageError unless the parameter `name` is absent (None) or one of `choices`."""
    if value is not None and value not in choices:
        raise UsageError(f"There is no {name} {value!r:.80}.")


def _parse_period(
    query: Mapping[str, str], default_range: str | None
) -> periods.LocalPeriod | None:
    """Return the period that `query` names, else `default_range`, else None for all time."""
    try:
        if "from" in query or "to" in query:
            return periods.parse_period(query.get("from", ""), query.get("to", ""))
        range_name = query.get("range") or default_range
        return periods.get_preset_period(range_name, time.time()) if range_name else None
    except ValueError as error:
        raise UsageError(str(error)) from None
