import re
import time
from collections import Counter
from datetime import datetime

import pytest

from rigs.dashboard import make_alert, make_history
from shoutwatch_tools.dashboard import aggregation, index, periods
from shoutwatch_tools.dashboard.database import Database
from shoutwatch_tools.dashboard.gaps import add_gap
from shoutwatch_tools.dashboard.index import EpisodeFilter, EpisodeIndex

# This night has 13 hours in Berlin, because the clocks go back.
NIGHT_REPORT_PATH = "/report?from=2024-10-26T20:00&to=2024-10-27T08:00"
EVENING_S = 1_729_965_600  # its start


def test_night_report_totals(berlin_time_zone, create_harness):
    harness = create_harness(roster={"hall": "Front hall", "yard": None}, keep_days=36_500)

    def run_ticks(start_minute, end_minute):
        harness.run_ticks(EVENING_S + 60 * start_minute, EVENING_S + 60 * end_minute)

    def add_alert(minute, wait_s=None, **fields):
        time_s = EVENING_S + 60 * minute
        harness.history.add_alert(make_alert(time_s=time_s, **fields), time_s)
        if wait_s:
            harness.history.acknowledge(10**6, time_s + wait_s)

    for notice_arguments in ("broker_ok", None), ("ok", "hall"), ("ok", "yard"):
        harness.send_notice(*notice_arguments)
    add_alert(-1, 500)
    add_alert(1, 10, episode="a", event_type="shout")
    add_alert(1.5, 100, episode="a")
    add_alert(2, 1, event_type="test")
    add_alert(3, 50, id="b", event_type="shout")
    add_alert(4, 20, sensor="yard")
    for second in 600, 610:  # the subscriber repeats it after a crash
        add_gap(harness.database, "yard", 7, 3, EVENING_S + second)
    add_alert(779, sensor="yard")
    add_alert(780)
    harness.recorder.marks.set_verdict(2, "real")
    harness.recorder.marks.set_verdict(harness.history.find_episode("b")["key"], "false")
    run_ticks(-5, 30)
    harness.send_notice("offline", "yard")
    run_ticks(30, 45)
    harness.send_notice("broker_lost")
    run_ticks(45, 55)
    for notice_arguments in ("broker_ok", None), ("deaf", "hall"), ("ok", "yard"):
        harness.send_notice(*notice_arguments)
    run_ticks(55, 60)
    harness = create_harness()  # after a crash, which must not extend any span to the present

    assert (
        harness.get_visible_text(NIGHT_REPORT_PATH, "episodes")
        == "Episodes 4 5 alerts; 3 with a scream"
    )
    assert (
        harness.get_visible_text(NIGHT_REPORT_PATH, "verdicts")
        == "False alarms 1 1 real, 2 unmarked"
    )
    assert harness.get_visible_text(NIGHT_REPORT_PATH, "waits").endswith(
        "50 s median; longest 1 min 40 s 1 not acknowledged"
    )
    assert (
        harness.get_visible_text(NIGHT_REPORT_PATH, "room-hall")
        == "Front hall 2 3 1 1 1 min 15 s 1 min 40 s 5 min deaf 12 h 10 min"
    )
    assert harness.get_visible_text(NIGHT_REPORT_PATH, "room-yard") == (
        "yard 2 2 + 3 lost – – 20 s 20 s 1 waiting 15 min offline 12 h 10 min"  # noqa: RUF001
    )
    assert "not listening for 12 h 10 min" in harness.get_visible_text(NIGHT_REPORT_PATH)
    assert "3 alerts of this time never arrived" in harness.get_visible_text(
        NIGHT_REPORT_PATH.replace("report", "history")
    )


def test_later_alert_in_episode_counts_as_unanswered(berlin_time_zone, harness):
    harness.add_past_alert(EVENING_S, episode="a", event_type="shout")
    harness.history.acknowledge(1, EVENING_S + 10)
    harness.add_past_alert(EVENING_S + 30, episode="a")
    text = harness.get_visible_text(NIGHT_REPORT_PATH, "waits")
    assert "1 not acknowledged" in text and "10 s" not in text
    harness.history.acknowledge(2, EVENING_S + 30 + 6 * 3_600)
    assert harness.get_visible_text(NIGHT_REPORT_PATH, "waits").endswith("longest 6 h")
    assert [row["acknowledged_after_s"] for row in harness.get_exported_rows()] == [
        "10.0",
        "21600.0",
    ]


def test_lost_alerts_are_reported_when_they_were_raised(berlin_time_zone, harness):
    morning_s = EVENING_S + 14 * 3_600
    harness.add_past_alert(EVENING_S - 600)
    add_gap(harness.database, "hall", 2, 3, morning_s)
    harness.add_past_alert(EVENING_S + 3_600, delay_s=13 * 3_600)
    night = harness.get_visible_text(NIGHT_REPORT_PATH)
    assert "Up to 3 alerts of this time" in night and "19:50 and 26 Oct 2024, 21:00" in night
    day = harness.get_visible_text("/report?from=2024-10-27T08:00&to=2024-10-27T20:00")
    assert "never arrived" not in day


def test_renamed_room_leaves_past_under_old_name(berlin_time_zone, create_harness):
    harness = create_harness(keep_days=36_500)
    harness.send_notice("broker_ok")
    harness.send_notice("offline", "pi", location="Room 4")
    harness.run_ticks(EVENING_S, EVENING_S + 600)
    harness.add_past_alert(EVENING_S + 60, sensor="pi", location="Room 4", id="a")
    harness.send_notice("offline", "pi", location="Lounge")
    harness.run_ticks(EVENING_S + 600, EVENING_S + 900)
    harness.add_past_alert(EVENING_S + 60, sensor="pi", location="Room 4", id="a")
    harness.add_past_alert(EVENING_S + 90, 800, sensor="pi", location="Room 4", late=True)
    harness = create_harness()
    report = "/report?from=2024-10-26T20:00&to=2024-10-26T20:15"
    old_row = harness.get_visible_text(report, "former-room-1")
    assert old_row.startswith("Room 4 (now Lounge) 2 2") and "10 min offline \N{EN DASH}" in old_row
    new_row = harness.get_visible_text(report, "room-pi")
    assert new_row.startswith("Lounge \N{EN DASH}") and "5 min offline \N{EN DASH}" in new_row
    assert "Room 4 Offline" in harness.get_visible_text(report, "outages")
    history = report.replace("report", "history")
    assert "Room 4 (now Lounge) 2" in harness.get_visible_text(history, "heatmap")
    assert len(harness.get_exported_rows("/alerts.csv?sensor=pi")) == 2


def test_each_bar_opens_own_episodes_when_clocks_go_back(berlin_time_zone, harness):
    for hour in range(13):
        harness.add_past_alert(EVENING_S + 3_600 * hour + 1_800)
    links = harness.get_links(NIGHT_REPORT_PATH.replace("report", "history"), "/history?from=")
    bar_links = [link for link in links[2:] if "sensor" not in link]
    keys = [re.findall(r'id="episode-(\d+)"', harness.get_html(link)) for link in bar_links]
    assert keys == [[str(key)] for key in range(1, 14)]
    assert "02:00 CEST to Sun 27 Oct 2024, 02:00 CET" in harness.get_visible_text(bar_links[6])
    assert "02:30:00 CET" in harness.get_visible_text(bar_links[7])
    for link in harness.get_links(bar_links[6], "/history?from="):
        harness.get_html(link)
    form_query = "/history?from=2024-10-27T02:00&to=2024-10-27T02:00"
    assert harness.get_visible_text(form_query, "episode-7")


def test_uptime_excludes_suspended_time(harness):
    now_s = time.time()
    harness.send_notice("broker_ok")
    for age_s in 3_620, 3_600, 20, 0:
        harness.recorder.run_periodic_tasks(now_s - age_s)
    assert harness.recorder.uptime.aggregate_durations(0, now_s, now_s, 0)[0] == {
        "ok": pytest.approx(40)
    }


@pytest.mark.parametrize("days", [2, 30, 364, 3_000])
def test_activity_matches_reference_counts(berlin_time_zone, tmp_path, monkeypatch, days):
    monkeypatch.setattr(index, "_CHUNK_ROWS", 100)
    make_history(tmp_path, {"a": "A", "b": "B", "c": "C"}, 600, days, 0)
    database = Database(tmp_path / "dashboard/history.sqlite")
    bounds_s = time.time() - 0.9 * days * 86_400, time.time() - 3_000
    period = periods.LocalPeriod(*(datetime.fromtimestamp(int(bound_s)) for bound_s in bounds_s))
    episode_filter = EpisodeFilter(period.start_s, period.end_s, types=("shout",), room_count=4)
    rows = database.read(
        "SELECT * FROM episodes WHERE kind = 1 AND start_s >= ? AND start_s < ?",
        period.start_s,
        period.end_s,
    ).fetchall()
    activity = aggregation.compute_activity(EpisodeIndex(database), episode_filter, period)
    counts_by_room_and_hour = Counter(
        (row["room"], time.localtime(row["start_s"]).tm_hour) for row in rows
    )
    assert activity.by_hour.tolist() == [
        [counts_by_room_and_hour[r, h] for h in range(24)] for r in range(4)
    ]
    for bar in activity.bars:
        bar_verdicts = [
            r["verdict"] for r in rows if bar.period.start_s <= r["start_s"] < bar.period.end_s
        ]
        assert bar.verdicts == [bar_verdicts.count(verdict) for verdict in range(3)]
    assert sum(sum(bar.verdicts) for bar in activity.bars) == len(rows) > 100


def test_tile_shows_current_or_unknown_condition(create_harness):
    harness = create_harness(roster={"hall": "Front hall"})
    assert "No connection to the broker" in harness.get_visible_text("/review")
    harness.send_notice("broker_ok")
    harness.send_notice("ok", "hall")
    harness.send_notice("silent", "yard", detail="its heartbeat has stopped", earlier=True)
    harness.recorder.run_periodic_tasks(time.time())
    assert "1 of 2 rooms listening" in harness.get_visible_text("/")
    assert harness.get_visible_text("/", "room-hall").startswith("Front hall Listening since")
    assert harness.get_visible_text("/", "room-yard").endswith(
        "or earlier its heartbeat has stopped"
    )
    harness.send_notice("broker_lost", detail="connection lost")
    assert harness.get_visible_text("/", "room-hall") == "Front hall Unknown"
    assert harness.get_visible_text("/", "room-yard") == "yard Unknown"
    harness.send_notice("broker_ok")
    harness.send_notice("retired", "yard")
    harness.recorder.run_periodic_tasks(time.time())
    assert "1 unknown Front hall" in harness.get_visible_text(
        "/"
    ) and "yard" not in harness.get_visible_text("/")


def test_poll_returns_only_changed_fragments(harness):
    fragments = harness.client.get("/live?alarms=&rooms=").json
    digests = {name: fragment["digest"] for name, fragment in fragments.items()}
    assert "No sensor yet" in fragments["rooms"]["html"]
    assert harness.client.get("/live", query_string=digests).json == {}
    harness.recorder.handle_message("alert", make_alert())
    assert list(harness.client.get("/live", query_string=digests).json) == ["alarms", "rooms"]
