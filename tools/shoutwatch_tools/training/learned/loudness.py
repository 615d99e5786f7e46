"""Fits the loudness weights and the thresholds, on homes of sounds that the network never saw."""

import logging
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY
from shoutwatch.detection.loudness import MAX_PENALTY, Evidence, compute_score_change
from shoutwatch.detection.loudness_weights import (
    LEVEL_INPUT_COUNT,
    LoudnessWeights,
    list_input_names,
)
from shoutwatch_tools.corpus.clip import ALERT_LABELS
from shoutwatch_tools.models.learned.layout import FULL_SCALE_POWER
from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.training.learned.home_trials import (
    HomeTrial,
    compute_alert_rates,
    compute_daily_weights,
    count_false_alerts_per_day,
    replay_home,
)
from shoutwatch_tools.training.learned.scored_homes import FOLD_COUNT, ScoredHome
from shoutwatch_tools.training.parallel import run_jobs

log = logging.getLogger(__name__)

FALSE_ALERTS_PER_DAY = {1: 2.0, 2: 5.0, 3: 13.0, 4: 28.0, 5: 60.0}  # by sensitivity
# They are counted where the microphone does not level its sound. Elsewhere no weight can help.
BUDGETED_DYNAMICS = ("plain", "boosting")
SOUND_ALONE_FALSE_ALERTS_PER_DAY = 20.0  # sets the default threshold
MAX_OFFSET = 4.0  # by which the biases are moved to meet the default's false alerts
# What missing all such events costs, in false alerts a day. For the TV's, alerting on all.
COSTS = {"room": 160.0, "next": 100.0, "fight": 15.0, "tv": 65.0}
EARLY_S, EARLY_COST_FRACTION = 1.1, 0.15  # this much more is paid for not alerting that early
NEGATIVE_GROUP_S = 3.0  # blocks this close together raise one false alert at most
MAX_LOSS = 2.5  # an error counts no more than this, since its label may be wrong
# Held-out homes have few false alerts, so the weights are drawn toward those that the model has,
# or more weakly toward zero. Cross-validation preferred these strengths.
PRIOR_DECAY, NEUTRAL_DECAY = 8.0, 1.5
MIN_LOUDSPEAKER_SLOPE = 0.3
ROUND_COUNT, ITERATIONS_PER_ROUND = 6, 15


class Calibration(NamedTuple):
    weights: LoudnessWeights  # the mean over the folds
    thresholds: dict[int, float]  # by sensitivity
    scores: list[np.ndarray]  # of each trial, under the weights that were fitted without it


class _Groups(NamedTuple):
    """Groups of blocks, each judged by its highest block."""

    evidence: Evidence  # of [blocks], group by group
    indices: np.ndarray  # [blocks], the group of each
    costs: np.ndarray  # [groups], negative where the group must not alert


def fit_loudness(model: LearnedModel, homes: Sequence[ScoredHome]) -> LearnedModel:
    """Return `model` with loudness weights and thresholds that are fitted to `homes`.

    The fit starts from the weights that `model` has, if any.
    """
    trials = replay_homes(model, homes)
    weights, thresholds, scores = cross_validate(trials, create_prior_weights(model))
    rates = compute_alert_rates(trials, scores, thresholds[DEFAULT_SENSITIVITY])
    log.info(
        "held-out homes at %g false alerts a day, alerted: %s",
        FALSE_ALERTS_PER_DAY[DEFAULT_SENSITIVITY],
        ", ".join(f"{label} ({location}) {rate:.0%}" for (location, label), rate in rates.items()),
    )
    return replace(model, loudness=weights, thresholds=thresholds)


def create_neutral_weights(model: LearnedModel) -> LoudnessWeights:
    classes = [name for name in model.mixtures if name not in ALERT_LABELS]
    return LoudnessWeights.create_neutral(classes, round(10 * math.log10(FULL_SCALE_POWER), 2))


def create_prior_weights(model: LearnedModel) -> LoudnessWeights:
    """Return the weights of `model` for its present classes, or neutral ones if it has none.

    A class that they lack gets the weights of `other`.
    """
    neutral, old = create_neutral_weights(model), model.loudness
    if not old:
        return neutral
    classes = [name if name in old.classes else "other" for name in neutral.classes]
    rows = old.rows[[*map(old.classes.index, classes), -1]]
    columns = [list_input_names(old.classes).index(name) for name in list_input_names(classes)]
    return replace(neutral, rows=rows[:, columns], loudspeaker_slope=old.loudspeaker_slope)


def replay_homes(model: LearnedModel, homes: Sequence[ScoredHome]) -> list[HomeTrial]:
    weights, rng = create_neutral_weights(model), np.random.default_rng(0)
    return run_jobs(lambda index, _: replay_home(homes[index], weights), len(homes), rng, "levels")


def cross_validate(trials: Sequence[HomeTrial], prior: LoudnessWeights) -> Calibration:
    """Fit weights without each fold in turn, and count false alerts on the fold left out."""
    sound_scores = [trial.sound_scores for trial in trials]
    threshold = _find_threshold(trials, sound_scores, SOUND_ALONE_FALSE_ALERTS_PER_DAY)
    fits = [
        _fit_weights([trial for trial in trials if trial.home.fold != fold], prior, threshold)
        for fold in range(FOLD_COUNT)
    ]

    def compute_scores(trials: Sequence[HomeTrial], offset: float) -> list[np.ndarray]:
        lowered = [_lower_biases(fit, offset) for fit in fits]
        return [
            t.sound_scores + compute_score_change(lowered[t.home.fold], t.evidence) for t in trials
        ]

    budgeted = [t for t in trials if t.home.chain.dynamics in BUDGETED_DYNAMICS] or trials

    def is_within_budget(offset: float) -> bool:
        count = count_false_alerts_per_day(budgeted, compute_scores(budgeted, offset), threshold)
        return count <= FALSE_ALERTS_PER_DAY[DEFAULT_SENSITIVITY]

    offset = find_minimum(is_within_budget, -MAX_OFFSET, MAX_OFFSET)
    scores = compute_scores(budgeted, offset)
    thresholds = {
        sensitivity: _find_threshold(budgeted, scores, max_count)
        for sensitivity, max_count in FALSE_ALERTS_PER_DAY.items()
    }
    for sensitivity, value in thresholds.items():  # the default keeps the sound's own threshold
        is_stricter = sensitivity < DEFAULT_SENSITIVITY
        thresholds[sensitivity] = max(value, threshold) if is_stricter else min(value, threshold)
    thresholds[DEFAULT_SENSITIVITY] = threshold
    rows = np.mean([_lower_biases(fit, offset).rows for fit in fits], axis=0, dtype=float).round(3)
    slope = round(float(np.mean([fit.loudspeaker_slope for fit in fits])), 3)
    weights = replace(prior, rows=rows, loudspeaker_slope=slope)
    return Calibration(weights, thresholds, compute_scores(trials, offset))


def _lower_biases(weights: LoudnessWeights, offset: float) -> LoudnessWeights:
    rows = weights.rows.copy()
    rows[:, -1] -= offset
    return replace(weights, rows=rows)


def _find_threshold(
    trials: Sequence[HomeTrial], scores: Sequence[np.ndarray], max_count: float
) -> float:
    """Return the lowest threshold, not under 0, with at most `max_count` false alerts a day."""
    return find_minimum(lambda x: count_false_alerts_per_day(trials, scores, x) <= max_count, 0, 20)


def find_minimum(is_acceptable: Callable[[float], bool], low: float, high: float) -> float:
    """Return the lowest acceptable multiple of 0.01 from `low` up, or else `high`."""
    values = np.arange(low, high + 0.005, 0.01).round(2).tolist()
    return values[bisect_left(values, True, hi=len(values) - 1, key=is_acceptable)]


def _fit_weights(
    trials: Sequence[HomeTrial], prior: LoudnessWeights, threshold: float
) -> LoudnessWeights:
    """Minimize a logistic loss on the highest block of each group, with L-BFGS."""
    groups = _group_blocks(trials)

    def unpack_weights(vector: np.ndarray) -> LoudnessWeights:
        rows = vector[:-1].reshape(prior.rows.shape).astype(np.float32)
        return replace(prior, rows=rows, loudspeaker_slope=float(vector[-1]))

    rows, min_rows = prior.rows.copy(), np.full(prior.rows.shape, -np.inf)
    min_rows[:, :LEVEL_INPUT_COUNT] = 0  # louder never counts against
    rows[-1, -1] = rows[-1, -1] or threshold  # or a neutral loudspeaker would veto every alert
    vector = np.append(rows, MIN_LOUDSPEAKER_SLOPE)
    bounds = [(low, None) for low in np.append(min_rows, MIN_LOUDSPEAKER_SLOPE)]
    for _ in range(ROUND_COUNT):
        active = _select_active_blocks(groups, unpack_weights(vector), threshold)
        vector = minimize(
            lambda x, active=active: _compute_loss(active, unpack_weights(x), prior, threshold),
            vector,
            method="L-BFGS-B",
            jac=True,
            bounds=bounds,
            options={"maxiter": ITERATIONS_PER_ROUND},
        ).x
    return unpack_weights(vector)


def _compute_peaks(groups: _Groups, weights: LoudnessWeights) -> tuple[np.ndarray, np.ndarray]:
    """Return the score of each block, and the highest of each group."""
    scores = groups.evidence.margins.min(axis=1) + compute_score_change(weights, groups.evidence)
    peaks = np.full(len(groups.costs), -30.0, scores.dtype)
    np.maximum.at(peaks, groups.indices, scores)
    return scores, peaks


def _select_active_blocks(groups: _Groups, weights: LoudnessWeights, threshold: float) -> _Groups:
    """Keep the blocks near their group's peak and near an alert; the rest have no effect."""
    scores, peaks = _compute_peaks(groups, weights)
    is_near = (scores > threshold - 9) | (groups.costs[groups.indices] > 0)
    mask = (scores > peaks[groups.indices] - 1.5) & is_near
    return _Groups(_select_evidence(groups.evidence, mask), groups.indices[mask], groups.costs)


def _compute_loss(
    groups: _Groups, weights: LoudnessWeights, prior: LoudnessWeights, threshold: float
) -> tuple[float, np.ndarray]:
    """Return the loss, and its gradient by the rows and then by the loudspeaker's slope."""
    scores, peaks = _compute_peaks(groups, weights)
    errors = np.sign(groups.costs) * (threshold - peaks)
    losses = np.logaddexp(0, errors) - np.logaddexp(0, errors - MAX_LOSS)
    peak_gradients = -groups.costs * (expit(errors) - expit(errors - MAX_LOSS))

    is_peak = scores == peaks[groups.indices]
    evidence = _select_evidence(groups.evidence, is_peak)
    sound_scores = evidence.margins.min(axis=1)
    changes = scores[is_peak] - sound_scores
    penalty_slopes = evidence.penalty_weight * (changes > -MAX_PENALTY * evidence.penalty_weight)
    slopes = np.where(changes > 0, evidence.bonus_weight, penalty_slopes)
    gradients = softmax(-weights.add_evidence(evidence.margins, evidence.inputs), axis=1)
    gradients *= (slopes * peak_gradients[groups.indices[is_peak]])[:, None]

    decay, decayed = PRIOR_DECAY, weights.rows.astype(float) - prior.rows
    if not prior.rows.any():
        decay, decayed[:, -1] = NEUTRAL_DECAY, 0  # the biases are free
    loss = np.abs(groups.costs) @ losses + decay * np.square(decayed).sum()
    row_gradients = gradients.T @ evidence.inputs + 2 * decay * decayed
    return float(loss), np.append(row_gradients, gradients[:, -1] @ sound_scores)


def _group_blocks(trials: Sequence[HomeTrial]) -> _Groups:
    """One group for each shout or scream, one for its start, and one for each 3 s of the rest."""
    daily_weights = compute_daily_weights([trial.home for trial in trials])
    counts = Counter((e.location, e.label) for trial in trials for e in trial.scored_events)
    members, costs, block_count = [], [], 0
    for trial in trials:
        indices = block_count + np.arange(len(trial.time_s))
        for event in trial.scored_events:
            cost = COSTS[event.location] / 2 / counts[event.location, event.label]
            members.append(indices[trial.get_blocks(event, 1.0)])
            costs.append(-cost if event.location == "tv" else cost)
            if event.location != "tv":
                onset = event._replace(end_s=event.start_s)
                members.append(indices[trial.get_blocks(onset, EARLY_S)])
                costs.append(cost * EARLY_COST_FRACTION)
        negatives = np.flatnonzero(trial.negative_mask)
        _, starts = np.unique(trial.time_s[negatives] // NEGATIVE_GROUP_S, return_index=True)
        members += np.split(indices[negatives], starts)[1:]
        costs += [-daily_weights[activity] for activity in trial.activities[negatives[starts]]]
        block_count += len(indices)
    evidence = Evidence(*map(np.concatenate, zip(*(t.evidence for t in trials), strict=True)))
    group_indices = np.repeat(np.arange(len(members)), list(map(len, members)))
    return _Groups(
        _select_evidence(evidence, np.concatenate(members)), group_indices, np.array(costs)
    )


def _select_evidence(evidence: Evidence, blocks: np.ndarray) -> Evidence:
    return Evidence(*(np.asarray(field)[blocks] for field in evidence))
