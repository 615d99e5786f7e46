import time
from datetime import datetime

from rigs.dashboard import make_alert

DASH = "\N{EN DASH}"


def test_sound_rings_no_alarm_and_shows_on_tile(harness):
    harness.send_notice("broker_ok")
    harness.send_notice("ok", "hall")
    harness.recorder.run_periodic_tasks(time.time())
    sound = harness.send_alert("sound", event_type="door_bell")
    assert harness.get_visible_text("/", "room-hall").endswith("Door bell now")
    assert "Acknowledge" not in harness.get_visible_text("/")
    assert harness.get_exported_rows() == []
    harness.send_message("sound_ended", **sound, duration_s=3)
    assert "Door bell" not in harness.get_visible_text("/")


def test_counts_minutes_by_night_and_room(berlin_time_zone, harness):
    def add_bout(start, minutes, sensor="hall", label="kettle", has_start=True):
        start_s = datetime.fromisoformat(start).timestamp()
        sound = make_alert(sensor, start_s, event_type=label)
        ended = sound | {"duration_s": 60 * minutes} if minutes else sound
        for message in (sound, ended, sound, ended) if has_start else (ended,):
            harness.recorder.sounds.add_bout(message, start_s + 1_800)

    add_bout("2026-10-22T19:50", 30)
    add_bout("2026-10-23T07:55", 10, has_start=False)
    add_bout("2026-10-24T23:00", 4)
    add_bout("2026-10-25T07:30", None)
    add_bout("2026-10-24T21:00", 0.1, "yard")
    add_bout("2026-10-24T21:00", 7, "yard", "own_label")
    nights = "/sounds?last=2026-10-24"
    assert harness.get_visible_text(nights, "kettle-1").endswith(f"{DASH} 25 {DASH} 4+")
    assert harness.get_visible_text(nights, "kettle-2").endswith(f"{DASH} <1")
    assert "Own label" in harness.get_visible_text(nights)
    assert harness.get_visible_text(f"{nights}&part=day", "kettle-1").endswith(f"10 5 {DASH}")
    report = "/report?from=2026-10-24T20:00&to=2026-10-25T08:00"
    assert harness.get_visible_text(report, "sounds-2") == "yard <1 7"


def test_deletes_expired_sounds(create_harness):
    harness = create_harness(keep_days=1)
    harness.send_alert("sound", event_type="kettle")
    harness.recorder.run_periodic_tasks(time.time() + 2 * 86_400)
    assert harness.recorder.sounds.compute_totals(0, 2**32) == {}
