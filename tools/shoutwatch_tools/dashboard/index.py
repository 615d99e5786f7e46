"""An in-memory array of all episodes, to filter and count a long history in milliseconds.

SQLite needs about a second to group a million rows. The array holds them in 23 MB, and is loaded
from the database at startup.
"""

import bisect
import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shoutwatch_tools.dashboard.database import Database
from shoutwatch_tools.dashboard.schema import KINDS, VERDICTS

SUPPRESSED = "suppressed"
EPISODE_TYPES = (*KINDS, SUPPRESSED)
ALARM_KINDS = tuple(kind for kind in KINDS if kind != "test")
_ROW_DTYPE = np.dtype(
    [
        ("key", "u4"),
        ("start_s", "u4"),
        ("room", "u4"),
        ("alert_count", "u4"),
        ("type", "u1"),  # index into EPISODE_TYPES
        ("verdict", "u1"),
        ("pending_kind", "i1"),  # index into KINDS, or -1 if every alert is acknowledged
        ("wait_s", "f4"),  # -1 if pending or unknown
    ]
)
_QUERY = f"""
SELECT key, CAST(start_s AS INTEGER), room, alert_count,
    iif(is_suppressed, {EPISODE_TYPES.index(SUPPRESSED)}, kind), verdict,
    coalesce(pending_kind, -1), coalesce(wait_s, -1) FROM episodes
"""
_CHUNK_ROWS = 1 << 16  # rows, so that temporary arrays stay small


@dataclass(frozen=True)
class EpisodeFilter:
    start_s: int = 0
    end_s: int = 2**32 - 1
    rooms: tuple[int, ...] | None = None  # None matches every room
    types: tuple[str, ...] = ALARM_KINDS
    verdict: str | None = None
    room_count: int = 2**32 - 1  # excludes rooms created after the caller sized its arrays

    def matches_room(self, room: int) -> bool:
        return self.rooms is None or room in self.rooms


class EpisodeIndex:
    """Modify it only while holding the database's lock. Reading needs no lock."""

    def __init__(self, database: Database) -> None:
        self._database = database
        (count,) = database.read("SELECT count(*) FROM episodes").fetchone()
        # The operating system allocates these pages only when they are written.
        self._buffer = np.empty(2 * count + _CHUNK_ROWS, _ROW_DTYPE)
        self._rows = self._buffer[:0]
        cursor = database.read(f"{_QUERY} ORDER BY key")
        cursor.row_factory = None
        while rows := cursor.fetchmany(4096):
            self._append(np.array(rows, _ROW_DTYPE))

    def refresh(self, keys: list[int]) -> None:
        """Load or reload the episodes with these `keys` from the database."""
        query = f"{_QUERY} WHERE key IN (SELECT value FROM json_each(?)) ORDER BY key"
        for row in map(tuple, self._database.read(query, json.dumps(keys)).fetchall()):
            if (row_index := self._find_row_index(row[0])) == len(self._rows):
                self._append(np.array([row], _ROW_DTYPE))
            else:
                self._rows[row_index] = row

    def mark_deleted(self, keys: list[int]) -> None:
        """Exclude `keys` from every filter. Their memory is released at the next startup."""
        row_indices = [self._find_row_index(key) for key in keys]
        self._rows["alert_count"][row_indices] = 0
        self._rows["pending_kind"][row_indices] = -1

    def count_pending(self) -> int:
        """Return the number of episodes that have an unacknowledged alert."""
        return int(np.count_nonzero(self._rows["pending_kind"] >= 0))

    def get_pending_kinds(self) -> dict[int, int]:
        """Return, by room, the index in KINDS of its most severe unacknowledged alert."""
        rows = self._rows
        pending_kinds = rows["pending_kind"].copy()
        kind_by_room: dict[int, int] = {}
        for kind in range(len(KINDS)):
            rooms = np.flatnonzero(np.bincount(rows["room"][pending_kinds == kind]))
            kind_by_room |= dict.fromkeys(rooms.tolist(), kind)
        return kind_by_room

    def iter_matching(self, episode_filter: EpisodeFilter) -> Iterator[np.ndarray]:
        """Yield the matching rows as non-empty structured arrays, in order of arrival."""
        rows = self._rows
        type_mask = np.isin(EPISODE_TYPES, episode_filter.types)
        for offset in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows[offset : offset + _CHUNK_ROWS]
            mask = chunk["start_s"] >= episode_filter.start_s
            mask &= chunk["start_s"] < episode_filter.end_s
            if not mask.any():
                continue
            mask &= type_mask.take(chunk["type"]) & (chunk["alert_count"] > 0)
            mask &= chunk["room"] < episode_filter.room_count
            if episode_filter.rooms is not None:
                mask &= np.isin(chunk["room"], episode_filter.rooms, kind="sort")
            if episode_filter.verdict:
                mask &= chunk["verdict"] == VERDICTS.index(episode_filter.verdict)
            if mask.any():
                yield chunk.take(np.flatnonzero(mask))

    def find_latest(
        self, episode_filter: EpisodeFilter, count: int, before_sort_key: int | None = None
    ) -> list[int]:
        """Return the sort keys of the latest `count` matching episodes, latest first.

        A sort key has the start time in its high 32 bits and the episode's key in its low 32 bits.
        Only sort keys below `before_sort_key` are returned.
        """
        latest_sort_keys = np.empty(0, np.uint64)
        for chunk in self.iter_matching(episode_filter):
            sort_keys = chunk["start_s"].astype(np.uint64) << np.uint64(32) | chunk["key"]
            if before_sort_key:
                sort_keys = sort_keys[sort_keys < before_sort_key]
            latest_sort_keys = np.concatenate([latest_sort_keys, sort_keys])
            if len(latest_sort_keys) > count:
                latest_sort_keys = np.partition(latest_sort_keys, -count)[-count:]
        return sorted(latest_sort_keys.tolist(), reverse=True)

    def _find_row_index(self, key: int) -> int:
        """Return the index at which the row of the episode `key` is, or would be inserted."""
        return bisect.bisect_left(self._rows["key"], key)  # np.searchsorted would copy the column

    def _append(self, rows: np.ndarray) -> None:
        row_count = len(self._rows)
        if row_count + len(rows) > len(self._buffer):
            new_buffer = np.empty(2 * row_count + _CHUNK_ROWS, _ROW_DTYPE)
            new_buffer[:row_count] = self._rows
            self._buffer = new_buffer
        self._buffer[row_count : row_count + len(rows)] = rows
        self._rows = self._buffer[: row_count + len(rows)]


def extract_episode_key(sort_key: int) -> int:
    """Return the episode's key from a sort key of `EpisodeIndex.find_latest`."""
    return sort_key & 0xFFFF_FFFF
