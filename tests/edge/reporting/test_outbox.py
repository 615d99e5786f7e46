import os
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoutwatch.errors import ShoutwatchError
from shoutwatch.reporting.outbox import Outbox
from shoutwatch.reporting.store import RESERVE_BYTES


def add_event(outbox, alert_id, ended=True):
    outbox.add_alert({"id": alert_id}, {"id": alert_id, "interrupted": True})
    if ended:
        outbox.add_ended({"id": alert_id})


def drain_outbox(outbox, kinds=("alert", "ended")):
    sent = []
    while queued := outbox.get_oldest(kinds):
        kind, payload = queued
        sent.append(f"{kind} {payload['id']}{'!' * payload.get('interrupted', False)}")
        outbox.remove(kind, payload["id"])
    return sent


def test_open_event_ends_once_on_restart(tmp_path):
    outbox = Outbox(tmp_path / "o", 9)
    add_event(outbox, "a", ended=False)
    assert drain_outbox(outbox) == ["alert a"]
    assert drain_outbox(Outbox(tmp_path / "o", 9)) == ["ended a!"]
    assert drain_outbox(Outbox(tmp_path / "o", 9)) == []


def test_drops_and_counts_oldest_alerts(tmp_path):
    outbox = Outbox(tmp_path / "o", 2)
    for name in "abcd":
        add_event(outbox, name)
    reopened = Outbox(tmp_path / "o", 2)
    assert (reopened.queued_count, reopened.metadata["dropped"]) == (2, 2)
    assert drain_outbox(reopened) == ["alert c", "ended c", "alert d", "ended d"]


def test_ended_backlog_is_bounded(tmp_path):
    outbox = Outbox(tmp_path / "o", 2)
    for name in map(str, range(15)):
        add_event(outbox, name)
        assert drain_outbox(outbox, ["alert"]) == [f"alert {name}"]
    assert len(drain_outbox(outbox)) <= 10 and "dropped" not in outbox.metadata


def test_disk_recovery_preserves_order(tmp_path, monkeypatch):
    def raise_io_error(_):
        raise OSError("input/output error")

    add_event(Outbox(tmp_path / "o", 9), "old")
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.read_bytes", raise_io_error)
        outbox = Outbox(tmp_path / "o", 9)
        add_event(outbox, "new")
        assert "input/output" in outbox.error
    outbox.flush()
    assert not outbox.error
    assert drain_outbox(Outbox(tmp_path / "o", 9), ["alert"]) == ["alert old", "alert new"]


def test_recreates_deleted_files(tmp_path):
    outbox = Outbox(tmp_path / "o", 9)
    add_event(outbox, "a")
    for path in tmp_path.iterdir():
        path.unlink()
    add_event(outbox, "b")
    assert drain_outbox(Outbox(tmp_path / "o", 9), ["alert"]) == ["alert a", "alert b"]


def test_numbering_continues_across_restart(tmp_path):
    add_event(Outbox(tmp_path / "o", 9), "a")
    first = (outbox := Outbox(tmp_path / "o", 9)).get_oldest(["alert"])[1]
    drain_outbox(outbox)
    add_event(outbox := Outbox(tmp_path / "o", 9), "b")
    second = outbox.get_oldest(["alert"])[1]
    assert (first["number"], second["number"], second["series"]) == (1, 2, first["series"])


@pytest.mark.parametrize("write_count", range(12))
def test_kill_between_writes_leaves_no_gap(tmp_path, monkeypatch, write_count):
    outbox = Outbox(tmp_path / "o", 9)
    remaining_writes = iter(range(write_count))
    pwrite = os.pwrite

    def write_or_exit(*arguments):
        if next(remaining_writes, None) is None:
            raise SystemExit
        return pwrite(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "pwrite", write_or_exit)
        for name in "abc":
            add_event(outbox, name)
    add_event(outbox := Outbox(tmp_path / "o", 9), "next")
    numbers = []
    while queued := outbox.get_oldest(["alert"]):
        numbers.append(queued[1]["number"])
        outbox.remove("alert", queued[1]["id"])
    assert numbers == list(range(1, len(numbers) + 1)) and "dropped" not in outbox.metadata
    assert len(drain_outbox(outbox)) == len(numbers)


def test_compacts_file_and_erases_sent_rows(tmp_path):
    outbox = Outbox(tmp_path / "o", 3)
    alert_ids = [f"{number}{'x' * 3000}" for number in range(40)]
    for name in alert_ids:
        add_event(outbox, name)
        assert (tmp_path / "o").stat().st_size < 3 * RESERVE_BYTES
    assert drain_outbox(Outbox(tmp_path / "o", 3), ["alert"]) == [
        f"alert {n}" for n in alert_ids[-3:]
    ]
    drain_outbox(outbox)
    assert not any((tmp_path / "o").read_bytes())


def test_rejects_newer_format(tmp_path):
    body = b'{"format": 3}'
    (tmp_path / "o.notes").write_bytes(b"\x1e%08x%s\n" % (zlib.crc32(body), body))
    with pytest.raises(ShoutwatchError, match="upgrade"):
        Outbox(tmp_path / "o", 9)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["event", "event", "send", "crash"]), max_size=12))
def test_delivers_each_event_once_in_order(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("outbox") / "o"
    outbox, sent, alert_ids, open_id = Outbox(path, 99), [], [], None
    for step in steps:
        if step == "send":
            sent += drain_outbox(outbox)
        elif step == "crash":
            outbox, open_id = Outbox(path, 99), None
        elif open_id:
            outbox.add_ended({"id": open_id})
            open_id = None
        else:
            alert_ids.append(open_id := str(len(alert_ids)))
            add_event(outbox, open_id, ended=False)
    sent += drain_outbox(Outbox(path, 99))
    expected = [f"{kind} {name}" for name in alert_ids for kind in ("alert", "ended")]
    assert [line.rstrip("!") for line in sent] == expected
