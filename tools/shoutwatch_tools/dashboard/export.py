"""Exports the history as CSV, with one row for each alert."""

import io
import json
import sqlite3
from collections.abc import Iterator

import numpy as np

from shoutwatch_tools.corpus.table import write_table
from shoutwatch_tools.dashboard.history import AlertHistory
from shoutwatch_tools.dashboard.index import EpisodeFilter
from shoutwatch_tools.dashboard.schema import KINDS, VERDICTS

COLUMNS = (
    *("id", "time", "local_time", "sensor", "location", "event_type", "episode", "score"),
    *("level_dbfs", "duration_s", "speaker", "model", "late", "clock_trusted"),
    *("acknowledged_after_s", "verdict", "note", "suppressed"),
)
_QUERY = """
SELECT id, time, datetime(time_s, 'unixepoch', 'localtime') AS local_time, sensor, location,
    alerts.kind, episodes.episode, score, level_dbfs, duration_s, speaker, model,
    iif(is_late, 'yes', 'no') AS late, iif(is_time_trusted, 'yes', 'no') AS clock_trusted,
    round(alerts.wait_s, 1) AS acknowledged_after_s, verdict, note,
    iif(is_suppressed, 'yes', 'no') AS suppressed
FROM episodes JOIN alerts ON alerts.episode = episodes.key JOIN rooms ON number = episodes.room
WHERE episodes.key IN (SELECT value FROM json_each(?)) ORDER BY episodes.key, alerts.key
"""
_ALERTS_PER_BATCH = 1_000


def iter_csv_chunks(
    history: AlertHistory, episode_filter: EpisodeFilter, bom: bool = False
) -> Iterator[str]:
    """Yield CSV text for the alerts of the episodes that match `episode_filter`.

    `bom` adds the byte order mark that Excel needs to read UTF-8. No transaction stays open
    between chunks, so a slow client blocks nothing.
    """
    yield "\ufeff" * bom + ",".join(COLUMNS) + "\n"
    for chunk in history.index.iter_matching(episode_filter):
        batch_indices = chunk["alert_count"].cumsum() // _ALERTS_PER_BATCH
        for keys in np.split(chunk["key"], np.flatnonzero(np.diff(batch_indices)) + 1):
            rows = history.database.read(_QUERY, json.dumps(keys.tolist())).fetchall()
            buffer = io.StringIO()
            write_table(buffer, COLUMNS, map(_convert_row, rows))
            yield buffer.getvalue().partition("\n")[2]


def _convert_row(row: sqlite3.Row) -> dict[str, object]:
    """Return the CSV cells of the alert `row` by column, with names in place of indices."""
    cells = dict(zip(row.keys(), row, strict=True))
    cells["event_type"] = KINDS[row["kind"]]
    cells["verdict"] = VERDICTS[row["verdict"]] if row["verdict"] else None
    return cells
