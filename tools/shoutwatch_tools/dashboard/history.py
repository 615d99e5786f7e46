"""Stores alerts, groups them into episodes, and records their acknowledgements."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterator, Sequence

from shoutwatch.reporting.payloads import Payload
from shoutwatch.subscriber.session import SESSION_EXPIRY_S
from shoutwatch_tools.dashboard.database import Database
from shoutwatch_tools.dashboard.fields import get_number, get_string, parse_trusted_time
from shoutwatch_tools.dashboard.gaps import close_gaps
from shoutwatch_tools.dashboard.index import EpisodeIndex
from shoutwatch_tools.dashboard.rooms import SENSOR_ROOMS_SQL, get_or_create_room
from shoutwatch_tools.dashboard.schema import KINDS, SUMMARIZE_EPISODES

_EPISODES_PER_TRANSACTION = 1_000  # so that a new alert never waits long for the lock
_MAX_PUNCTUAL_DELAY_S = 60  # an alert that took longer to arrive is shown as late
_KEY_LIST_SQL = "(SELECT value FROM json_each(:keys))"
_EPISODE_QUERY = f"""
SELECT episodes.*, sensor, name, count(*) AS shown_count,
    min(time_s) AS first_s, max(time_s) AS last_s, max(duration_s) AS duration_s,
    min(is_time_trusted) AS is_time_trusted,
    max(alerts.received_s)
        FILTER (WHERE is_late OR alerts.received_s - time_s > {_MAX_PUNCTUAL_DELAY_S})
        AS late_arrival_s,
    (SELECT json_group_array(DISTINCT speaker) FROM alerts AS named
        WHERE named.episode = episodes.key AND speaker != '') AS speakers_json
FROM episodes JOIN rooms ON number = episodes.room JOIN alerts ON alerts.episode = episodes.key
WHERE episodes.key IN {_KEY_LIST_SQL} AND (is_pending OR NOT :pending_only) GROUP BY episodes.key
"""


class AlertHistory:
    """The episodes in `database`, and an index of them that each write keeps up to date."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.index = EpisodeIndex(database)

    @contextlib.contextmanager
    def update_episodes(self) -> Iterator[tuple[sqlite3.Connection, list[int]]]:
        """Open a transaction, and yield it with a list for the keys of the episodes it changes."""
        keys: list[int] = []
        with self.database.lock:
            with self.database.open_transaction() as connection:
                yield connection, keys
                connection.execute(
                    f"{SUMMARIZE_EPISODES} WHERE key IN {_KEY_LIST_SQL}", {"keys": json.dumps(keys)}
                )
            self.index.refresh(keys)
            self.database.version += 1  # a page rendered before the refresh is out of date

    def add_alert(self, alert: Payload, now_s: float, is_suppressed: bool = False) -> None:
        """Store `alert`, received at `now_s`, unless it is a duplicate.

        It is pending until acknowledged, even in a known episode. A suppressed event never is.
        """
        sensor = alert["sensor"]
        trusted_time_s = parse_trusted_time(alert, now_s)
        is_late = alert.get("late") is True
        with self.update_episodes() as (connection, changed_keys):
            if _find_alert(connection, sensor, alert["id"]):
                return
            room = get_or_create_room(connection, sensor, alert.get("location"), not is_late)
            episode_id = get_string(alert, "episode") or alert["id"]
            episode_key = (
                find_episode_key(connection, sensor, episode_id)
                or connection.execute(
                    "INSERT INTO episodes (room, episode, received_s, is_suppressed) "
                    "VALUES (?, ?, ?, ?) RETURNING key",
                    (room, episode_id, now_s, is_suppressed),
                ).fetchall()[0]["key"]
            )
            row = {
                "room": room,
                "id": alert["id"],
                "episode": episode_key,
                "time": alert["time"],
                "time_s": trusted_time_s or now_s,
                "received_s": now_s,
                "is_time_trusted": trusted_time_s is not None,
                "is_late": is_late,
                "kind": KINDS.index(alert["event_type"]),
                "score": get_number(alert, "score"),
                "level_dbfs": get_number(alert, "level_dbfs"),
                "model": get_string(alert, "model"),
                "is_pending": not is_suppressed,
            }
            connection.execute(
                f"INSERT INTO alerts ({', '.join(row)}) VALUES (:{', :'.join(row)})", row
            )
            if not is_suppressed:
                close_gaps(connection, sensor, row["time_s"])
            changed_keys.append(episode_key)

    def add_event_end(self, ended: Payload) -> None:
        """Store the duration and the speaker from an `ended` message with its alert."""
        with self.database.open_transaction() as connection:
            if alert := _find_alert(connection, ended["sensor"], ended["id"]):
                connection.execute(
                    "UPDATE alerts SET duration_s = ?, speaker = ? WHERE key = ?",
                    (get_number(ended, "duration_s"), get_string(ended, "speaker"), alert["key"]),
                )

    def acknowledge(
        self, last_alert_key: int, now_s: float, episode_key: int | None = None
    ) -> None:
        """Acknowledge alerts for a user of this dashboard, and queue that for publishing.

        It covers the episode `episode_key`, or all if None, but only up to `last_alert_key`,
        because the user has not seen later alerts.
        """
        candidates = "key = :episode" if episode_key else "pending_kind IS NOT NULL"
        values = {"episode": episode_key, "last": last_alert_key, "now": now_s}
        covered = "is_pending AND alerts.key <= :last"
        while True:
            with self.update_episodes() as (connection, keys):
                rows = connection.execute(
                    f"SELECT key FROM episodes WHERE {candidates} AND EXISTS ("
                    f"SELECT 1 FROM alerts WHERE alerts.episode = episodes.key AND {covered}"
                    f") LIMIT {_EPISODES_PER_TRANSACTION}",
                    values,
                )
                keys += [row["key"] for row in rows]
                # No other consumer still waits for an alert that is older than a broker session.
                connection.execute(
                    f"""INSERT INTO unsent_acknowledgements (sensor, episode, alert_id, time_s)
                    SELECT sensor, episodes.episode, id, :now FROM alerts
                    JOIN episodes ON episodes.key = alerts.episode
                    JOIN rooms ON number = episodes.room
                    WHERE alerts.received_s > :now - {SESSION_EXPIRY_S} AND alerts.key IN (
                        SELECT max(key) FROM alerts WHERE episode IN {_KEY_LIST_SQL} AND {covered}
                        GROUP BY episode
                    )""",
                    values | {"keys": json.dumps(keys)},
                )
                _acknowledge_alerts(connection, keys, last_alert_key, now_s)
            if len(keys) < _EPISODES_PER_TRANSACTION:
                return
            time.sleep(0.001)  # the lock is not fair, and an alert may be waiting for it

    def add_acknowledgement(self, message: Payload, now_s: float) -> None:
        """Apply an `acknowledge` message. One for an unknown episode or alert changes nothing."""
        with self.update_episodes() as (connection, keys):
            episode_key = find_episode_key(connection, message["sensor"], message["episode"])
            last_alert_key = 2**63 - 1
            if alert_id := get_string(message, "alert"):
                alert = _find_alert(connection, message["sensor"], alert_id)
                last_alert_key = alert["key"] if alert else 0
            if episode_key:
                keys.append(episode_key)
                time_s = min(parse_trusted_time(message, now_s) or now_s, now_s)
                _acknowledge_alerts(connection, keys, last_alert_key, time_s)

    def delete_expired_batch(self, before_s: float) -> bool:
        """Delete some episodes received before `before_s`. Return False if none was left."""
        oldest_rows = self.database.read(
            "SELECT key, received_s FROM episodes ORDER BY key LIMIT ?", _EPISODES_PER_TRANSACTION
        )
        keys = [key for key, received_s in oldest_rows if received_s < before_s]
        with self.database.lock:
            with self.database.open_transaction() as connection:
                connection.executemany("DELETE FROM episodes WHERE key = ?", zip(keys))
                connection.execute("DELETE FROM gaps WHERE found_s < ?", (before_s,))
            self.index.mark_deleted(keys)
        return bool(keys)

    def get_episodes(self, keys: Sequence[int], pending_only: bool = False) -> list[sqlite3.Row]:
        """Return the episodes in the order of `keys`, each with a summary of its alerts.

        With `pending_only`, the summary covers only the alerts that are not acknowledged.
        """
        rows = self.database.read(_EPISODE_QUERY, keys=json.dumps(keys), pending_only=pending_only)
        return sorted(rows, key=lambda row: keys.index(row["key"]))

    def find_episode(self, alert_id: str) -> sqlite3.Row | None:
        """Return the episode that contains the alert `alert_id`."""
        rows = self.database.read("SELECT episode FROM alerts WHERE id = ? LIMIT 1", alert_id)
        return next(iter(self.get_episodes([key for (key,) in rows])), None)

    def list_pending(self, limit: int) -> list[sqlite3.Row]:
        """Return the oldest `limit` and the newest `limit` pending episodes of each kind.

        The most severe kind comes first, and within a kind the episode that has waited longest.
        """
        keys = {
            key
            for kind in range(len(KINDS))
            for direction in ("ASC", "DESC")
            for (key,) in self.database.read(
                "SELECT key FROM episodes WHERE pending_kind = ? "
                f"ORDER BY pending_since_s {direction}, key {direction} LIMIT ?",
                kind,
                limit,
            )
        }
        episodes = self.get_episodes(sorted(keys), pending_only=True)
        return sorted(episodes, key=lambda row: (-row["pending_kind"], row["first_s"]))


def find_episode_key(connection: sqlite3.Connection, sensor: str, episode_id: str) -> int | None:
    """Return the database key of the episode that `sensor` calls `episode_id`."""
    row = connection.execute(
        f"SELECT key FROM episodes WHERE room IN {SENSOR_ROOMS_SQL} AND episode = :episode",
        {"sensor": sensor, "episode": episode_id},
    ).fetchone()
    return row and row["key"]


def _find_alert(connection: sqlite3.Connection, sensor: str, alert_id: str) -> sqlite3.Row | None:
    """Return the row with the `key` of that alert, or None if it is not stored."""
    return connection.execute(
        f"SELECT key FROM alerts WHERE id = :id AND room IN {SENSOR_ROOMS_SQL}",
        {"sensor": sensor, "id": alert_id},
    ).fetchone()


def _acknowledge_alerts(
    connection: sqlite3.Connection, episode_keys: list[int], last_alert_key: int, time_s: float
) -> None:
    """A wait starts at the alert's arrival, or at its own time if it was acknowledged earlier."""
    connection.execute(
        f"""UPDATE alerts SET is_pending = 0, wait_s = CASE
            WHEN :time >= received_s THEN :time - received_s
            WHEN :time >= time_s THEN :time - time_s
        END WHERE is_pending AND key <= :last AND episode IN {_KEY_LIST_SQL}""",
        {"time": time_s, "last": last_alert_key, "keys": json.dumps(episode_keys)},
    )
