import json
from pathlib import Path

import pytest
import soundfile

from rigs.bundles import copy_bundle
from shoutwatch import cli as sensor
from shoutwatch.audio import synthesis
from shoutwatch.detection.bundle import MANIFEST_FILENAME, SENSITIVITIES
from shoutwatch.detection.events import Score
from shoutwatch.detection.labels import EventRules, SoundLabel
from shoutwatch_tools.cli import main
from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.evaluation.trials import build_trials, compute_outcomes


@pytest.fixture
def model(tmp_path):
    """The paper model, which also reports its speech class as the sound `chatter`."""
    path = copy_bundle(tmp_path / "model") / MANIFEST_FILENAME
    sound = SoundLabel(dict.fromkeys(SENSITIVITIES, 0.0), "speech")
    manifest = json.loads(path.read_text()) | {"sounds": {"chatter": sound.to_json()}}
    path.write_text(json.dumps(manifest))
    return str(path.parent)


@pytest.fixture
def site(tmp_path):
    """One recording of each label, and one of each with the other's content."""
    speech = synthesis.synthesize_speech()
    noise = synthesis.synthesize_room_noise(len(speech) / 16_000 + 1)[: len(speech)]
    recordings = {
        "chatter/right.wav": speech + noise,
        "chatter/wrong.wav": noise,
        "other/right.wav": noise,
        "other/wrong.wav": speech + noise,
    }
    for name, audio in recordings.items():
        path = tmp_path / "site" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, audio, 16_000)
    return tmp_path / "site"


def test_sound_counts_match_scan(site, model, capsys):
    assert main(["evaluate", str(site), "--model", model, "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)["models"][0]["sounds"]["chatter"]
    assert (metrics["trials"], metrics["missed"], metrics["eer"]) == (2, 1, 0.5)
    assert metrics["false_alerts"]["alerts"] == 1
    paths = sorted(map(str, site.glob("*/*.wav")))
    sensor.main(["scan", "--json", "--model", model, "--labels", "chatter", *paths])
    events = map(json.loads, capsys.readouterr().out.splitlines())
    assert [event["file"] for event in events] == [paths[0], paths[3]]


def test_compares_with_model_that_lacks_label(site, model, tmp_path, capsys):
    report = tmp_path / "report.html"
    models = ["--model", "paper", "--model", model]
    assert main(["evaluate", str(site), *models, "--out", str(report)]) == 0
    assert "Most similar to chatter" in report.read_text()
    for text in (capsys.readouterr().out, report.read_text()):
        assert "chatter missed, of 2" in text and "paper has no label chatter" in text


@pytest.mark.parametrize(
    ("high_score_times_s", "expected"),
    [
        ({22}, []),  # too few blocks to start a bout
        ({22, 23}, ["dog_bark"]),
        ({22, 23, 40, 41}, ["dog_bark"]),  # the same bout continues
        ({5, 6, 22}, ["dog_bark", "other"]),
    ],
)
def test_outcomes_follow_bout_rules(high_score_times_s, expected):
    spans = [("other", 0, 20), ("dog_bark", 20, 25), ("other", 25, 60)]
    clips = [Clip(Path("a.wav"), label, start_s=start, end_s=end) for label, start, end in spans]
    scores = [
        Score(
            time_s, {"dog_bark": 5 if time_s in high_score_times_s else -5}, -20, time_s - 1, time_s
        )
        for time_s in range(1, 61)
    ]
    trials = build_trials(clips, 60)
    outcomes = compute_outcomes(trials, scores, {3: 0}, ["dog_bark"], EventRules(min_block_count=2))
    pairs = zip(trials, outcomes, strict=True)
    assert sorted(trial.clip.label for trial, outcome in pairs if outcome.alerts[3]) == expected
