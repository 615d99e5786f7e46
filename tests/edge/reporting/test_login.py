import shlex
import subprocess

import pytest

from rigs.broker import MosquittoBroker, find_free_port
from shoutwatch.config import load_config
from shoutwatch.errors import ShoutwatchError
from shoutwatch.reporting.connection import Connection
from shoutwatch.reporting.login import read_login

PASSWORD = "correct horse"


@pytest.fixture(scope="module")
def key_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")

    def create_certificate(name, *extra_arguments):
        request_arguments = shlex.split(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        )
        output_arguments = "-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", f"/CN={name}"
        subprocess.run(
            ["openssl", *request_arguments, *output_arguments, *extra_arguments],
            cwd=directory,
            check=True,
            capture_output=True,
        )

    signing_arguments = "-CA", "ca.crt", "-CAkey", "ca.key"
    create_certificate("ca")
    create_certificate("stranger")
    create_certificate("broker", *signing_arguments, "-addext", "subjectAltName=IP:127.0.0.1")
    create_certificate("yard", *signing_arguments)
    (directory / "password").write_bytes(f"\ufeff{PASSWORD}\r\n".encode())
    return directory


@pytest.fixture(scope="module")
def ports(key_directory):
    tls_port, mutual_tls_port = find_free_port(), find_free_port()
    tls_config = (
        f"certfile {key_directory}/broker.crt\n"
        f"keyfile {key_directory}/broker.key\n"
        f"cafile {key_directory}/ca.crt\n"
    )
    extra_config = f"listener {tls_port} 127.0.0.1\n{tls_config}"
    extra_config += f"listener {mutual_tls_port} 127.0.0.1\n{tls_config}"
    extra_config += "require_certificate true\nuse_identity_as_username true"
    with MosquittoBroker(
        key_directory / "broker", users={"yard": PASSWORD}, extra_config=extra_config
    ) as broker:
        yield {"plain": broker.port, "tls": tls_port, "mutual": mutual_tls_port}


def connect_and_publish(key_directory, ports, url, **mqtt):
    flags = {f"mqtt.{k}": key_directory / v if k.endswith("file") else v for k, v in mqtt.items()}
    settings = load_config(None, flags | {"id": "yard", "mqtt.broker": url.format(**ports)})
    connection = Connection(read_login(settings))
    refusal = connection.publish("shoutwatch/yard/doctor", b"")
    connection.close()
    return refusal


TLS_URL, MUTUAL_TLS_URL = "mqtts://127.0.0.1:{tls}", "mqtts://127.0.0.1:{mutual}"
TRUSTED_CA = {"ca_file": "ca.crt"}


@pytest.mark.parametrize(
    ("url", "mqtt"),
    [
        (TLS_URL, TRUSTED_CA | {"password_file": "password"}),
        (MUTUAL_TLS_URL, TRUSTED_CA | {"cert_file": "yard.crt", "key_file": "yard.key"}),
    ],
)
def test_accepts_valid_login(key_directory, ports, url, mqtt):
    assert connect_and_publish(key_directory, ports, url, **mqtt) is None


@pytest.mark.parametrize(
    ("url", "mqtt", "message"),
    [
        (TLS_URL, TRUSTED_CA | {"password": "wrong"}, "check mqtt.username and the password"),
        (TLS_URL, TRUSTED_CA, "no user name"),
        (TLS_URL, {}, "certificate failed verification"),
        (TLS_URL, {"ca_file": "stranger.crt"}, "certificate failed verification"),
        ("mqtts://localhost:{tls}", TRUSTED_CA, "Hostname mismatch"),
        (MUTUAL_TLS_URL, TRUSTED_CA, "client certificate"),
        (
            MUTUAL_TLS_URL,
            TRUSTED_CA | {"cert_file": "stranger.crt", "key_file": "stranger.key"},
            "client cert",
        ),
        (
            MUTUAL_TLS_URL,
            TRUSTED_CA | {"cert_file": "yard.crt", "key_file": "ca.key"},
            "cannot load mqtt.cert",
        ),
        (TLS_URL, {"ca_file": "missing"}, "cannot load mqtt.ca_file"),
        (TLS_URL, {"password_file": "missing"}, "mqtt.password_file: cannot read"),
        ("mqtt://127.0.0.1:{tls}", {}, "write mqtts://"),
        ("mqtts://127.0.0.1:{plain}", TRUSTED_CA, "check that the port uses TLS"),
    ],
)
def test_invalid_login_error_names_cause(key_directory, ports, url, mqtt, message):
    with pytest.raises(ShoutwatchError, match=message):
        connect_and_publish(key_directory, ports, url, **mqtt)


def test_wrong_password_is_nonfatal_and_not_logged(site, key_directory, ports):
    config = f'mqtt.broker = "{TLS_URL.format(**ports)}"\nmqtt.ca_file = "{key_directory}/ca.crt"'
    sensor = site.start_sensor(config=config, env={"SHOUTWATCH_MQTT_PASSWORD": "hunter2"})
    sensor.wait_for_log("refused the login")
    site.play_scream()
    sensor.wait_for_log(", id ")
    assert sensor.stop() == 0
    assert "hunter2" not in sensor.log + sensor.stdout
    authorized_sensor = site.start_sensor(config=config, env={"SHOUTWATCH_MQTT_PASSWORD": PASSWORD})
    authorized_sensor.wait_for_log("connected to mqtts://")
