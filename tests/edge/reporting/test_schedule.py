from datetime import datetime

import pytest

from shoutwatch.config import load_config
from shoutwatch.errors import UsageError
from shoutwatch.reporting.controls import Controls
from shoutwatch.reporting.outbox import Outbox

SCHEDULE_FLAGS = {
    "schedule": "5 from 22:00 to 7:00, 2 from 12:00 to 13:30",
    "time_zone": "Europe/Berlin",
    "control.sensitivity": True,
}


class FakeIsoClock:
    """Unsynchronised until `time` is set to an ISO 8601 string."""

    time = None

    def get_time(self):
        return datetime.fromisoformat(self.time).timestamp() if self.time else 0

    def is_synced(self):
        return self.time is not None


@pytest.fixture
def clock():
    return FakeIsoClock()


@pytest.fixture
def controls_factory(tmp_path, clock):
    outbox = Outbox(tmp_path / "o", 9)
    return lambda: Controls(load_config(None, SCHEDULE_FLAGS), outbox, clock)


def test_schedule_follows_daylight_saving_time(controls_factory, clock):
    controls = controls_factory()
    for clock.time, expected in {
        "2026-03-28T20:59:59Z": 3,
        "2026-03-28T21:00:00Z": 5,
        "2026-03-29T04:59:59Z": 5,
        "2026-03-29T05:00:00Z": 3,
        "2026-03-29T10:00:00Z": 2,
        "2026-03-29T11:30:00Z": 3,
        "2026-03-29T20:00:00Z": 5,
        None: 5,
    }.items():
        assert controls.sensitivity == expected, clock.time


def test_command_persists_until_schedule_change(controls_factory, clock):
    clock.time = "2026-01-01T15:00+01:00"
    controls_factory().apply_command("sensitivity", b"1")
    for clock.time, expected in {
        None: 5,
        "2026-01-01T21:59+01:00": 1,
        "2026-01-01T22:00+01:00": 5,
        "2026-01-02T15:00+01:00": 3,
    }.items():
        assert controls_factory().sensitivity == expected, clock.time


def test_command_before_clock_sync_applies_and_expires(controls_factory, clock):
    controls = controls_factory()
    controls.apply_command("sensitivity", b"1")
    for clock.time, expected in {None: 1, "2026-01-01T15:00Z": 1, "2026-01-01T21:00Z": 5}.items():
        assert controls.sensitivity == expected, clock.time


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"time_zone": None}, "needs time_zone"),
        ({"time_zone": "EST"}, "tz database"),
        ({"time_zone": "Europe/Nowhere"}, "tz database"),
        ({"time_zone": "../../etc/hostname"}, "tz database"),
        ({"schedule": "5 from 10 pm to 7 am"}, "24-hour"),
        ({"schedule": "6 from 22:00 to 07:00"}, "like"),
        ({"schedule": "5 from 00:00 to 24:00"}, "shorter than a day"),
        ({"schedule": "5 from 22:00 to 07:00; 4 from 06:00 to 08:00"}, "overlap"),
    ],
)
def test_rejects_invalid_schedule(overrides, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        load_config(None, SCHEDULE_FLAGS | overrides)


def test_health_reports_scheduled_sensitivity(site):
    all_day = "5 from 00:00 to 12:00, 5 from 12:00 to 24:00"
    site.start_sensor_and_wait(config=f'schedule = "{all_day}"\ntime_zone = "UTC"')
    site.watcher.wait_for_health(microphone="ok", sensitivity=5)


def test_each_label_follows_own_schedule(tmp_path, clock):
    labels = {"baby_cry": {"sensitivity": 2, "schedule": "4 from 19:00 to 06:00"}, "dog_bark": {}}
    settings = load_config(None, SCHEDULE_FLAGS | {"labels": labels})
    controls = Controls(settings, Outbox(tmp_path / "o", 9), clock)
    controls.apply_command("sensitivity", b"1")
    for clock.time, expected in {None: 4, "2026-01-01T12:00Z": 2, "2026-01-01T23:00Z": 4}.items():
        assert controls.sound_sensitivities == {"baby_cry": expected, "dog_bark": 3}, clock.time
