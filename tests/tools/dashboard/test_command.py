import contextlib
import resource
import socket
import subprocess
from pathlib import Path

import pytest

from rigs.broker import MosquittoBroker
from rigs.dashboard import DashboardProcess, make_alert, publish_online_status
from rigs.waiting import wait_until
from shoutwatch.package_data import get_data_directory
from shoutwatch_tools.cli import main


def wait_for_text(dashboard, text, path="/"):
    wait_until(
        lambda: text in dashboard.fetch_text(path), lambda: f"{text}:\n{dashboard.process.log}"
    )


def test_survives_kill_full_disk_and_broker_loss(tmp_path):
    (tmp_path / "config.toml").write_text('time_zone = "Asia/Tokyo"\nsensors.hall = "Front hall"')
    with (
        MosquittoBroker(tmp_path / "broker") as broker,
        DashboardProcess(
            tmp_path, "--broker", broker.url, "--config", tmp_path / "config.toml"
        ) as dashboard,
        contextlib.ExitStack() as idle_connections,
    ):
        for _ in range(150):  # more open pages than the server has threads
            idle_connections.enter_context(socket.create_connection(("127.0.0.1", dashboard.port)))
        publish_online_status(broker, "hall")
        wait_for_text(dashboard, "1 of 1 room listening")
        for path in "/history", "/report", "/review":
            assert "Times are in JST" in dashboard.fetch_text(path)
        libraries = Path(f"/proc/{dashboard.process.popen.pid}/maps").read_text()
        assert not [name for name in ("torch", "scipy", "matplotlib") if f"/{name}/" in libraries]

        dashboard.kill()
        offline_alert, disk_full_alert = make_alert(), make_alert()
        broker.publish("shoutwatch/hall/alert", offline_alert)
        dashboard.start()
        wait_for_text(dashboard, f"{offline_alert['id']},{offline_alert['time']}", "/alerts.csv")
        assert "Front hall" in dashboard.fetch_text("/alerts.csv")

        pid = dashboard.process.popen.pid
        limits = resource.prlimit(pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        broker.publish("shoutwatch/hall/alert", disk_full_alert)
        wait_for_text(dashboard, "Alerts cannot be stored")
        resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
        wait_for_text(dashboard, disk_full_alert["id"], "/alerts.csv")
        wait_for_text(dashboard, "1 of 1 room listening")

        broker.stop()
        wait_for_text(dashboard, "No connection to the broker")
        assert dashboard.process.stop() == 0


@pytest.mark.parametrize(
    ("flags", "password", "message"),
    [
        (["--host", "0.0.0.0"], "", "needs a login"),
        ([], "short", "at least 8"),
        (["--keep-days", "0"], "", "from 1"),
        ([], "", "no broker"),
    ],
)
def test_rejects_invalid_arguments(monkeypatch, capsys, flags, password, message):
    monkeypatch.setenv("SHOUTWATCH_DASHBOARD_PASSWORD", password)
    assert main(["dashboard", "--config", "/dev/null", *flags]) == 2
    assert message in capsys.readouterr().err


def test_systemd_unit_exposure_within_limit():
    unit = get_data_directory("deploy") / "systemd/shoutwatch-dashboard.service"
    command = ["systemd-analyze", "security", "--offline=true", "--threshold=20", unit]
    assert "Overall exposure" in subprocess.check_output(command, text=True)
