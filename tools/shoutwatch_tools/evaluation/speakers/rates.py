"""Error rates of scored trials, with bootstrap intervals that resample speakers, not clips."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shoutwatch.speakers.background import interpolate_threshold
from shoutwatch_tools.evaluation.metrics import compute_equal_error_rate
from shoutwatch_tools.evaluation.speakers.episodes import Scenario, simulate_episodes
from shoutwatch_tools.evaluation.speakers.scoring import ScoredRound

RESAMPLE_COUNT = 300


@dataclass(frozen=True)
class RateEstimate:
    """A rate from 0 to 1 and its 95% interval. All are NaN if there are no trials."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if np.isnan(self.value):
            return "-"
        return f"{100 * self.value:.1f} ({100 * self.low:.0f}-{100 * self.high:.0f})"


@dataclass(frozen=True)
class IdentificationRates:
    correct: RateEstimate  # enrolled speakers whose last event has their name
    confusion: RateEstimate  # enrolled speakers with any event that has another name
    false_accept: RateEstimate  # strangers with any event that has a name
    speaker_count: int  # the number of distinct speakers tested


def estimate_equal_error_rate(scored_rounds: Sequence[ScoredRound]) -> RateEstimate:
    """Estimate the equal error rate of the pooled trials of `scored_rounds`."""
    pairs = [
        (clip.speaker, name)
        for scored_round in scored_rounds
        for clip in scored_round.round.tests
        for name in scored_round.round.enrollments
    ]
    names, indices = np.unique(pairs, return_inverse=True)
    test_indices, enrolled_indices = indices.reshape(-1, 2).T
    scores = np.concatenate([scored_round.scores.ravel() for scored_round in scored_rounds])
    is_target = test_indices == enrolled_indices

    def compute_rate(speaker_weights: np.ndarray) -> float:
        target_scores = np.repeat(scores[is_target], speaker_weights[test_indices[is_target]])
        impostor_scores = np.repeat(
            scores[~is_target],
            (speaker_weights[test_indices] * speaker_weights[enrolled_indices])[~is_target],
        )
        return (
            compute_equal_error_rate(target_scores, impostor_scores)
            if len(target_scores) and len(impostor_scores)
            else np.nan
        )

    return _estimate_bootstrap_interval(compute_rate, len(names))


def estimate_identification_rates(
    scored_rounds: Sequence[ScoredRound],
    thresholds: Sequence[Mapping[str, list[float]]],
    speaker_count: int,
    scenario: Scenario = Scenario.ONE_EVENT,
    threshold_offset: float = 0.0,
) -> IdentificationRates:
    """Estimate naming rates in `scenario`, for households of `speaker_count` speakers.

    `thresholds` has one manifest entry for each fold, and `threshold_offset` is added to them.
    Rounds with fewer than `speaker_count` speakers are skipped.
    """
    rng = np.random.default_rng(0)
    counts: dict[str, Counter[str]] = defaultdict(Counter)  # by speaker, then by outcome
    for scored_round in scored_rounds:
        trial_round = scored_round.round
        if len(trial_round.enrollments) < speaker_count:
            continue
        kind_thresholds = thresholds[trial_round.fold][trial_round.test_kind]
        threshold = interpolate_threshold(kind_thresholds, speaker_count) + threshold_offset
        for trial in simulate_episodes(scored_round, speaker_count, scenario, rng):
            outcomes = counts[trial.speaker]
            if trial.is_enrolled:
                outcomes["enrolled"] += 1
                outcomes["correct"] += trial.correct_score >= threshold
                outcomes["confusion"] += trial.false_score >= threshold
            else:
                outcomes["stranger"] += 1
                outcomes["false_accept"] += trial.false_score >= threshold

    def estimate_fraction(numerator: str, denominator: str) -> RateEstimate:
        numerators = np.array([outcomes[numerator] for outcomes in counts.values()])
        denominators = np.array([outcomes[denominator] for outcomes in counts.values()])
        if not denominators.any():
            return RateEstimate(np.nan, np.nan, np.nan)

        def compute_rate(speaker_weights: np.ndarray) -> float:
            total = speaker_weights @ denominators
            return float(speaker_weights @ numerators / total) if total else np.nan

        return _estimate_bootstrap_interval(compute_rate, len(counts))

    return IdentificationRates(
        correct=estimate_fraction("correct", "enrolled"),
        confusion=estimate_fraction("confusion", "enrolled"),
        false_accept=estimate_fraction("false_accept", "stranger"),
        speaker_count=len(counts),
    )


def _estimate_bootstrap_interval(
    compute_rate: Callable[[np.ndarray], float], speaker_count: int
) -> RateEstimate:
    """Resample speakers. `compute_rate` takes each speaker's multiplicity, `[speaker_count]`."""
    resamples = np.random.default_rng(0).multinomial(
        speaker_count, np.full(speaker_count, 1 / speaker_count), RESAMPLE_COUNT
    )
    low, high = np.nanquantile(
        [compute_rate(speaker_weights) for speaker_weights in resamples], [0.025, 0.975]
    )
    return RateEstimate(compute_rate(np.ones(speaker_count, int)), low, high)
