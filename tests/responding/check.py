"""From a scream in three rooms to an acknowledgement, with no mocks. Opt-in.

Mosquitto with the shipped ACL, sensors on virtual microphones, `alerts --notify`, the dashboard in
Chromium and Home Assistant run together. Only the notification service is a loopback receiver.
"""

import time

import pytest
from playwright.sync_api import expect

from rigs.dashboard import DashboardProcess, launch_chromium
from rigs.home_assistant import HomeAssistant
from rigs.microphone import VirtualMicrophone, mix_with_room_noise
from rigs.notification_receiver import NotificationReceiver
from rigs.process import start_shoutwatch
from rigs.site import SensorSite, make_double_scream
from rigs.waiting import wait_until
from shoutwatch.package_data import get_data_directory

GAIN_BY_ROOM = {"hall": 0.5, "kitchen": 1.0, "bedroom": 0.25}
EXPECTED_TITLE = "Scream in kitchen, hall and bedroom"
ESCALATION_DELAY_S = 20
RECEIVER_OUTAGE_S = 60
CONSUMER_LOGIN = {"SHOUTWATCH_MQTT_USERNAME": "alerts", "SHOUTWATCH_MQTT_PASSWORD": "alerts"}


class Home(SensorSite):
    def start_services(self):
        users = {name: name for name in (*GAIN_BY_ROOM, "alerts", "homeassistant")}
        acl = (get_data_directory("deploy") / "mosquitto/acl").read_text()
        self.start_broker(users=users, acl=acl, default_user="alerts")
        self.receiver = self.enter_context(NotificationReceiver())
        self.home_assistant = HomeAssistant(self)
        self.microphones = {room: self._start_room_sensor(room) for room in GAIN_BY_ROOM}
        self.start_pager()
        dashboard = self.enter_context(
            DashboardProcess(self.directory, "--broker", self.broker.url, env=CONSUMER_LOGIN)
        )
        self.page = self.enter_context(launch_chromium()).new_page()
        self.page.goto(dashboard.url)
        for room in GAIN_BY_ROOM:
            expect(self.page.locator(f"#room-{room}")).to_contain_text("Listening")
            self.home_assistant.wait_for_state(f"binary_sensor.{room}_microphone_problem", "off")

    def start_pager(self):
        flags = ["--broker", self.broker.url, "--state", self.state_directory]
        flags += ["--escalate-after", ESCALATION_DELAY_S]
        for flag, topic in ("--notify-file", "phone"), ("--escalate-file", "neighbour"):
            (self.directory / topic).write_text(self.receiver.make_url(topic))
            flags += [flag, self.directory / topic]
        self.pager = self.enter_context(start_shoutwatch("alerts", *flags, env=CONSUMER_LOGIN))
        self.pager.wait_for_log("following")

    def play_scream_everywhere(self):
        self.receiver.notifications.clear()
        scream = make_double_scream()
        scenes = {room: mix_with_room_noise(gain * scream) for room, gain in GAIN_BY_ROOM.items()}
        for room, microphone in self.microphones.items():
            microphone.play(scenes[room], unpaced=False, wait=False)
        expect(self.page.locator(".alarm")).to_have_count(len(GAIN_BY_ROOM))

    def _start_room_sensor(self, room):
        microphone = VirtualMicrophone(self.directory / room / "microphone")
        config_path = self.directory / room / "config.toml"
        config_path.write_text(f'id = "{room}"\nlocation = "{room}"\nmqtt.password = "{room}"')
        flags = ["--config", config_path, "--broker", self.broker.url, "--device", "virtual"]
        flags += ["--state", self.directory / room / "state"]
        sensor = self.enter_context(start_shoutwatch("run", *flags, env=microphone.env))
        sensor.wait_for_log("listening on")
        return microphone


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with Home(tmp_path_factory.mktemp("home")) as running_home:
        running_home.start_services()
        yield running_home


def acknowledge_in_home_assistant(home):
    def find_complete_notification():
        notification = (home.home_assistant.get_notifications() or [{}])[-1]
        return all(room in str(notification) for room in GAIN_BY_ROOM) and notification

    home.home_assistant.press_button(wait_until(find_complete_notification), "Acknowledge")


def acknowledge_in_dashboard(home):
    home.page.locator("#acknowledge-all").click()


def acknowledge_by_command(home):
    with start_shoutwatch(
        "acknowledge", "--broker", home.broker.url, env=CONSUMER_LOGIN
    ) as command:
        assert command.wait() == 0, command.log


@pytest.mark.parametrize(
    "acknowledge", [acknowledge_in_home_assistant, acknowledge_in_dashboard, acknowledge_by_command]
)
def test_acknowledgement_stops_ringing_and_escalation(home, acknowledge):
    home.play_scream_everywhere()
    home.receiver.wait_for_titles("phone")
    escalation_s = time.monotonic() + ESCALATION_DELAY_S
    acknowledge(home)
    expect(home.page.locator(".alarm")).to_have_count(0)
    time.sleep(max(escalation_s + 3 - time.monotonic(), 0))
    assert [entry["title"] for entry in home.receiver.notifications] == [EXPECTED_TITLE]


def test_escalates_once_through_kill_and_receiver_outage(home):
    home.receiver.failing_topics.add("phone")
    home.play_scream_everywhere()
    home.pager.wait_for_log("HTTP status 503")
    recovery_s = time.monotonic() + RECEIVER_OUTAGE_S
    home.pager.kill()
    home.start_pager()
    home.receiver.wait_for_titles("neighbour")
    time.sleep(3)  # for the delivery to be saved, since delivery is at least once
    home.pager.kill()
    home.start_pager()
    time.sleep(max(recovery_s - time.monotonic(), 0))
    home.receiver.failing_topics.clear()
    wait_until(lambda: home.receiver.get_notifications("phone"), timeout_s=90)
    assert [(entry["topic"], entry["title"]) for entry in home.receiver.notifications] == [
        ("neighbour", f"Not acknowledged: {EXPECTED_TITLE.lower()}"),
        ("phone", EXPECTED_TITLE),
    ]
    expect(home.page.locator(".alarm")).to_have_count(len(GAIN_BY_ROOM))
