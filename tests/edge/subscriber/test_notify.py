"""`alerts --notify` through Apprise to a loopback receiver, and the commands that respond."""

import os
import time
from pathlib import Path

import apprise
import pytest

from rigs.notification_receiver import SECRET_TOKEN, NotificationReceiver
from rigs.process import start_shoutwatch
from rigs.waiting import wait_until
from shoutwatch.cli import main
from shoutwatch.errors import UsageError
from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch.subscriber.notification_text import Notification
from shoutwatch.subscriber.notifier import Notifier, read_url_file


@pytest.fixture
def receiver():
    with NotificationReceiver() as running_receiver:
        yield running_receiver


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Run `shoutwatch` in this process. Return its exit status and all of its output."""
    monkeypatch.setenv("SHOUTWATCH_CONFIG", os.devnull)

    def run_main(*arguments):
        exit_status = main([str(argument) for argument in arguments])
        return exit_status, "".join(capsys.readouterr())

    return run_main


def start_pager(site, *flags):
    arguments = "--broker", site.broker.url, "--state", site.state_directory, *flags
    pager = site.enter_context(start_shoutwatch("alerts", *arguments))
    pager.wait_for_log("following")
    return pager


def publish_event(site, sensor, leaf="alert", **fields):
    event = {"sensor": sensor, "id": "a", "episode": "e", "event_type": "scream", "score": 5}
    event |= {"time": format_rfc3339(time.time())} | fields
    site.broker.publish(f"shoutwatch/{sensor}/{leaf}", event, retain=leaf == "last_alert")


def test_failing_url_loses_nothing_and_leaks_nothing(site, receiver):
    receiver.failing_topics.add("second")
    flags = "--notify", receiver.make_url("first"), f"--notify={receiver.make_url('second')}"
    pager = start_pager(site, *flags)
    command_line = Path(f"/proc/{pager.popen.pid}/cmdline").read_text()
    publish_event(site, "hall")
    pager.wait_for_log("(--notify URL 2) failed (HTTP status 503)", 2)
    receiver.wait_for_titles("first")
    assert pager.stop() == 0
    stored_text = "".join(path.read_text() for path in site.state_directory.glob("alerts/*"))
    assert "scream" in stored_text and "--notify" in command_line
    assert SECRET_TOKEN not in stored_text + command_line + pager.log + pager.stdout
    receiver.failing_topics.clear()
    start_pager(site, *flags)
    assert receiver.wait_for_titles("second") == ["Scream in hall"]
    assert [entry["priority"] for entry in receiver.notifications] == ["high", "high"]


def test_pages_names_problems_and_only_requested_sounds(site, receiver, tmp_path):
    (tmp_path / "urls").write_text(receiver.make_url("phone"))
    flags = "--notify-file", tmp_path / "urls", "--sounds", "baby_cry", "--grace", 0.01
    pager = start_pager(site, *flags)
    publish_event(site, "yard", "sound", event_type="dog_bark")
    publish_event(site, "yard", "suppressed", suppressed=True)
    publish_event(site, "nursery", "sound", event_type="baby_cry")
    receiver.wait_for_titles("phone")
    site.broker.publish("shoutwatch/yard/health", {"microphone": "absent"})
    receiver.wait_for_titles("phone", 2)
    publish_event(site, "hall")
    receiver.wait_for_titles("phone", 3)
    publish_event(site, "hall", "ended", duration_s=2, speaker="ana")
    receiver.wait_for_titles("phone", 4)
    assert [(entry["title"], entry["priority"]) for entry in receiver.notifications] == [
        ("Baby cry in nursery", None),
        ("Not listening: yard", "high"),
        ("Scream in hall", "high"),
        ("Probably Ana: scream in hall", None),
    ]
    assert "dog" not in pager.stdout and "ended" not in pager.stdout


def test_acknowledge_command_reaches_the_pager(site, receiver, run_command):
    url = receiver.make_url("neighbour")
    pager = start_pager(site, "--json", "--escalate", url, "--escalate-after", 0.01)
    publish_event(site, "attic", "last_alert", time="2020-01-01T00:00:00Z")
    for leaf in "alert", "last_alert":
        publish_event(site, "hall", leaf)
    receiver.wait_for_titles("neighbour")
    exit_status, output = run_command("acknowledge", "--broker", site.broker.url)
    assert exit_status == 0 and "hall" in output and "attic" not in output
    assert receiver.wait_for_titles("neighbour", 2) == [
        "Not acknowledged: scream in hall",
        "Acknowledged: scream in hall",
    ]
    wait_until(lambda: pager.json_lines[-1].get("notice") == "acknowledged")


def test_feedback_command_publishes_verdict(site, run_command):
    watcher = site.broker.watch("shoutwatch/+/set/feedback")
    publish_event(site, "hall", "last_alert")
    for arguments in ("false",), ("none", "--episode", "older"):
        assert run_command("feedback", "--broker", site.broker.url, "hall", *arguments)[0] == 0
    assert watcher.wait_for_payloads("hall/set/feedback", 2) == [
        {"schema": 1, "episode": "e", "verdict": "false"},
        {"schema": 1, "episode": "older", "verdict": "none"},
    ]


def test_acknowledge_command_names_the_cause_of_failure(site, run_command):
    site.start_broker(acl="topic read shoutwatch/#\n")
    for arguments, expected_status, expected_text in [
        (["hall", "--episode", "e"], 1, "must let this user write shoutwatch/+/acknowledge"),
        (["hall"], 1, "no alert of hall"),
        (["Back yard/#"], 2, "not a sensor id"),
        (["--episode", "e"], 2, "needs one sensor"),
    ]:
        exit_status, output = run_command("acknowledge", "--broker", site.broker.url, *arguments)
        assert exit_status == expected_status and expected_text in output


def test_send_test_reports_each_url(receiver, run_command, tmp_path):
    receiver.failing_topics.add("down")
    path = tmp_path / "urls"
    path.write_text(f"{receiver.make_url('up')}\n{receiver.make_url('down')}\n")
    exit_status, output = run_command("alerts", "--send-test", "--notify-file", path)
    assert exit_status == 1 and SECRET_TOKEN not in output
    assert "line 1): sent" in output and "line 2): failed (HTTP status 503)" in output


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--notify", f"nosuch://{SECRET_TOKEN}"], "--notify URL 1: not a valid Apprise URL"),
        (["--notify", f"pover://{SECRET_TOKEN}"], "not a valid Apprise URL"),
        (["--notify", f"json://127.0.0.1/a,json://127.0.0.1/{SECRET_TOKEN}"], "give one URL"),
        (["--notify-file", f"ntfy://{SECRET_TOKEN}"], "not a URL"),
        (["--notify-file", os.devnull], "holds no URL"),
        (["--escalate-after", "5"], "needs a URL"),
        (["--escalate", "json://127.0.0.1", "--on", "deaf"], "only to alerts"),
        (["--exec", "true", "--on", "baby_cry"], "use --sounds"),
        (["--sounds", "scream"], "not the label of a sound"),
    ],
)
def test_usage_errors_hide_urls(run_command, caplog, flags, expected_text):
    exit_status, output = run_command("alerts", *flags)
    assert exit_status == 2 and expected_text in output
    assert SECRET_TOKEN not in output + caplog.text


def test_url_file_allows_comments_and_windows_line_endings(tmp_path):
    path = tmp_path / "urls"
    path.write_bytes(b"\xef\xbb\xbf#Ana\r\n\r\n ntfy://a  # phone\r\nslack://a/b/c/#room\r\n")
    assert read_url_file("--notify-file", path) == {
        f"{path}, line 3": "ntfy://a",
        f"{path}, line 4": "slack://a/b/c/#room",
    }
    path.write_text("ntfy://a", "utf-16")
    with pytest.raises(UsageError, match="save it as UTF-8"):
        read_url_file("--notify-file", path)


def test_priority_in_the_url_takes_precedence(receiver):
    notifier = Notifier(receiver.make_url("phone") + "?priority=max", "--notify")
    assert notifier.send_notification(Notification("Title", "<b>Hall</b>", is_urgent=True)) is None
    (notification,) = receiver.notifications
    assert (notification["priority"], notification["message"]) == ("max", "<b>Hall</b>")


@pytest.mark.parametrize(
    "url",
    [
        *("gotify://127.0.0.1/token", "bark://127.0.0.1/key", "lametric://key@127.0.0.1"),
        *("pover://user@token", f"prowl://{'a' * 40}", f"join://{'a' * 32}/{'b' * 32}"),
        *("psafer://key", "opsgenie://key/@user", "pagertree://int_abcdefghij"),
        "smseagle://token@127.0.0.1/15555550100",
    ],
)
def test_apprise_accepts_priority_option(url):
    """The URLs are only parsed; nothing is sent."""
    notifier = Notifier(url, "--notify")
    urgent_service = apprise.Apprise.instantiate(notifier.urgent_url)
    assert urgent_service.url() != apprise.Apprise.instantiate(notifier.normal_url).url()
