import contextlib
import json
import time
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.process import start_shoutwatch
from rigs.waiting import wait_until
from shoutwatch.config import load_config
from shoutwatch.reporting.connection import Connection
from shoutwatch.reporting.login import read_login
from shoutwatch.reporting.messages import parse_message
from shoutwatch.reporting.payloads import OFFLINE_EXPIRY_S, encode_payload
from shoutwatch.subscriber.deduplication import Deduplicator
from shoutwatch.subscriber.fleet import Fleet
from shoutwatch.subscriber.output import format_table_row

ALERT_TOPIC = "shoutwatch/hall/alert"


def make_alert(alert_id, **overrides):
    defaults = {
        "schema": 1,
        "sensor": "hall",
        "event_type": "scream",
        "time": "2030-01-02T03:04:05Z",
    }
    return defaults | {"id": alert_id, "score": 5.25} | overrides


def open_connection(site):
    return Connection(read_login(load_config(None, {"mqtt.broker": site.broker.url})))


def start_subscriber(site, *flags):
    arguments = "--broker", site.broker.url, "--state", site.directory / "desk", *flags
    subscriber = site.enter_context(start_shoutwatch("alerts", *arguments))
    subscriber.wait_for_log("following")
    return subscriber


def wait_for_alert_id(subscriber, last_id):
    def get_alert_ids():
        return [line["id"] for line in subscriber.json_lines if "id" in line]

    wait_until(
        lambda: last_id in get_alert_ids(),
        lambda: f"{last_id} in {subscriber.stdout}{subscriber.log}",
    )
    return get_alert_ids()


def test_resumes_session_without_duplicates(site):
    first = start_subscriber(site, "--json")
    for alert_id in "aab":
        site.broker.publish(ALERT_TOPIC, make_alert(alert_id))
    assert wait_for_alert_id(first, "b") == ["a", "b"]
    assert first.stop() == 0
    site.broker.publish(ALERT_TOPIC, make_alert("c"))
    site.broker.stop()
    site.broker.start()
    for alert_id in "ad":
        site.broker.publish(ALERT_TOPIC, make_alert(alert_id, late=True))
    assert wait_for_alert_id(start_subscriber(site, "--json"), "d") == ["c", "d"]


def test_two_subscribers_receive_after_broker_restart(site):
    subscribers = start_subscriber(site, "--json"), start_subscriber(site, "--json")
    site.broker.stop()
    site.broker.start()
    site.broker.publish(ALERT_TOPIC, make_alert("a"))
    assert [wait_for_alert_id(subscriber, "a") for subscriber in subscribers] == [["a"], ["a"]]


def test_skips_invalid_payloads_and_passes_text_verbatim(site):
    stdin_path, marker_path = site.directory / "stdin", site.directory / "marker"
    subscriber = start_subscriber(site, "--exec", f"tee -a {stdin_path}")
    invalid_payloads = [b"", b"\xff", b"[]", b"[" * 30_000, b" " * 40_000, b'{"id": "a"}']
    invalid_payloads += [
        make_alert("a", **change) for change in ({"schema": 2}, {"sensor": "yard"}, {"id": ["a"]})
    ]
    invalid_payloads += [
        make_alert("a", score=float("nan")),
        make_alert("a", time="2030-13-01T00:00:00Z"),
        make_alert("\ud800"),
    ]
    for payload in invalid_payloads:
        site.broker.publish(ALERT_TOPIC, payload)
    valid_alert = make_alert("b", location=f"$(touch {marker_path}); `touch {marker_path}`")
    site.broker.publish(ALERT_TOPIC, valid_alert)
    subscriber.wait_for_log(json.dumps(valid_alert["location"]))
    assert subscriber.stop() == 0
    assert json.loads(stdin_path.read_text()) == valid_alert and not marker_path.exists()
    assert subscriber.log.count("skipped a message") == len(invalid_payloads)
    assert (
        "\x1b" not in subscriber.stdout + subscriber.log
        and len(subscriber.stdout.splitlines()) == 2
    )


def wait_for_notices(subscriber, condition):
    def find_notices():
        return [line for line in subscriber.json_lines if line.get("notice") == condition]

    return wait_until(
        find_notices, lambda: f"{condition} in {subscriber.stdout[-999:]}{subscriber.log}"
    )


def test_config_sets_sensors_and_time_zone(site):
    config = 'time_zone = "Asia/Tokyo"\nsensors = {attic = "Top floor"}'
    subscriber = site.start_command("alerts", config=config)
    subscriber.wait_for_log("following")
    site.broker.publish(
        ALERT_TOPIC, make_alert("a", location="\x1b[2J\x9b\u202e", over_talk_db=24.2)
    )
    wait_until(lambda: "never seen" in subscriber.stdout and "SCREAM" in subscriber.stdout)
    assert "2030-01-02 12:04:05 JST" in subscriber.stdout and "Top floor" in subscriber.stdout
    assert (
        "+24 dB over talk" in subscriber.stdout
        and subscriber.stdout.replace("\n", "").isprintable()
    )


def test_reports_dropped_alerts_and_recovers_newest(site):
    def publish_alerts(*numbers):
        for number in numbers:
            payload = encode_payload(
                make_alert(str(number), series="2020-01-01T00:00:00.000Z", number=number)
            )
            sender.publish(ALERT_TOPIC, payload)
            sender.publish("shoutwatch/hall/last_alert", payload, retain=True)

    site.start_broker(extra_config="max_queued_messages 30")
    sender = open_connection(site)
    site.callback(sender.close)
    first = start_subscriber(site, "--json")
    publish_alerts(7, 8, 11)
    wait_for_alert_id(first, "11")
    assert [(gap["first"], gap["last"]) for gap in wait_for_notices(first, "missing")] == [(9, 10)]
    first.stop()
    publish_alerts(*range(12, 101))
    second = start_subscriber(site, "--json")
    received_ids, (gap,) = wait_for_alert_id(second, "100"), wait_for_notices(second, "missing")
    assert gap["count"] > 30
    assert [*map(int, received_ids[:-1]), *range(gap["first"], gap["last"] + 1)] == list(
        range(12, 100)
    )


def test_only_new_series_is_expected_from_number_one(tmp_path):
    (tmp_path / "seen").write_text("shoutwatch seen 1\nhall alert a\n")
    assert "hall alert a" in (deduplicator := Deduplicator(tmp_path / "seen"))
    assert (
        deduplicator.find_missing_numbers(
            make_alert("b", series="2020-01-01T00:00:00.000Z", number=9)
        )
        is None
    )
    assert deduplicator.find_missing_numbers(
        make_alert("b", series="2999-01-01T00:00:00.000Z", number=3)
    ) == range(1, 3)


def test_wrong_password_exits_with_error(site):
    site.start_broker(users={"alerts": "right"})
    subscriber = site.start_command(
        "alerts", "--username", "alerts", env={"SHOUTWATCH_MQTT_PASSWORD": "x"}
    )
    assert subscriber.wait() == 1 and "password" in subscriber.log


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3
)
FIELDS = st.sampled_from(
    [*make_alert("a"), "location", "late", "speaker", "duration_s", "microphone"]
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["alert", "ended", "health"]), st.dictionaries(FIELDS, VALUES, max_size=2))
def test_valid_payloads_format_as_printable_rows(kind, changes):
    data = json.dumps(make_alert("a", duration_s=1, microphone="flat") | changes).encode()
    try:
        sensor, _, payload = parse_message(f"shoutwatch/hall/{kind}", data)
    except ValueError:
        return
    rows = [
        format_table_row("notice", notice)
        for notice in Fleet().process_message(sensor, kind, payload, 0)
    ]
    rows += [] if kind == "health" else [format_table_row(kind, {"location": None} | payload)]
    assert all(row.isprintable() for row in rows)


@pytest.mark.parametrize("restart", [False, True])
def test_deduplicator_evicts_oldest_keys(tmp_path, restart):
    deduplicator = Deduplicator(tmp_path / "seen", max_keys=10)
    for key in map(str, range(100)):
        deduplicator.add(key)
    deduplicator = Deduplicator(tmp_path / "seen", max_keys=10) if restart else deduplicator
    assert all(str(key) in deduplicator for key in range(90, 100)) and "80" not in deduplicator


def test_retained_offline_status_is_dated_by_its_expiry(site):
    site.broker.publish("shoutwatch/hall/status", "offline", retain=True)
    with contextlib.closing(open_connection(site)) as sender:
        # The remaining expiry of a last will that the broker has held for an hour.
        sender.publish("shoutwatch/yard/status", b"offline", True, OFFLINE_EXPIRY_S - 3600)
    start_s = time.time()
    subscriber = start_subscriber(site, "--json")
    wait_until(lambda: len(wait_for_notices(subscriber, "offline")) == 2)
    notices = {notice["sensor"]: notice for notice in wait_for_notices(subscriber, "offline")}
    offline_s = datetime.fromisoformat(notices["yard"]["time"]).timestamp()
    assert offline_s == pytest.approx(start_s - 3600, abs=60)
    assert not notices["yard"]["earlier"]
    assert format_table_row("notice", notices["hall"]).startswith("earlier")


def test_table_shows_sensor_state_changes(site):
    subscriber = start_subscriber(site, "--ended", "--expect", "yard,attic")

    def wait_for_row(*words):
        def has_row():
            return any(all(word in row for word in words) for row in subscriber.stdout.splitlines())

        wait_until(has_row, lambda: f"{words} in\n{subscriber.stdout}")

    sensor = site.start_sensor_and_wait(config='location = "Back yard"')
    site.broker.publish("shoutwatch/yard/set/test", "")
    wait_for_row("yard", "Back yard", "TEST", "score")
    wait_for_row("Back yard", "ended")
    site.microphone.set_fault("unplugged")
    wait_for_row("Back yard", "deaf", "absent")
    sensor.kill()
    wait_for_row("Back yard", "offline")
    wait_for_row("attic", "never seen")
