import json
import re
import sqlite3
import time

import pytest

from rigs.dashboard import make_alert
from shoutwatch.errors import ShoutwatchError
from shoutwatch.reporting.messages import parse_message
from shoutwatch_tools.dashboard.index import EpisodeFilter, extract_episode_key
from shoutwatch_tools.dashboard.notes import MAX_NOTE_LENGTH
from shoutwatch_tools.dashboard.schema import FORMAT

DAY_S = 86_400


def test_ignores_duplicate_alert(harness, create_harness):
    scream = make_alert(location="Front hall")
    harness.recorder.handle_message("alert", scream)
    harness.client.post("/acknowledge", data={"through": 1})
    harness.post_form("/mark", episode=1, verdict="false")
    harness.post_form("/note", episode=1, note="the kettle")
    harness = create_harness()
    harness.recorder.handle_message("alert", scream)
    harness.recorder.handle_message("ended", scream | {"duration_s": 1.5})
    (row,) = harness.get_exported_rows()
    expected = {name: scream[name] for name in ("id", "time", "sensor", "location", "event_type")}
    expected |= {"verdict": "false", "note": "the kettle", "duration_s": "1.5"}
    assert expected.items() <= row.items()
    assert "Acknowledge" not in harness.get_visible_text("/")


def test_concurrent_notes_are_both_kept(harness):
    def save_note(note, previous_note):
        return harness.post_form("/note", episode=1, note=note, previous_note=previous_note).json

    harness.send_alert()
    assert save_note(" fell\n", "") == {"note": "fell", "is_merged": False}
    for note in "called a nurse", "called a nurse", "":  # then a retry, and a stale deletion
        assert save_note(note, "") == {"note": "fell | called a nurse", "is_merged": True}
    response = harness.client.post("/note", data={"episode": 1, "note": "x" * MAX_NOTE_LENGTH})
    assert response.status_code == 400 and "fell | called a nurse" in response.text
    assert save_note("unhurt", "fell | called a nurse")["note"] == "unhurt"


@pytest.mark.parametrize("path", ["/history", "/report?range=1", "/history?type=test"])
def test_export_link_matches_page(harness, path):
    for kind in "test", "shout":
        harness.send_alert(event_type=kind)
    (link,) = harness.get_links(path, "/alerts.csv")
    expected = ["test" if "test" in path else "shout"]
    assert [row["event_type"] for row in harness.get_exported_rows(link)] == expected
    assert len(harness.get_exported_rows()) == 2


@pytest.mark.parametrize("note", ["ok;=1+1;x", 'ok; "@SUM(1)";x'])
def test_export_has_no_formula_when_split_at_semicolons(harness, note):
    harness.send_alert()
    harness.post_form("/note", episode=1, note=note)
    cells = re.split(r"[;,\n]", harness.get_html("/alerts.csv"))
    assert "ok" in "".join(cells)
    assert not [cell for cell in cells if re.match(r'[\s"]*[=@]', cell)]


def test_edited_episode_stays_in_filtered_list(harness):
    harness.send_alert()
    harness.post_form("/mark", episode=1, verdict="false")
    assert "No episodes" in harness.get_visible_text("/history?verdict=unmarked")
    assert harness.get_visible_text("/history?verdict=unmarked&keep=1", "episode-1")


@pytest.mark.parametrize(
    "fields",
    [
        {"time_synced": False, "time": "2020-01-01T00:00:00.000Z"},
        {"time": "1970-01-01T00:00:00.000Z"},
        {"time": "2999-01-01T00:00:00.000Z"},
    ],
)
def test_untrusted_clock_uses_arrival_time(harness, fields):
    harness.recorder.handle_message("alert", make_alert(**fields))
    (row,) = harness.get_exported_rows("/alerts.csv?range=1")
    assert (row["time"], row["clock_trusted"]) == (fields["time"], "no")


def test_stores_alert_with_invalid_optional_fields(harness):
    harness.recorder.handle_message(
        "alert", make_alert(episode=[1], level_dbfs=10**400, model={}, late="x")
    )
    assert len(harness.get_exported_rows()) == 1


def test_retention_persists_and_deletes_expired(create_harness):
    harness, now_s = create_harness(keep_days=400), time.time()
    for days in 401, 399, 1:
        harness.history.add_alert(
            make_alert(id=str(days), time_s=now_s - days * DAY_S), now_s - days * DAY_S
        )
    harness = create_harness()
    harness.recorder.run_periodic_tasks(now_s)
    assert [row["id"] for row in harness.get_exported_rows()] == ["399", "1"]
    assert harness.history.index.count_pending() == 2
    assert harness.database.read("SELECT count(*) FROM alerts").fetchone()[0] == 2


def test_paginates_episodes_latest_first(harness):
    now_s = time.time()
    for number in range(120):  # in pairs at one time, and not in the order of their times
        harness.history.add_alert(make_alert(time_s=now_s - 100 * (number // 2 * 7 % 60)), now_s)
    index, episodes, before_sort_key = harness.history.index, [], None
    while sort_keys := index.find_latest(EpisodeFilter(), 25, before_sort_key):
        episodes += harness.history.get_episodes(
            [extract_episode_key(sort_key) for sort_key in sort_keys]
        )
        before_sort_key = sort_keys[-1]
    starts_s = [episode["start_s"] for episode in episodes]
    assert len({episode["key"] for episode in episodes}) == len(episodes) == 120
    assert starts_s == sorted(starts_s, reverse=True)
    assert "Older episodes" in harness.get_visible_text("/history")


def test_rejects_newer_or_corrupt_database(tmp_path, create_harness):
    path = tmp_path / "history.sqlite"
    sqlite3.connect(path).execute(f"PRAGMA user_version = {FORMAT + 1}").connection.close()
    with pytest.raises(ShoutwatchError, match="newer release"):
        create_harness()
    path.write_bytes(b"something else" * 100)
    with pytest.raises(ShoutwatchError, match="restore it"):
        create_harness()
    assert path.read_bytes() == b"something else" * 100


@pytest.mark.parametrize(
    "text",
    [
        '"><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7 * 7 }}',
        '=HYPERLINK("x","<b>")',
        "\t@SUM(1,<b>)\x1b[2J\x00\r\n+1",
        "-2+3<b>\u202e",
    ],
)
def test_escapes_locations_and_notes(harness, text):
    payload = parse_message(
        "shoutwatch/hall/alert", json.dumps(make_alert(location=text, model=text)).encode()
    )[2]
    harness.send_notice("broker_ok")
    harness.send_notice("deaf", "hall", location=payload["location"], detail=text)
    harness.recorder.run_periodic_tasks(time.time())
    harness.recorder.handle_message("alert", payload)
    harness.recorder.handle_message(
        "ended", payload | {"duration_s": 1, "speaker": payload["location"]}
    )
    harness.post_form("/note", episode=1, note=text)
    for path in "/", "/history?sensor=hall", "/report?range=1", "/review":
        page = harness.get_html(path)
        assert "&lt;" in page and not re.search(
            r"<script>|<img src=x|<b>[)\"\u202e]|[\0\x1b\r]", page
        )
    (row,) = harness.get_exported_rows()
    for name in "location", "note", "speaker", "model":
        assert "<" in row[name] and not re.search(r"^\s*[-=+@]|[\0-\x1f]", row[name])


@pytest.mark.parametrize(
    ("path", "form", "message"),
    [
        ("/history?from=yesterday&to=2027-01-01", None, "not a date"),
        ("/report?from=2027-01-02&to=2027-01-01T00:00", None, "end after it starts"),
        ("/report?from=0001-01-01&to=9999-12-31", None, "not a date"),
        ("/alerts.csv?sensor=attic", None, "no sensor 'attic'"),
        ("/history?range=8", None, "one of night"),
        ("/mark", {"episode": 1, "verdict": "maybe"}, "one of unmarked"),
        ("/note", {"episode": 5, "note": "x"}, "no longer"),
        ("/sounds?last=9999-12-31", None, "not a date"),
        ("/history?type=shout,bark", None, "no type 'bark'"),
        ("/mark", {"episode": 10**30, "verdict": "real"}, "a number"),
        ("/mark", {"episode": 5, "verdict": "real"}, "no longer"),
        ("/acknowledge", {"episode": 1}, "through must be"),
    ],
)
def test_invalid_request_returns_reason(harness, path, form, message):
    response = harness.client.post(path, data=form) if form else harness.client.get(path)
    assert response.status_code in (400, 404) and message in response.text
