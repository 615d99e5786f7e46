"""The limit on lost recall that `adapt` and a sensor's site model share."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY
from shoutwatch.detection.site_model import IN_ROOM_EVIDENCE
from shoutwatch.detection.site_reference import HeldOutScenes, SiteReference
from shoutwatch_tools.models.learned.model import LearnedModel

# Fractions of the held-out scenes, at any sensitivity, so that recall on other voices should fall
# by at most 3 percentage points. Held-out shouts come from few voices, so they may lose less.
MAX_RECALL_LOSS = {"shout": 0.017, "scream": 0.025}
UNADAPTED_RECALLS_KEY = "unadapted_detections"  # in `trained_on`


class _Recall(NamedTuple):
    label: str
    fraction: float  # of the label's held-out scenes that alert, in one condition


def get_unadapted_recalls(model: LearnedModel) -> list[float]:
    """Return the recalls of `model` as trained, so that repeated adapting adds no further loss."""
    stored = model.trained_on.get(UNADAPTED_RECALLS_KEY)
    return stored or [recall.fraction for recall in _iter_recalls(model)]


def compute_remaining_losses(model: LearnedModel, unadapted: list[float]) -> dict[str, float]:
    """Return by label how much more recall `model` may lose. It is negative beyond the limit."""
    remaining = {label: MAX_RECALL_LOSS[label] for label in model.held_out.targets}
    for (label, fraction), original in zip(_iter_recalls(model), unadapted, strict=True):
        remaining[label] = min(remaining[label], MAX_RECALL_LOSS[label] - (original - fraction))
    return remaining


def build_site_reference(model: LearnedModel) -> SiteReference:
    """Return what a site model needs of `model`, for which `supports_site_model` must be true."""
    examples = model.held_out.examples.compute_means()
    examples = examples.reshape(-1, examples.shape[-1])
    remaining_losses = compute_remaining_losses(model, get_unadapted_recalls(model))
    held_out = {
        label: HeldOutScenes(
            peaks.compute_means(),
            peaks.score_blocks(model.mixtures),
            max(remaining_losses[label], 0),
        )
        for label, peaks in model.held_out.targets.items()
    }
    mean = examples.mean(axis=0, dtype=np.float64)
    return SiteReference(mean, np.cov(examples.T, ddof=0), held_out, model.thresholds, model.marks)


def _iter_recalls(model: LearnedModel) -> Iterator[_Recall]:
    """The order is that of the list stored under UNADAPTED_RECALLS_KEY."""
    for label, peaks in model.held_out.targets.items():
        scores = peaks.score_scenes(model.mixtures)
        for threshold in model.thresholds.values():
            yield _Recall(label, float((scores >= threshold).mean()))
        if model.loudness:
            scores = peaks.replace_evidence(IN_ROOM_EVIDENCE).score_scenes(model.mixtures)
            yield _Recall(label, float((scores >= model.thresholds[DEFAULT_SENSITIVITY]).mean()))
