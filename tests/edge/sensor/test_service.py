"""The sensor's interaction with systemd: notifications, signals and exit status."""

import sys
from pathlib import Path

import pytest

from rigs.broker import find_free_port
from rigs.process import BackgroundProcess, start_shoutwatch
from rigs.site import make_long_scream_scene
from rigs.waiting import WAIT_TIMEOUT_S, wait_until


def test_watchdog_stops_only_when_alsa_hangs(site, notify_socket, wait_for_notification):
    site.microphone.set_fault("unplugged")
    site.start_sensor(
        env={"NOTIFY_SOCKET": notify_socket.getsockname(), "WATCHDOG_USEC": "1200000"}
    )
    for message in "READY=1", "STATUS=microphone absent", "WATCHDOG=1":
        wait_for_notification(message)
    site.microphone.set_fault(None)
    wait_for_notification("STATUS=listening")
    site.microphone.set_fault("hanging")
    wait_for_notification("STATUS=microphone stalled")
    site.broker.publish("shoutwatch/yard/set/test", "")  # the main thread is still responsive
    site.watcher.wait_for_payloads("ended")
    notify_socket.setblocking(False)
    with pytest.raises(BlockingIOError):
        wait_for_notification("WATCHDOG=1")
    notify_socket.settimeout(WAIT_TIMEOUT_S)
    site.microphone.set_fault(None)
    wait_for_notification("WATCHDOG=1")


def test_sigterm_ends_event_and_publishes_offline(site):
    site.create_microphone(rate_hz=48_000)
    sensor = site.start_sensor_and_wait()
    site.microphone.play(make_long_scream_scene(), unpaced=False, wait=False)
    site.watcher.wait_for_health(active=bool)
    assert sensor.stop() == 0
    assert site.watcher.wait_for_payloads("status", 2)[-1] == "offline"
    assert [
        ended_payload["interrupted"] for ended_payload in site.watcher.get_payloads("ended")
    ] == [False]
    assert "leak" not in sensor.log and "Traceback" not in sensor.log


@pytest.mark.parametrize(
    ("module", "method"),
    [
        ("sensor.live", "LiveDetector.feed"),
        ("reporting.outbox", "Outbox.get_oldest"),
        ("sensor.clips", "ClipStore.prune"),
    ],
    ids=["capture", "delivery", "postprocessor"],
)
def test_thread_exception_terminates_process(site, module, method):
    script = (
        f"import shoutwatch.cli as cli, shoutwatch.{module} as m; m.{method} = None; cli.main()"
    )
    flags = "--device", "virtual", "--broker", site.broker.url, "--state", site.state_directory
    command = [sys.executable, "-c", script, "run", "--config", "/dev/null", *flags]
    with BackgroundProcess(command, site.microphone.env) as sensor:
        assert sensor.wait() == 1
        assert "not callable" in sensor.log


def test_source_flag_is_hidden_from_process_list(site):
    sensor = site.start_sensor("--source", f"rtsp://me:hunter2@127.0.0.1:{find_free_port()}/live")
    sensor.wait_for_log("sensor yard")
    assert b"hunter2" not in Path(f"/proc/{sensor.popen.pid}/cmdline").read_bytes()


@pytest.mark.parametrize("command", ["run", "scan"])
def test_misplaced_url_is_not_printed(site, command):
    url = f"rtsp://me:hunter2@127.0.0.1:{find_free_port()}/live"
    process = site.enter_context(start_shoutwatch(command, url))
    assert process.wait() != 0
    assert "--source" in process.log and "hunter2" not in process.log + process.stdout


def test_rejects_duplicate_sensor_id(site):
    site.start_sensor_and_wait()
    second_sensor = site.start_sensor()
    assert second_sensor.wait() == 1
    assert "already running" in second_sensor.log


def test_idle_sensor_writes_nothing(site):
    def read_mtimes():
        return {path: path.stat().st_mtime_ns for path in site.state_directory.rglob("*")}

    site.create_microphone(unpaced=True)
    sensor = site.start_sensor_and_wait()
    initial_mtimes = read_mtimes()
    initial_log = sensor.log
    initial_read_s = site.microphone.seconds_read
    wait_until(lambda: site.microphone.seconds_read > initial_read_s + 200)
    assert (read_mtimes(), sensor.log) == (initial_mtimes, initial_log)
