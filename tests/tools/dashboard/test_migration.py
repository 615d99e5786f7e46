"""The fixtures are a database written by the last release of format 1, and its own CSV export."""

import csv
import shutil
import sqlite3
from pathlib import Path

import pytest

from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.dashboard import database

FIXTURE_PATH = Path(__file__).with_name("history-format-1.sqlite")
FIRST_NIGHT = "?from=2026-12-01T20:00&to=2026-12-02T08:00"
ALL_TIME = "?from=2026-12-01T20:00&to=2026-12-02T21:00"


@pytest.fixture(autouse=True)
def old_database_path(tmp_path, berlin_time_zone):
    return shutil.copy(FIXTURE_PATH, tmp_path / "history.sqlite")


def test_export_is_unchanged(create_harness):
    create_harness()
    harness = create_harness()
    with FIXTURE_PATH.with_suffix(".csv").open(encoding="utf-8") as file:
        expected = [row | {"suppressed": "no"} for row in csv.DictReader(file)]
    assert harness.get_exported_rows() == expected
    assert harness.recorder.keep_days == 36_500
    assert not harness.database.read("PRAGMA foreign_key_check").fetchall()


def test_keeps_uptime_gaps_and_former_names(harness):
    report = f"/report{ALL_TIME}"
    assert "Room 4 (now Lounge) 1 2 1" in harness.get_visible_text(report)
    assert "Lounge 1 2" in harness.get_visible_text(report, "room-hall")
    assert "+ 3 lost" in harness.get_visible_text(report, "room-yard")
    assert "15 min offline" in harness.get_visible_text(report, "room-yard")
    assert "1 d 1 h never seen" in harness.get_visible_text(report, "room-attic")
    assert "not listening" not in harness.get_visible_text(report)
    assert "3 alerts of this time" in harness.get_visible_text(f"/report{FIRST_NIGHT}")
    query = "SELECT total(end_s - start_s) FROM spans JOIN rooms ON number = room WHERE sensor = ?"
    assert harness.database.read(query, "hall").fetchone()[0] == 25 * 3_600


def test_keeps_pending_alerts_and_invents_no_wait(harness):
    assert harness.history.index.count_pending() == 2
    assert "Shout · Lounge" in harness.get_visible_text("/")
    first_episode = harness.get_visible_text(f"/history{ALL_TIME}", "episode-1")
    assert "probably Ana · acknowledged Not sent" in first_episode


def test_sends_old_marks_only_when_changed(harness):
    harness.send_message("feedback", "yard", enabled=True, marks={})
    assert harness.collect_published(60, ["hall", "yard"]) == []
    harness.post_form("/mark", episode=3, verdict="real")
    assert [topic for topic, _ in harness.collect_published()] == ["yard/set/feedback"]


def test_failed_migration_changes_nothing(old_database_path, monkeypatch):
    def dump_database():
        return list(sqlite3.connect(old_database_path).iterdump())

    expected = dump_database()
    script = database.MIGRATE_FROM_FORMAT_1.replace("COMMIT;", "SELECT no_such_column; COMMIT;")
    monkeypatch.setattr(database, "MIGRATE_FROM_FORMAT_1", script)
    with pytest.raises(ShoutwatchError):
        database.Database(old_database_path)
    assert dump_database() == expected
