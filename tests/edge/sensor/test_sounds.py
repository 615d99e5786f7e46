"""Sound labels in a running sensor. The label's thresholds decide the bouts, not the audio."""

import pytest

from rigs.site import copy_model_with_sounds
from shoutwatch.audio import synthesis
from shoutwatch.config import load_config
from shoutwatch.detection.labels import EventRules, SoundLabel
from shoutwatch.reporting.outbox import Outbox, get_outbox_path
from shoutwatch.reporting.publisher import MAX_QUEUED_LOW_PRIORITY_EVENTS, BrokerPublisher

CONSTANT_SOUND_CONFIG = "labels.hum.sensitivity = 5\ncontrol.arming = true"


@pytest.fixture
def model_flags(tmp_path):
    """`default` with two labels that match any audio at sensitivity 5, and otherwise none."""
    thresholds = dict.fromkeys(range(1, 5), 1e9) | {5: -1e9}
    sound = SoundLabel(thresholds, "other", rules=EventRules(max_duration_s=20))
    return "--model", copy_model_with_sounds(tmp_path / "model", hum=sound, buzz=sound)


def test_long_bout_is_cut_and_hides_no_scream(site, model_flags):
    config = f"{CONSTANT_SOUND_CONFIG}\nlabels.buzz = {{}}\nsensitivity = 5"
    sensor = site.start_sensor_and_wait(*model_flags, config=config)
    site.watcher.wait_for_health(labels=["hum", "buzz"], active_sounds=["hum"])
    health_count = len(site.watcher.get_payloads("health"))
    site.microphone.play(synthesis.synthesize_room_noise(45))
    site.play_scream()
    assert site.watcher.wait_for_payloads("alert")[0]["number"] == 1
    first, second, *_ = site.watcher.wait_for_payloads("sound", 2)
    ended = site.watcher.wait_for_payloads("sound_ended")[0]
    assert (ended["id"], ended["time"], ended["event_type"]) == (first["id"], first["time"], "hum")
    assert ended["duration_s"] == pytest.approx(20, abs=1.5) and first["id"] != second["id"]
    for health in site.watcher.get_payloads("health")[health_count:]:
        assert health["active_sounds"] == ["hum"]

    sensor.kill()
    site.start_sensor(*model_flags)
    site.watcher.wait_for_health(labels=[], active_sounds=[])
    sounds = site.watcher.get_payloads("sound")
    assert site.watcher.wait_for_payloads("sound_ended", len(sounds))[-1]["interrupted"]
    components = site.watcher.wait_for_payloads("config", 2)[-1]["components"]
    assert components["sound_hum"] == {"platform": "binary_sensor"}


def test_disarmed_sensor_reports_bout_when_armed(site, model_flags):
    sensor = site.start_sensor_and_wait(*model_flags, config="control.arming = true")
    site.broker.publish("shoutwatch/yard/set/disarm", "30")
    site.watcher.wait_for_health(armed=False)
    sensor.stop()
    site.start_sensor_and_wait(*model_flags, config=CONSTANT_SOUND_CONFIG)
    site.microphone.play(synthesis.synthesize_room_noise(25))
    site.watcher.wait_for_health(labels=["hum"], active_sounds=[], microphone="ok")
    assert not site.watcher.get_payloads("sound")
    site.broker.publish("shoutwatch/yard/set/disarm", "0")
    site.watcher.wait_for_health(active_sounds=["hum"])
    assert site.watcher.wait_for_payloads("sound")[0]["start_s"] > 15


def test_unknown_label_fails_flag_but_not_config(site, model_flags):
    sensor = site.start_sensor(*model_flags, "--labels", "humm")
    assert sensor.wait() == 2 and "no label humm; choose from shout, scream, hum" in sensor.log
    site.start_sensor_and_wait(*model_flags, config="labels = ['humm']")
    site.play_scream()
    site.watcher.wait_for_payloads("alert")
    site.watcher.wait_for_health(labels=[], labels_error=lambda error: "humm" in error)


def test_sounds_and_suppressed_events_stay_out_of_alert_outbox(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fdatasync", lambda _: None)
    flags = {"id": "yard", "state": tmp_path, "mqtt.broker": "mqtt://127.0.0.1"}
    settings = load_config(None, flags)
    path = get_outbox_path(settings)
    publisher = BrokerPublisher(settings, Outbox(path, 1))  # never started, so never connected
    publisher.publish_alert({"id": "alert"}, {"id": "alert"}, [])
    alert_file = path.read_bytes()
    for index in range(MAX_QUEUED_LOW_PRIORITY_EVENTS + 10):
        publisher.publish_sound({"id": str(index)}, {"id": str(index)})
    publisher.publish_suppressed({"id": "suppressed"})
    assert path.read_bytes() == alert_file  # the only file that an earlier release reads rows from
    outbox = Outbox(path, 1)
    assert (outbox.queued_count, outbox.metadata.get("dropped")) == (1, None)
    sounds = Outbox(path.with_suffix(".sound.queue"), 9999, "sound", "sound_ended")
    assert sounds.get_oldest(["sound"])[1]["id"] == "10"


def test_health_has_peak_and_mean_since_last_report(site):
    site.start_sensor_and_wait(config="control.sensitivity = true\nsensitivity = 1")
    site.watcher.wait_for_health(microphone="ok")
    site.microphone.play(100 * synthesis.synthesize_room_noise(2))  # 40 dB over the room
    site.microphone.play(synthesis.synthesize_room_noise(4))
    site.broker.publish("shoutwatch/yard/set/sensitivity", "2")
    site.watcher.wait_for_health(sensitivity=2, level_dbfs=pytest.approx(-56, abs=3))
    loudest = max(site.watcher.get_payloads("health"), key=lambda h: h["level_peak_dbfs"] or -999)
    assert loudest["level_peak_dbfs"] == pytest.approx(-16, abs=3)
    assert -40 < loudest["level_mean_dbfs"] < loudest["level_peak_dbfs"]
    site.microphone.play(synthesis.synthesize_room_noise(2))
    site.broker.publish("shoutwatch/yard/set/sensitivity", "1")
    site.watcher.wait_for_health(sensitivity=1, level_peak_dbfs=pytest.approx(-56, abs=4))
