import pytest

from shoutwatch.config import load_config
from shoutwatch.detection.events import Event
from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch.reporting.controls import Controls
from shoutwatch.reporting.discovery import build_discovery_payload
from shoutwatch.reporting.outbox import Outbox
from shoutwatch.reporting.payloads import PayloadBuilder
from shoutwatch.reporting.probe import probe_broker

CONTROL_FLAGS = {"control.sensitivity": True, "control.arming": True}
CONFIG = "control.sensitivity = true\ncontrol.arming = true"


class FakeClock:
    def __init__(self, epoch_s=1e9, synced=True):
        self.epoch_s, self.is_synced = epoch_s, lambda: synced

    def get_time(self):
        return self.epoch_s


def make_controls(directory, flags=CONTROL_FLAGS, clock=None):
    return Controls(load_config(None, flags), Outbox(directory / "o", 9), clock or FakeClock())


@pytest.mark.parametrize("name", ["sensitivity", "disarm"])
@pytest.mark.parametrize("payload", [b"", b"-1", b"9999", b"nan", b"inf", b"1e2", b"{}", b"\xff"])
def test_rejects_invalid_command_value(tmp_path, name, payload):
    controls = make_controls(tmp_path)
    with pytest.raises(ValueError, match="give"):
        controls.apply_command(name, payload)
    assert (controls.sensitivity, controls.disarmed_s) == (3, 0)


def test_disarm_expires_despite_clock_rollback(tmp_path):
    clock = FakeClock()
    make_controls(tmp_path, clock=clock).apply_command("disarm", b"30")
    assert make_controls(tmp_path, clock=FakeClock(0)).disarmed_minutes == 30
    clock.epoch_s += 20 * 60
    controls = make_controls(tmp_path, clock=clock)
    assert controls.disarmed_minutes == 10
    clock.epoch_s += 10 * 60
    assert not controls.disarmed_s
    assert not make_controls(tmp_path, clock=FakeClock(0)).disarmed_s


@pytest.mark.parametrize(
    ("flags", "sensitivity"), [({}, 3), (CONTROL_FLAGS | {"sensitivity": 2}, 2)]
)
def test_config_change_overrides_command(tmp_path, flags, sensitivity):
    make_controls(tmp_path).apply_command("sensitivity", b"5.0")
    assert make_controls(tmp_path).sensitivity == 5
    assert make_controls(tmp_path, flags).sensitivity == sensitivity


def test_commands_persist_across_restart(site):
    sensor = site.start_sensor_and_wait(config=CONFIG)
    site.watcher.wait_for_health(microphone="ok")
    site.broker.publish("shoutwatch/yard/set/sensitivity", "4")
    site.broker.publish("shoutwatch/yard/set/disarm", "30")
    site.watcher.wait_for_health(sensitivity=4, armed=False)
    sensor.kill()
    site.start_sensor_and_wait(config=CONFIG)
    site.watcher.wait_for_payloads("status", 3)
    site.play_scream()
    site.broker.publish("shoutwatch/yard/set/test", "")
    site.watcher.wait_for_health(sensitivity=4, armed=False, disarmed_minutes=30)
    site.broker.publish("shoutwatch/yard/set/disarm", "0")
    site.watcher.wait_for_health(armed=True)
    site.play_scream()
    site.watcher.wait_for_payloads("ended", 2)
    assert [alert["event_type"] == "test" for alert in site.watcher.get_payloads("alert")] == [
        True,
        False,
    ]


@pytest.mark.parametrize("retained", [False, True], ids=["not allowed", "retained"])
def test_ignores_disallowed_and_retained_commands(site, retained):
    site.broker.publish("shoutwatch/yard/set/disarm", "30", retain=retained)
    sensor = site.start_sensor_and_wait(config=CONFIG * retained)
    site.watcher.wait_for_health(microphone="ok")
    site.broker.publish("shoutwatch/yard/set/sensitivity", "1", retain=retained)
    site.broker.publish("shoutwatch/yard/set/disarm", "30", retain=retained)
    sensor.wait_for_log("ignoring", 2 + retained)
    site.play_scream()
    site.watcher.wait_for_payloads("alert")
    assert {
        (health["sensitivity"], health["armed"]) for health in site.watcher.get_payloads("health")
    } == {(3, True)}


@pytest.mark.parametrize("broker_restarts", [False, True])
def test_delivers_queued_feedback_but_no_queued_command(site, broker_restarts):
    site.start_broker(extra_config="queue_qos0_messages true")
    assert site.start_sensor_and_wait(config=CONFIG).stop() == 0
    for _ in range(25):  # more than the broker sends before it gets a PUBACK
        site.broker.publish("shoutwatch/yard/set/test", "")
    site.broker.publish("shoutwatch/yard/set/disarm", "30")
    site.broker.publish("shoutwatch/yard/set/feedback", {"episode": "a", "verdict": "false"})
    if broker_restarts:
        site.broker.stop()
        site.broker.start()
    probe_broker(load_config(None, {"id": "yard", "mqtt.broker": site.broker.url}))
    sensor = site.start_sensor_and_wait(config=CONFIG)
    site.watcher.wait_for_feedback(rejected=lambda rejected: "a" in rejected)
    site.broker.publish("shoutwatch/yard/set/sensitivity", "4")
    site.watcher.wait_for_health(sensitivity=4, armed=True)
    assert sensor.log.count("sent while the sensor was offline") == 26
    assert not site.watcher.get_payloads("alert")


def test_republishes_discovery_on_home_assistant_restart(site):
    site.start_sensor_and_wait()
    site.watcher.wait_for_health(microphone="ok")
    site.broker.publish("homeassistant/status", "online")
    first, second = site.watcher.wait_for_payloads("config", 2)
    assert first == second


@pytest.mark.parametrize(("flags", "expected_count"), [({}, 1), (CONTROL_FLAGS, 4)])
def test_discovery_lists_only_allowed_controls(flags, expected_count):
    components = build_discovery_payload(load_config(None, flags))["components"]
    assert sum("command_topic" in entity for entity in components.values()) == expected_count


def test_clock_step_preserves_episode_and_duration():
    clock = FakeClock(5.25, synced=False)
    builder = PayloadBuilder(load_config(None), clock, None)
    event = Event("shout", 9, 10, 12, 1, 1, -20)
    first = builder.build_alert(event, "m")
    assert (first["time"], first["time_synced"]) == ("1970-01-01T00:00:05.250Z", False)
    clock.epoch_s = 2e9
    assert builder.build_ended(first, event)["duration_s"] == 3
    test_alert = builder.build_alert(Event("test", 20, 20, 20, 0, 0, -20), "m")
    second = builder.build_alert(Event("scream", 68, 69, 70, 1, 1, -20), "m")
    assert test_alert["episode"] != second["episode"] == first["episode"]
    assert second["time"] == format_rfc3339(2e9) == "2033-05-18T03:33:20.000Z"
