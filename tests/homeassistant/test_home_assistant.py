"""A real sensor with the shipped ACL and blueprint, in real Home Assistant. Opt-in."""

import numpy as np
import pytest

from rigs.baby import SENSOR_CONFIG, make_baby_scene, make_real_scream_scene
from rigs.home_assistant import HomeAssistant, wait_for_birth
from rigs.real_audio import load_recordings
from rigs.site import make_long_scream_scene, validate_against_schema
from rigs.waiting import wait_until
from shoutwatch.audio import synthesis
from shoutwatch.reporting.payloads import EPISODE_GAP_S

CONFIG = 'location = "Yard"\nmqtt.password = "yard"\ncontrol = {sensitivity = true, arming = true}'
PROBLEM_ENTITY = "binary_sensor.yard_microphone_problem"


def start_home(site, config=CONFIG, **inputs):
    """Start the sensor and Home Assistant, and return both."""
    sensor = site.start_sensor_and_wait(config=config)
    home_assistant = HomeAssistant(site, **inputs)
    home_assistant.wait_for_state(PROBLEM_ENTITY, "off")
    return sensor, home_assistant


def start_new_episode(site):
    site.microphone.play(synthesis.synthesize_room_noise(EPISODE_GAP_S))


def test_entities_and_controls_track_sensor(site):
    sensor, home_assistant = start_home(site, deaf_minutes=0.2)
    home_assistant.wait_for_state("sensor.yard_microphone", "ok")
    home_assistant.wait_for_state("sensor.yard_site_model", "none")
    home_assistant.wait_for_state("binary_sensor.yard_delivery_problem", "off")
    home_assistant.call_service("number.yard_sensitivity", "set_value", value=4)
    home_assistant.wait_for_state("number.yard_sensitivity", "4")
    for name in "level", "peak_level", "mean_level":
        level_dbfs = float(home_assistant.get_state(f"sensor.yard_{name}")["state"])
        assert level_dbfs == pytest.approx(-56, abs=4)
    home_assistant.call_service("switch.yard_armed", "turn_off")
    home_assistant.wait_for_state("number.yard_disarm_for", "60")
    home_assistant.wait_for_state("switch.yard_armed", "off")
    home_assistant.call_service("switch.yard_armed", "turn_on")
    home_assistant.wait_for_state("switch.yard_armed", "on")
    home_assistant.call_service("button.yard_send_test", "press")
    assert home_assistant.wait_for_titles(1) == ["Test: Yard"]

    site.microphone.play(make_long_scream_scene(), unpaced=False, wait=False)
    home_assistant.wait_for_notifications(2)
    label = home_assistant.get_state("event.yard_alert")["event_type"]
    home_assistant.wait_for_state(f"binary_sensor.yard_{label}", "on")
    site.microphone.set_fault("unplugged")
    home_assistant.wait_for_state(PROBLEM_ENTITY, "on")
    home_assistant.wait_for_state(f"binary_sensor.yard_{label}", "off")
    sensor.kill()
    home_assistant.wait_for_state(PROBLEM_ENTITY, "unavailable")
    assert home_assistant.wait_for_titles(3)[1:] == [
        f"{label.title()}: Yard",
        "Not listening: Yard",
    ]
    site.start_sensor(config=CONFIG.replace("true", "false"))
    home_assistant.wait_for_state("switch.yard_armed", None)


def test_alerts_during_outages_notify_once(site):
    sensor, home_assistant = start_home(site, deaf_minutes=0.5)

    def raise_alerts(count):
        logged_count = sensor.log.count(", id ")
        for _ in range(count):
            start_new_episode(site)
            site.play_scream()
        sensor.wait_for_log(", id ", logged_count + count)

    def count_notifications_before_test():
        """Replays precede a test that is requested after they have been seen."""
        home_assistant.wait_for_state(PROBLEM_ENTITY, "off")
        home_assistant.call_service("button.yard_send_test", "press")
        wait_until(lambda: "Test: Yard" in home_assistant.wait_for_titles(1))
        return len(home_assistant.get_notifications()) - 1

    def wait_for_replay_of_latest():
        latest_id = sensor.log.rpartition(", id ")[2].split()[0]
        wait_until(
            lambda: any(
                alert["id"] == latest_id and alert.get("replayed")
                for alert in site.watcher.get_payloads("alert")
            )
        )

    wait_for_birth(site.watcher)
    raise_alerts(1)
    home_assistant.wait_for_notifications(1)
    site.broker.stop()
    raise_alerts(5)
    site.broker.start()
    wait_for_replay_of_latest()
    assert count_notifications_before_test() == 6

    home_assistant.stop()
    raise_alerts(2)
    home_assistant.start(deaf_minutes=0.5)
    wait_for_replay_of_latest()
    assert count_notifications_before_test() == 2

    home_assistant.stop()
    sensor.kill()
    home_assistant.start(deaf_minutes=0.1)
    assert home_assistant.wait_for_titles(1) == ["Not listening: Yard"]


def test_false_alarm_button_teaches_sensor(site, corpus):
    _, home_assistant = start_home(site, f"{CONFIG}\n{SENSOR_CONFIG}")
    cry = make_baby_scene(corpus)
    site.microphone.play(cry)
    (notification,) = home_assistant.wait_for_notifications(1)
    home_assistant.press_button(notification, "False alarm")
    home_assistant.wait_for_state("sensor.yard_site_model", "active")
    answered = home_assistant.wait_for_notifications(2)[1]
    assert answered["title"] == "False alarm: Yard"
    for topic, _, payload in site.watcher.get_messages():
        if topic.endswith(("/set/feedback", "/acknowledge")):
            validate_against_schema(topic.split("/", 2)[2].replace("/", "_"), payload)

    start_new_episode(site)
    site.microphone.play(cry)
    site.watcher.wait_for_payloads("suppressed")
    assert len(home_assistant.get_notifications()) == 2
    site.microphone.play(make_real_scream_scene(corpus))
    home_assistant.wait_for_notifications(3)

    home_assistant.press_button(answered, "Undo")
    home_assistant.wait_for_state("sensor.yard_site_model", "none")
    start_new_episode(site)
    site.microphone.play(cry)
    assert len(home_assistant.wait_for_notifications(4)) == 4


def test_baby_cry_sensor_stays_on_through_bout(site, corpus):
    entity = "binary_sensor.yard_baby_cry"
    config = f"{CONFIG}\nlabels = ['baby_cry', 'no_such_label']"
    sensor, home_assistant = start_home(site, config)
    home_assistant.wait_for_state(entity, "off")
    assert home_assistant.get_state("binary_sensor.yard_no_such_label")["state"] == "unknown"
    cries = 0.1 * np.concatenate(load_recordings(corpus, 8, kind="baby"))
    for _ in range(2):
        site.microphone.play(cries + synthesis.synthesize_room_noise(60)[: len(cries)])
        home_assistant.wait_for_state(entity, "on")
        site.microphone.play(synthesis.synthesize_room_noise(5))
    assert not site.watcher.get_payloads("sound_ended")
    site.microphone.play(synthesis.synthesize_room_noise(120))
    home_assistant.wait_for_state(entity, "off")
    assert len(site.watcher.get_payloads("sound")) == 1
    sensor.stop()
    site.start_sensor(config=CONFIG)
    home_assistant.wait_for_state(entity, None)
