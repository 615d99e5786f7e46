import hashlib
import io
import json
import stat
from contextlib import closing
from pathlib import Path

import pytest

from rigs.broker import MosquittoBroker
from rigs.waiting import WAIT_TIMEOUT_S
from shoutwatch.config import load_config
from shoutwatch.reporting.broker_errors import BrokerError
from shoutwatch.reporting.connection import Connection
from shoutwatch.reporting.login import read_login
from shoutwatch.reporting.topics import list_retained_topics
from shoutwatch_tools.cli import main
from shoutwatch_tools.deployment.credentials import read_passwords
from shoutwatch_tools.deployment.fleet import revoke_sensor
from shoutwatch_tools.deployment.retire import clear_retained_topics
from shoutwatch_tools.deployment.roster import RosterEntry, read_roster

ROSTER = 'id,location\nyard,"Café ""A"" \\ # 🙂"\nhall,\n'
ACL_PATH = Path("fleet/broker/shoutwatch.acl")
LEGACY_ACL = """\
pattern write shoutwatch/%u/+
user alerts
topic read shoutwatch/#
user fleet
topic readwrite shoutwatch/+/status
topic readwrite shoutwatch/+/health
topic readwrite shoutwatch/+/last_alert
topic readwrite homeassistant/device/+/config
"""


def run_fleet_write(roster=ROSTER, url="mqtt://127.0.0.1", extra_config=""):
    Path("fleet.csv").write_text(roster)
    Path("sensor.toml").write_text(
        f'sensitivity = 4\nclips.enabled = true\nmqtt.broker = "{url}"\n{extra_config}'
    )
    return main(["fleet", "write", "fleet.csv", "--config", "sensor.toml", "--out", "fleet"])


def load_settings(name):
    return load_config(next(Path().glob(f"fleet/*/{name}/shoutwatch.toml")))


def connect_as(name):
    return closing(Connection(read_login(load_settings(name))))


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def broker(tmp_path):
    """Mosquitto with the generated files, and the retained topics of each sensor."""
    path_prefix = tmp_path / "fleet/broker/shoutwatch"
    broker = MosquittoBroker(
        tmp_path / "mosquitto",
        extra_config=f"password_file {path_prefix}.passwd\nacl_file {path_prefix}.acl",
    )
    run_fleet_write(url=broker.url)
    with broker:
        for sensor in "yard", "hall":
            with connect_as(sensor) as connection:
                for topic in list_retained_topics(sensor):
                    assert connection.publish(topic, b"offline", retain=True) is None
        yield broker


def test_writes_non_ascii_location_on_ascii_terminal(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run_fleet_write() == 0
    assert load_settings("yard").location.startswith("Café")


def test_merges_shared_and_sensor_settings():
    assert run_fleet_write() == 0
    yard = load_settings("yard")
    hall = load_settings("hall")
    assert (yard.id, yard.location, hall.location) == ("yard", 'Café "A" \\ # 🙂', None)
    assert (yard.sensitivity, yard.clips.enabled) == (4, True)
    assert yard.mqtt.password != hall.mqtt.password
    assert yard.mqtt.password not in Path("fleet/broker/shoutwatch.passwd").read_text()
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("fleet").rglob("*")} == {
        0o600,
        0o700,
    }


def test_roster_change_preserves_passwords(caplog):
    run_fleet_write()
    before = load_settings("yard").mqtt.password
    run_fleet_write("id,location\nyard,Moved\nshed,New\n")
    assert (load_settings("yard").mqtt.password, load_settings("yard").location) == (
        before,
        "Moved",
    )
    assert "hall is not in fleet.csv" in caplog.text


def test_acl_rejects_other_sensor_topics(broker):
    with connect_as("yard") as yard:
        assert yard.publish("shoutwatch/yard/alert", b"{}") is None
        assert yard.publish("shoutwatch/hall/alert", b"{}") == "Not authorized"


@pytest.mark.parametrize("consumer", ["alerts", "homeassistant"])
def test_consumer_sends_feedback_and_acknowledgement(broker, consumer):
    with (
        connect_as("yard") as yard,
        connect_as("alerts") as pager,
        connect_as(consumer) as sender,
    ):
        for receiver, leaf in (yard, "set/feedback"), (pager, "acknowledge"):
            receiver.subscribe({f"shoutwatch/yard/{leaf}": 1})
            assert sender.publish(f"shoutwatch/yard/{leaf}", b'{"episode": "1"}') is None
            assert receiver.receive(WAIT_TIMEOUT_S).payload == b'{"episode": "1"}'


@pytest.mark.parametrize(
    ("username", "topics"),
    [
        ("yard", ["hall/set/feedback", "hall/acknowledge", "yard/acknowledge"]),
        ("alerts", ["yard/alert", "yard/feedback", "yard/set/sensitivity"]),
        ("fleet", ["yard/alert", "yard/set/feedback", "yard/acknowledge"]),
    ],
)
def test_acl_rejects_other_writes(broker, username, topics):
    with connect_as(username) as connection:
        reasons = {connection.publish(f"shoutwatch/{topic}", b"{}") for topic in topics}
    assert reasons == {"Not authorized"}


def install_legacy_acl(appended_text=""):
    """Replace the ACL and its checksum with those of a release without feedback."""
    ACL_PATH.write_text(LEGACY_ACL + appended_text)
    registry = json.loads(Path("fleet/written.json").read_text())
    registry["files"]["broker/shoutwatch.acl"] = hashlib.sha256(LEGACY_ACL.encode()).hexdigest()
    Path("fleet/written.json").write_text(json.dumps(registry))


@pytest.mark.parametrize("appended_text", ["", "\nuser grafana\ntopic read shoutwatch/#"])
def test_upgrades_acl_and_keeps_appended_rules(appended_text):
    run_fleet_write()
    current_acl = ACL_PATH.read_text()
    install_legacy_acl(appended_text)
    for _ in range(2):
        assert run_fleet_write() == 0
        assert ACL_PATH.read_text() == current_acl + appended_text


def test_does_not_overwrite_edited_acl(capsys):
    run_fleet_write()
    install_legacy_acl()
    ACL_PATH.write_text("user grafana\n" + LEGACY_ACL)
    assert run_fleet_write() == 1
    assert "add your lines at the end" in capsys.readouterr().err
    assert ACL_PATH.read_text() == "user grafana\n" + LEGACY_ACL


def test_retire_with_legacy_acl_asks_for_upgrade(broker, capsys):
    install_legacy_acl()
    broker.start()
    assert main(["fleet", "retire", "yard", "--folder", "fleet"]) == 1
    message = capsys.readouterr().err
    assert "shoutwatch/yard/feedback" in message and "run `fleet write`" in message


def test_retire_clears_topics_and_revokes_password(broker):
    login = read_login(load_settings("yard"))
    assert main(["fleet", "retire", "yard", "--folder", "fleet"]) == 0
    assert clear_retained_topics("yard", load_settings("fleet")) == []
    hall_topics = clear_retained_topics("hall", load_settings("fleet"))
    assert set(hall_topics) == {*list_retained_topics("hall"), "shoutwatch/hall/feedback"}
    broker.start()
    with pytest.raises(BrokerError, match="refused the login"):
        Connection(login)


def test_retire_revokes_connected_sensor_before_clearing(broker, capsys):
    with connect_as("yard") as yard:
        for status, expected_exit_status in (b"online", 1), (b"offline", 0):
            yard.publish("shoutwatch/yard/status", status, retain=True)
            assert main(["fleet", "retire", "yard", "--folder", "fleet"]) == expected_exit_status
            assert "yard" not in Path("fleet/broker/shoutwatch.passwd").read_text()
    assert "still connected" in capsys.readouterr().err


def test_sensor_config_retires_only_that_sensor(broker):
    for sensor, expected_exit_status in ("hall", 1), ("yard", 0):
        config = "fleet/sensors/yard/shoutwatch.toml"
        assert main(["fleet", "retire", sensor, "--config", config]) == expected_exit_status
    assert clear_retained_topics("yard", load_settings("fleet")) == []


def test_retire_rejects_unknown_id(broker, capsys):
    assert main(["fleet", "retire", "yrad", "--folder", "fleet"]) == 1
    assert "knows a sensor yrad" in capsys.readouterr().err


def test_reads_spreadsheet_csv():
    text = "\ufeffOur sensors;;\r\n\r\nID;Location;Host\r\nYard_1;Back, left;\r\n;;\r\nb;;me@b\r\n"
    Path("fleet.csv").write_bytes(text.encode())
    expected = [
        RosterEntry("Yard_1", "Back, left", "pi@yard-1.local"),
        RosterEntry("b", None, "me@b"),
    ]
    assert read_roster(Path("fleet.csv")) == expected


def test_reports_all_invalid_rows_without_writing(capsys):
    assert run_fleet_write("id,location\nyard,a\n../x,b\nYard,c\nalerts,d\n,e\nshed,f,g\n") == 1
    message = capsys.readouterr().err
    assert [row for row in range(2, 8) if f"row {row}:" in message] == [3, 4, 5, 6, 7]
    assert not Path("fleet").exists()


def read_fleet_files():
    return {path: path.read_bytes() for path in Path("fleet").rglob("*") if path.is_file()}


def test_applies_room_overrides(caplog):
    roster = (
        "id;Room;Sensitivity;Gain (dB);clips;microphone.card;schedule;Time zone;notes\n"
        "yard;Yard;5,0;-3,5;No;123;2 from 22:00 to 07:00;Europe/Oslo;by the door\nhall;;;;;;;;\n"
    )
    assert run_fleet_write(roster) == 0
    yard = load_settings("yard")
    hall = load_settings("hall")
    assert (yard.sensitivity, yard.microphone.gain_db, yard.clips.enabled) == (5, -3.5, False)
    assert (yard.microphone.card, str(yard.time_zone)) == ("123", "Europe/Oslo")
    assert yard.schedule[0].sensitivity == 2
    assert (hall.sensitivity, hall.clips.enabled, hall.schedule) == (4, True, ())
    assert "ignoring the column 'notes'" in caplog.text


@pytest.mark.parametrize(
    ("column", "cell", "expected_message"),
    [
        ("sensitivity", "high", "yard: sensitivity must be a whole number"),
        ("sensitivty", "5", "did you mean sensitivity"),
        ("schedule", "5 from 22:00 to 07:00", "yard: schedule needs time_zone"),
        ("clips.max_mb", "1.000", "ambiguous"),
        ("speakers", "voices", "voices is not beside sensor.toml"),
    ],
)
def test_reports_invalid_room_setting(capsys, column, cell, expected_message):
    assert run_fleet_write(f"id,location,{column}\nyard,,{cell}\n") == 1
    assert expected_message in capsys.readouterr().err
    assert not Path("fleet").exists()


def test_copies_room_file_only_where_referenced():
    Path("secret").write_text("camera password")
    run_fleet_write(
        "id,location,source,camera.password_file\nyard,,rtsp://127.0.0.1/a,secret\nhall,,,\n"
    )
    assert list(Path("fleet").rglob("secret")) == [Path("fleet/sensors/yard/secret")]
    run_fleet_write()
    assert not list(Path("fleet").rglob("secret"))


def test_retire_removes_sensor_from_consumer_config(broker):
    assert dict(load_settings("alerts").sensors) == {
        "yard": load_settings("yard").location,
        "hall": None,
    }
    main(["fleet", "retire", "yard", "--folder", "fleet"])
    assert dict(load_settings("alerts").sensors) == {"hall": None}
    assert not Path("fleet/sensors/yard").exists()
    assert run_fleet_write("id,location\nhall,\n") == 0


def test_preserves_unrelated_files_and_users():
    notes = Path("fleet/sensors/yard/notes.txt")
    password_file = Path("fleet/broker/shoutwatch.passwd")
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    assert run_fleet_write() == 0
    password_file.write_text(password_file.read_text() + "grafana:$7$101$a$b\n")
    assert run_fleet_write() == 0
    assert revoke_sensor("yard", Path("fleet"))
    assert notes.read_text() == "mine"
    assert "grafana:$7$101$a$b\n" in password_file.read_text()


def test_does_not_overwrite_unregistered_config(capsys):
    Path("fleet/sensors/yard").mkdir(parents=True)
    Path("fleet/sensors/yard/shoutwatch.toml").write_text("sensitivity = 1")
    before = read_fleet_files()
    assert run_fleet_write() == 1
    assert "not written by this command" in capsys.readouterr().err
    assert read_fleet_files() == before


def test_preserves_manual_edits(capsys):
    run_fleet_write()
    path = Path("fleet/sensors/yard/shoutwatch.toml")
    path.write_text(path.read_text().replace("sensitivity = 4", "sensitivity = 1"))
    assert run_fleet_write(ROSTER + "shed,\n") == 0
    assert load_settings("yard").sensitivity == 1
    before = read_fleet_files()
    assert run_fleet_write("id,location\nyard,Moved\n") == 1
    assert "yard/shoutwatch.toml was edited" in capsys.readouterr().err
    assert read_fleet_files() == before


def test_missing_credentials_file_preserves_passwords(capsys):
    run_fleet_write()
    before = read_passwords(Path("fleet"))
    Path("fleet/credentials.json").unlink()
    assert run_fleet_write() == 0
    assert read_passwords(Path("fleet")) == before
    for name in "credentials.json", "sensors/yard/shoutwatch.toml":
        Path("fleet", name).unlink()
    assert run_fleet_write() == 1
    assert "no password for yard" in capsys.readouterr().err


def test_backs_up_edits_when_registry_is_missing(caplog):
    run_fleet_write()
    password = load_settings("yard").mqtt.password
    path = Path("sensors/yard/shoutwatch.toml")
    Path("fleet/written.json").unlink()
    edited = ("fleet" / path).read_text().replace("sensitivity = 4", "sensitivity = 1")
    ("fleet" / path).write_text(edited)
    assert run_fleet_write() == 0
    assert (load_settings("yard").sensitivity, load_settings("yard").mqtt.password) == (4, password)
    assert list(Path("fleet/replaced").rglob("*.*")) == ["fleet/replaced" / path]
    assert ("fleet/replaced" / path).read_text() == edited
    assert "fleet/replaced" in caplog.text


def test_carries_label_tables_unless_row_overrides_them():
    label_tables = "[labels.baby_cry]\nsensitivity = 5\n[labels.dog_bark]\n"
    roster = "id,location,labels\nyard,,dog_bark\nhall,,\n"
    assert run_fleet_write(roster, extra_config=label_tables) == 0
    assert load_settings("hall").labels == load_config(Path("sensor.toml")).labels
    assert load_settings("yard").labels == load_config(None, {"labels": "dog_bark"}).labels
