import io
import os
import tarfile
from functools import partial

import numpy as np
import pytest

from shoutwatch.errors import ShoutwatchError
from shoutwatch.provisioning import transfer
from shoutwatch.sensor.clips import create_private_wav, encode_pcm16
from shoutwatch_tools.cli import main
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.deployment.collection import FETCH_LOG_NAME, ClipCollection


def make_clip_name(day, index=0, event_type="scream"):
    return f"202601{day:02}T12{index:02}00Z-{event_type}-{day:016x}{index:016x}.wav"


def save_clip(state_directory, path):
    path = state_directory / "clips" / path
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(path.name.encode())).normal(0, 0.1, 8000)
    with create_private_wav(path) as writer:
        writer.writeframes(encode_pcm16(noise))
    os.utime(path, (1e9, 1e9))
    return path


@pytest.fixture
def collection(tmp_path):
    return ClipCollection(tmp_path / "site")


def test_collects_clips_once_despite_unreachable_sensor(tmp_path, ssh_cli, collection, capsys):
    (tmp_path / "fleet.csv").write_text(
        "id,location,host\nyard,../Back <yard>,a\nshed,Shed,dead\nhall,,b\n"
    )
    run_collect = partial(
        ssh_cli, "collect", "--fleet", tmp_path / "fleet.csv", "--out", collection.directory
    )
    first_clip_path = save_clip(tmp_path / "a", f"unsorted/{make_clip_name(1)}")
    save_clip(tmp_path / "a", f"other/{make_clip_name(2, event_type='site')}")
    for day in 2, 3:
        save_clip(tmp_path / "b", f"unsorted/{make_clip_name(day)}")
    assert run_collect() == 1
    assert "dead: SSH failed" in capsys.readouterr().err
    labeled, moved, deleted = collection.list_unsorted()
    assert [labeled.room, moved.room] == ["Back yard", "hall"]
    assert labeled.path.read_bytes() == first_clip_path.read_bytes()
    assert collection.directory.stat().st_mode & 0o077 == 0

    collection.set_label(labeled.name, "scream")
    moved.path.rename(tmp_path / "elsewhere.wav")
    deleted.path.unlink()
    save_clip(tmp_path / "b", f"unsorted/{make_clip_name(4)}")
    run_collect()
    assert [clip.name for clip in collection.list_unsorted()] == [f"hall_{make_clip_name(4)}"]
    assert sorted(clip.label for clip in read_manifest(collection.directory / "learn")) == [
        "other",
        "scream",
    ]


def test_splits_by_day_and_undoes_label(collection):
    subdirectories_by_day = {}
    for index, room in enumerate(["Hall", "Yard"]):
        for day in range(1, 11):
            clip = collection.add_clip(room, make_clip_name(day, index), b"")
            subdirectories_by_day.setdefault(day, set()).add(collection.set_label(clip, "other"))
    assert [
        day for day in subdirectories_by_day if subdirectories_by_day[day] != {"learn/other"}
    ] == [2, 6, 10]
    assert subdirectories_by_day[2] == {"check/other"}
    assert collection.set_label(clip, "shout") == "check/shout"
    assert collection.set_label(clip, "unsorted") == "unsorted"
    assert +collection.count_clips() == {"learn/other": 14, "check/other": 5, "unsorted": 1}


@pytest.mark.parametrize(
    "requested", ["../secret.wav", "", "a\0.wav", "x" * 999 + ".wav", FETCH_LOG_NAME]
)
def test_label_rejects_non_clip_names(collection, requested):
    collection.add_clip("Hall", make_clip_name(1), b"")
    collection.record_fetched_names([])
    (collection.directory / "secret.wav").touch()
    with pytest.raises(ShoutwatchError, match="has no clip"):
        collection.set_label(requested, "other")


def test_sensor_sends_only_clips(tmp_path):
    clip = save_clip(tmp_path, f"unsorted/{make_clip_name(1)}")
    (tmp_path / "secret.wav").touch()
    clip.with_name("link.wav").symlink_to(tmp_path / "secret.wav")
    requested = ["../secret.wav", "unsorted/link.wav", f"unsorted/{clip.name}"]
    output = io.BytesIO()
    transfer.send_clips(tmp_path / "clips", requested, output)
    with tarfile.open(fileobj=io.BytesIO(output.getvalue())) as archive:
        assert archive.getnames() == requested[2:]


def test_skips_recording_in_progress(tmp_path, monkeypatch):
    growing_clip, finished_clip = (
        save_clip(tmp_path, f"other/{make_clip_name(day)}") for day in (1, 2)
    )
    monkeypatch.setattr("time.time", lambda: 1e9)
    monkeypatch.setattr("time.sleep", lambda _: growing_clip.write_bytes(bytes(99_999)))
    assert list(transfer.list_finished_clips(tmp_path / "clips")) == [f"other/{finished_clip.name}"]


def test_collects_local_state_directory_once(tmp_path, collection):
    original_path = save_clip(tmp_path / "state", f"unsorted/{make_clip_name(1)}")
    save_clip(tmp_path / "state", f"shout/{make_clip_name(2)}")
    arguments = ["collect", "--state", str(tmp_path / "state"), "--out", str(collection.directory)]
    assert main(arguments) == 0
    (clip,) = collection.list_unsorted()
    assert clip.path.read_bytes() == original_path.read_bytes()
    clip.path.unlink()
    assert main(arguments) == 0
    assert +collection.count_clips() == {"learn/shout": 1}


def test_state_flag_defaults_to_user_state_directory(tmp_path, collection):
    save_clip(tmp_path / "workstation/shoutwatch", f"unsorted/{make_clip_name(1)}")
    assert main(["collect", "--out", str(collection.directory), "--state"]) == 0
    assert [clip.name for clip in collection.list_unsorted()] == [f"local_{make_clip_name(1)}"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--state", "missing"], "cannot read missing"),
        (["./state"], "give --state ./state"),
        ([], "give --fleet or --state"),
    ],
)
def test_reports_invalid_source(tmp_path, monkeypatch, capsys, arguments, expected_message):
    monkeypatch.chdir(tmp_path)
    assert main(["collect", *arguments]) != 0
    assert expected_message in capsys.readouterr().err
