"""Converts a history database of format 1 to the current format, in one transaction."""

from shoutwatch_tools.dashboard.schema import FORMAT, KINDS, SCHEMA, SUMMARIZE_EPISODES

_OLD_TABLES = ("alerts", "episodes", "rooms", "spans", "gaps", "settings")
_OLD_INDEXES = ("waiting_episodes", "alerts_of_episodes", "spans_of_rooms", "open_spans")
_KIND_CASES = " ".join(f"WHEN '{kind}' THEN {index}" for index, kind in enumerate(KINDS))

# Format 1 had one room for each sensor, and kept former names only on episodes. A former name is
# taken to have lasted until just after its last episode.
_COPY_ROOMS = """
INSERT INTO rooms (number, sensor, location) SELECT number, sensor, location FROM old_rooms;
INSERT INTO sensors SELECT sensor, number, condition, since, witnessed, NULL FROM old_rooms;
INSERT INTO rooms (sensor, location)
SELECT DISTINCT sensor, old_episodes.location FROM old_episodes JOIN old_rooms ON number = room
WHERE old_episodes.location IS NOT old_rooms.location;

INSERT INTO episodes (key, room, episode, received_s, verdict, note)
SELECT key, rooms.number, episode, received_s, verdict, note
FROM old_episodes JOIN old_rooms ON old_rooms.number = room
JOIN rooms ON rooms.sensor = old_rooms.sensor AND rooms.location IS old_episodes.location;

CREATE TEMP TABLE name_periods AS
SELECT old_room, number, end_s, lag(end_s, 1, 0) OVER (PARTITION BY old_room ORDER BY end_s) start_s
FROM (
    SELECT current_room AS old_room, number, iif(
        number = current_room, 1e18, (SELECT max(received_s) + 1 FROM episodes WHERE room = number)
    ) AS end_s FROM rooms JOIN sensors USING (sensor)
    UNION ALL SELECT 0, 0, 1e18
);
INSERT INTO spans
SELECT number, condition, max(span.start_s, period.start_s), min(span.end_s, period.end_s), detail
FROM closed_spans AS span JOIN name_periods AS period ON old_room = room
WHERE span.start_s < period.end_s AND span.end_s >= period.start_s;
"""

_CLOSE_SPANS = """
CREATE TEMP VIEW closed_spans AS SELECT room, condition, start_s, detail, coalesce(
    end_s, max(start_s, coalesce((SELECT value FROM old_settings WHERE name = 'heartbeat_s'), 0))
) AS end_s FROM old_spans;
"""

# Format 1 kept only an episode's first acknowledgement, so the wait of a later alert is unknown.
_COPY_ALERTS = f"""
INSERT INTO alerts (
    key, room, id, episode, time, time_s, received_s, is_time_trusted, is_late, kind, score,
    level_dbfs, model, duration_s, speaker, is_pending, wait_s
)
SELECT alert.key, episodes.room, id, alert.episode, time, time_s, alert.received_s, time_believed,
    late, CASE event_type {_KIND_CASES} END, score, level_dbfs, model, duration_s, speaker,
    waiting AND (alert.key = old.last_alert OR coalesce(acknowledged_s, 0) < alert.received_s),
    iif(acknowledged_s >= alert.received_s, acknowledged_s - alert.received_s, NULL)
FROM old_alerts AS alert JOIN old_episodes AS old ON old.key = alert.episode
JOIN episodes ON episodes.key = alert.episode;
UPDATE alerts SET wait_s = NULL WHERE is_pending AND wait_s IS NOT NULL;
{SUMMARIZE_EPISODES};
"""

# A gap lies between the alerts that arrived just before and just after it was found.
_ROOM_ALERTS = """FROM old_episodes JOIN alerts ON alerts.episode = old_episodes.key
    WHERE old_episodes.room = gap.room"""
_COPY_GAPS = f"""
INSERT INTO gaps SELECT number, first, count, found_s,
    coalesce(
        (SELECT time_s {_ROOM_ALERTS} AND alerts.received_s < found_s ORDER BY alerts.key DESC),
        (SELECT min(start_s) FROM old_spans WHERE room = 0), found_s
    ),
    coalesce(
        (SELECT time_s {_ROOM_ALERTS} AND alerts.received_s >= found_s ORDER BY alerts.key), found_s
    )
FROM old_gaps AS gap JOIN name_periods ON old_room = room AND found_s >= start_s AND found_s < end_s
ORDER BY gap.rowid;
"""

MIGRATE_FROM_FORMAT_1 = "\n".join(
    [
        "BEGIN IMMEDIATE;",
        *(f"DROP INDEX {index};" for index in _OLD_INDEXES),
        *(f"ALTER TABLE {table} RENAME TO old_{table};" for table in _OLD_TABLES),
        SCHEMA,
        "INSERT INTO settings SELECT * FROM old_settings;",
        _CLOSE_SPANS,
        _COPY_ROOMS,
        _COPY_ALERTS,
        _COPY_GAPS,
        "DROP VIEW closed_spans; DROP TABLE name_periods;",
        *(f"DROP TABLE old_{table};" for table in _OLD_TABLES),
        f"PRAGMA user_version = {FORMAT}; COMMIT;",
    ]
)
