"""Episode counts and acknowledgement times for the History and Report pages."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np

from shoutwatch_tools.dashboard.index import EPISODE_TYPES, EpisodeFilter, EpisodeIndex
from shoutwatch_tools.dashboard.periods import HOUR_S, LocalPeriod
from shoutwatch_tools.dashboard.schema import VERDICTS
from shoutwatch_tools.dashboard.uptime import LISTENING_CONDITIONS

_MAX_BARS = 100
_STEP_HOURS = {"hour": 1, "day": 24, "week": 168, "year": 8_760}


@dataclass(frozen=True)
class Bar:
    period: LocalPeriod
    verdicts: list[int]  # episodes, in the order of VERDICTS


@dataclass(frozen=True)
class EpisodeActivity:
    step: str  # a key of _STEP_HOURS: the duration of one bar
    bars: list[Bar]
    by_hour: np.ndarray  # episodes, [rooms, hours of the local day]


def compute_activity(
    index: EpisodeIndex, episode_filter: EpisodeFilter, period: LocalPeriod
) -> EpisodeActivity:
    """Count the episodes that match `episode_filter`, by part of `period` and by local hour."""
    hours = (period.end_s - period.start_s) / HOUR_S
    step = next(
        (name for name, step_hours in _STEP_HOURS.items() if hours <= step_hours * _MAX_BARS),
        "year",
    )
    edges = _compute_bar_edges(period, step)
    edges_s = np.array([edge.timestamp() for edge in edges])
    first_s = int(edges_s[0])
    local_hour_cache: dict[int, int] = {}
    bar_counts = np.zeros((len(edges) - 1, len(VERDICTS)), int)
    by_hour = np.zeros((episode_filter.room_count, 24), int)
    for chunk in index.iter_matching(episode_filter):
        # Local time is looked up once for each hour, not for each episode.
        hour_offsets = (chunk["start_s"].astype(int) - first_s) // HOUR_S
        min_hour_offset = int(hour_offsets.min())
        hour_offsets -= min_hour_offset
        starts_s = first_s + HOUR_S * np.arange(
            min_hour_offset, min_hour_offset + hour_offsets.max() + 1
        )
        for start_s in starts_s.tolist():
            if start_s not in local_hour_cache:
                local_hour_cache[start_s] = time.localtime(start_s).tm_hour
        local_hours = np.array([local_hour_cache[start_s] for start_s in starts_s.tolist()])
        bar_indices = np.searchsorted(edges_s, starts_s, "right") - 1
        _add_counts(bar_counts, bar_indices.take(hour_offsets), chunk["verdict"])
        _add_counts(by_hour, chunk["room"], local_hours.take(hour_offsets))
    periods = map(LocalPeriod, edges, edges[1:])
    return EpisodeActivity(step, list(map(Bar, periods, bar_counts.tolist())), by_hour)


def _compute_bar_edges(period: LocalPeriod, step: str) -> list[datetime]:
    edge = period.start.replace(minute=0, second=0, microsecond=0)
    if step != "hour":
        edge = edge.replace(hour=0) - timedelta(edge.weekday() * (step == "week"))
    edges = [edge.replace(month=1, day=1) if step == "year" else edge]
    while (edge := edges[-1]).timestamp() < period.end_s:
        if step == "hour":  # in Unix time, because a local hour can occur twice
            edges.append(datetime.fromtimestamp(edge.timestamp() + HOUR_S))
        elif step == "year":
            edges.append(edge.replace(year=edge.year + 1))
        else:
            edges.append(edge + timedelta(hours=_STEP_HOURS[step]))
    return edges


@dataclass(frozen=True)
class EpisodeTotals:
    """Totals of one room or of several. An episode's wait is the longest of its alerts."""

    episode_count: int
    alert_count: int
    counts_by_type: dict[str, int]
    counts_by_verdict: dict[str, int]
    pending_count: int  # episodes with an unacknowledged alert
    mean_wait_s: float | None  # None if no episode has a known wait
    max_wait_s: float


class RoomTotals:
    """Totals of the episodes in `index` that match `episode_filter`, by room number."""

    def __init__(self, index: EpisodeIndex, episode_filter: EpisodeFilter) -> None:
        room_count = episode_filter.room_count
        self._types = np.zeros((room_count, len(EPISODE_TYPES)), int)
        self._verdicts = np.zeros((room_count, len(VERDICTS)), int)
        self._alert_counts = np.zeros(room_count)
        self._pending_counts = np.zeros(room_count, int)
        self._wait_counts = np.zeros(room_count, int)
        self._total_wait_s = np.zeros(room_count)
        self._max_wait_s = np.zeros(room_count, np.float32)
        wait_arrays = [np.empty(0, np.float32)]
        for chunk in index.iter_matching(episode_filter):
            rooms = chunk["room"].astype(int)
            _add_counts(self._types, rooms, chunk["type"])
            _add_counts(self._verdicts, rooms, chunk["verdict"])
            self._alert_counts += np.bincount(rooms, chunk["alert_count"], room_count)
            self._pending_counts += np.bincount(rooms[chunk["pending_kind"] >= 0], None, room_count)
            has_wait = chunk["wait_s"] >= 0
            waits_s = chunk["wait_s"][has_wait]
            rooms = rooms[has_wait]
            self._wait_counts += np.bincount(rooms, None, room_count)
            self._total_wait_s += np.bincount(rooms, waits_s, room_count)
            np.maximum.at(self._max_wait_s, rooms, waits_s)
            wait_arrays.append(waits_s)
        all_waits_s = np.concatenate(wait_arrays)
        self.median_wait_s = (
            float(np.median(all_waits_s, overwrite_input=True)) if len(all_waits_s) else None
        )

    def get_totals(self, room: int | None = None) -> EpisodeTotals:
        """Return the totals of room number `room`, or of all rooms if it is None."""
        rows = slice(None) if room is None else slice(room, room + 1)
        type_counts = self._types[rows].sum(axis=0).tolist()
        verdict_counts = self._verdicts[rows].sum(axis=0).tolist()
        wait_count = int(self._wait_counts[rows].sum())
        return EpisodeTotals(
            episode_count=sum(type_counts),
            alert_count=int(self._alert_counts[rows].sum()),
            counts_by_type=dict(zip(EPISODE_TYPES, type_counts, strict=True)),
            counts_by_verdict=dict(zip(VERDICTS, verdict_counts, strict=True)),
            pending_count=int(self._pending_counts[rows].sum()),
            mean_wait_s=float(self._total_wait_s[rows].sum()) / wait_count if wait_count else None,
            max_wait_s=float(self._max_wait_s[rows].max()),
        )


def _add_counts(table: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
    """Increment `table[row, column]` for each pair in `rows` and `columns`."""
    flat_indices = rows.astype(int, copy=False) * table.shape[1] + columns
    table += np.bincount(flat_indices, minlength=table.size).reshape(table.shape)


@dataclass(frozen=True)
class Availability:
    listening_s: float
    downtimes_s: dict[str, float]  # by condition
    unknown_s: float

    @property
    def down_s(self) -> float:
        return sum(self.downtimes_s.values())


def compute_availability(durations_s: Mapping[str, float], elapsed_s: float) -> Availability:
    """Divide `elapsed_s` according to `durations_s`, the observed seconds by condition."""
    return Availability(
        listening_s=sum(durations_s.get(condition, 0) for condition in LISTENING_CONDITIONS),
        downtimes_s={
            condition: duration_s
            for condition, duration_s in durations_s.items()
            if condition not in LISTENING_CONDITIONS
        },
        unknown_s=max(0, elapsed_s - sum(durations_s.values())),
    )
