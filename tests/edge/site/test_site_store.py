import json
import os
from dataclasses import replace

import numpy as np
import pytest

from shoutwatch.cli import main
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.events import BlockFeatures, Ended, Event, Started
from shoutwatch.site import store as store_module
from shoutwatch.site.episodes import MAX_EPISODE_BLOCKS, read_episode
from shoutwatch.site.store import RETENTION_S, MarkRejected, SiteStore, get_site_directory

BUNDLE = load_bundle("default")


def make_output(seed, alert_s=10.0, block_count=8, output_type=Ended):
    rng = np.random.default_rng(seed)
    vectors = 2 * rng.normal(size=BUNDLE.feature_count) + rng.normal(
        0, 0.3, (block_count, BUNDLE.feature_count)
    )
    event = Event("scream", alert_s - 1, alert_s, alert_s + 1, 5, 5, -20)
    return output_type(event, BlockFeatures(vectors, np.ones(block_count)))


def is_suppressing(store, seed):
    vectors = make_output(seed).features.vectors
    return bool(store.model and store.model.compute_penalties(vectors, 3).min() > 1)


def open_marked_store(directory, **options):
    store = SiteStore(directory, BUNDLE, **options)
    store.add_event("baby", make_output(1))
    assert store.set_mark("baby", "false")
    return store


def test_mark_survives_restart_and_can_be_withdrawn(tmp_path):
    SiteStore(tmp_path, BUNDLE).add_event("baby", make_output(1))
    store = SiteStore(tmp_path, BUNDLE)
    assert (store.state, store.model) == ("none", None)
    store.set_mark("baby", "false")
    store = SiteStore(tmp_path, BUNDLE)
    assert (store.state, store.marks) == ("active", {"baby": "false"})
    assert is_suppressing(store, 1)
    store.set_mark("baby", "real")
    assert not is_suppressing(store, 1)
    store.set_mark("baby", "none")
    assert (store.state, store.model, store.marks) == ("none", None, {})


def test_repeated_and_invalid_marks_change_nothing(tmp_path):
    store = open_marked_store(tmp_path)
    (path,) = tmp_path.iterdir()
    model, inode = store.model, path.stat().st_ino
    assert not store.set_mark("baby", "false")
    for episode, verdict in (("../other", "false"), ("\ud800", "real"), ("baby", "maybe")):
        with pytest.raises(MarkRejected, match=r"unknown episode|verdict must"):
            store.set_mark(episode, verdict)
    assert not store.refresh()
    assert store.model is model
    assert [x.stat().st_ino for x in tmp_path.iterdir()] == [inode]


def test_mark_covers_open_event_but_not_later_ones(tmp_path):
    store = SiteStore(tmp_path, BUNDLE)
    store.add_event("episode", make_output(1, output_type=Started))
    store.set_mark("episode", "false")
    store.add_event("episode", make_output(2))
    store.add_event("episode", make_output(3, alert_s=40))
    assert [is_suppressing(store, seed) for seed in (1, 2, 3)] == [False, True, False]
    assert store.set_mark("episode", "false")
    assert is_suppressing(store, 3)


def test_files_are_private_and_opening_writes_nothing(tmp_path):
    directory = tmp_path / "site"
    assert SiteStore(directory, BUNDLE).state == "none"
    assert not directory.exists()
    open_marked_store(directory)
    assert [x.stat().st_mode & 0o777 for x in (directory, *directory.iterdir())] == [0o700, 0o600]


def test_only_unmarked_episodes_expire(tmp_path):
    times = [1e9]
    store = open_marked_store(tmp_path, clock=lambda: times[-1])
    store.add_event("unmarked", make_output(2))
    times.append(1e9 + RETENTION_S - 1)
    store.refresh()
    assert len(list(tmp_path.iterdir())) == 2
    times.append(1e9 + RETENTION_S + 1)
    store.refresh()
    assert [read_episode(path).episode for path in tmp_path.iterdir()] == ["baby"]


def test_size_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "MAX_UNMARKED_EPISODES", 3)
    monkeypatch.setattr(store_module, "MAX_MARKED_EPISODES", 2)
    store = SiteStore(tmp_path, BUNDLE)
    for index in range(9):
        for alert_s in (10, 40):
            store.add_event(str(index), make_output(index, alert_s, block_count=80))
        if index < 4:
            store.set_mark(str(index), "false")
    episodes = [read_episode(path) for path in tmp_path.iterdir()]
    assert sorted(stored.episode for stored in episodes) == list("23678")
    assert {len(stored.features) for stored in episodes} == {MAX_EPISODE_BLOCKS}
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < 20_000


def test_marks_are_inactive_for_another_network_and_revive(tmp_path):
    open_marked_store(tmp_path)
    for name in ("open", "paper"):
        store = SiteStore(tmp_path, load_bundle(name))
        store.add_event("baby", make_output(2, alert_s=40))
        store.refresh()
        assert (store.state, store.model, store.marks) == ("inactive", None, {"baby": "false"})
    assert is_suppressing(SiteStore(tmp_path, BUNDLE), 1)


def test_model_without_features_rejects_marks(tmp_path):
    with pytest.raises(MarkRejected, match="paper cannot learn"):
        SiteStore(tmp_path, load_bundle("paper")).set_mark("baby", "false")


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"1.0", b"7.0", 1),
        lambda data: os.urandom(len(data)),
        lambda data: b"[" * 100_000,
        lambda data: b'{"format": "1"}',
    ],
)
def test_damage_costs_only_its_own_episode(tmp_path, corrupt):
    store = open_marked_store(tmp_path)
    (path,) = tmp_path.iterdir()
    store.add_event("dog", make_output(2))
    store.set_mark("dog", "false")
    path.write_bytes(corrupt(path.read_bytes()))
    store = SiteStore(tmp_path, BUNDLE)
    assert (store.state, store.marks) == ("damaged", {"dog": "false"})
    assert is_suppressing(store, 2)
    os.utime(path, (0, 0))
    assert store.refresh()
    assert store.state == "active"


def test_newer_format_is_kept_and_not_applied(tmp_path):
    open_marked_store(tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_text(json.dumps({"format": 2}))
    os.utime(path, (0, 0))
    store = SiteStore(tmp_path, BUNDLE)
    store.refresh()
    assert (store.state, store.model, path.exists()) == ("inactive", None, True)


def test_unusable_directory_raises_only_for_marks(tmp_path):
    (tmp_path / "file").touch()
    store = SiteStore(tmp_path / "file", BUNDLE)
    store.add_event("baby", make_output(1))
    with pytest.raises(MarkRejected, match="cannot store"):
        store.set_mark("baby", "false")
    assert (store.state, store.model) == ("damaged", None)


def test_missing_reference_disables_model(tmp_path):
    open_marked_store(tmp_path)
    store = SiteStore(tmp_path, replace(BUNDLE, directory=tmp_path))
    assert (store.state, store.model) == ("damaged", None)


def test_commands_list_and_forget_marks_of_running_sensor(tmp_path, capsys):
    directory = get_site_directory(tmp_path, "hall")
    store = open_marked_store(directory)
    store.add_event("dog", make_output(2))
    store.set_mark("dog", "real")
    (directory / "notes.txt").touch()
    flags = ["--state", str(tmp_path), "--id", "hall"]
    assert main(["site", "list", *flags]) == 0
    baby_line, dog_line, *summary = capsys.readouterr().out.splitlines()
    assert baby_line.split()[3:] == ["false", "scream", "baby"]
    assert "2 marked" in summary[0] and "active" in summary[1]
    assert main(["site", "forget", "cat", *flags]) == 2
    assert main(["site", "forget", dog_line.split()[0], *flags]) == 0
    assert store.refresh() and store.marks == {"baby": "false"}
    assert main(["site", "forget", *flags]) == 0
    assert store.refresh() and store.model is None
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]
