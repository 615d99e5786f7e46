"""Labels other than the alerts. `hum` stands in for a trained sound: it is the class `other`."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile

import shoutwatch
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.cli import main
from shoutwatch.detection.bundle import MANIFEST_FILENAME, SENSITIVITIES, load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import (
    Ended,
    EventTracker,
    Score,
    SoundEnded,
    SoundStarted,
    Started,
)
from shoutwatch.detection.labels import EventRules, SoundLabel
from shoutwatch.detection.sounds import compute_class_margin
from shoutwatch.errors import ShoutwatchError
from shoutwatch.scanning import run_detector

AUDIO = synthesis.synthesize_demo_scene()[0]
# Its threshold is reached all the time at sensitivity 3 and over, and never below that.
ALWAYS = SoundLabel({s: -90 if s >= 3 else 900 for s in SENSITIVITIES}, "other", window_blocks=3)
BUNDLE = replace(load_bundle("default"), sounds={"hum": ALWAYS})
ALL_LABELS = ["shout", "scream", "hum"]


def collect_outputs(output_type, chunks=(AUDIO,), **options):
    outputs = run_detector(Detector(BUNDLE, **options), chunks)
    return [output for output in outputs if isinstance(output, output_type)]


def write_bundle_with_sounds(directory, sounds):
    shutil.copytree(load_bundle("paper").directory, directory)
    manifest = json.loads((directory / MANIFEST_FILENAME).read_text())
    (directory / MANIFEST_FILENAME).write_text(json.dumps(manifest | {"sounds": sounds}))
    return str(directory)


def track_bouts(rules, above_times_s, duration_s):
    tracker = EventTracker(0, ["hum"], rules)
    scores = (
        Score(t, {"hum": 1 if t in above_times_s else -1}, -20, t - 1, t)
        for t in range(1, duration_s)
    )
    changes = [change for score in scores for change in tracker.update(score)] + tracker.close()
    return [
        (x.event.start_s, x.event.alert_s, x.event.end_s) for x in changes if isinstance(x, Ended)
    ]


def test_sounds_are_off_by_default():
    assert not collect_outputs(SoundStarted)
    assert {tuple(score) for score in collect_outputs(Score)} == {("shout", "scream")}


def test_sound_changes_no_alert_score_and_hides_no_alert():
    with_sound = collect_outputs(Score | Started | Ended, labels=ALL_LABELS)
    for output, expected in zip(with_sound, collect_outputs(Score | Started | Ended), strict=True):
        if isinstance(output, Score):
            output = replace(output, by_label={"shout": output.shout, "scream": output.scream})
        assert output == expected
    assert [x.event.label for x in with_sound if isinstance(x, Started)] == ["shout", "scream"]
    (bout,) = collect_outputs(SoundEnded, labels=ALL_LABELS)
    assert bout.event.start_s < 1 and bout.event.end_s > 20


def test_sound_scores_ignore_loudness_and_chunking():
    audio = np.tile(AUDIO, 2)
    expected = collect_outputs(Score, [audio], labels=["hum"], loudness=False)
    actual = collect_outputs(Score, np.array_split(audio, 301), labels=["hum"])
    assert [score["hum"] for score in actual] == [score["hum"] for score in expected]
    assert [score.best for score in actual] != [score.best for score in expected]


def test_sound_has_own_sensitivity_and_ends_at_gap():
    detector = Detector(BUNDLE, labels=["hum"])
    detector.sound_sensitivities["hum"] = 2
    detector.feed(AUDIO[:RATE_HZ])
    assert detector.active_sounds == []
    detector.sound_sensitivities["hum"] = 3
    detector.feed(AUDIO[:RATE_HZ])
    assert detector.active_sounds == ["hum"]
    assert isinstance(detector.handle_gap(100)[-1], SoundEnded)
    assert detector.active_sounds == []


def test_one_alert_label_can_be_selected():
    assert {x.event.label for x in collect_outputs(Ended, labels=["scream"])} == {"scream"}


def test_class_margin_is_over_best_other_class():
    assert [compute_class_margin(x, 1) for x in ([1, 5, 2], [4, 0, 3])] == [3, -4]


def test_hours_of_barking_are_few_events():
    bouts = track_bouts(EventRules(), set(range(1, 7200, 20)), 7200)
    assert [alert_s for _, alert_s, _ in bouts] == [1, 1801, 3601, 5401]


def test_bout_needs_min_block_count():
    rules = EventRules(hold_s=10, min_block_count=3)
    assert track_bouts(rules, {5, 6, 30, 35, 36, 40}, 60) == [(29, 36, 40)]


def test_scan_reports_requested_labels(tmp_path, capsys):
    model = write_bundle_with_sounds(tmp_path / "model", {"hum": ALWAYS.to_json()})
    path = tmp_path / "yard.wav"
    soundfile.write(path, AUDIO, RATE_HZ)
    arguments = ["scan", "--json", "--model", model, "--scores", str(tmp_path), str(path)]
    assert main(arguments) == 0
    capsys.readouterr()
    assert main([*arguments, "--labels", "hum, Scream"]) == 0
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert records[0]["label"] == "hum" and {x["label"] for x in records} == {"hum", "scream"}
    assert (tmp_path / "yard.csv").read_text().startswith("time_s,hum,scream\n")
    assert [event.label for event in shoutwatch.scan(path, model=model, labels=["hum"])] == ["hum"]
    assert main([*arguments, "--labels", "bark"]) == 2
    assert "no label 'bark'; choose from shout, scream, hum" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("label", "overrides", "message"),
    [
        ("scream", {}, "not a valid name"),
        ("a,b", {}, "not a valid name"),
        ("hum", {"class": "hum"}, "missing class"),
        ("hum", {"class": None}, "either a class or a head"),
        ("hum", {"thresholds": {"3": 1}}, "sensitivity 1"),
        ("hum", {"window_blocks": 0}, "window_blocks=0"),
        ("hum", {"events": {"hold_s": -1}}, "must be positive"),
    ],
)
def test_rejects_invalid_sound(tmp_path, label, overrides, message):
    model = write_bundle_with_sounds(tmp_path / "model", {label: ALWAYS.to_json() | overrides})
    with pytest.raises(ShoutwatchError, match=message):
        load_bundle(model)
