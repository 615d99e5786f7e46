import base64
import io
import json
from html.parser import HTMLParser

import numpy as np
import pytest
import soundfile

from shoutwatch import cli as sensor
from shoutwatch import scanning
from shoutwatch.audio import synthesis
from shoutwatch.detection.bundle import MANIFEST_FILENAME, load_bundle
from shoutwatch_tools.cli import main
from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.corpus.fingerprints import compute_fingerprints
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.evaluation import inference
from shoutwatch_tools.evaluation.html_page import write_page
from shoutwatch_tools.evaluation.report import TITLE

INJECTION_STRING = "<img src=x onerror=alert(1)>$^$"


def write_audio(path, audio):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, 16_000)


def synthesize_scream_scene(duration_s, *times_s):
    audio = synthesis.synthesize_room_noise(duration_s)
    scream = synthesis.synthesize_scream()
    for time_s in times_s:
        audio[time_s * 16_000 :][: len(scream)] += scream
    return audio


@pytest.fixture
def site(tmp_path):
    """A scream, room noise mislabelled as one, and a minute with two screams, one unmarked."""
    write_audio(tmp_path / "site/scream/trimmed.wav", synthesis.synthesize_scream())
    write_audio(
        tmp_path / f"site/scream/{INJECTION_STRING}/{INJECTION_STRING}.wav",
        synthesis.synthesize_room_noise(8),
    )
    write_audio(tmp_path / "site/other/yard.wav", synthesize_scream_scene(60, 10, 40))
    (tmp_path / "site/other/yard.txt").write_text("10\t11.4\tscream\n")
    return tmp_path / "site"


@pytest.fixture
def high_threshold_bundle(tmp_path):
    """The paper model, with thresholds that nothing reaches."""
    bundle = load_bundle("paper")
    directory = tmp_path / "_insensitive$^$"
    directory.mkdir()
    for name in bundle.manifest["files"]:
        (directory / name).symlink_to(bundle.directory / name)
    thresholds = dict.fromkeys(bundle.thresholds, 1e6)
    (directory / MANIFEST_FILENAME).write_text(
        json.dumps({**bundle.manifest, "thresholds": thresholds})
    )
    return directory


def run_evaluate(capsys, *arguments, expected_status=0):
    assert main(["evaluate", "--json", *map(str, arguments)]) == expected_status
    return json.loads(capsys.readouterr().out)


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.sources = {"img": [], "audio": []}
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        if source := dict(attributes).get("src"):
            self.sources[tag].append(base64.b64decode(source.split(";base64,")[1]))

    def handle_data(self, data):
        self.text += data


def test_misses_and_false_alerts_match_scan(site, capsys):
    (model,) = run_evaluate(capsys, site, "--model", "paper")["models"]
    assert (model["scream"]["trials"], model["scream"]["missed"]) == (3, 1)
    assert (model["shout"]["trials"], model["shout"]["eer"]) == (0, None)
    false_alerts = model["false_alerts"]
    assert false_alerts["per_hour"] == pytest.approx(3600 / (60 - 1.4 - 2.5))
    assert (
        false_alerts["per_hour_95"][0] < false_alerts["per_hour"] < false_alerts["per_hour_95"][1]
    )
    assert [kind.get("missed") for kind in model["kinds"]] == [0, 1, None]
    sensor.main(["scan", "--json", "--model", "paper", str(site / "other/yard.wav")])
    assert len(capsys.readouterr().out.splitlines()) == 1 + false_alerts["alerts"] == 2


def test_trimmed_clip_score_matches_scan(site, capsys):
    sensor.main(["scan", "--json", "--model", "paper", str(site / "scream/trimmed.wav")])
    clips = [clip for clip in read_manifest(site) if clip.path.name == "trimmed.wav"]
    ((outcome,),) = inference.evaluate_models(clips, ["paper"]).outcomes
    assert round(outcome.score, 3) == json.loads(capsys.readouterr().out)["score"]


def test_report_compares_two_models(site, high_threshold_bundle, tmp_path, capsys):
    report = tmp_path / "new/report.html"
    summary = run_evaluate(
        capsys, site, "--model", "paper", "--model", high_threshold_bundle, "--out", report
    )
    assert list(summary["changes"].values()) == [0, 2, 1, 0]
    page = ReportParser(report)
    assert [image[1:4] for image in page.sources["img"]] == [b"PNG", b"PNG"]
    assert f"{INJECTION_STRING}.wav" in page.text and "Missed by the new model only" in page.text
    excerpts = [
        soundfile.read(io.BytesIO(encoded_audio))[0] for encoded_audio in page.sources["audio"]
    ]
    assert all(16_000 < len(audio) < 5.2 * 16_000 for audio in excerpts)
    # The two new misses, the three screams, and then the unmarked scream as the worst non-target.
    assert np.abs(excerpts[5]).max() > 20 * np.median(np.abs(excerpts[5]))


def test_report_without_targets_or_audio(tmp_path, capsys):
    write_audio(tmp_path / "site/other/night.wav", synthesis.synthesize_room_noise(20))
    write_audio(tmp_path / "site/other/muted.wav", np.zeros(8000))
    report = tmp_path / "report.html"
    assert main(["evaluate", str(tmp_path / "site"), "--out", str(report), "--worst", "0"]) == 0
    assert "0 (0.0/h)" in capsys.readouterr().out
    assert not ReportParser(report).sources["audio"]


def test_misses_are_unmeasured_without_targets(tmp_path, high_threshold_bundle, capsys):
    write_audio(tmp_path / "site/other/\x1b[2Jbark/a.wav", synthesize_scream_scene(6, 2))
    arguments = [str(tmp_path / "site"), "--model", "paper", "--model", str(high_threshold_bundle)]
    assert list(run_evaluate(capsys, *arguments)["changes"].values()) == [None, None, 1, 0]
    assert main(["evaluate", *arguments]) == 0
    out = capsys.readouterr().out
    assert "misses not measured" in out and "misses 0" not in out
    assert "\x1b" not in out and "[2jbark" in out


def test_reports_unseen_recordings_separately(site, high_threshold_bundle, tmp_path, capsys):
    write_audio(tmp_path / "copy.flac", soundfile.read(site / "other/yard.wav", dtype="int16")[0])
    manifest = json.loads((high_threshold_bundle / MANIFEST_FILENAME).read_text())
    manifest["trained_on"] = {
        "fingerprints": compute_fingerprints([Clip(tmp_path / "copy.flac", "other")])
    }
    (high_threshold_bundle / MANIFEST_FILENAME).write_text(json.dumps(manifest))
    summary = run_evaluate(capsys, site, "--model", "paper", "--model", high_threshold_bundle)
    assert summary["models"][1]["learned_recordings"] == 1
    assert list(summary["unseen"]["changes"].values()) == [0, 1, None, None]
    report = tmp_path / "report.html"
    assert (
        main(["evaluate", str(site), "--model", str(high_threshold_bundle), "--out", str(report)])
        == 0
    )
    for text in (capsys.readouterr().out, ReportParser(report).text):
        assert "learned from 1 of these 3" in text and "Without the recordings" in text


def test_overwrites_only_generated_report(site, tmp_path):
    report = tmp_path / "index.html"
    command = ["evaluate", str(site / "other/yard.txt"), "--out", str(report), "--worst", "0"]
    report.write_text("<title>My site</title>")
    assert main(command) == 2 and report.read_text() == "<title>My site</title>"
    write_page(report, TITLE, "evaluation/templates/page.html")
    assert main(command) == 0 and "Scores" in ReportParser(report).text


def test_reports_truncated_file_and_continues(site, capsys):
    write_audio(site / "other/cut.flac", synthesis.synthesize_room_noise(20))
    (site / "other/cut.flac").write_bytes((site / "other/cut.flac").read_bytes()[:100_000])
    summary = run_evaluate(capsys, site, expected_status=1)
    assert "cut.flac" in summary["unreadable"][0]
    assert summary["models"][0]["scream"]["trials"] == 3


def test_parallel_outcomes_match_serial(site, monkeypatch):
    serial_result = inference.evaluate_models(read_manifest(site), ["paper"])
    monkeypatch.setattr(scanning, "MIN_PARALLEL_BYTES", 0)
    assert inference.evaluate_models(read_manifest(site), ["paper"]) == serial_result


@pytest.mark.parametrize("options", [["--model", "paper"] * 3, ["--out", "labels.csv"]])
def test_rejects_invalid_options(site, options):
    assert main(["evaluate", str(site), *options]) == 2
