import itertools
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm

from shoutwatch.audio.files import estimate_duration_s
from shoutwatch.speakers.background import CALIBRATED_SPEAKER_COUNTS
from shoutwatch.speakers.decision import MAX_EPISODE_GAIN
from shoutwatch_tools.corpus import validation
from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.evaluation.speakers import episodes
from shoutwatch_tools.evaluation.speakers.episodes import Scenario
from shoutwatch_tools.evaluation.speakers.rates import (
    estimate_equal_error_rate,
    estimate_identification_rates,
)
from shoutwatch_tools.evaluation.speakers.scoring import ScoredRound
from shoutwatch_tools.evaluation.speakers.trials import TrialRound, parse_sentence_id
from shoutwatch_tools.reproduce.speakers.experiment import read_corpus
from shoutwatch_tools.training.speakers.calibration import calibrate_thresholds

SCORE_SCALE = 0.1  # about the standard deviation of real impostor scores


@pytest.fixture(autouse=True)
def reduce_household_count(monkeypatch):
    monkeypatch.setattr(episodes, "HOUSEHOLDS_PER_ROUND", 4)


def make_gaussian_trials(separation, offset=0.0, kind="shout", speaker_count=20, seed=0):
    """Impostors score N(offset, 1) and targets `separation` more, all times SCORE_SCALE."""
    clips = [Clip(Path(), kind, speaker=f"p{index}") for index in range(speaker_count)]
    enrollments = {clip.speaker: [clip] for clip in clips}
    trial_round = TrialRound("synthetic", 0, kind, kind, enrollments, clips * 50)
    scores = np.random.default_rng(seed).normal(offset, 1, (50 * speaker_count, speaker_count))
    scores += separation * np.tile(np.eye(speaker_count), (50, 1))
    return ScoredRound(trial_round, f"offset {offset}", SCORE_SCALE * scores, np.zeros_like(scores))


def test_interval_contains_gaussian_error_rate():
    rate = estimate_equal_error_rate([make_gaussian_trials(2)])
    assert rate.low < norm.sf(1) < rate.high < rate.low + 0.05


def test_thresholds_use_worst_condition():
    easy_round = make_gaussian_trials(3)
    hard_round = make_gaussian_trials(3, 1)
    thresholds = calibrate_thresholds(
        [easy_round, hard_round, make_gaussian_trials(3, -1, "speech")]
    )
    assert thresholds["shout"] == calibrate_thresholds([hard_round])["shout"]
    assert thresholds["speech"][0] == pytest.approx(
        thresholds["shout"][0] - 2 * SCORE_SCALE, abs=0.04
    )
    assert thresholds["scream"] == thresholds["shout"]


def test_single_event_rates_match_gaussian_tails():
    thresholds = {"shout": [SCORE_SCALE] * len(CALIBRATED_SPEAKER_COUNTS)}
    rates = estimate_identification_rates([make_gaussian_trials(2)], [thresholds], 1)
    assert rates.false_accept.value == pytest.approx(norm.sf(1), abs=0.02)
    assert rates.correct.value == pytest.approx(norm.cdf(1), abs=0.06)


def test_stranger_inherits_name_within_gain_only():
    """Targets score 0.8 and strangers N(0, 0.1), so a previous speaker always gives full gain."""
    thresholds = {"shout": [MAX_EPISODE_GAIN + SCORE_SCALE] * len(CALIBRATED_SPEAKER_COUNTS)}
    rates = estimate_identification_rates(
        [make_gaussian_trials(8)], [thresholds], 1, Scenario.SPEAKER_CHANGE
    )
    assert rates.false_accept.value == pytest.approx(norm.sf(1), abs=0.02)


def test_calibration_gives_target_false_accept_rate():
    thresholds = calibrate_thresholds([make_gaussian_trials(9, seed=seed) for seed in range(1, 5)])
    for speaker_count in 2, 5, 10:
        rates = estimate_identification_rates(
            [make_gaussian_trials(9)], [thresholds], speaker_count, Scenario.THREE_EVENTS
        )
        # Other seeds give 2.9% to 6.8%, because the calibration samples only 2,000 episodes.
        assert 0.025 < rates.false_accept.value < 0.07
        assert rates.correct.value > 0.99
        assert rates.confusion.value == 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [("03-01-05-02-02-01-18.wav", "02"), ("14a04Wb.wav", "a04"), ("1.wav", None)],
)
def test_parses_sentence_id_from_file_name(name, expected):
    assert parse_sentence_id(Clip(Path(name), "shout")) == expected


def test_reads_corpus_into_trials_without_leakage(corpus, monkeypatch):
    """Opening all 14,000 recordings takes half a minute, so only every tenth is opened."""
    is_opened = itertools.cycle([True, *[False] * 9])
    monkeypatch.setattr(
        validation,
        "estimate_duration_s",
        lambda path, limit_s: estimate_duration_s(path, limit_s) if next(is_opened) else limit_s,
    )
    trials = read_corpus(corpus)
    assert len(trials.train) == len((corpus / "train.csv").read_text().splitlines()) - 1 > 10_000
    assert {clip.terms for clip in trials.train} == {"open", "non-commercial", "unstated"}
    assert len({trial_round.source for trial_round in trials.rounds}) == 4
    for trial_round in trials.rounds:
        enrollment_clips = [
            clip for speaker_clips in trial_round.enrollments.values() for clip in speaker_clips
        ]
        assert not {clip.path for clip in enrollment_clips} & {
            clip.path for clip in trial_round.tests
        }
        assert set(map(parse_sentence_id, enrollment_clips)) & set(
            map(parse_sentence_id, trial_round.tests)
        ) <= {None}
        assert {trials.folds[clip.speaker] for clip in enrollment_clips + trial_round.tests} == {
            trial_round.fold
        }
