"""Gaussian mixtures with diagonal covariances: likelihoods, EM and MAP adaptation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.graph import ops
from shoutwatch_tools.graph.builder import Value

INITIAL_VARIANCE = 0.1  # of the global variance; Pohjalainen, Alku and Kinnunen 2011, section 2.4
VARIANCE_FLOOR = 0.01  # of the global variance, so that no component collapses onto one frame
RELEVANCE_FACTOR = 16.0  # frames; Reynolds, Quatieri and Dunn 2000, section 3.4

_EPSILON = 1e-10
_MAX_BATCH_ELEMENTS = 1 << 19  # frames x components in one matrix product, to stay in the cache
_MIN_LOG_RATIO = -60.0  # log ratio; exp() of much less is a denormal, which is slow in float32


@dataclass(frozen=True, eq=False)
class Gmm:
    """A mixture of Gaussians with diagonal covariances."""

    weights: np.ndarray  # [components]; their sum is the class's prior, or 1
    means: np.ndarray  # [components, dimensions]
    variances: np.ndarray  # [components, dimensions]

    @property
    def center(self) -> np.ndarray:
        return self.weights / self.weights.sum() @ self.means

    def compute_log_peaks(self) -> np.ndarray:
        """Return each weighted component's log density at its own mean, `[components]`."""
        return np.log(self.weights) - 0.5 * np.log(2 * np.pi * self.variances).sum(axis=1)

    def compute_log_likelihood(self, frames: np.ndarray) -> np.ndarray:
        """Return the log density of each of `[frames, dimensions]`, `[frames]`."""
        result = np.empty(len(frames), np.float32)
        for batch in _iter_densities(self, frames):
            result[batch.rows] = batch.max_log_density + np.log(batch.densities.sum(axis=1))
        return result

    def to_arrays(self, prefix: str = "") -> dict[str, np.ndarray]:
        """Return the parameters by name, as `numpy.savez` takes them."""
        return {prefix + name: array for name, array in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Gmm:
        """Read what `to_arrays` returned for `prefix`."""
        return cls(*(arrays[prefix + name] for name in ("weights", "means", "variances")))


@dataclass(frozen=True, eq=False)
class SufficientStatistics:
    """Each component's posterior-weighted moments of some frames. Those of two sets add up."""

    counts: np.ndarray  # [components], in frames
    sums: np.ndarray  # [components, dimensions]
    squares: np.ndarray  # [components, dimensions]

    def __add__(self, other: SufficientStatistics) -> SufficientStatistics:
        return SufficientStatistics(
            self.counts + other.counts, self.sums + other.sums, self.squares + other.squares
        )


def compute_log_likelihoods(mixtures: Iterable[Gmm], frames: np.ndarray) -> np.ndarray:
    """Return the log-likelihoods, `[frames, mixtures]`, of `frames`, `[frames, dimensions]`."""
    return np.stack([gmm.compute_log_likelihood(frames) for gmm in mixtures], axis=1)


def compute_statistics(
    gmm: Gmm, frames: np.ndarray, frame_weights: np.ndarray | None = None
) -> SufficientStatistics:
    """Run the E step on `[frames, dimensions]`. A frame of weight 2 counts as two frames."""
    component_count, dimension_count = gmm.means.shape
    total = np.zeros((component_count, 2 * dimension_count + 1))
    for batch in _iter_densities(gmm, frames):
        normalizer = 1 / batch.densities.sum(axis=1)
        if frame_weights is not None:
            normalizer *= frame_weights[batch.rows]
        total += batch.densities.T @ (batch.powers * normalizer[:, None])
    counts, sums, squares = np.hsplit(total, [1, dimension_count + 1])
    center = gmm.center
    return SufficientStatistics(
        counts[:, 0], sums + center * counts, squares + 2 * center * sums + center**2 * counts
    )


def select_katsavounidis_means(frames: np.ndarray, count: int) -> np.ndarray:
    """Return `count` of `frames`: that of largest norm, then each time the farthest from those.

    Katsavounidis, Kuo and Zhang 1994.
    """
    norms = np.einsum("ij,ij->i", frames, frames)
    selected_indices = [int(norms.argmax())]
    min_distances = np.full_like(norms, np.inf)
    for _ in range(count - 1):
        last_index = selected_indices[-1]
        np.minimum(
            min_distances,
            norms - 2 * (frames @ frames[last_index]) + norms[last_index],
            out=min_distances,
        )
        selected_indices.append(int(min_distances.argmax()))
    return frames[selected_indices]


def fit_gmm(
    frames: np.ndarray,
    component_count: int = 8,
    iteration_count: int = 4,
    *,
    frame_weights: np.ndarray | None = None,
    initial_means: np.ndarray | None = None,
) -> Gmm:
    """Fit `[frames, dimensions]` by EM. The defaults are those of the shout paper, section 2.4.

    The Katsavounidis means favor outliers. With hundreds of components, pass `initial_means`
    (`[components, dimensions]`, such as randomly drawn frames) instead.
    """
    if len(frames) < component_count:
        raise ShoutwatchError(
            f"{len(frames)} frames are too few for {component_count} Gaussians; add more audio"
        )
    global_variance = np.maximum(frames.var(axis=0, dtype=np.float64), _EPSILON)
    means = (
        select_katsavounidis_means(frames, component_count)
        if initial_means is None
        else initial_means
    )
    gmm = Gmm(
        np.full(component_count, 1 / component_count),
        means.astype(np.float64),
        np.tile(INITIAL_VARIANCE * global_variance, (component_count, 1)),
    )
    for _ in range(iteration_count):
        gmm = update_parameters(
            gmm, compute_statistics(gmm, frames, frame_weights), VARIANCE_FLOOR * global_variance
        )
    return gmm


def update_parameters(
    gmm: Gmm, statistics: SufficientStatistics, variance_floor: np.ndarray | float
) -> Gmm:
    """Run the M step. A component that explains no frame keeps its mean and variance."""
    weights = statistics.counts + _EPSILON
    means, variances = _compute_pooled_moments(gmm, statistics, _EPSILON)
    return Gmm(weights / weights.sum(), means, np.maximum(variances, variance_floor))


def adapt_gmm(
    prior: Gmm,
    statistics: SufficientStatistics,
    relevance: float = RELEVANCE_FACTOR,
    *,
    adapt_weights: bool = False,
    adapt_variances: bool = False,
) -> Gmm:
    """Move the means of `prior`, and optionally the rest, toward `statistics`, computed with it.

    MAP adaptation: Reynolds, Quatieri and Dunn 2000, equations 11 to 14.
    """
    adaptation_coefficients = statistics.counts / (statistics.counts + relevance)
    new_weights = (
        adaptation_coefficients * statistics.counts / max(statistics.counts.sum(), _EPSILON)
        + (1 - adaptation_coefficients) * prior.weights
    )
    new_means, new_variances = _compute_pooled_moments(prior, statistics, relevance)
    return Gmm(
        new_weights / new_weights.sum() if adapt_weights else prior.weights,
        new_means,
        np.maximum(new_variances, VARIANCE_FLOOR * prior.variances)
        if adapt_variances
        else prior.variances,
    )


def _compute_pooled_moments(
    prior: Gmm, statistics: SufficientStatistics, prior_frames: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and variances of `statistics` and `prior_frames` frames of `prior`."""
    counts = statistics.counts[:, None] + prior_frames
    means = (statistics.sums + prior_frames * prior.means) / counts
    squares = (statistics.squares + prior_frames * (prior.variances + prior.means**2)) / counts
    return means, squares - means**2


class _DensityBatch(NamedTuple):
    rows: slice  # of the frames
    powers: np.ndarray  # [rows, 2 * dimensions + 1]: 1, x and x^2
    densities: np.ndarray  # [rows, components], divided by the row's largest
    max_log_density: np.ndarray  # [rows]


def _iter_densities(gmm: Gmm, frames: np.ndarray) -> Iterator[_DensityBatch]:
    """Yield the weighted density of each component of `gmm`, for batches of `frames`.

    One float32 matrix product scores all components. `x` is taken from the mixture's centre,
    because the expanded square would otherwise cancel in float32.
    """
    center = gmm.center
    means = gmm.means - center
    precisions = 1 / gmm.variances
    constants = gmm.compute_log_peaks() - 0.5 * (means**2 * precisions).sum(axis=1)
    matrix = np.vstack([constants, (means * precisions).T, -0.5 * precisions.T], dtype=np.float32)
    batch_frames = max(_MAX_BATCH_ELEMENTS // max(matrix.shape), 1)
    for start in range(0, len(frames), batch_frames):
        rows = slice(start, start + batch_frames)
        x = np.subtract(frames[rows], center, dtype=np.float32)
        powers = np.hstack([np.ones((len(x), 1), np.float32), x, x * x])
        log_densities = powers @ matrix
        max_log_density = log_densities.max(axis=1)
        log_densities -= max_log_density[:, None]
        np.maximum(log_densities, _MIN_LOG_RATIO, out=log_densities)
        yield _DensityBatch(rows, powers, np.exp(log_densities, out=log_densities), max_log_density)


def score_mixtures(features: Value, mixtures: Sequence[Gmm]) -> Value:
    """Return log-likelihoods `[frames, mixtures]` of `features`, for mixtures of equal size.

    With unit variances, all components share the one square. Otherwise features are centred and
    scaled before they are squared: the expanded square's terms cancel, which ruins integers.
    """
    means = np.concatenate([mixture.means for mixture in mixtures])
    log_peaks = np.stack([mixture.compute_log_peaks() for mixture in mixtures])
    if all((mixture.variances == 1).all() for mixture in mixtures):
        log_normalizer = -0.5 * np.log(2 * np.pi) * means.shape[1]
        linear_terms = ops.dense(
            features, means.T, log_peaks.ravel() - log_normalizer - (means**2).sum(axis=1) / 2
        )
        square = ops.sum(ops.square(features), axis=1, keepdims=True)
        return ops.logsumexp(linear_terms.reshape(-1, *log_peaks.shape), axis=2) + (
            square * -0.5 + log_normalizer
        )
    scales = np.concatenate([(2 * mixture.variances) ** -0.5 for mixture in mixtures])
    distances = ops.sum(ops.square((features[:, None, :] - means) * scales), axis=2)
    return ops.logsumexp(log_peaks - distances.reshape(len(features), *log_peaks.shape), axis=2)
