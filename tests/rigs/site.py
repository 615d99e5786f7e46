"""A broker, a virtual microphone and a subscriber around the real `shoutwatch` command."""

import contextlib
import functools
import json
import shutil
from importlib.resources import files

import jsonschema
import numpy as np

from rigs.broker import MosquittoBroker
from rigs.microphone import VirtualMicrophone, mix_with_room_noise
from rigs.process import start_shoutwatch
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.detection.bundle import MANIFEST_FILENAME
from shoutwatch.package_data import get_data_directory

SCHEMA = json.loads(files("shoutwatch.reporting").joinpath("payloads.schema.json").read_text())


def make_double_scream():
    """Return two screams with a pause that is short enough for them to form one event."""
    return np.concatenate(
        [
            synthesis.synthesize_scream(1.0),
            np.zeros(RATE_HZ // 3, np.float32),
            synthesis.synthesize_scream(),
        ]
    )


@functools.cache
def make_scream_scene():
    return mix_with_room_noise(make_double_scream(), gap_s=6)


@functools.cache
def make_long_scream_scene():
    """Return audio with one event that lasts about 15 s."""
    return mix_with_room_noise(*[make_double_scream()] * 5, gap_s=0.4)[2 * RATE_HZ :]


def copy_model_with_sounds(directory, **sounds):
    """Copy `default` to `directory`, with the SoundLabel `sounds` by label as its only sounds."""
    shutil.copytree(get_data_directory("models") / "default", directory)
    manifest = json.loads((directory / MANIFEST_FILENAME).read_text())
    manifest["sounds"] = {label: sound.to_json() for label, sound in sounds.items()}
    (directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))
    return directory


def validate_against_schema(kind, payload):
    """Validate `payload` strictly: unlike a consumer, reject fields that the schema omits."""
    strict_schema = {
        "$defs": SCHEMA["$defs"],
        "$ref": f"#/$defs/{kind}",
        "unevaluatedProperties": False,
    }
    jsonschema.Draft202012Validator(strict_schema).validate(payload)


class SensorSite(contextlib.ExitStack):
    """A sensor with the id "yard". On exit, `watcher`'s payloads are validated by the schema."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.state_directory = directory, directory / "state"
        self.create_microphone()

    @functools.cached_property
    def broker(self):
        return self.enter_context(MosquittoBroker(self.directory / "broker"))

    @functools.cached_property
    def watcher(self):
        watcher = self.broker.watch()
        self.callback(self._validate_payloads, watcher)
        return watcher

    def start_broker(self, **options):
        self.broker = self.enter_context(MosquittoBroker(self.directory / "broker", **options))

    def create_microphone(self, **options):
        self.microphone = VirtualMicrophone(self.directory / "microphone", **options)

    def start_command(self, name, *flags, config="", env=None):
        """`config` is TOML with dotted keys, added to the site's own."""
        lines = ['id = "yard"', f'state = "{self.state_directory}"', config]
        if "source =" not in config:
            lines.insert(0, 'microphone.device = "virtual"')
        if "mqtt.broker" not in config:
            lines.append(f'mqtt.broker = "{self.broker.url}"')
        path = self.directory / f"{name}.toml"
        path.write_text("\n".join(lines))
        env = self.microphone.env | (env or {})
        return self.enter_context(start_shoutwatch(name, "--config", path, *flags, env=env))

    def start_sensor(self, *flags, config="", env=None):
        """Start the sensor after `watcher` has subscribed."""
        assert self.watcher
        return self.start_command("run", *flags, config=config, env=env)

    def start_sensor_and_wait(self, *flags, config="", env=None):
        sensor = self.start_sensor(*flags, config=config, env=env)
        sensor.wait_for_log("connected to")
        sensor.wait_for_log("listening on")
        return sensor

    def play_scream(self):
        self.microphone.play(make_scream_scene())

    def _validate_payloads(self, watcher):
        for kind in "alert", "ended", "health", "suppressed", "sound", "sound_ended", "feedback":
            for topic, _, payload in watcher.get_messages():
                if topic.split("/")[2:] == [kind]:
                    validate_against_schema(kind, payload)
