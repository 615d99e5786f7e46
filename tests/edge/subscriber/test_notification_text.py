from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from shoutwatch.subscriber.fleet import make_notice
from shoutwatch.subscriber.notification_text import Notification, compose_notification

NOW = datetime(2030, 1, 2, 3, 4, 6, tzinfo=UTC)
TIME = "2030-01-02T03:04:05.000Z"


def make_alert(location, **fields):
    alert = {"sensor": location.lower(), "location": location, "time": TIME, "score": 5}
    return alert | {"event_type": "scream"} | fields


def compose_incident(*alerts, stage="first", acknowledged=False):
    incident = {"stage": stage, "acknowledged": acknowledged, "alerts": list(alerts)}
    return compose_notification(alerts[0] | {"incident": incident}, ZoneInfo("Europe/Berlin"), NOW)


def test_says_where_what_when_and_how_loud():
    assert compose_incident(
        make_alert("Hall", event_type="shout", over_talk_db=-2.2),
        make_alert("Kitchen", over_talk_db=24.2, speakers=["ana", "ben"]),
        make_alert("Bedroom", over_talk_db=9),
    ) == Notification(
        "Scream in Kitchen, Bedroom and Hall",
        "Kitchen: scream at 04:04:05 CET, 24 dB above normal talk, probably Ana and Ben.\n"
        "Bedroom: scream at 04:04:05 CET, 9 dB above normal talk.\n"
        "Hall: shout at 04:04:05 CET, 2 dB below normal talk.",
        is_urgent=True,
    )


def test_ranks_by_a_level_that_every_room_has():
    notification = compose_incident(
        make_alert("Hall", over_talk_db=20, over_quiet_db=50, level_dbfs=-30),
        make_alert("Kitchen", over_talk_db="loud", over_quiet_db=45, level_dbfs=-20),
    )
    assert notification.body.startswith("Kitchen: scream at 04:04:05 CET, 45 dB above the quiet")


def test_body_names_every_room_of_a_large_incident():
    notification = compose_incident(*(make_alert(f"Room {n}", level_dbfs=-n) for n in range(30)))
    assert notification.title == "Scream in Room 0, Room 1, Room 2 and 27 more rooms"
    assert len(notification.body.splitlines()) == 30


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"time": "2030-01-02T02:52:00Z"}, "at 03:52:00 CET (12 min ago)"),
        ({"time": "2030-01-01T22:00:00Z"}, "on Tue 1 Jan at 23:00:00 CET (5 h ago)"),
        ({"time_synced": False}, "at an unknown time (the sensor's clock is not set)"),
    ],
)
def test_late_alert_says_when_it_happened(fields, expected_text):
    assert compose_incident(make_alert("Hall", **fields)).body == f"Hall: scream {expected_text}."


@pytest.mark.parametrize(
    ("stage", "expected_title", "is_urgent"),
    [
        ("update", "Scream in {0} (update)", True),
        ("speaker", "Probably Ana: scream in {0}", False),
        ("escalation", "Not acknowledged: scream in {0}", True),
        ("acknowledged", "Acknowledged: scream in {0}", False),
    ],
)
def test_title_names_the_stage(stage, expected_title, is_urgent):
    alert = make_alert("{0}", speakers=["ana"])
    notification = compose_incident(alert, stage=stage, acknowledged=stage == "acknowledged")
    assert (notification.title, notification.is_urgent) == (expected_title, is_urgent)


def test_sound_is_not_urgent():
    assert compose_notification(make_alert("Nursery", event_type="baby_cry"), UTC, NOW) == (
        Notification("Baby cry in Nursery", "Nursery: baby cry at 03:04:05 UTC.", is_urgent=False)
    )


def test_problem_names_its_cause():
    notice = make_notice("deaf", "ok", "absent") | {"sensor": "hall", "time": TIME}
    assert compose_notification(notice, UTC, NOW) == Notification(
        "Not listening: hall", "Its microphone has a fault: absent. Began at 03:04:05 UTC.", True
    )
