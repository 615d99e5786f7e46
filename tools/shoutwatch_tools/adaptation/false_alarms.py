"""Marks a site's unwanted sounds as false, for the same site model as a sensor's feedback."""

from dataclasses import replace

import numpy as np

from shoutwatch.detection.events import BlockFeatures
from shoutwatch.detection.site_model import CANDIDATE_MARGIN, fit_site_model, select_exemplars
from shoutwatch_tools.models.learned.held_out import PeakBlocks
from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.models.learned.recall import build_site_reference

NEAR_ALERT_MARGIN = 2.0  # a sound this far under the threshold may alert on another day
# Of each verdict, in a bundle. The rest of the site model's capacity is left for a sensor's marks.
MAX_RECORDED_BLOCKS, MAX_STORED_BLOCKS = 700, 1000


def add_marks(
    model: LearnedModel, verdict: str, recorded: PeakBlocks, augmented: PeakBlocks, threshold: float
) -> LearnedModel:
    """Return `model` with `verdict` for those scenes that reach `threshold`, or nearly do.

    Blocks of the `recorded` scenes take precedence over those of their `augmented` versions.
    """
    recorded_blocks = select_exemplars(
        _list_candidates(model, recorded, threshold), MAX_RECORDED_BLOCKS
    )
    spare_count = MAX_STORED_BLOCKS - len(recorded_blocks or ())
    augmented_blocks = select_exemplars(_list_candidates(model, augmented, threshold), spare_count)
    parts = [x for x in (recorded_blocks, augmented_blocks) if x]
    if not parts:
        return model
    new_and_earlier = [BlockFeatures.join(parts), *filter(None, [model.marks.get(verdict)])]
    blocks = select_exemplars(new_and_earlier, MAX_STORED_BLOCKS)
    return replace(model, marks=model.marks | {verdict: blocks} if blocks else model.marks)


class AlertCounter:
    """Counts the scenes that alert with `model` at `sensitivity`, its marks included."""

    def __init__(self, model: LearnedModel, sensitivity: int) -> None:
        self._model = model
        self._sensitivity = sensitivity
        self._site_model = fit_site_model(build_site_reference(model)) if model.marks else None

    def count_alerts(self, peaks: PeakBlocks) -> int:
        """Return the number of scenes in `peaks` that alert."""
        scores = peaks.score_blocks(self._model.mixtures)
        if self._site_model:
            vectors = peaks.compute_means().reshape(scores.size, -1)
            penalties = self._site_model.compute_penalties(vectors, self._sensitivity)
            scores -= penalties.reshape(scores.shape)
        return int((scores.max(axis=1) >= self._model.thresholds[self._sensitivity]).sum())


def _list_candidates(
    model: LearnedModel, peaks: PeakBlocks, threshold: float
) -> list[BlockFeatures]:
    """Return the candidate blocks of each scene that nearly alerts, highest scene first."""
    margins = peaks.score_blocks(model.mixtures) - threshold
    vectors = peaks.compute_means().astype(np.float16)
    return [
        BlockFeatures(vectors[index], margins[index])[margins[index] >= -CANDIDATE_MARGIN]
        for index in np.argsort(-margins.max(axis=1))
        if margins[index].max() >= -NEAR_ALERT_MARGIN
    ]
