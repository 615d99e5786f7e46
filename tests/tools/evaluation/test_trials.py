from pathlib import Path

import pytest

from shoutwatch.detection.events import Score
from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.evaluation.trials import GRACE_PERIOD_S, build_trials, compute_outcomes


def make_span(label, start_s, end_s, kind=""):
    return Clip(Path("yard.wav"), label, kind, start_s=start_s, end_s=end_s)


def list_alert_labels(clips, high_score_times_s):
    """Return the kind or label of each alert's trial, in a minute with one score a second."""
    scores = [
        Score(t, {"shout": -9, "scream": 5 if t in high_score_times_s else -5}, -20, t - 2, t)
        for t in range(1, 61)
    ]
    trials = build_trials(clips, 60)
    pairs = zip(trials, compute_outcomes(trials, scores, {3: 0.0}), strict=True)
    return sorted(t.clip.kind or t.clip.label for t, outcome in pairs for _ in outcome.alerts[3])


SCREAM_SCENE_CLIPS = [
    make_span("other", 0, 20),
    make_span("scream", 20, 21),
    make_span("other", 21, 60),
]


@pytest.mark.parametrize(
    ("high_score_times_s", "expected"),
    [
        ({21}, ["scream"]),
        ({23}, ["scream"]),  # a block that still contains the scream
        ({24}, ["other"]),
        ({20}, ["other"]),  # before the scream starts
        ({5, 40}, ["other", "other"]),
        (range(8, 14), ["other"]),  # one event over two segments
        (range(18, 23), ["other", "scream"]),
        (range(21, 30), ["scream"]),  # the sensor raises no second alert
        (range(25, 61), ["other", "other"]),  # but it does after 30 s
    ],
)
def test_assigns_alerts_to_trials(high_score_times_s, expected):
    assert list_alert_labels(SCREAM_SCENE_CLIPS, high_score_times_s) == expected


def test_assigns_late_alert_to_rarer_kind():
    clips = [
        make_span("other", 0, 30),
        make_span("other", 30, 30.4, "dog"),
        make_span("other", 30.4, 60),
    ]
    assert list_alert_labels(clips, {32}) == ["dog"]


def test_unlabeled_alert_is_not_false():
    assert list_alert_labels([make_span("scream", 20, 21)], {21, 50}) == ["scream", "unlabelled"]


def test_nontarget_segments_exclude_grace_period():
    nontargets = [trial for trial in build_trials(SCREAM_SCENE_CLIPS, 60) if not trial.is_target()]
    assert all(trial.is_nontarget() and trial.duration_s <= 10 for trial in nontargets)
    assert sum(trial.duration_s for trial in nontargets) == pytest.approx(59 - GRACE_PERIOD_S)
