"""Naming thresholds, from the scores of impostors that the model was not trained on."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import numpy as np
from scipy.special import ndtri
from tqdm import tqdm

from shoutwatch.errors import ShoutwatchError
from shoutwatch.speakers.background import CALIBRATED_SPEAKER_COUNTS
from shoutwatch.speakers.voices import KINDS
from shoutwatch_tools.evaluation.speakers.episodes import Scenario, simulate_episodes
from shoutwatch_tools.evaluation.speakers.scoring import ScoredRound

FALSE_ACCEPT_RATE = 0.05  # of strangers' episodes, in which any event is named
MIN_IMPOSTOR_SCORE_COUNT = 50
EPISODES_PER_ROUND = 500  # resampled to this number, so that all rounds have equal weight
TAIL_FRACTIONS = np.geomspace(0.15, 0.015, 12)  # of the episodes; the tail is fitted at these
MIN_SCORE = -1.0  # replaces the score -inf of an episode that cannot be named


def calibrate_thresholds(results: Sequence[ScoredRound]) -> dict[str, list[float]]:
    """Return, for each kind of voice, a threshold for each of CALIBRATED_SPEAKER_COUNTS.

    At that threshold, FALSE_ACCEPT_RATE of strangers are named at some point of an episode of
    three events. That holds in the worst condition of `results`, for speakers who were enrolled on
    the same kind of voice. A kind without enough trials gets the highest threshold of the others.
    """
    rounds_by_case: dict[tuple[str, str], list[ScoredRound]] = defaultdict(list)
    for result in results:
        if result.round.enrollment_kind == result.round.test_kind:
            rounds_by_case[result.round.test_kind, result.condition].append(result)
    thresholds_by_kind = defaultdict(list)
    for (kind, _), rounds in tqdm(rounds_by_case.items(), "calibrating", disable=None, delay=1):
        if sum((~result.is_target).sum() for result in rounds) >= MIN_IMPOSTOR_SCORE_COUNT:
            thresholds_by_kind[kind].append(
                [_estimate_threshold(rounds, count) for count in CALIBRATED_SPEAKER_COUNTS]
            )
    if not thresholds_by_kind:
        raise ShoutwatchError(
            f"thresholds need {MIN_IMPOSTOR_SCORE_COUNT} impostor trials of one kind of voice; "
            "add speakers, or clips of each"
        )
    all_thresholds = [row for rows in thresholds_by_kind.values() for row in rows]
    return {
        kind: np.max(thresholds_by_kind.get(kind, all_thresholds), axis=0).round(3).tolist()
        for kind in KINDS
    }


def _estimate_threshold(scored_rounds: Sequence[ScoredRound], speaker_count: int) -> float:
    """Fit a Gaussian to the upper tail of strangers' scores, and return its threshold.

    Where a round has too few speakers, its households are smaller than `speaker_count`. The false
    accept rate is then extrapolated in proportion to the household size.
    """
    rng = np.random.default_rng(0)
    scores = []
    household_sizes = []
    for scored_round in scored_rounds:
        household_size = min(speaker_count, len(scored_round.round.enrollments) - 1)
        trials = simulate_episodes(
            scored_round, household_size, Scenario.THREE_EVENTS, rng, repeat_clips=True
        )
        stranger_scores = (trial.false_score for trial in trials if not trial.is_enrolled)
        if round_scores := list(islice(stranger_scores, EPISODES_PER_ROUND)):
            scores.append(np.resize(round_scores, EPISODES_PER_ROUND))
            household_sizes.append(household_size)
    quantiles = np.quantile(np.maximum(scores, MIN_SCORE), 1 - TAIL_FRACTIONS)
    # Both rates are per enrolled speaker.
    line = np.polyfit(ndtri(1 - TAIL_FRACTIONS / np.mean(household_sizes)), quantiles, 1)
    return float(np.polyval(line, ndtri(1 - FALSE_ACCEPT_RATE / speaker_count)))
