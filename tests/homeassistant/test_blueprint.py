"""The blueprint's logic in real Home Assistant. The test publishes the sensors' messages."""

import time

import pytest

from rigs.home_assistant import HomeAssistant, wait_for_birth
from rigs.site import validate_against_schema
from rigs.waiting import wait_until
from shoutwatch.config import load_config
from shoutwatch.detection.events import Event
from shoutwatch.reporting.clock import Clock, format_rfc3339
from shoutwatch.reporting.discovery import build_discovery_payload
from shoutwatch.reporting.payloads import PayloadBuilder

ROOMS = ("yard", "hall", "attic")


class SimulatedHome:
    def __init__(self, site, **inputs):
        self.broker, self.watcher = site.broker, site.watcher
        self._settings = {
            room: load_config(None, {"id": room, "location": room.title()}) for room in ROOMS
        }
        for room, settings in self._settings.items():
            self.publish_discovery(room, build_discovery_payload(settings))
            self.publish(room, "status", "online", retain=True)
            self.set_microphone(room, "ok")
        self._taken_count = 0
        self.home_assistant = HomeAssistant(site, **inputs)
        wait_for_birth(self.watcher)

    def publish_discovery(self, room, payload):
        self.broker.publish(f"homeassistant/device/{room}/config", payload, True, room)

    def publish(self, room, leaf, payload, retain=False):
        self.broker.publish(f"shoutwatch/{room}/{leaf}", payload, retain, room)

    def set_microphone(self, room, state):
        # Only the fields that the entities need.
        health = {"microphone": state, "active": None, "refused": None, "storage_error": None}
        self.publish(room, "health", health, retain=True)

    def send_alert(self, room, label="scream", over_talk_db=20.0, **fields):
        event = Event(label, 0, 1, 1, 5, 5, -20, over_talk_db, 40)
        alert = PayloadBuilder(self._settings[room], Clock(), None).build_event(event, "m") | fields
        self.publish(room, "alert", alert)
        return alert

    def acknowledge(self, alert, /, **fields):
        payload = {"episode": alert["episode"], "by": "dashboard", **fields}
        self.broker.publish(f"shoutwatch/{alert['sensor']}/acknowledge", payload, user="alerts")

    def take_notifications(self):
        """Return the notifications since the previous call. A test alert marks their end."""
        start = self._taken_count
        marker = self.send_alert("attic", "test")

        def find_marker():
            notifications = self.home_assistant.get_notifications()
            tags = [notification["data"].get("tag") for notification in notifications]
            tag = f"shoutwatch-{marker['id'][:12]}"
            return tag in tags and notifications[: tags.index(tag) + 1]

        notifications = wait_until(find_marker, self.home_assistant.log_path.read_text)
        self._taken_count = len(notifications)
        return notifications[start:-1]


def is_ringing(notification):
    return notification["data"]["push"].get("sound") != "none"


def summarize(notifications):
    return [(notification["title"], is_ringing(notification)) for notification in notifications]


@pytest.fixture
def home_factory(site):
    site.watcher = site.broker.watch()  # not validated, since the health messages are partial
    return lambda **inputs: SimulatedHome(site, **inputs)


def test_incident_rings_once_and_follows_speaker_and_acknowledgement(home_factory):
    home = home_factory()
    yard = home.send_alert("yard", "shout", 12.2)
    hall = home.send_alert("hall", "scream", 23.0)
    attic = home.send_alert("attic", "shout", -3.0)
    home.send_alert("yard", "shout", episode=yard["episode"])
    for speaker in "ana", None, "ana":
        home.publish("hall", "ended", {"episode": hall["episode"], "speaker": speaker})
    notifications = home.take_notifications()
    assert summarize(notifications) == [
        ("Shout: Yard", True),
        ("Scream: Hall, Yard", False),
        ("Scream: Hall, Yard, Attic", False),
        ("Scream: Hall, Yard, Attic", False),
    ]
    assert len({notification["data"]["tag"] for notification in notifications}) == 1
    heard, _, levels = notifications[0]["message"].partition(". ")
    assert time.strptime(heard, "Heard at %H:%M:%S") and levels == "12 dB over usual talk."
    assert notifications[-1]["message"].endswith(
        ". Hall: 23 dB over usual talk. Yard: 12 dB over usual talk. "
        "Attic: 3 dB under usual talk. Probably Ana."
    )

    home.home_assistant.press_button(notifications[-1], "Acknowledge")
    acknowledgements = home.watcher.wait_for_payloads("acknowledge", 3)
    assert [payload["episode"] for payload in acknowledgements] == [
        alert["episode"] for alert in (hall, yard, attic)
    ]
    validate_against_schema("acknowledge", acknowledgements[0])
    (answered,) = home.take_notifications()
    assert summarize([answered]) == [("Acknowledged: Hall, Yard, Attic", False)]
    assert answered["data"]["tag"] == notifications[0]["data"]["tag"]

    # The same episodes ring again, once, and another consumer's acknowledgement is obeyed.
    seen = home.send_alert("yard", "shout", episode=yard["episode"])
    home.send_alert("hall", "shout", 9.0, episode=hall["episode"])
    home.send_alert("yard", "shout", episode=yard["episode"])
    home.acknowledge(seen, alert=seen["id"])  # does not cover the newest alert
    assert summarize(home.take_notifications()) == [
        ("Shout: Yard", True),
        ("Shout: Yard, Hall", False),
    ]
    home.acknowledge(hall)
    home.acknowledge(hall | {"episode": "unknown"})
    for malformed in "not JSON", [], {"episode": 7}:
        home.broker.publish("shoutwatch/hall/acknowledge", malformed)
    assert summarize(home.take_notifications()) == [("Acknowledged: Yard, Hall", False)]


def test_late_alerts_repeats_and_media_players(home_factory):
    home = home_factory(critical=["scream"])

    def send_late_alert(room, age_s):
        sent_time = format_rfc3339(time.time() - age_s)
        return home.send_alert(room, late=True, time_synced=True, time=sent_time)

    first = send_late_alert("yard", 3600)
    send_late_alert("yard", 1800)
    send_late_alert("hall", 3600)
    home.publish("yard", "alert", first | {"replayed": True})
    notifications = home.take_notifications()
    assert summarize(notifications) == [
        ("Scream: Yard", True),
        ("Scream: Yard", True),
        ("Scream: Hall, Yard", False),
    ]
    assert notifications[0]["message"].startswith("Heard on ")
    assert "critical" not in str(notifications)

    home.home_assistant.send_request(set=["media_player.tv", "playing"])
    episode = home.send_alert("yard", "shout")["episode"]
    assert not home.take_notifications()
    home.home_assistant.send_request(set=["media_player.tv", "paused"])
    for label in "shout", "shout", "scream", "scream":
        home.send_alert("yard", label, episode=episode)
    shout, scream = home.take_notifications()
    assert (shout["title"], scream["title"]) == ("Shout: Yard", "Scream: Yard")
    assert "sound" not in shout["data"]["push"] and scream["data"]["push"]["sound"]["critical"] == 1
    assert (shout["data"]["ttl"], shout["data"]["priority"]) == (0, "high")


def test_alert_during_start_filter_and_earlier_release(home_factory):
    home = home_factory()
    home_assistant = home.home_assistant
    earlier_alert = home.send_alert("yard", "shout")
    assert len(home.take_notifications()) == 1
    home_assistant.stop()
    home_assistant.set_up(alert=["event.yard_alert", "event.hall_alert"])

    def resend_until_received(alert):
        home.publish(alert["sensor"], "alert", alert)
        time.sleep(0.2)
        return home_assistant.get_state(f"event.{alert['sensor']}_alert").get("id") == alert["id"]

    for room in "yard", "attic":
        alert = home.send_alert(room)
        wait_until(lambda alert=alert: resend_until_received(alert))
    home_assistant.finish_start()
    home.publish("yard", "alert", earlier_alert | {"replayed": True, "late": True})
    assert home_assistant.wait_for_titles(1) == ["Scream: Yard"]

    discovery = build_discovery_payload(load_config(None, {"id": "hall", "location": "Hall"}))
    del discovery["components"]["alert"]["value_template"]
    discovery["components"]["alert"]["icon"] = "mdi:history"
    home.publish_discovery("hall", discovery)
    home_assistant.wait_for_state("event.hall_alert", "mdi:history", key="icon")
    home.acknowledge(alert | {"sensor": "attic"})
    episode = home.send_alert("hall", "test")["episode"]
    home.send_alert("hall", "test", episode=episode)
    home.send_alert("yard", "test")
    assert home_assistant.wait_for_titles(3) == ["Scream: Yard", "Test: Hall", "Test: Yard"]


def test_flapping_microphone_notifies_once(home_factory):
    home = home_factory(deaf_minutes=0.15)
    home_assistant = home.home_assistant

    def flap_microphone():
        """Deaf for much less than `deaf_minutes` at a time, but for most of the time."""
        for state, duration_s in ("absent", 2), ("ok", 0.3):
            home.set_microphone("yard", state)
            time.sleep(duration_s)
        return home_assistant.get_notifications()

    home.set_microphone("hall", "absent")
    home.set_microphone("hall", "ok")
    wait_until(flap_microphone)
    for _ in range(5):
        flap_microphone()
    assert [notification["title"] for notification in home.take_notifications()] == [
        "Not listening: Yard"
    ]
