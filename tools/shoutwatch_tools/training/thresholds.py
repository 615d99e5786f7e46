"""Chooses thresholds for the sound alone from validation scores, for either preset."""

import logging
from collections.abc import Sequence

import numpy as np

from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY, SENSITIVITIES
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus.clip import ALERT_LABELS, LABELS, Clip

log = logging.getLogger(__name__)

MISS_RATES = (0.3, 0.2, 0.1, 0.05, 0.0)  # of held-out shouts and screams, where data is easy


def choose_thresholds(
    target_scores: np.ndarray, other_scores: np.ndarray, false_positive_rates: Sequence[float]
) -> dict[int, float]:
    """Return, by sensitivity, the score that `false_positive_rates` of `other_scores` reach.

    Where `target_scores` leave a gap above that, the threshold goes halfway into it. No threshold
    is under 0, where a non-alerting class is the likelier one.
    """
    thresholds = np.quantile(other_scores, 1 - np.array(false_positive_rates))
    if len(target_scores):
        midpoints = (thresholds + np.quantile(target_scores, MISS_RATES)) / 2
        thresholds = np.maximum(thresholds, midpoints)
    return dict(zip(SENSITIVITIES, thresholds.clip(0).round(3).tolist(), strict=True))


def check_labels(training: Sequence[Clip], validation: Sequence[Clip]) -> None:
    """Raise ShoutwatchError if the two parts cannot give a detector and its thresholds."""
    labels = {clip.label for clip in training}
    if labels.isdisjoint(ALERT_LABELS):
        raise ShoutwatchError("nothing to alert on; add recordings labelled shout or scream")
    if all(clip.label in ALERT_LABELS for clip in validation):
        raise ShoutwatchError(
            "a threshold needs held-out sounds that must not alert; add recordings labelled "
            "speech or other, from at least two speakers or files for one of these labels"
        )
    for label in LABELS:
        if label not in labels:
            effect = "never alert on it" if label in ALERT_LABELS else "raise more false alerts"
            log.warning("nothing is labelled %s, so the model will %s", label, effect)


def log_held_out(
    target_scores: np.ndarray, other_scores: np.ndarray, thresholds: dict[int, float]
) -> None:
    """Log how many held-out scores reach the default threshold."""
    threshold = thresholds[DEFAULT_SENSITIVITY]
    log.info(
        "held out: %d of %d shouts and screams alert, and %d of %d other sounds",
        (target_scores >= threshold).sum(),
        len(target_scores),
        (other_scores >= threshold).sum(),
        len(other_scores),
    )
