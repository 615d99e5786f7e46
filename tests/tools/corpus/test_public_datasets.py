import csv

import numpy as np
import pytest

from shoutwatch.audio import synthesis
from shoutwatch_tools.cli import main
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.corpus.manifest_builder import collect_public_clips


@pytest.fixture
def downloads(tmp_path, write_recording):
    """Write files in each data set's layout, and return the expected fields by path."""
    speech = synthesis.synthesize_speech()
    ravdess_prefix = "ravdess/Actor_02/03-"
    librispeech_prefix = "LibriSpeech/dev-clean/84/121/"
    high_pitched_scream = np.diff(synthesis.synthesize_scream(), 2)
    files = {
        ravdess_prefix + "01-01-01-01-01-02.wav": (
            speech / 20,
            "speech neutral-speech ravdess-02 f",
        ),
        ravdess_prefix + "01-04-01-01-01-02.wav": (
            speech / 15,
            "speech emotional-speech ravdess-02 f",
        ),
        ravdess_prefix + "01-05-01-01-01-02.wav": (speech / 5, None),
        ravdess_prefix + "01-05-02-01-01-02.wav": (speech, "shout shouted-speech ravdess-02 f"),
        ravdess_prefix + "02-05-02-01-01-02.wav": (speech, "other singing ravdess-02 f"),
        "emodb/wav/03a01Wa.wav": (speech, "shout angry-speech emodb-03 m"),
        "emodb/wav/08b10Nc.wav": (speech, "speech neutral-speech emodb-08 f"),
        "emodb/wav/08b10Fd.wav": (speech, None),
        "EmoGator/data/mp3/000015-02-1.mp3": (speech, "other laugh emogator-015"),
        "EmoGator/data/mp3/000015-22-3.mp3": (speech, "other murmur emogator-015"),
        "EmoGator/data/mp3/000015-15-1.mp3": (
            high_pitched_scream,
            "scream vocal-burst emogator-015",
        ),
        "EmoGator/data/mp3/000015-15-2.mp3": (speech, None),
        "ESC-50-master/audio/1-100032-A-0.wav": (speech, "other dog"),
        "ESC-50-master/audio/4-187504-B-42.wav": (speech, "other siren"),
        "UrbanSound8K/audio/fold5/100032-3-0-0.wav": (speech, "other dog"),
        "UrbanSound8K/audio/fold5/100263-2-0-117.wav": (speech, None),
        librispeech_prefix + "84-121-0000.flac": (speech, "speech read-speech libri-84 f"),
        "mine/2024-1-5-3.wav": (speech, None),
    }
    paths = {
        write_recording(f"get/{name}", audio): expected for name, (audio, expected) in files.items()
    }
    speakers_text = ";ID  |SEX| SUBSET |MINUTES| NAME\n84   | F | dev-clean | 8.02 | |A|B\n"
    (tmp_path / "get/LibriSpeech/SPEAKERS.TXT").write_text(speakers_text)
    return {path: expected for path, expected in paths.items() if expected}


def test_classifies_six_public_datasets(downloads, tmp_path, write_recording):
    write_recording("get/second copy/Actor_02/03-01-05-02-01-01-02.wav")
    output_path = tmp_path / "lists/train.csv"
    assert main(["manifest", str(tmp_path / "get"), "--out", str(output_path)]) == 0
    clips = read_manifest(output_path)
    actual = {c.path.resolve(): f"{c.label} {c.kind} {c.speaker} {c.sex}".strip() for c in clips}
    assert actual == downloads
    assert {clip.source for clip in clips if clip.terms == "open"} == {
        *("emodb", "emogator", "esc10", "librispeech")
    }
    assert len({clip.group for clip in clips if clip.kind == "dog"}) == 1
    assert str(tmp_path) not in output_path.read_text()


def test_keeps_user_recordings_and_existing_sources(tmp_path, write_recording, capsys):
    write_recording("get/audio/1-1-A-5.wav")
    write_recording("site/other/=yard.wav", 5).with_suffix(".txt").write_text("1\t2\tscream\n")
    (tmp_path / "sources.csv").write_text("source;terms;note\nold;open;mine\n")
    output_path = tmp_path / "train.csv"
    command = [
        "manifest",
        str(tmp_path / "get"),
        "--add",
        str(tmp_path / "site"),
        "--out",
        str(output_path),
    ]
    assert main(command) == 0
    assert read_manifest(output_path)[:3] == read_manifest(tmp_path / "site")
    rows = csv.DictReader((tmp_path / "sources.csv").read_text().splitlines())
    assert [(row["source"], row["note"]) for row in rows] == [("old", "mine"), ("esc50", "")]
    assert main(command) == 2
    assert "--force" in capsys.readouterr().err


def test_rejects_directory_without_known_dataset(tmp_path, write_recording, capsys):
    write_recording("get/a.wav")
    assert main(["manifest", str(tmp_path / "get"), "--out", str(tmp_path / "train.csv")]) == 1
    assert "unpack the download" in capsys.readouterr().err


def test_limits_clips_per_group(tmp_path, write_recording):
    for number in range(7):
        write_recording(f"19/198/19-198-000{number}.flac", 0.1)
    assert len(collect_public_clips([tmp_path])) == 4
    assert len(collect_public_clips([tmp_path], max_per_group=0)) == 7


def test_ravdess_level_rule_matches_corpus(corpus):
    expected_labels = {
        clip.path.name: clip.label for clip in read_manifest(corpus / "paper/voices.csv")
    }
    clips = collect_public_clips([corpus / "paper/voices"])
    assert all(expected_labels[clip.path.name] == clip.label for clip in clips)
    assert len(clips) >= 0.95 * len(expected_labels)


def test_force_overwrites_only_generated_manifest(tmp_path, write_recording):
    write_recording("site/other/a.wav")
    output_path = tmp_path / "train.csv"
    command = ["manifest", "--add", str(tmp_path / "site"), "--out", str(output_path), "--force"]
    assert [main(command) for _ in range(2)] == [0, 0]
    output_path.write_text(labels := "path,label\nb.wav,scream\n")
    assert main(command) == 2 and output_path.read_text() == labels
