"""Moves the alert labels' GMMs toward shouts and screams that a sensor missed.

The GMMs are tuned in their linear form, as planes of shape `[classes, components, features + 1]`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import expit, softmax

from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus.clip import ALERT_LABELS
from shoutwatch_tools.models.gmm import Gmm
from shoutwatch_tools.models.learned.held_out import PeakBlocks
from shoutwatch_tools.models.learned.linear_form import to_linear_form, to_mixtures
from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.models.learned.recall import compute_remaining_losses, get_unadapted_recalls

MAX_ITERATIONS = 40
MAX_MEAN_SHIFT = 3.0  # of a mean in one dimension; far more would overflow its weight
LOG_WEIGHT_SCALE = 10.0  # a log weight moves this much more easily than a mean
STEP_FRACTIONS = (1, 0.8, 0.6, 0.45, 0.3, 0.2)  # of the tuned change, tried in this order
FALSE_NEGATIVE_WEIGHT = 0.3
L2_PENALTY = 0.2
# In units of score:
TEMPERATURE = 0.5
RETENTION_TEMPERATURE = 0.05
MARGIN = 1.0  # over the threshold, which the missed scenes should reach
SCORE_TOLERANCE = 0.3  # by which the scores of the bundle's own scenes may move


@dataclass(frozen=True)
class ScoreConstraint:
    """A soft lower or upper bound on the scores of some scenes."""

    peaks: PeakBlocks
    bounds: np.ndarray | float  # [scenes]
    is_lower_bound: bool
    weight: float  # of all the scenes together
    temperature: float  # the width of the logistic loss around a bound, in units of score


class ConstraintLoss:
    """The logistic loss of `constraint`. `is_target_class` is a mask of shape `[classes]`."""

    def __init__(self, constraint: ScoreConstraint, is_target_class: np.ndarray) -> None:
        features = constraint.peaks.features
        self._frame_weights = constraint.peaks.compute_frame_weights()
        self._frames = np.insert(features, features.shape[3], 1, axis=3)
        self._weight = constraint.weight / len(features)
        self._bounds = constraint.bounds
        self._slope = (-1 if constraint.is_lower_bound else 1) / constraint.temperature
        self._is_target_class = is_target_class[:, None, None]

    def __call__(self, planes: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and its gradient with respect to `planes`."""
        plane_size = planes.shape[2]
        frames = self._frames.reshape(-1, plane_size)
        densities = planes.reshape(-1, plane_size).astype(np.float32) @ frames.T
        # [classes, components, scenes, blocks, frames]
        densities = densities.reshape(*planes.shape[:2], *self._frame_weights.shape)
        posteriors = softmax(densities, axis=1)
        likelihoods = densities.max(axis=1) - np.log(posteriors.max(axis=1))
        means = np.einsum("csbf,sbf->csb", likelihoods, self._frame_weights)
        targets = np.where(self._is_target_class, means, -np.inf)
        others = np.where(self._is_target_class, -np.inf, means)
        block_scores = targets.max(axis=0) - others.max(axis=0)
        violation = self._slope * (block_scores.max(axis=1) - self._bounds)

        # Only the best target and the best other class, in the scene's best block, have a gradient.
        scene_gradient = self._slope * self._weight * expit(violation)
        is_best_block = np.arange(block_scores.shape[1]) == block_scores.argmax(axis=1)[:, None]
        class_indices = np.arange(len(means))[:, None, None]
        is_best_target = class_indices == targets.argmax(axis=0)
        is_best_other = class_indices == others.argmax(axis=0)
        class_signs = is_best_target.astype(int) - is_best_other
        class_gradient = (scene_gradient[:, None] * is_best_block * class_signs).astype(np.float32)
        frame_gradient = class_gradient[..., None] * self._frame_weights
        gradient = (posteriors * frame_gradient[:, None]).reshape(-1, len(frames)) @ frames
        loss = self._weight * np.logaddexp(0, violation).sum()
        return float(loss), gradient.reshape(planes.shape)


def fit_false_negatives(
    model: LearnedModel, false_negatives: PeakBlocks, threshold: float
) -> LearnedModel:
    """Lift `false_negatives` toward `threshold`, as far as the limit on lost recall allows."""
    examples = model.held_out.examples
    others = model.held_out.negatives
    example_bounds = examples.score_scenes(model.mixtures) - SCORE_TOLERANCE
    other_bounds = others.score_scenes(model.mixtures) + SCORE_TOLERANCE
    constraints = [
        ScoreConstraint(
            false_negatives, threshold + MARGIN, True, FALSE_NEGATIVE_WEIGHT, TEMPERATURE
        ),
        # Other shouts and screams should score no lower than before, and other sounds no higher.
        ScoreConstraint(examples, example_bounds, True, 1, RETENTION_TEMPERATURE),
        ScoreConstraint(others, other_bounds, False, 1, RETENTION_TEMPERATURE),
    ]
    planes = to_linear_form(model.mixtures)
    change = _optimize_change(planes, np.isin(list(model.mixtures), ALERT_LABELS), constraints)
    unadapted_recalls = get_unadapted_recalls(model)
    for step_fraction in STEP_FRACTIONS:
        mixtures = to_mixtures(model.mixtures, planes + step_fraction * change)
        thresholds = _recalibrate_thresholds(model, mixtures)
        candidate = replace(model, mixtures=mixtures, thresholds=thresholds)
        if min(compute_remaining_losses(candidate, unadapted_recalls).values()) >= 0:
            return candidate
    raise ShoutwatchError(
        "refused: alerting on these sounds would lose too many detections. "
        "Check that everything labelled shout or scream holds one."
    )


def _optimize_change(
    planes: np.ndarray, is_target_class: np.ndarray, constraints: Sequence[ScoreConstraint]
) -> np.ndarray:
    """Return the change of the target classes' `planes` with the least loss and L2 penalty."""
    losses = [ConstraintLoss(x, is_target_class) for x in constraints if len(x.peaks)]
    scale = is_target_class[:, None, None] * np.ones(planes.shape)
    scale[..., -1] *= LOG_WEIGHT_SCALE

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        changed_planes = planes + scale * parameters.reshape(planes.shape)
        values, gradients = zip(*(loss(changed_planes) for loss in losses), strict=True)
        value = sum(values) + L2_PENALTY * parameters @ parameters / 2
        return value, (scale * np.sum(gradients, axis=0)).ravel() + L2_PENALTY * parameters

    result = minimize(
        compute_objective,
        np.zeros(planes.size),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(-MAX_MEAN_SHIFT, MAX_MEAN_SHIFT),
        options={"maxiter": MAX_ITERATIONS},
    )
    return scale * result.x.reshape(planes.shape)


def _recalibrate_thresholds(model: LearnedModel, mixtures: Mapping[str, Gmm]) -> dict[int, float]:
    """Raise each threshold until no more held-out other sounds alert than with `model`."""
    negatives = model.held_out.negatives
    previous_scores = negatives.score_scenes(model.mixtures)
    sorted_scores = np.append(np.sort(negatives.score_scenes(mixtures))[::-1], -np.inf)
    thresholds = {}
    for sensitivity, threshold in model.thresholds.items():
        first_excess_score = float(sorted_scores[(previous_scores >= threshold).sum()])
        thresholds[sensitivity] = max(threshold, round(first_excess_score + 0.001, 3))
    return thresholds
