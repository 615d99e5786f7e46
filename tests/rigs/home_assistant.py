"""Real Home Assistant with the shipped blueprint, driven through home_assistant_core.py."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

from rigs.waiting import wait_until
from shoutwatch.package_data import get_data_directory

HOME_ASSISTANT_PYTHON = os.environ.get("HOME_ASSISTANT_PYTHON")
BLUEPRINT_INPUTS = {
    "notify": "notify.phone",
    "media_players": ["media_player.tv"],
    "deaf_minutes": 5,
}


def wait_for_birth(watcher):
    """Wait until `watcher` has seen Home Assistant announce that it has subscribed."""
    birth = "homeassistant/status", False, "online"
    wait_until(lambda: birth in watcher.get_messages(), "Home Assistant's birth message")


class HomeAssistant:
    """Connects to `site.broker` with "homeassistant" as user name and password.

    `inputs` override BLUEPRINT_INPUTS. It stops when `site` exits.
    """

    def __init__(self, site, **inputs):
        self._config_directory, self._port = site.directory / "home", site.broker.port
        blueprints = self._config_directory / "blueprints/automation"
        shutil.copytree(get_data_directory("deploy") / "homeassistant", blueprints)
        (self._config_directory / "configuration.yaml").touch()
        self.log_path = site.directory / "home.log"
        self.start(**inputs)
        site.callback(self.stop)

    def start(self, **inputs):
        self.set_up(**inputs)
        self.finish_start()

    def set_up(self, **inputs):
        """Start the process. MQTT and entities work, but no automation until `finish_start`."""
        blueprint = {"path": "notify.yaml", "input": BLUEPRINT_INPUTS | inputs}
        automation = {"alias": "notify", "use_blueprint": blueprint}
        script_path = Path(__file__).with_name("home_assistant_core.py")
        arguments = str(self._config_directory), str(self._port), json.dumps(automation)
        with self.log_path.open("a") as log:
            self._process = subprocess.Popen(
                [HOME_ASSISTANT_PYTHON, "-I", script_path, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def finish_start(self):
        self.send_request(start=True)
        self.wait_for_state("automation.notify", "on")

    def stop(self):
        self._process.communicate(timeout=60)

    def send_request(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        response = self._process.stdout.readline()
        assert response, self.log_path.read_text()
        return json.loads(response)

    def call_service(self, entity, action, **data):
        self.send_request(call=[entity.partition(".")[0], action, {"entity_id": entity, **data}])

    def press_button(self, notification, title):
        """Fire the event that the companion app sends for the button `title`."""
        (button,) = [item for item in notification["data"]["actions"] if item["title"] == title]
        self.send_request(fire=["mobile_app_notification_action", {"action": button["action"]}])

    def get_state(self, entity):
        """Return the attributes of `entity`, with its state under the key "state"."""
        return self.send_request()["states"].get(entity, {})

    def get_notifications(self):
        return self.send_request()["notifications"]

    def wait_for_state(self, entity, expected, key="state"):
        self._wait_until(
            lambda: self.get_state(entity).get(key) == expected,
            lambda: f"{key} {expected!r} of {entity} in {self.get_state(entity)}",
        )

    def wait_for_notifications(self, count):
        """Wait for `count` notifications since the last start, and return all of them."""
        self._wait_until(
            lambda: len(self.get_notifications()) >= count,
            lambda: f"{count} notifications in {self.get_notifications()}",
        )
        return self.get_notifications()

    def wait_for_titles(self, count):
        return [notification["title"] for notification in self.wait_for_notifications(count)]

    def _wait_until(self, condition, describe):
        # Each request serialises every state, so poll slowly.
        wait_until(
            lambda: condition() or time.sleep(0.1),
            lambda: f"{describe()}\n{self.log_path.read_text()}",
        )
