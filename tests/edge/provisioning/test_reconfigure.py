import stat

import numpy as np
import pytest

from shoutwatch.config import load_config
from shoutwatch.errors import ShoutwatchError
from shoutwatch.provisioning.__main__ import main
from shoutwatch.provisioning.reconfigure import REPORT_NAME, apply_config, import_boot_config
from shoutwatch.reporting.login import read_login
from shoutwatch.speakers.background import BackgroundModel, find_background_model
from shoutwatch.speakers.voices import EnrolledVoice, SpeakerEmbedding, serialize_voice

MQTT_SECTION = '[mqtt]\nbroker = "mqtt://127.0.0.1"\n'
OLD_CONFIG = f'id = "old"\n{MQTT_SECTION}password_file = "secret"\n'


@pytest.fixture
def boot_directory(tmp_path):
    (tmp_path / "boot").mkdir()
    return tmp_path / "boot"


@pytest.fixture
def config_directory(tmp_path):
    directory = tmp_path / "etc"
    directory.mkdir()
    (directory / "shoutwatch.toml").write_text(OLD_CONFIG)
    (directory / "secret").write_text("old password")
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def load_login(config_directory):
    return read_login(load_config(config_directory / "shoutwatch.toml"))


@pytest.mark.parametrize("name", ["shoutwatch.toml", "shoutwatch.toml.txt"])
def test_imports_boot_config_with_referenced_files(boot_directory, config_directory, name):
    text = f'id = "new"\n{MQTT_SECTION}password_file = "keys/new"\n'
    (boot_directory / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    (boot_directory / "keys").mkdir()
    (boot_directory / "keys/new").write_text("new password")
    (boot_directory.parent / "same blocks").hardlink_to(boot_directory / "keys/new")
    import_boot_config(boot_directory, config_directory)
    assert (load_login(config_directory).username, load_login(config_directory).password) == (
        "new",
        "new password",
    )
    modes = [
        stat.S_IMODE((config_directory / p).stat().st_mode)
        for p in ("shoutwatch.toml", "keys", "keys/new")
    ]
    assert modes == [0o600, 0o700, 0o600]
    assert [path.name for path in boot_directory.iterdir()] == [REPORT_NAME]
    assert (boot_directory.parent / "same blocks").read_bytes() == bytes(12)


def test_reuses_installed_password_file(boot_directory, config_directory):
    (boot_directory / "shoutwatch.toml").write_text(OLD_CONFIG.replace("old", "new"))
    import_boot_config(boot_directory, config_directory)
    assert (load_login(config_directory).username, load_login(config_directory).password) == (
        "new",
        "old password",
    )


def enroll_voices(directory, names):
    directory.mkdir(parents=True)
    background = BackgroundModel(find_background_model(directory))
    embeddings = {"hash": [SpeakerEmbedding("shout", 5, np.eye(background.dimensions)[0])]}
    for name in names:
        (directory / f"{name}.voice").write_bytes(
            serialize_voice(EnrolledVoice(name, background.hash, embeddings))
        )


@pytest.mark.parametrize(
    ("line", "sent_names", "expected_names"),
    [
        ('speakers = "voices"', ["bob"], ["bob"]),
        ('speakers = "voices"', [], []),
        ('speakers = "voices"', None, ["ana"]),
        ("", None, []),
    ],
    ids=["replaced", "last one removed", "not sent again", "key removed"],
)
def test_keeps_only_configured_voices(
    boot_directory, config_directory, line, sent_names, expected_names
):
    (config_directory / "shoutwatch.toml").write_text('speakers = "voices"\n' + OLD_CONFIG)
    enroll_voices(config_directory / "voices", ["ana"])
    if sent_names is not None:
        enroll_voices(boot_directory / "voices", sent_names)
    (boot_directory / "shoutwatch.toml").write_text(f"{line}\n{MQTT_SECTION}")
    import_boot_config(boot_directory, config_directory)
    assert [path.stem for path in config_directory.rglob("*.voice")] == expected_names
    assert [path.name for path in boot_directory.iterdir()] == [REPORT_NAME]
    assert f"on the sensor: {len(expected_names)}." in (boot_directory / REPORT_NAME).read_text()
    apply_config(config_directory / "shoutwatch.toml", config_directory)  # as an upgrade does


def test_keeps_camera_voices_and_skips_recordings(boot_directory, config_directory):
    enroll_voices(config_directory / "cameras/voices", ["ana"])
    (config_directory / "cameras/garden.toml").write_text('speakers = "voices"')
    enroll_voices(boot_directory / "voices", ["bob"])
    (boot_directory / "voices/bob.wav").touch()
    (boot_directory / "shoutwatch.toml").write_text('speakers = "voices"\n' + MQTT_SECTION)
    import_boot_config(boot_directory, config_directory)
    assert sorted(path.name for path in config_directory.rglob("voices/*")) == [
        "ana.voice",
        "bob.voice",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no broker"),
        ("id = new", "line 1"),
        ("format = 2\n" + MQTT_SECTION, "upgrade"),
        ("sensitivity = 9\n" + MQTT_SECTION, "sensitivity must be"),
        ('state = "/srv/state"\n' + MQTT_SECTION, "remove `state`"),
        ('model = "./bundle"\n' + MQTT_SECTION, "remove `model`"),
        ('source = "-"\n' + MQTT_SECTION, "no standard input"),
        (
            'camera.password_file = "missing"\n' + MQTT_SECTION,
            "neither beside it nor on the sensor",
        ),
        ('runtime = "onnx"\n' + MQTT_SECTION, "onnxruntime"),
        (MQTT_SECTION + 'password_file = "missing"', "neither beside it nor on the sensor"),
        (MQTT_SECTION + 'password_file = "../etc/secret"', "put it beside"),
        (MQTT_SECTION + 'password_file = "/home/me/secret"', "put it beside"),
        (
            MQTT_SECTION.replace("mqtt:", "mqtts:") + 'ca_file = "secret"',
            "cannot load mqtt.ca_file secret",
        ),
    ],
)
def test_rejects_and_reports_invalid_config(boot_directory, config_directory, text, cause):
    (boot_directory / "shoutwatch.toml").write_text(text)
    (boot_directory / "secret").write_text("new password")
    original_files = read_files(config_directory), read_files(boot_directory)
    with pytest.raises(ShoutwatchError):
        import_boot_config(boot_directory, config_directory)
    report = (boot_directory / REPORT_NAME).read_text()
    assert cause in report and "NOT applied" in report
    (boot_directory / REPORT_NAME).unlink()
    assert (read_files(config_directory), read_files(boot_directory)) == original_files


def test_reapplying_active_config_changes_nothing(config_directory):
    original_files = read_files(config_directory)
    apply_config(config_directory / "shoutwatch.toml", config_directory)
    assert read_files(config_directory) == original_files


def test_check_validates_camera_config(tmp_path, capsys):
    config_path = tmp_path / "garden.toml"
    config_path.write_text('source = "rtsp://127.0.0.1/a"\ncamera.password_file = "secret"')
    assert main(["--check", str(config_path)]) == 1
    assert "camera.password_file" in capsys.readouterr().err
    (tmp_path / "secret").write_text("password")
    assert main(["--check", str(config_path)]) == 0
