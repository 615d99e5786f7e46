import numpy as np
import pytest

from shoutwatch.speakers.decision import (
    LATER_EVENT_PENALTY,
    MAX_EPISODE_GAIN,
    EpisodeEvidence,
    select_candidates,
)


def normalize_scores(scores, noise_score=0.0):
    scores = np.array([scores])
    return select_candidates(scores, np.full_like(scores, noise_score)).normalized_scores[0]


def add_events(*events):
    evidence = EpisodeEvidence()
    return [evidence.add_event(name, score) for name, score in events]


def test_offset_shared_by_household_is_mostly_removed():
    scores = np.array([0.5, 0.0, 0.1, -0.1, 0.0])
    assert normalize_scores(scores) == pytest.approx(0.5)
    assert normalize_scores(scores + 0.2) == pytest.approx(0.55, abs=0.01)


def test_low_scores_of_others_do_not_raise_score_or_cancel_noise_offset():
    assert normalize_scores([0.3, -0.4, -0.4]) == pytest.approx(0.3)
    assert normalize_scores([0.3, -0.4, -0.4], noise_score=0.2) == pytest.approx(0.2)


def test_consistent_events_raise_score_up_to_a_limit():
    scores = add_events(*[("ana", 0.4)] * 100)
    assert scores[0] == 0.4
    assert scores[2] > 0.43
    assert scores[-1] == pytest.approx(scores[2])


def test_other_speakers_events_give_no_support():
    alone = add_events(*[("ana", 0.4)] * 3)
    alternating = add_events(*[("ana", 0.4), ("ben", 0.8)] * 3)
    assert alternating[::2] == alone


def test_episode_changes_score_within_bounds():
    rng = np.random.default_rng(0)
    scores = rng.uniform(-0.2, 1, 500)
    changes = add_events(*zip(rng.integers(3, size=500), scores, strict=True)) - scores
    assert changes.min() == pytest.approx(-LATER_EVENT_PENALTY)
    assert changes.max() == pytest.approx(MAX_EPISODE_GAIN)
