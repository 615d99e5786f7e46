"""The tables of the history database. Times are Unix times in seconds."""

from shoutwatch.detection.bundle import TARGETS

FORMAT = 2
# Both are stored as indices, so their order must not change. Kinds rise in severity.
KINDS = ("test", *TARGETS)
VERDICTS = ("unmarked", "real", "false")

SCHEMA = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE logins (token_hash TEXT PRIMARY KEY, last_used_s REAL NOT NULL) WITHOUT ROWID;

-- A room is a sensor under one location name, so a rename leaves the past under the old name.
CREATE TABLE rooms (
    number INTEGER PRIMARY KEY, sensor TEXT NOT NULL, location TEXT,
    name TEXT GENERATED ALWAYS AS (coalesce(location, sensor)),
    UNIQUE (sensor, location)
);
CREATE TABLE sensors (
    sensor TEXT PRIMARY KEY,
    current_room INTEGER NOT NULL,
    condition TEXT, since_s REAL,
    is_start_known INTEGER,  -- if false, the condition began at or before since_s
    feedback TEXT  -- its latest `feedback` message, as JSON
);

CREATE TABLE episodes (
    key INTEGER PRIMARY KEY AUTOINCREMENT, room INTEGER NOT NULL, episode TEXT NOT NULL,
    received_s REAL NOT NULL,
    is_suppressed INTEGER NOT NULL DEFAULT 0,
    verdict INTEGER NOT NULL DEFAULT 0, note TEXT NOT NULL DEFAULT '',
    mark_state TEXT,  -- see marks.py; NULL if the verdict is not for the sensor
    mark_rejection TEXT,
    -- SUMMARIZE_EPISODES derives the remaining columns from the alerts.
    start_s REAL, kind INTEGER, alert_count INTEGER, last_alert INTEGER,
    pending_kind INTEGER, pending_since_s REAL, wait_s REAL,
    UNIQUE (room, episode)
);
CREATE INDEX pending_episodes ON episodes (pending_kind, pending_since_s)
    WHERE pending_kind IS NOT NULL;
CREATE INDEX marked_episodes ON episodes (mark_state, room) WHERE mark_state IS NOT NULL;

CREATE TABLE alerts (
    key INTEGER PRIMARY KEY AUTOINCREMENT, room INTEGER NOT NULL, id TEXT NOT NULL,
    episode INTEGER NOT NULL REFERENCES episodes ON DELETE CASCADE,
    time TEXT NOT NULL,  -- as the sensor sent it
    time_s REAL NOT NULL,  -- the same, or received_s unless is_time_trusted
    received_s REAL NOT NULL, is_time_trusted INTEGER NOT NULL, is_late INTEGER NOT NULL,
    kind INTEGER NOT NULL, score REAL, level_dbfs REAL, model TEXT, duration_s REAL, speaker TEXT,
    is_pending INTEGER NOT NULL,  -- it has not been acknowledged
    wait_s REAL,  -- until it was acknowledged; NULL if pending or unknown
    UNIQUE (id, room)
);
CREATE INDEX alerts_by_episode ON alerts (episode);

CREATE TABLE unsent_acknowledgements (
    key INTEGER PRIMARY KEY, sensor TEXT NOT NULL, episode TEXT NOT NULL, alert_id TEXT NOT NULL,
    time_s REAL NOT NULL
);

-- Time that no span covers is unknown. Room 0 is the dashboard itself.
CREATE TABLE spans (
    room INTEGER NOT NULL, condition TEXT NOT NULL, start_s REAL NOT NULL, end_s REAL, detail TEXT
);
CREATE INDEX spans_by_room ON spans (room, condition, start_s, end_s);
CREATE INDEX open_spans ON spans (room) WHERE end_s IS NULL;

-- Alerts that a sensor numbered but that never arrived. It raised them between start_s and end_s.
CREATE TABLE gaps (
    room INTEGER NOT NULL, first_number INTEGER NOT NULL, alert_count INTEGER NOT NULL,
    found_s REAL NOT NULL, start_s REAL NOT NULL, end_s REAL
);
CREATE INDEX open_gaps ON gaps (room) WHERE end_s IS NULL;

CREATE TABLE sounds (
    room INTEGER NOT NULL, id TEXT NOT NULL, label TEXT NOT NULL, start_s REAL NOT NULL,
    duration_s REAL,  -- NULL until its `sound_ended` arrives
    UNIQUE (id, room)
);
CREATE INDEX sounds_by_time ON sounds (start_s);
"""

# An episode's wait is the longest of its alerts, and is unknown unless all of theirs are known.
SUMMARIZE_EPISODES = """
UPDATE episodes
SET (start_s, kind, alert_count, last_alert, pending_kind, pending_since_s, wait_s) = (
    SELECT min(time_s), max(kind), count(*), max(key),
        max(kind) FILTER (WHERE is_pending), min(time_s) FILTER (WHERE is_pending),
        iif(count(wait_s) = count(*), max(wait_s), NULL)
    FROM alerts WHERE alerts.episode = episodes.key
)
"""
