"""Several cameras in one process: `run --cameras`."""

import gc
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from rigs.camera import RtspCamera
from rigs.process import start_shoutwatch
from rigs.site import make_scream_scene
from rigs.waiting import wait_until
from shoutwatch.cli import main
from shoutwatch.errors import UsageError
from shoutwatch.model_store import read_running_version
from shoutwatch.sensor import camera_runner
from shoutwatch.sensor.camera_group import (
    MAX_HANGS,
    MIN_PROCESS_UPTIME_S,
    CameraGroup,
    requires_process_restart,
)
from shoutwatch.sensor.camera_runner import MAX_MISSED_CHECKS, CameraRunner

NAMES = "garden", "gate"


@pytest.fixture
def cameras(site):
    """Return a running camera for each of NAMES, whose config is in `cameras/`."""
    assert site.watcher
    (site.directory / "cameras").mkdir()
    camera_by_name = {name: site.enter_context(RtspCamera()) for name in NAMES}
    for name, camera in camera_by_name.items():
        write_config(site, name, f'id = "{name}"\nsource = "{camera.origin}/live"')
    return camera_by_name


@pytest.fixture
def runners(site, cameras, monkeypatch):
    """Return a listening CameraRunner for each camera, in this process."""
    monkeypatch.setattr(camera_runner, "RESTART_DELAYS_S", [0.1])
    runner_by_name = {
        name: CameraRunner(site.directory / f"cameras/{name}.toml", {}) for name in NAMES
    }
    for name, runner in runner_by_name.items():
        runner.start()
        wait_until(lambda runner=runner: not runner.problem)
        wait_for_statuses(site, name, ["online"])
    yield runner_by_name
    for runner in runner_by_name.values():
        runner.stop()
        runner.join(5)


def write_config(site, name, text):
    path = site.directory / "cameras" / f"{name}.toml"
    path.write_text(f'{text}\nstate = "{site.state_directory}"\nmqtt.broker = "{site.broker.url}"')
    return path


def start_group(site, *flags, env=None):
    command = "run", "--cameras", site.directory / "cameras", *flags
    return site.enter_context(start_shoutwatch(*command, env=env))


def wait_for_statuses(site, name, expected):
    wait_until(
        lambda: site.watcher.get_payloads(f"{name}/status") == expected,
        lambda: f"{expected} in {site.watcher.get_payloads(f'{name}/status')}",
    )


def assert_alerts(site, cameras, name):
    ended_count = len(site.watcher.get_payloads(f"{name}/ended"))
    cameras[name].play(make_scream_scene())
    site.watcher.wait_for_payloads(f"{name}/ended", ended_count + 1)


def inject_hang(owner, method_name):
    """Make the method block. Returns an event for its entry, and one that releases it."""
    entered, released = threading.Event(), threading.Event()
    method = getattr(owner, method_name)

    def call_when_released(*args):
        entered.set()
        released.wait()
        return method(*args)

    setattr(owner, method_name, call_when_released)
    return entered, released


def expire_heartbeat(runner):
    for _ in range(MAX_MISSED_CHECKS):
        runner.check_heartbeat()


def test_each_camera_is_its_own_sensor(site, cameras, notify_socket, wait_for_notification):
    environment = {"NOTIFY_SOCKET": notify_socket.getsockname()}
    group = start_group(site, "--sensitivity", 4, env=environment)
    for message in "READY=1", "WATCHDOG=1", "STATUS=listening to 2 of 2 cameras":
        wait_for_notification(message)
    cameras["gate"].fault = "losing"
    wait_for_notification("STATUS=listening to 1 of 2 cameras. gate: microphone st")
    assert_alerts(site, cameras, "garden")
    site.broker.publish("shoutwatch/gate/set/test", "")
    site.watcher.wait_for_payloads("gate/ended")
    alerts = site.watcher.get_payloads("alert")
    assert [(x["sensor"], x["event_type"] == "test", x["number"]) for x in alerts] == [
        ("garden", False, 1),
        ("gate", True, 1),
    ]
    assert {health["sensitivity"] for health in site.watcher.get_payloads("health")} == {4}
    assert "gate: microphone stalled" in group.log and "garden: connected to" in group.log
    group.kill()
    for name in NAMES:  # by each one's last will
        wait_for_statuses(site, name, ["online", "offline"])


def test_unusable_configs_do_not_stop_other_cameras(site, cameras):
    garden_source = f'source = "{cameras["garden"].origin}/live"'
    write_config(site, "gate", "source = ")
    write_config(site, "hall", 'id = "hall"')
    write_config(site, "twin", f'id = "garden"\n{garden_source}')
    write_config(site, ".hidden", f'id = "hidden"\n{garden_source}')
    group = start_group(site)
    group.wait_for_log("twin: sensor garden is already running")
    assert "gate.toml: not valid TOML" in group.log
    assert "hall.toml: source must be a camera's URL" in group.log
    write_config(site, "gate", f'id = "gate"\nsource = "{cameras["gate"].origin}/live"')
    for name in NAMES:
        wait_for_statuses(site, name, ["online"])
    assert group.stop() == 0
    for name in NAMES:
        wait_for_statuses(site, name, ["online", "offline"])
    assert group.log.count("must be a camera") == 1 and "hidden" not in group.log


def test_takes_over_camera_only_after_its_own_process_stops(site, cameras):
    config_path = site.directory / "cameras/garden.toml"
    single = site.enter_context(start_shoutwatch("run", "--config", config_path))
    single.wait_for_log("listening on")
    group = start_group(site)
    group.wait_for_log("gate: listening on")
    assert "garden: sensor garden is already running" in group.log
    assert single.stop() == 0
    group.wait_for_log("garden: listening on")
    second_group = start_group(site)
    assert second_group.wait() == 1 and "could start" in second_group.log


@pytest.mark.parametrize("failing_thread", ["capture", "main", "delivery"])
def test_crash_restarts_only_that_camera(site, cameras, runners, caplog, failing_thread):
    def count_descriptors():
        gc.collect()
        return len(list(Path("/proc/self/fd").iterdir()))

    caplog.set_level("CRITICAL", "shoutwatch")  # a captured record would keep the sensor alive
    descriptor_count, thread_count = count_descriptors(), threading.active_count()
    sensor = runners["gate"]._sensor
    owner, method_name = {
        "capture": (sensor._live_detector, "feed"),
        "main": (sensor._reporter, "publish_new_bouts"),
        "delivery": (sensor._outbox, "get_oldest"),
    }[failing_thread]
    setattr(owner, method_name, None)
    site.broker.publish("shoutwatch/gate/set/unknown", "")  # wakes the delivery and main threads
    del sensor, owner
    wait_for_statuses(site, "gate", ["online", "offline", "online"])
    wait_until(lambda: not runners["gate"].problem)
    assert_alerts(site, cameras, "gate")
    wait_for_statuses(site, "garden", ["online"])
    wait_until(lambda: threading.active_count() <= thread_count, "the old threads' end")
    wait_until(lambda: count_descriptors() <= descriptor_count, "the old descriptors' release")


def test_hung_detector_is_replaced(site, cameras, runners):
    capture = runners["gate"]._sensor._capture
    entered, released = inject_hang(capture._sink, "feed")
    site.callback(released.set)
    wait_until(entered.is_set)
    assert_alerts(site, cameras, "garden")
    capture._reader.source.read_timeout_s = 0
    wait_until(lambda: not capture.is_responsive)
    expire_heartbeat(runners["gate"])
    wait_for_statuses(site, "gate", ["online", "offline", "online"])
    wait_until(lambda: not runners["gate"].problem)
    assert_alerts(site, cameras, "gate")
    wait_for_statuses(site, "garden", ["online"])


def test_hung_main_thread_goes_offline_and_loses_no_alert(site, cameras, runners):
    entered, released = inject_hang(runners["gate"]._sensor._reporter, "_start_alert")
    site.callback(released.set)
    cameras["gate"].play(make_scream_scene())
    wait_until(entered.is_set)
    expire_heartbeat(runners["gate"])
    wait_for_statuses(site, "gate", ["online", "offline"])
    assert_alerts(site, cameras, "garden")
    assert requires_process_restart(list(runners.values()), MIN_PROCESS_UPTIME_S)
    released.set()
    assert site.watcher.wait_for_payloads("gate/alert")[0]["late"]
    assert not requires_process_restart(list(runners.values()), MIN_PROCESS_UPTIME_S)


def test_watchdog_stops_when_every_camera_hangs(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setenv("WATCHDOG_USEC", "1")
    monkeypatch.setattr("shoutwatch.sensor.camera_group.CHECK_INTERVAL_S", 0.001)
    monkeypatch.setattr("shoutwatch.sensor.camera_group.START_TIMEOUT_S", 0)
    monkeypatch.setattr(CameraRunner, "_run_sensor", lambda _: released.wait())
    (tmp_path / "gate.toml").touch()
    group = CameraGroup(tmp_path, {})
    messages = []
    monkeypatch.setattr(group._notifier, "_send_message", messages.append)
    thread = threading.Thread(target=group.run, daemon=True)
    thread.start()
    wait_until(lambda: group._runners[0]._missed_check_count > 2 * MAX_MISSED_CHECKS)
    group.stop()
    released.set()
    thread.join()
    assert messages.count("WATCHDOG=1") == MAX_MISSED_CHECKS - 1
    assert "STATUS=listening to 0 of 1 cameras. gate: no response for 30 s" in messages


@pytest.mark.parametrize(
    ("is_hung", "hang_count", "uptime_s", "expected"),
    [
        (False, MAX_HANGS - 1, MIN_PROCESS_UPTIME_S, False),
        (False, MAX_HANGS, MIN_PROCESS_UPTIME_S, True),
        (True, 1, MIN_PROCESS_UPTIME_S, True),
        (True, MAX_HANGS, MIN_PROCESS_UPTIME_S - 1, False),
    ],
)
def test_one_camera_rarely_restarts_process(is_hung, hang_count, uptime_s, expected):
    healthy = SimpleNamespace(is_hung=False, hang_count=0)
    faulty = SimpleNamespace(is_hung=is_hung, hang_count=hang_count)
    assert requires_process_restart([healthy, faulty], uptime_s) == expected


def test_failed_start_releases_model_version_file(site):
    (site.directory / "cameras").mkdir()
    text = 'id = "gate"\nsource = "rtsp://127.0.0.1:1/live"\ncamera.password_file = "missing"'
    write_config(site, "gate", text)
    with pytest.raises(UsageError, match="could start"):
        CameraGroup(site.directory / "cameras", {}).run()
    assert read_running_version(site.state_directory) is None


@pytest.mark.parametrize(
    ("arguments", "password", "expected_message"),
    [
        (["missing"], "", "No such file"),
        (["."], "", "no config found"),
        ([".", "--id", "yard"], "", "--id is for one sensor"),
        (["."], "hunter2", "would send SHOUTWATCH_CAMERA_PASSWORD to every camera"),
    ],
)
def test_rejects_wrong_usage(tmp_path, monkeypatch, capsys, arguments, password, expected_message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHOUTWATCH_CAMERA_PASSWORD", password)
    assert main(["run", "--cameras", *arguments]) == 2
    assert expected_message in capsys.readouterr().err
