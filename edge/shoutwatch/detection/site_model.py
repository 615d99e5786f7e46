"""Lowers the scores of blocks that resemble marked false alerts, at a bounded cost in recall.

docs/adapting.md explains the method, and gives the measurements behind the constants.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY
from shoutwatch.detection.events import BlockFeatures
from shoutwatch.detection.site_reference import HeldOutScenes, SiteReference

CANDIDATE_MARGIN = 5.0  # blocks further under the threshold are neither learned from nor lowered
# A block this far over the default threshold is clear, and always alerts. About half of the screams
# that alert in the room have such a block, and few alerts of babies and pets do.
CLEAR_MARGIN = 3.0
IN_ROOM_EVIDENCE = 3.0  # what loudness typically adds for a voice in the room
BOUNDED_EVIDENCE = np.linspace(0, IN_ROOM_EVIDENCE, 4)  # the limit on lost recall holds with each
RIDGE = 0.5  # added to each variance before whitening, as a fraction of their mean
NEIGHBOR_COUNT = 4
MIN_COSINE = 0.25  # an unusual sound can have a high projection without resembling any exemplar
PROJECTION_WEIGHT = 0.7  # of the projection on the exemplars' mean, beside the neighbors' cosine
# Similarity is in standard deviations over the mean of the held-out shouts and screams.
MIN_CUTOFF = 1.0
PENALTY_SLOPE = 15.0  # score for each standard deviation over the cutoff
MAX_EXEMPLARS = 1500  # of each verdict, which bounds the time for a fit and for a block
BATCH_BLOCKS = 256  # bounds the memory for a fit
_EPSILON = 1e-6


@dataclass(frozen=True, eq=False)
class _Similarity:
    """Measures how much blocks resemble the exemplars, which are the blocks marked false."""

    exemplars: np.ndarray  # [exemplars, features], whitened and of unit length
    cosine_weight: float
    direction: np.ndarray  # [features], the exemplars' mean, times its weight
    offset: float = 0.0

    def compute_cosines(self, whitened: np.ndarray) -> np.ndarray:
        """Return the mean cosine, `[blocks]`, of `whitened` blocks with the nearest exemplars."""
        count, normalized = min(NEIGHBOR_COUNT, len(self.exemplars)), _normalize(whitened)
        sums = []
        for start in range(0, len(normalized), BATCH_BLOCKS):
            cosines = normalized[start : start + BATCH_BLOCKS] @ self.exemplars.T
            cosines.partition(-count)
            sums.append(np.add.reduce(cosines[:, -count:], axis=1))
        return np.concatenate(sums) / count

    def combine(self, whitened: np.ndarray, cosines: np.ndarray) -> np.ndarray:
        """Return the similarity, `[blocks]`, of `whitened` blocks that have these `cosines`."""
        return self.cosine_weight * cosines + whitened @ self.direction + self.offset


@dataclass(frozen=True, eq=False)
class SiteModel:
    """An immutable result of `fit_site_model`, so that threads can share it."""

    mean: np.ndarray  # [features]
    whitening: np.ndarray  # [features, features]
    real_exemplars: np.ndarray  # [exemplars, features], whitened and of unit length
    similarity: _Similarity | None = None  # None without a false mark
    # These two are by sensitivity. A similarity under the cutoff has no penalty.
    cutoffs: dict[int, float] = field(default_factory=dict)
    max_penalties: dict[int, float] = field(default_factory=dict)
    # Those at which a block that was marked false still alerts, if it was marked at that one.
    limited_sensitivities: frozenset[int] = frozenset()

    def whiten(self, vectors: np.ndarray) -> np.ndarray:
        """Center and decorrelate `vectors`, `[blocks, features]`, as for the exemplars."""
        return (vectors - self.mean) @ self.whitening

    def compute_penalties(self, vectors: np.ndarray, sensitivity: int) -> np.ndarray:
        """Return what to subtract from the scores, `[blocks]`, of `[blocks, features]`."""
        if not self.similarity or not len(vectors):
            return np.zeros(len(vectors))
        whitened = self.whiten(vectors)
        cosines = self.similarity.compute_cosines(whitened)
        excess = self.similarity.combine(whitened, cosines) - self.cutoffs[sensitivity]
        penalties = np.minimum(
            np.maximum(PENALTY_SLOPE * excess, 0), self.max_penalties[sensitivity]
        )
        if not np.count_nonzero(penalties):  # the usual case on a sensor
            return penalties
        real_cosines = _normalize(whitened) @ self.real_exemplars.T
        return penalties * (cosines > real_cosines.max(axis=1, initial=MIN_COSINE))


def compute_max_penalty(thresholds: Mapping[int, float], sensitivity: int) -> float:
    """Return the most that a score is lowered at `sensitivity`, given a bundle's `thresholds`.

    Above the default sensitivity it grows, so that the same blocks count as clear.
    """
    return CLEAR_MARGIN + max(thresholds[DEFAULT_SENSITIVITY] - thresholds[sensitivity], 0)


def fit_site_model(
    reference: SiteReference,
    false_episodes: Sequence[BlockFeatures] = (),
    real_episodes: Sequence[BlockFeatures] = (),
) -> SiteModel:
    """Fit to the episodes that were marked false or real, and to the marks in `reference`.

    At every sensitivity, with and without evidence from loudness, all marks together cost at most
    `max_recall_loss` of each label's held-out scenes in `reference`. A block that is nearer to a
    real alert than to false ones is not lowered.
    """
    false_episodes = [*false_episodes, *filter(None, [reference.marks.get("false")])]
    real_episodes = [*real_episodes, *filter(None, [reference.marks.get("real")])]
    variances, axes = np.linalg.eigh(reference.covariance)
    whitening = (axes / np.sqrt(variances + RIDGE * variances.mean())).astype(np.float32)
    model = SiteModel(reference.mean.astype(np.float32), whitening, whitening[:0])
    # The other blocks of a real alert's episode may hold the resident's sound.
    if real_blocks := select_exemplars([x[x.margins >= 0] for x in real_episodes]):
        model = replace(model, real_exemplars=_normalize(model.whiten(real_blocks.vectors)))
    if not (false_blocks := select_exemplars(false_episodes)):
        return model

    held_out = list(reference.held_out.values())
    held_out_blocks = np.concatenate([x.vectors.reshape(-1, len(whitening)) for x in held_out])
    similarity, values = _fit_similarity(
        model.whiten(false_blocks.vectors), model.whiten(held_out_blocks)
    )
    values_by_label = np.split(values, np.cumsum([x.scores.size for x in held_out])[:-1])
    max_penalties = {x: compute_max_penalty(reference.thresholds, x) for x in reference.thresholds}
    cutoffs = {
        sensitivity: max(
            _compute_cutoff(scenes, label_values, threshold - evidence, max_penalties[sensitivity])
            for scenes, label_values in zip(held_out, values_by_label, strict=True)
            for evidence in BOUNDED_EVIDENCE
        )
        for sensitivity, threshold in reference.thresholds.items()
    }
    model = replace(model, similarity=similarity, cutoffs=cutoffs, max_penalties=max_penalties)
    alerts = false_blocks[false_blocks.margins >= 0]
    unprotected = replace(model, real_exemplars=whitening[:0])
    limited_sensitivities = frozenset(
        sensitivity
        for sensitivity in cutoffs
        if (unprotected.compute_penalties(alerts.vectors, sensitivity) <= alerts.margins).any()
    )
    return replace(model, limited_sensitivities=limited_sensitivities)


def select_exemplars(
    episodes: Sequence[BlockFeatures], max_count: int = MAX_EXEMPLARS
) -> BlockFeatures | None:
    """Return at most `max_count` blocks: each episode's highest first, then each one's second."""
    if not episodes:
        return None
    ranks = np.concatenate([(-episode.margins).argsort().argsort() for episode in episodes])
    return BlockFeatures.join(episodes)[ranks.argsort(kind="stable")[:max_count]]


def _fit_similarity(exemplars: np.ndarray, held_out: np.ndarray) -> tuple[_Similarity, np.ndarray]:
    """Return the similarity, standardized over the `held_out` blocks, and its values for those."""
    raw = _Similarity(_normalize(exemplars), 1.0, exemplars.mean(axis=0))
    cosines = raw.compute_cosines(held_out)
    projections = held_out @ raw.direction
    cosine_weight = 1 / (cosines.std() + _EPSILON)
    projection_weight = PROJECTION_WEIGHT / (projections.std() + _EPSILON)
    values = cosine_weight * cosines + projection_weight * projections
    scale = 1 / (values.std() + _EPSILON)
    similarity = _Similarity(
        raw.exemplars,
        scale * cosine_weight,
        scale * projection_weight * raw.direction,
        -scale * values.mean(),
    )
    return similarity, similarity.combine(held_out, cosines)


def _compute_cutoff(
    scenes: HeldOutScenes, similarities: np.ndarray, threshold: float, max_penalty: float
) -> float:
    """Return the lowest cutoff, from MIN_CUTOFF up, that loses no more `scenes` than allowed."""
    margins = scenes.scores - threshold
    # A block stops alerting at any cutoff under its own limit, and a scene when all its blocks do.
    limits = similarities.reshape(margins.shape) - margins / PENALTY_SLOPE
    limits[margins >= max_penalty] = -np.inf
    limits[margins < 0] = np.inf
    scene_limits = np.sort(limits.min(axis=1)[margins.max(axis=1) >= 0])[::-1]
    allowed_count = int(scenes.max_recall_loss * len(margins))
    return float(scene_limits[allowed_count:].max(initial=MIN_CUTOFF)) + _EPSILON


def _normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of `vectors` to unit length."""
    return vectors / (np.sqrt(np.add.reduce(vectors * vectors, axis=1, keepdims=True)) + _EPSILON)
