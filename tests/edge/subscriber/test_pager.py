"""The durable page queue, and `alerts --exec` under failures of the command or the process."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from rigs.process import start_shoutwatch
from rigs.waiting import wait_until
from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch.reporting.payloads import encode_payload
from shoutwatch.reporting.store import QueueStore
from shoutwatch.subscriber import page_queue
from shoutwatch.subscriber.command import ExecCommand
from shoutwatch.subscriber.fleet import make_notice
from shoutwatch.subscriber.notifier import Notifier
from shoutwatch.subscriber.ownership import lock_session
from shoutwatch.subscriber.pager import Pager, PagingPolicy
from shoutwatch.subscriber.pager_store import PagerStore

# Hangs on a payload that contains "hang", and fails while the file "down" exists.
SCRIPT = """#!/bin/sh
cd "$(dirname "$0")" && read -r page && env > environment && echo "$page" >> tried
case $page in *hang*) [ -e recovered ] || { sleep 600 & echo $! >> children; wait; };; esac
[ ! -e down ] && echo "paging" && echo "$page" >> paged
"""


class PageRecorder:
    def __init__(self, directory):
        self.directory, self.script = directory, directory / "page.sh"
        self.script.write_text(SCRIPT)
        self.script.chmod(0o755)

    def make_pager(self, *reasons, grace_s=0.0, timeout_s=60):
        command = ExecCommand(str(self.script), timeout_s)
        policy = PagingPolicy(command, command_reasons=reasons, grace_s=grace_s)
        return Pager(policy, self.directory / "queue")

    def read_lines(self, file_name):
        path = self.directory / file_name
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def wait_for_pages(self, count, file_name="paged"):
        wait_until(
            lambda: len(self.read_lines(file_name)) >= count,
            lambda: f"{count}: {self.read_lines(file_name)}",
        )
        return [
            page.get("id") or page["notice"] for page in map(json.loads, self.read_lines(file_name))
        ]


@pytest.fixture
def recorder(tmp_path):
    return PageRecorder(tmp_path)


def make_alert(alert_id, **overrides):
    defaults = {
        "sensor": "hall",
        "event_type": "scream",
        "score": 5,
        "time": format_rfc3339(time.time()),
    }
    return defaults | {"id": alert_id} | overrides


def make_notice_message(condition, sensor="hall"):
    return "notice", make_notice(condition, "unknown") | {"sensor": sensor}


def start_subscriber(site, recorder, *flags):
    arguments = (
        "--broker",
        site.broker.url,
        "--state",
        site.state_directory,
        "--exec",
        recorder.script,
        *flags,
    )
    secrets = {f"SHOUTWATCH_{name}_PASSWORD": "hunter2" for name in ("MQTT", "CAMERA")}
    subscriber = site.enter_context(start_shoutwatch("alerts", *arguments, env=secrets))
    subscriber.wait_for_log("following")
    return subscriber


def test_retries_across_restart_without_passwords(site, recorder):
    (recorder.directory / "down").touch()
    subscriber = start_subscriber(site, recorder)
    site.broker.publish("shoutwatch/hall/alert", make_alert("a"))
    subscriber.wait_for_log("failed (1)", 2)
    subscriber.kill()
    (recorder.directory / "down").unlink()
    start_subscriber(site, recorder)
    assert (
        recorder.wait_for_pages(1) == ["a"] and json.loads(recorder.read_lines("paged")[0])["late"]
    )
    assert "hunter2" not in "".join(recorder.read_lines("environment"))


def test_hung_commands_do_not_block_live_alerts(recorder):
    with recorder.make_pager("alert") as pager:
        for number in range(8):
            pager.submit("alert", make_alert(f"hang{number}", late=True))
        recorder.wait_for_pages(1, "tried")
        pager.submit("alert", make_alert("live"))
        assert recorder.wait_for_pages(1) == ["live"]
    (recorder.directory / "recovered").touch()
    with recorder.make_pager("alert"):
        assert sorted(recorder.wait_for_pages(9)[1:]) == [f"hang{number}" for number in range(8)]


def test_timeout_kills_child_processes(recorder):
    def is_running(pid):
        try:
            with open(f"/proc/{pid}/cmdline") as file:  # noqa: PTH123
                return bool(file.read())
        except OSError:
            return False

    with recorder.make_pager("alert", timeout_s=0.5) as pager:
        pager.submit("alert", make_alert("hang"))
        child_pid = wait_until(lambda: recorder.read_lines("children"))[0]
        wait_until(lambda: not is_running(child_pid))
        recorder.wait_for_pages(2, "tried")


def test_deduplicates_pages_across_restart(recorder):
    with recorder.make_pager("episode", "offline") as pager:
        for name, episode, kind in ("a", "1", "shout"), ("t", "t", "test"), ("b", "1", "shout"):
            pager.submit("alert", make_alert(name, episode=episode, event_type=kind))
        pager.submit(*make_notice_message("offline"))
        recorder.wait_for_pages(3)
    with recorder.make_pager("episode", "offline") as pager:
        pager.submit("alert", make_alert("c", episode="1"))
        for condition in "offline", "silent", "ok", "deaf":
            pager.submit(*make_notice_message(condition))
        pager.submit("alert", make_alert("d", episode="2"))
        assert sorted(recorder.wait_for_pages(5)) == ["a", "d", "offline", "ok", "t"]


def test_pages_on_broker_loss_and_recovery(site, recorder):
    start_subscriber(site, recorder, "--on", "all", "--grace", 0.1)
    site.broker.stop()
    recorder.wait_for_pages(1)
    site.broker.start()
    assert recorder.wait_for_pages(2) == ["broker_lost", "broker_ok"]


def test_corrected_command_takes_over_pages_and_backlog(site, recorder):
    subscriber = start_subscriber(site, recorder, "--exec", "false")
    site.broker.publish("shoutwatch/hall/alert", make_alert("waiting"))
    subscriber.wait_for_log("failed (1)")
    subscriber.stop()
    site.broker.publish("shoutwatch/hall/alert", make_alert("backlog"))
    assert "taking over" in start_subscriber(site, recorder).log
    assert sorted(recorder.wait_for_pages(2)) == ["backlog", "waiting"]


def test_running_or_foreign_session_is_not_taken_over(tmp_path):
    first_path = lock_session(tmp_path, "first command", "broker")
    second_path = lock_session(tmp_path, "second command", "broker")
    assert first_path and second_path and first_path != second_path
    assert lock_session(tmp_path, "first command", "broker") is None
    for path in first_path, second_path:
        path.with_suffix(".lock").unlink()  # equivalent to the exit of its process
    assert lock_session(tmp_path, "third command", "other broker") not in (first_path, second_path)
    assert lock_session(tmp_path, "first command", "broker") == first_path
    assert lock_session(tmp_path, "fourth command", "broker") == second_path
    assert lock_session(tmp_path, "second command", "broker") not in (None, first_path, second_path)


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-", "2>&1", "2>&1 | true", ">&- 2>&-"])
def test_pages_although_output_is_unwritable(site, recorder, redirection):
    read_fd, write_fd = os.pipe()
    site.callback(os.close, read_fd)
    os.write(write_fd, bytes(fcntl.fcntl(write_fd, fcntl.F_GETPIPE_SZ)))  # full, and never read
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "shoutwatch"]
    command += ["alerts", "--config", os.devnull, "--broker", site.broker.url, "--on", "all"]
    command += ["--state", site.state_directory, "--exec", recorder.script, "--grace", "0.01"]
    site.broker.publish("shoutwatch/hall/status", "offline", retain=True)
    process = subprocess.Popen(command, stdout=write_fd, start_new_session=True)
    site.callback(process.wait)
    site.callback(os.killpg, process.pid, signal.SIGKILL)
    os.close(write_fd)
    recorder.wait_for_pages(1)
    site.broker.publish("shoutwatch/hall/alert", make_alert("a"))
    assert recorder.wait_for_pages(2) == ["offline", "a"]


def test_reads_queue_of_format_1(recorder):
    rows = {("page", "hall a"): encode_payload(make_alert("a"))}
    metadata = {"episodes": {"hall": "1"}, "paged": {"hall": "offline"}}
    QueueStore(recorder.directory / "queue", "page").save(rows, metadata)
    with recorder.make_pager("episode", "offline") as pager:
        pager.submit("alert", make_alert("b", episode="1"))
        pager.submit(*make_notice_message("ok"))
        assert sorted(recorder.wait_for_pages(2)) == ["a", "ok"]


def test_acknowledged_episode_is_paged_again(recorder):
    with recorder.make_pager("episode") as pager:
        pager.submit("alert", make_alert("a", episode="1"))
        pager.submit("acknowledge", {"sensor": "hall", "episode": "1"})
        pager.submit("alert", make_alert("b", episode="1"))
        assert sorted(recorder.wait_for_pages(2)) == ["a", "b"]


def test_sounds_never_evict_an_alert(recorder, monkeypatch):
    monkeypatch.setattr(page_queue, "MAX_PAGES", 2)
    pager = recorder.make_pager("alert")
    pager.submit("alert", make_alert("a"))
    for sound_id in "xyz":
        pager.submit("sound", make_alert(sound_id, event_type="dog_bark"))
    with pager:
        assert sorted(recorder.wait_for_pages(2)) == ["a", "z"]


class FakeNotifier:
    name = "fake"
    live_wait_s = Notifier.live_wait_s

    def __init__(self, is_failing=False):
        self.is_failing = is_failing
        self.attempt_count = 0
        self.stages = []
        self.room_counts = []

    def send_page(self, payload, cancelled):
        self.attempt_count += 1
        if self.is_failing:
            raise ConnectionError
        if incident := json.loads(payload).get("incident"):
            self.room_counts.append(len(incident["alerts"]))
            self.stages.append(incident["stage"])


class FakeClock:
    now_s = 1e9

    def __call__(self):
        return self.now_s

    def advance_until(self, condition):
        """Advance by 20 s at each check of `condition`."""

        def advance_and_check():
            self.now_s += 20
            return condition()

        wait_until(advance_and_check)


def test_escalates_once_across_restarts(tmp_path):
    phone = FakeNotifier()
    neighbour = FakeNotifier()
    clock = FakeClock()
    policy = PagingPolicy(notifiers=[phone], escalation_notifiers=[neighbour])
    Pager(policy, tmp_path / "queue", clock).submit("alert", make_alert("a"))  # then it is killed
    with Pager(policy, tmp_path / "queue", clock):
        wait_until(lambda: phone.stages)
    assert not neighbour.stages
    with Pager(policy, tmp_path / "queue", clock):
        clock.now_s += 121
        wait_until(lambda: neighbour.stages)
    with Pager(policy, tmp_path / "queue", clock) as pager:
        clock.now_s += 121
        pager.submit("acknowledge", {"sensor": "hall", "episode": "a"})
        wait_until(lambda: len(neighbour.stages) > 1)
    assert (phone.stages, neighbour.stages) == (["first"], ["escalation", "acknowledged"])


def test_acknowledgement_cancels_undelivered_escalation(tmp_path):
    neighbour = FakeNotifier(is_failing=True)
    clock = FakeClock()
    policy = PagingPolicy(escalation_notifiers=[neighbour])
    with Pager(policy, tmp_path / "queue", clock) as pager:
        pager.submit("alert", make_alert("a"))
        clock.advance_until(lambda: neighbour.attempt_count)
    assert PagerStore(tmp_path / "queue").load().pages
    pager = Pager(policy, tmp_path / "queue", clock)
    pager.submit("acknowledge", {"sensor": "hall", "episode": "a"})
    assert not PagerStore(tmp_path / "queue").load().pages


def test_waiting_page_reaches_every_url_after_the_list_changes(tmp_path):
    clock = FakeClock()
    removed = FakeNotifier()
    failing = FakeNotifier(is_failing=True)
    with Pager(PagingPolicy(notifiers=[removed, failing]), tmp_path / "queue", clock) as pager:
        pager.submit("alert", make_alert("a"))
        clock.advance_until(lambda: failing.attempt_count)
    failing.is_failing = False
    with Pager(PagingPolicy(notifiers=[failing]), tmp_path / "queue", clock):
        assert wait_until(lambda: failing.stages) == ["first"]


def test_first_notification_does_not_wait_for_a_running_attempt():
    class HangingNotifier(FakeNotifier):
        def send_page(self, payload, cancelled):
            self.attempt_count += 1
            cancelled.wait()

    phone = HangingNotifier()
    clock = FakeClock()
    with Pager(PagingPolicy(notifiers=[phone]), None, clock) as pager:
        pager.submit("sound", make_alert("bark", event_type="dog_bark"))
        wait_until(lambda: phone.attempt_count == 1)
        pager.submit("alert", make_alert("a"))
        clock.now_s += 0.9
        wait_until(lambda: phone.attempt_count == 2)


def test_slow_write_does_not_split_an_incident(monkeypatch):
    def save_slowly(*_):
        time.sleep(0.7)  # longer than the scheduler's tick
        clock.now_s += 1

    phone = FakeNotifier()
    clock = FakeClock()
    monkeypatch.setattr("shoutwatch.subscriber.pager.DRAIN_DELAY_S", 1.0)
    with Pager(PagingPolicy(notifiers=[phone]), None, clock) as pager:
        pager.submit("sound", make_alert("bark", event_type="dog_bark"))
        wait_until(lambda: phone.attempt_count)  # the scheduler is running
        with monkeypatch.context() as patch:
            patch.setattr(PagerStore, "save", save_slowly)
            pager.submit("alert", make_alert("a"))
        time.sleep(0.05)  # lets the scheduler take the lock first
        pager.submit("alert", make_alert("b", sensor="yard"))
        wait_until(lambda: phone.stages)
    assert phone.room_counts == [2]
