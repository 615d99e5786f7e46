from pathlib import Path

import pytest

from shoutwatch.addresses import BrokerAddress, CameraAddress
from shoutwatch.config import load_config
from shoutwatch.errors import UsageError
from shoutwatch.label_settings import LabelSettings

VALID_CONFIG = """id = "yard"
location = "Küche"
[microphone]
card = "USB"
gain_db = 12
[mqtt]
broker = "mqtts://hub.example"
password = "hunter2"
ca_file = "ca.crt"
"""


def load_config_text(directory, text, flags=None, encoding="utf-8"):
    (directory / "sensor.toml").write_bytes(text.encode(encoding))
    return load_config(directory / "sensor.toml", flags)


def get_load_error(directory, text, **options):
    with pytest.raises(UsageError) as error_info:
        load_config_text(directory, text, **options)
    return str(error_info.value)


def test_reads_values_and_resolves_relative_paths(tmp_path):
    settings = load_config_text(tmp_path, VALID_CONFIG)
    assert (settings.id, settings.location, settings.microphone.gain_db) == ("yard", "Küche", 12)
    assert settings.mqtt.broker == BrokerAddress("hub.example", 8883, tls=True)
    assert settings.mqtt.ca_file == tmp_path / "ca.crt"


def test_clips_and_remote_control_default_to_off():
    settings = load_config(None)
    assert not (settings.clips.enabled or settings.control.arming or settings.control.sensitivity)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_windows_encodings(tmp_path, encoding):
    assert load_config_text(
        tmp_path, VALID_CONFIG.replace("\n", "\r\n"), encoding=encoding
    ) == load_config_text(tmp_path, VALID_CONFIG)


def test_rejects_legacy_code_page(tmp_path):
    assert "save it as UTF-8" in get_load_error(tmp_path, VALID_CONFIG, encoding="cp1252")


def test_flags_override_file(tmp_path):
    settings = load_config_text(
        tmp_path, VALID_CONFIG, {"id": "hall", "microphone.device": "hw:1", "model": None}
    )
    assert (settings.id, settings.microphone.device, settings.microphone.card) == (
        "hall",
        "hw:1",
        None,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sensitivty = 2", "did you mean 'sensitivity' above the first [heading]"),
        ("[microphone]\ngain = 3", "did you mean 'gain_db' under [microphone]"),
        ("[mqqt]\nbroker = 'mqtt://a'", "did you mean 'broker' under [mqtt]"),
        ("[mqtt]\nlocation = 'hall'", "did you mean 'location' above the first [heading]"),
        ("sensitivity = 9", "a whole number from 1 to 5"),
        ("sensitivity = true", "a whole number from 1 to 5"),
        ("microphone.gain_db = nan", "from -40 to 60"),
        ("clips.enabled = 'no'", "true or false"),
        ("mqtt.broker = 'http://a'", "mqtt://HOST"),
        ("mqtt.broker = 'mqtt://a:99999'", "1 to 65535"),
        ("mqtt.broker = 'mqtt://a'\nmqtt.ca_file = 'ca'", "use mqtts://"),
        ("microphone.device = 'rtsp://camera/1'", "use --source"),
        ("microphone.device = 'memo.m4a'", "use `shoutwatch scan`"),
        ("microphone.device = '/home/me/memo'", "use `shoutwatch scan`"),
        ("source = 'memo.m4a'", "use `shoutwatch scan`"),
        ("source = 'ftp://camera/audio'", "rtsp://HOST"),
        ("source = '-'\nmicrophone.card = 'USB'", "not both"),
        ("schedule = '5 from 22:00 to 07:00'", "needs time_zone"),
        ("camera = {verify = false, ca_file = 'ca'}", "remove one"),
        ("labels = ['Baby cry']", "lower-case letters"),
        ("labels = true", "a list of the model's labels"),
        ("labels.dog_bark = 4", "a [labels.dog_bark] heading"),
        ("labels.dog_bark.sensitivty = 4", "only sensitivity and schedule"),
        ("labels.dog_bark.sensitivity = 6", "from 1 to 5 as dog_bark.sensitivity"),
        ("labels.dog_bark.schedule = 'night'", "dog_bark.schedule like"),
        ("labels.dog_bark.schedule = '5 from 22:00 to 07:00'", "needs time_zone"),
        ("labels.scream.sensitivity = 1", "top-level sensitivity"),
        ("sensors = ['yard']", "a [sensors] heading"),
        ("location = hall", "line 1"),
        ("format = 2", "upgrade"),
        ("#" * 70_000, "over 64 KB"),
    ],
    ids=lambda value: value[:30],
)
def test_explains_invalid_config(tmp_path, text, message):
    assert message in get_load_error(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "labels = ['baby_cry', 'dog_bark']",
        "labels = 'shout, scream, baby_cry, dog_bark, dog_bark'",
        "[labels.baby_cry]\n[labels.dog_bark]",
    ],
)
def test_reads_each_form_of_labels(tmp_path, text):
    expected = LabelSettings("baby_cry"), LabelSettings("dog_bark")
    assert load_config_text(tmp_path, text).labels == expected


def test_labels_flag_keeps_settings_from_file(tmp_path):
    text = "labels.baby_cry.sensitivity = 5\nlabels.dog_bark.sensitivity = 1"
    settings = load_config_text(tmp_path, text, {"labels": "baby_cry,doorbell"})
    assert settings.labels == (LabelSettings("baby_cry", 5), LabelSettings("doorbell"))


@pytest.mark.parametrize("name", ["a/b", "+", "#", "", "a b", "$SYS", "yard\n", "../up"])
def test_rejects_unsafe_id(name):
    with pytest.raises(UsageError, match="letters, digits"):
        load_config(None, {"id": name})


@pytest.mark.parametrize(
    "text",
    [
        "mqtt.password = ['hunter2']",
        "mqtt.pasword = 'hunter2'",
        "mqtt.password = hunter2",
        "mqtt.broker = 'mqtt://me:hunter2@hub'",
        "source = 'rtsp://me:hunter2/@camera'",
        "source = 'rtsp://me:hunter2@camera:0'",
        "microphone.device = 'rtsp://me:hunter2@camera'",
    ],
)
def test_errors_and_repr_omit_password(tmp_path, text):
    assert "hunter2" not in get_load_error(tmp_path, text) + repr(
        load_config_text(tmp_path, VALID_CONFIG)
    )


@pytest.mark.parametrize("name", ["hw:1,0", "default", "pcm.mic", "file:'/tmp/a.raw',raw"])
def test_accepts_alsa_device_names(name):
    assert load_config(None, {"microphone.device": name}).microphone.device == name


@pytest.mark.parametrize("configured_value", ["p@ss#w?rd:1", "p%40ss%23w%3Frd%3A1"])
def test_parses_raw_and_encoded_camera_password(tmp_path, configured_value):
    settings = load_config_text(
        tmp_path,
        VALID_CONFIG,
        {"source": f"RTSP://admin:{configured_value}@cam.lan/live?token=abc"},
    )
    assert settings.source == CameraAddress(
        "rtsp://cam.lan:554", "/live?token=abc", "admin", "p@ss#w?rd:1"
    )
    assert settings.microphone.card is None
    assert not any(secret in f"{settings.source} {settings.source!r}" for secret in ("abc", "w?rd"))


@pytest.mark.parametrize(
    ("configured_value", "expected"), [("mine", "{}/mine"), ("./open", "{}/open"), ("open", "open")]
)
def test_resolves_model_path_relative_to_config(tmp_path, monkeypatch, configured_value, expected):
    (tmp_path / "sensor.toml").write_text(f'model = "{configured_value}"')
    monkeypatch.chdir(tmp_path)
    assert load_config(Path("sensor.toml")).model == expected.format(tmp_path)


def test_default_ids_are_stable_and_distinct():
    def get_default_id(state_directory):
        return load_config(None, {"state": Path(state_directory)}).id

    assert get_default_id("/a") == get_default_id("/a") != get_default_id("/b")
