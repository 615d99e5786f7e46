"""What the tiles say when the subscriber's Fleet receives messages on an injected clock."""

import time

from shoutwatch.subscriber.fleet import HEARTBEAT_OVERDUE_S, RECONNECT_TIMEOUT_S


def connect_broker(harness, **options):
    harness.send_notice("broker_ok")
    harness.recorder.fleet.reset_connection_state(0, **options)


def advance_clock(harness, now_s, microphone=None, age_s=0):
    """Deliver a heartbeat if `microphone` is given, and return the text of the sensor's tile."""
    fleet = harness.recorder.fleet
    notices = []
    if microphone:
        notices += fleet.process_message("hall", "health", {"microphone": microphone}, now_s, age_s)
        notices += fleet.process_message("hall", "status", {"status": "online"}, now_s, age_s)
    for notice in notices + fleet.check_timeouts(now_s):
        harness.recorder.handle_message("notice", notice)
    harness.recorder.run_periodic_tasks(time.time())
    return harness.get_visible_text("/", "room-hall")


def test_camera_with_brief_audio_stays_deaf(harness):
    connect_broker(harness)
    for start_s in range(0, 400, 40):
        tile = advance_clock(harness, start_s, "ok")
        advance_clock(harness, start_s + 1, "stalled")
    assert "Deaf" in tile and "intermittent" in tile


def test_retained_online_from_before_power_cut_is_not_listening(create_harness):
    harness = create_harness(roster={"hall": None})
    connect_broker(harness, max_retained_age_s=5)
    assert advance_clock(harness, 1, "ok", age_s=20) == "hall Unknown"
    assert "Offline" in advance_clock(harness, HEARTBEAT_OVERDUE_S)


def test_dead_sensor_is_offline_after_broker_lost_state(harness, create_harness):
    connect_broker(harness)
    assert "Listening" in advance_clock(harness, 1, "ok")
    for roster in None, {"hall": None}:
        harness = create_harness(roster=roster)
        connect_broker(harness)
        assert "Offline" in advance_clock(harness, RECONNECT_TIMEOUT_S + 1)


def test_sensor_outside_roster_loses_tile_after_a_week_offline(harness, create_harness):
    harness.send_notice("broker_ok")
    harness.send_notice("silent", "hall", time="2020-01-01T00:00:00Z")
    harness.recorder.run_periodic_tasks(time.time())
    assert "No sensor yet" in create_harness().get_visible_text("/")
