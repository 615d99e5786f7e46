import logging

import pytest

from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus.clip import list_sound_labels
from shoutwatch_tools.corpus.labels import LabelParser, parse_label_map
from shoutwatch_tools.corpus.manifest import read_manifest


def test_directory_name_becomes_label(tmp_path, write_recording, caplog):
    caplog.set_level(logging.INFO)
    for name in ("Glass break/a.wav", "doorbell/front/b.wav", "other/c.wav", "Screams/d.wav"):
        write_recording(name)
    clips = read_manifest(tmp_path, allow_new_labels=True)
    assert {clip.path.name: (clip.label, clip.kind) for clip in clips} == {
        "a.wav": ("glass_break", ""),
        "b.wav": ("doorbell", "front"),
        "c.wav": ("other", ""),
        "d.wav": ("scream", ""),
    }
    assert list_sound_labels(clips) == ["doorbell", "glass_break"]
    assert "doorbell is read as a sound of your own" in caplog.text


def test_new_label_is_rejected_by_default(tmp_path, write_recording):
    write_recording("doorbell/a.wav")
    with pytest.raises(ShoutwatchError, match=r"doorbell/: unknown label.*--map doorbell=other"):
        read_manifest(tmp_path)
    assert read_manifest(tmp_path, sound_labels=["doorbell"])[0].label == "doorbell"


def test_new_label_requires_background_clips(tmp_path, write_recording):
    write_recording("kitchen/a.wav")
    write_recording("hall/b.wav")
    with pytest.raises(ShoutwatchError, match="unknown labels: hall, kitchen"):
        read_manifest(tmp_path, allow_new_labels=True)


def test_unmarked_time_does_not_get_sound_label(tmp_path, write_recording):
    write_recording("doorbell/a.wav", 10).with_suffix(".txt").write_text("2\t3\tDoorbell\n")
    write_recording("other/b.wav")
    clips = read_manifest(tmp_path, allow_new_labels=True)
    assert [(clip.label, clip.end_s) for clip in clips] == [("doorbell", 3), ("other", None)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("scraems,screem,Scream 2", "resembles the label scream"),
        ("shuot,othr,speach", "resembles the label"),
        ("doorbel,doorbells", "resembles the label doorbell"),
        ("dog,dog barks", "resembles the label dog_bark"),
        ("yelling,loud screaming,talk,noise,false alarms,not a bell", "another word"),
        ("New folder,backup,doorbell - Copy,recordings2,raw audio", "not seem to name a sound"),
        ("2024-05,=cmd(),t\xfcr,a," + "x" * 33, "2 to 32 letters"),
        ("test,unlabelled", "reserved"),
        ("skip,doorbell/scream", "unknown label"),
    ],
)
def test_rejects_likely_mistakes(names, message):
    parser = LabelParser(sound_labels=["dog_bark"], allow_new_labels=True)
    parser.parse("doorbell")
    for name in names.split(","):
        with pytest.raises(ValueError, match=message):
            parser.parse(name)


def test_accepts_sound_names():
    parser = LabelParser(sound_labels=["baby_cry", "dog_bark"], allow_new_labels=True)
    names = ["glass", "cat", "shower", "steam", "train_horn", "smoke_alarm", "knock", "gunshot"]
    assert [parser.parse(name).label for name in names] == names


def test_identity_map_confirms_name():
    parser = LabelParser(parse_label_map("stream=stream,yell=shuot"), allow_new_labels=True)
    assert parser.parse("Stream") == ("stream", "")
    with pytest.raises(ValueError, match="shuot resembles the label shout"):
        parser.parse("yell")


def test_map_relabels_kind():
    parser = LabelParser(parse_label_map("other: dog=dog_bark,*=other"), ["dog_bark", "baby_cry"])
    assert parser.parse("Other/Dog") == parser.parse("other", "dog") == ("dog_bark", "dog")
    assert parser.parse("other", "cat") == parser.parse("cat") == ("other", "cat")
    assert parser.parse("Baby cry") == ("baby_cry", "")
