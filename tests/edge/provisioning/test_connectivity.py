import pytest

from rigs.broker import MosquittoBroker
from shoutwatch.provisioning.connectivity import (
    CONNECTED_MESSAGE,
    REPORT_NAME,
    write_connectivity_report,
)


def make_fake_runner(
    address="", devices="wifi:disconnected:wlan0", profiles="802-11-wireless", log=""
):
    outputs = {"-I": address, "device": devices, "connection": profiles, "NetworkManager": log}
    return lambda *command: outputs[command[-1]]


@pytest.mark.parametrize(
    ("run_command", "cause"),
    [
        (make_fake_runner(profiles="loopback"), "no Wi-Fi network is set up"),
        (make_fake_runner(devices="ethernet:unavailable:eth0"), "has no Wi-Fi"),
        (make_fake_runner(devices="wifi:unavailable:wlan0"), "radio is off"),
        (
            make_fake_runner(log="x" * 99_999 + "\nCTRL-EVENT-SSID-TEMP-DISABLED reason=WRONG_KEY"),
            "password",
        ),
        (make_fake_runner("169.254.3.4", log="(reason 'ip-config-unavailable')"), "DHCP"),
        (make_fake_runner(log="wlan0: Authentication with 02:00:00:00:01:00 timed out."), "WPA2"),
        (make_fake_runner(), "does not find"),
    ],
)
def test_writes_fault_cause_once(tmp_path, run_command, cause):
    report_path = tmp_path / REPORT_NAME
    write_connectivity_report(tmp_path, tmp_path / "unread.toml", run_command)
    assert cause in report_path.read_text().splitlines()[0]
    assert report_path.stat().st_size < 10_000
    (tmp_path / "first").hardlink_to(report_path)
    write_connectivity_report(tmp_path, tmp_path / "unread.toml", run_command)
    assert report_path.samefile(tmp_path / "first")


def test_reports_broker_outage_and_recovery(tmp_path):
    config_path = tmp_path / "sensor.toml"
    report_path = tmp_path / REPORT_NAME
    online_runner = make_fake_runner("192.0.2.7")
    with MosquittoBroker(tmp_path / "broker") as broker:
        config_path.write_text(f'mqtt.broker = "{broker.url}"')
        write_connectivity_report(tmp_path, config_path, online_runner)
        assert not report_path.exists()
        broker.stop()
        write_connectivity_report(tmp_path, config_path, online_runner)
        assert "cannot send alerts" in report_path.read_text()
        broker.start()
        write_connectivity_report(tmp_path, config_path, online_runner)
        assert report_path.read_text().startswith(CONNECTED_MESSAGE)
