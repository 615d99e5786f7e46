"""The conditions that consumers derive from status and health, on a simulated clock."""

import json
import time

import pytest

from shoutwatch.errors import ShoutwatchError
from shoutwatch.subscriber.fleet import Fleet
from shoutwatch.subscriber.known_sensors import KnownSensorStore

ONLINE = ("status", {"status": "online"})
OFFLINE = ("status", {"status": "offline"})
HEALTHY = ("health", {"microphone": "ok", "location": "Hall"})
STALLED = ("health", {"microphone": "stalled", "location": "Hall"})
STARTING = ("health", {"microphone": "starting", "location": "Hall"})


def simulate_timeline(fleet, messages_by_second, end_s, start_s=0, age_s=0):
    """Return each notice by the second of its emission. A later one in that second replaces it."""
    notices = {}
    for now_s in range(start_s, end_s):
        for message in messages_by_second.get(now_s, []):
            for notice in fleet.process_message("hall", *message, now_s, age_s):
                notices[now_s] = notice
        for notice in fleet.check_timeouts(now_s):
            notices[now_s] = notice
    return notices


def get_conditions(notices):
    return {now_s: notice["notice"] for now_s, notice in notices.items()}


def repeat_cycle(cycle, period_s, end_s):
    return {
        start_s + offset_s: messages
        for start_s in range(0, end_s, period_s)
        for offset_s, messages in cycle.items()
    }


def test_reports_heartbeat_timeout_and_recovery_once():
    notices = simulate_timeline(Fleet(), {0: [HEALTHY], 180: [HEALTHY]}, 200)
    assert get_conditions(notices) == {0: "ok", 151: "silent", 180: "ok"}


@pytest.mark.parametrize(
    ("cycle", "expected_condition"),
    [
        ({0: [HEALTHY], 1: [STALLED]}, "deaf"),
        ({0: [ONLINE, HEALTHY], 15: [OFFLINE]}, "offline"),
        ({0: [ONLINE, STARTING], 35: [OFFLINE]}, "offline"),
    ],
    ids=["audio", "connection", "crash loop"],
)
def test_flapping_is_a_steady_fault_until_it_stops(cycle, expected_condition):
    messages = repeat_cycle(cycle, 40, 1200)
    messages |= {now_s: [ONLINE, HEALTHY] for now_s in range(1200, 2000, 60)}
    *_, (fault_s, fault), (recovery_s, recovery) = simulate_timeline(
        Fleet(), messages, 2000
    ).items()
    assert fault["notice"] == expected_condition and fault["detail"].startswith("intermittent")
    assert fault_s <= 360
    assert recovery["notice"] == "ok" and 1200 < recovery_s <= 1200 + 420


def test_short_stalls_are_not_intermittent():
    notices = simulate_timeline(Fleet(), repeat_cycle({0: [HEALTHY], 9: [STALLED]}, 10, 1200), 1200)
    assert all(notices[now_s]["notice"] == "ok" for now_s in range(0, 1200, 10))


def test_recovery_from_long_outage_is_immediate():
    messages = {0: [OFFLINE], 3600: [ONLINE, STARTING], 3602: [HEALTHY]}
    messages |= {3620: [OFFLINE], 3650: [ONLINE, HEALTHY]}
    assert get_conditions(simulate_timeline(Fleet(), messages, 3700)) == {
        0: "offline",
        3600: "ok",
        3620: "offline",
        3650: "ok",
    }


@pytest.mark.parametrize(
    ("max_age_s", "age_s", "expected_conditions"),
    [
        (15, 20, {56: "silent"}),
        (15, 100, {16: "silent"}),
        (15, None, {76: "silent"}),
        (15, 2, {0: "ok", 74: "silent"}),
        (float("inf"), 50, {0: "ok", 26: "silent"}),
        (float("inf"), 100, {16: "silent"}),
    ],
)
def test_retained_health_counts_only_if_recent(max_age_s, age_s, expected_conditions):
    fleet = Fleet()
    fleet.reset_connection_state(0, max_retained_age_s=max_age_s)
    notices = simulate_timeline(fleet, {0: [HEALTHY, ONLINE]}, 200, age_s=age_s)
    assert get_conditions(notices) == expected_conditions


def test_heartbeat_confirms_retained_health():
    fleet = Fleet()
    fleet.reset_connection_state(0, max_retained_age_s=15)
    assert not simulate_timeline(fleet, {0: [HEALTHY, ONLINE]}, 40, age_s=20)
    assert get_conditions(simulate_timeline(fleet, {40: [HEALTHY]}, 150, start_s=40)) == {40: "ok"}


def test_retained_online_without_health_times_out():
    fleet = Fleet()
    fleet.reset_connection_state(0)
    assert get_conditions(simulate_timeline(fleet, {0: [ONLINE]}, 99, age_s=None)) == {16: "silent"}


def test_offline_sensor_stays_offline_after_broker_state_loss():
    fleet = Fleet()
    simulate_timeline(fleet, {0: [OFFLINE]}, 1)
    fleet.reset_connection_state(100)
    assert get_conditions(simulate_timeline(fleet, {}, 400, start_s=100)) == {104: "offline"}


def test_location_change_is_announced():
    renamed = ("health", {"microphone": "ok", "location": "Porch"})
    notices = simulate_timeline(Fleet(), {0: [HEALTHY], 5: [renamed]}, 10)
    assert [notice["location"] for notice in notices.values()] == ["Hall", "Porch"]


def save_known_sensors(path, expected, messages, end_s):
    fleet = Fleet(expected)
    store = KnownSensorStore(path, fleet)
    for notice in simulate_timeline(fleet, messages, end_s).values():
        store.record_notice(notice)
    store.save_changes()


def restart_with_empty_broker(path, expected):
    fleet = Fleet(expected)
    KnownSensorStore(path, fleet)
    return [
        (notice["notice"], notice["location"])
        for notice in simulate_timeline(fleet, {}, 30).values()
    ]


@pytest.mark.parametrize("expected", [{}, {"hall": None}])
def test_known_sensor_is_unresponsive_after_broker_state_loss(tmp_path, expected):
    save_known_sensors(tmp_path / "sensors", expected, {0: [HEALTHY]}, 1)
    assert restart_with_empty_broker(tmp_path / "sensors", expected) == [("silent", "Hall")]


def test_forgets_retired_delisted_and_long_absent_sensors(tmp_path, monkeypatch):
    retirement = ("status", {"status": ""})
    save_known_sensors(tmp_path / "retired", {}, {0: [HEALTHY], 1: [retirement]}, 2)
    save_known_sensors(tmp_path / "delisted", {"hall": None}, {0: [HEALTHY]}, 1)
    save_known_sensors(tmp_path / "absent", {}, {0: [HEALTHY]}, 200)
    assert not restart_with_empty_broker(tmp_path / "retired", {})
    assert not restart_with_empty_broker(tmp_path / "delisted", {})
    assert restart_with_empty_broker(tmp_path / "absent", {})
    later_s = time.time() + 8 * 86_400
    monkeypatch.setattr(time, "time", lambda: later_s)
    assert not restart_with_empty_broker(tmp_path / "absent", {})


def test_damaged_sensor_list_is_rebuilt_and_newer_format_is_refused(tmp_path):
    path = tmp_path / "sensors"
    path.write_bytes(b'{"format": 1, "sens\0\0')
    assert not restart_with_empty_broker(path, {})
    path.write_text(json.dumps({"format": 2}))
    with pytest.raises(ShoutwatchError, match="newer release"):
        KnownSensorStore(path, Fleet())
