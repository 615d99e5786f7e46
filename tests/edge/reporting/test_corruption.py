"""Corruption of an outbox of either format loses only the alerts that it touches."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.waiting import wait_until
from shoutwatch.config import load_config
from shoutwatch.reporting.clock import Clock
from shoutwatch.reporting.controls import Controls
from shoutwatch.reporting.outbox import Outbox
from shoutwatch.reporting.payloads import PayloadBuilder

# Written by the release that had that format: 12 alerts, the last still open, and 2 dropped.
FORMAT_1_PATH = Path(__file__).with_name("outbox-format-1.sqlite")
ALERT_COUNT, DROPPED_COUNT = 12, 2
PROPERTY_SETTINGS = settings(max_examples=60, derandomize=True, deadline=None, database=None)
BIT_FLIPS = st.lists(st.tuples(st.integers(0, 2**20), st.integers(0, 7)), max_size=4)


@pytest.fixture(scope="module")
def stored_payloads():
    """Return the payloads in FORMAT_1_PATH, as SQLite reads them."""
    with contextlib.closing(
        sqlite3.connect(f"file:{FORMAT_1_PATH}?immutable=1", uri=True)
    ) as database:
        rows = database.execute("SELECT payload FROM messages ORDER BY rowid").fetchall()
    return [json.loads(payload) | {"late": True} for (payload,) in rows]


@pytest.fixture(scope="module")
def migrated_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("migrated")
    shutil.copy(FORMAT_1_PATH, directory / "o.sqlite")
    Outbox(directory / "o.queue", 99)
    return {path.name: path.read_bytes().rstrip(b"\0") + bytes(99) for path in directory.iterdir()}


def corrupt_bytes(data, bit_flips, truncation):
    corrupted = bytearray(data)
    for offset, bit in bit_flips:
        corrupted[offset * 7919 % len(data)] ^= 1 << bit
    return bytes(corrupted if truncation is None else corrupted[: truncation * 7919 % len(data)])


def drain_outbox(directory):
    """Open and empty the outbox as a sensor does. Returns the outbox and the alerts sent."""
    outbox = Outbox(directory / "o.queue", 99)
    sensor_settings = load_config(None, {"control.arming": True})
    Controls(sensor_settings, outbox, Clock())
    PayloadBuilder(sensor_settings, Clock(), outbox.metadata.get("episode"))
    sent = []
    while queued := outbox.get_oldest(["alert", "ended"]):
        sent.append(queued)
        outbox.remove(queued[0], queued[1]["id"])
        assert len(sent) <= 4 * ALERT_COUNT
    outbox.flush()
    assert not outbox.error
    return outbox, [payload for kind, payload in sent if kind == "alert"]


@PROPERTY_SETTINGS
@given(
    st.sampled_from(["o.queue", "o.queue", "o.notes"]), BIT_FLIPS, st.none() | st.integers(0, 2**20)
)
def test_sends_intact_alerts_and_counts_corrupt_ones(
    tmp_path_factory, stored_payloads, migrated_files, name, bit_flips, truncation
):
    directory = tmp_path_factory.mktemp("damaged")
    files = migrated_files | {name: corrupt_bytes(migrated_files[name], bit_flips, truncation)}
    for file_name, data in files.items():
        (directory / file_name).write_bytes(data)
    rows = [row + b"\n" for row in migrated_files["o.queue"].split(b"\n") if b'["alert"' in row]
    alerts = [payload for payload in stored_payloads if "score" in payload]
    intact = [alert for alert, row in zip(alerts, rows, strict=True) if row in files["o.queue"]]
    outbox, sent = drain_outbox(directory)
    assert sent == intact
    if name == "o.queue":
        assert outbox.metadata["dropped"] == DROPPED_COUNT + ALERT_COUNT - len(sent)
    elif truncation is None and len(bit_flips) == 1:
        assert outbox.metadata["dropped"] == DROPPED_COUNT
    outbox.add_alert({"id": "next"}, {"id": "next"})
    reopened, sent = drain_outbox(directory)
    assert [alert["id"] for alert in sent] == ["next"]
    assert reopened.metadata.get("dropped") == outbox.metadata.get("dropped")


@PROPERTY_SETTINGS
@given(BIT_FLIPS, st.none() | st.integers(0, 2**20))
def test_recovers_alerts_from_corrupt_format_1(
    tmp_path_factory, stored_payloads, bit_flips, truncation
):
    directory = tmp_path_factory.mktemp("old")
    data = corrupt_bytes(FORMAT_1_PATH.read_bytes(), bit_flips, truncation)
    (directory / "o.sqlite").write_bytes(data)
    outbox, sent = drain_outbox(directory)
    for alert in stored_payloads:
        text = json.dumps(alert | {"late": False}, separators=(",", ":")).encode()
        assert alert in sent or "score" not in alert or text not in data
    assert len(sent) >= ALERT_COUNT or outbox.metadata["dropped"] > 0


def test_sensor_delivers_format_1_outbox(site, stored_payloads):
    (site.state_directory / "outbox").mkdir(parents=True)
    shutil.copy(FORMAT_1_PATH, site.state_directory / "outbox/yard.sqlite")
    site.start_sensor(config="control.sensitivity = true")
    wait_until(lambda: len(site.watcher.get_payloads("ended")) == ALERT_COUNT)
    events = [
        p for topic, _, p in site.watcher.get_messages() if topic.endswith(("/alert", "/ended"))
    ]
    assert events == stored_payloads
    site.watcher.wait_for_health(queued=0, dropped=DROPPED_COUNT, sensitivity=5, storage_error=None)


def test_health_counts_corrupt_alert(site, migrated_files):
    (site.state_directory / "outbox").mkdir(parents=True)
    for name, data in migrated_files.items():
        path = site.state_directory / "outbox" / name.replace("o.", "yard.")
        path.write_bytes(data.replace(b'"score":7.0', b'"score":6.0'))
    site.start_sensor_and_wait()
    site.watcher.wait_for_health(queued=0, dropped=DROPPED_COUNT + 1, microphone="ok")
    assert len(site.watcher.wait_for_payloads("alert", ALERT_COUNT - 1)) == ALERT_COUNT - 1
