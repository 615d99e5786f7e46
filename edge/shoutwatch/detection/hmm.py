"""Frame selection by a two-state HMM on log energy (Pohjalainen, Alku and Kinnunen, section 2.3).

No block's result depends on the others. The same arithmetic runs on floats for one block, where
numpy's overhead would be most of the cost, and on arrays for many.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

INITIAL_VARIANCE = 0.1  # as a fraction of the block's variance: the paper's R
MIN_VARIANCE = 1e-3  # as the same fraction; keeps a state from collapsing onto one frame
MIN_BLOCK_VARIANCE = 1e-8  # a block whose log energy varies less has no high and low part
MAX_ITERATIONS = 30
MIN_BATCH_BLOCKS = 40  # fewer blocks are faster one by one
EPSILON = 1e-100  # added to probabilities, so that no product of them is all zero

Value = Any  # a float for one block, or an array `[blocks]`
# The posterior of one state in each frame, and its expected transitions to high and to low.
_Counts = tuple[list[Value], Value, Value]


class _State(NamedTuple):
    mean: Value
    variance: Value = INITIAL_VARIANCE
    initial: Value = 0.5  # the probability of this state in the first frame
    to_high: Value = 0.5
    to_low: Value = 0.5


def select_frames(log_energy: np.ndarray) -> np.ndarray:
    """Return a mask of the frames in the high state, for `log_energy` of `[blocks, frames]`.

    Every block keeps at least one frame.
    """
    energy = np.asarray(log_energy, np.float64)
    if len(energy) < MIN_BATCH_BLOCKS:
        return np.array(list(map(_select_in_block, energy.tolist())), bool).reshape(energy.shape)
    selected = np.ones(energy.shape, bool)
    for index in _select_in_batch(energy, selected):
        selected[index] = _select_in_block(energy[index].tolist())
    selected[~selected.any(axis=1)] = True
    return selected


def _standardize(energy: Sequence[Value]) -> tuple[list[Value], Value]:
    """Return the frames of `energy` with zero mean and unit variance, and whether they vary."""
    mean = sum(energy) / len(energy)
    centered = [value - mean for value in energy]
    variance = sum(map(operator.mul, centered, centered)) / len(energy)
    scale = (variance + EPSILON) ** -0.5
    return [value * scale for value in centered], variance > MIN_BLOCK_VARIANCE


def _select_in_block(energy: list[float]) -> list[bool]:
    x, is_varied = _standardize(energy)
    high, low = _State(max(x)), _State(min(x))
    is_high: list[bool] = []
    for _ in range(MAX_ITERATIONS if is_varied else 0):
        previous = is_high
        is_high, high_counts, low_counts = _compute_posteriors(x, high, low, math.exp)
        if is_high == previous:
            break
        high, low = _estimate_state(x, *high_counts), _estimate_state(x, *low_counts)
    return is_high if any(is_high) else [True] * len(x)


def _select_in_batch(energy: np.ndarray, selected: np.ndarray) -> np.ndarray:
    """Set the rows of `selected`. Return the indices of the few that have not converged."""
    columns, is_varied = _standardize(list(energy.T))
    active = np.flatnonzero(is_varied)
    x = np.array(columns)[:, active]  # [frames, active blocks]
    high, low = _State(x.max(axis=0)), _State(x.min(axis=0))
    for iteration in range(MAX_ITERATIONS):
        frames = list(np.ascontiguousarray(x))
        columns, high_counts, low_counts = _compute_posteriors(frames, high, low, np.exp)
        high, low = _estimate_state(frames, *high_counts), _estimate_state(frames, *low_counts)
        is_high = np.stack(columns, axis=1)
        has_changed = (is_high != selected[active]).any(axis=1) | (iteration == 0)
        selected[active] = is_high
        active, x = active[has_changed], x[:, has_changed]
        if len(active) < MIN_BATCH_BLOCKS:
            return active
        high, low = (_State(*(value[has_changed] for value in state)) for state in (high, low))
    return active[:0]


def _compute_posteriors(
    x: Sequence[Value], high: _State, low: _State, exp: Callable[[Value], Value]
) -> tuple[list[Value], _Counts, _Counts]:
    """Return whether each frame of `x` is likelier high than low, and each state's counts.

    `h` and `l` are the two states, so that `hl` is the transition from high to low.
    """
    mean_h, variance_h, prior_h, hh, hl = high
    mean_l, variance_l, prior_l, lh, ll = low
    scale_h, scale_l = variance_h**-0.5, variance_l**-0.5
    forward, densities = [], []
    for value in x:
        z_h, z_l = (value - mean_h) * scale_h, (value - mean_l) * scale_l
        half_log_ratio = (z_l * z_l - z_h * z_h) * 0.25
        offset = abs(half_log_ratio)  # so that the larger exponent is 0
        density_h = exp(half_log_ratio - offset) * scale_h + EPSILON
        density_l = exp(-half_log_ratio - offset) * scale_l + EPSILON
        alpha_h, alpha_l = prior_h * density_h, prior_l * density_l
        total = alpha_h + alpha_l
        alpha_h, alpha_l = alpha_h / total, alpha_l / total
        forward.append((alpha_h, alpha_l))
        densities.append((density_h, density_l))
        prior_h, prior_l = alpha_h * hh + alpha_l * lh, alpha_h * hl + alpha_l * ll

    posteriors_h, posteriors_l = [alpha_h], [alpha_l]  # from the last frame to the first
    beta_h = beta_l = 1.0
    count_hh = count_hl = count_lh = count_ll = EPSILON
    for (alpha_h, alpha_l), (density_h, density_l) in zip(
        forward[-2::-1], densities[:0:-1], strict=True
    ):
        next_h, next_l = density_h * beta_h, density_l * beta_l
        beta_h, beta_l = hh * next_h + hl * next_l, lh * next_h + ll * next_l
        total = alpha_h * beta_h + alpha_l * beta_l
        next_h, next_l = next_h / total, next_l / total
        beta_h, beta_l = beta_h / total, beta_l / total
        count_hh, count_hl = count_hh + alpha_h * hh * next_h, count_hl + alpha_h * hl * next_l
        count_lh, count_ll = count_lh + alpha_l * lh * next_h, count_ll + alpha_l * ll * next_l
        posteriors_h.append(alpha_h * beta_h)
        posteriors_l.append(alpha_l * beta_l)
    posteriors_h.reverse()
    posteriors_l.reverse()
    return (
        list(map(operator.ge, posteriors_h, posteriors_l)),
        (posteriors_h, count_hh, count_hl),
        (posteriors_l, count_lh, count_ll),
    )


def _estimate_state(
    x: Sequence[Value], posteriors: list[Value], to_high_count: Value, to_low_count: Value
) -> _State:
    total = first_moment = second_moment = 0.0
    for value, posterior in zip(x, posteriors, strict=True):
        weight = posterior + EPSILON
        total, first_moment = total + weight, first_moment + weight * value
        second_moment = second_moment + weight * value * value
    mean = first_moment / total
    excess = second_moment / total - mean * mean - MIN_VARIANCE
    count = to_high_count + to_low_count
    variance = MIN_VARIANCE + excess * (excess > 0)
    return _State(
        mean, variance, posteriors[0] + EPSILON, to_high_count / count, to_low_count / count
    )
