"""Detection metrics. Higher scores mean "target", and a score at the threshold is accepted."""

import numpy as np
from numpy.typing import ArrayLike


def compute_det_curve(
    target_scores: ArrayLike, nontarget_scores: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (false positive rates, miss rates, thresholds) at each distinct score and above all.

    The thresholds ascend, so false positive rates fall from 1 to 0 and miss rates rise from 0 to 1.
    """
    targets = np.sort(np.ravel(target_scores))
    nontargets = np.sort(np.ravel(nontarget_scores))
    if not len(targets) or not len(nontargets):
        raise ValueError(
            f"{len(targets)} target and {len(nontargets)} non-target scores: both are needed"
        )
    thresholds = np.append(np.union1d(targets, nontargets), np.inf)
    false_positive_counts = len(nontargets) - np.searchsorted(nontargets, thresholds)
    miss_counts = np.searchsorted(targets, thresholds)
    return false_positive_counts / len(nontargets), miss_counts / len(targets), thresholds


def compute_equal_error_rate(target_scores: ArrayLike, nontarget_scores: ArrayLike) -> float:
    """Return the rate, 0 to 1, at which the DET curve has equal miss and false positive rates."""
    false_positive_rates, miss_rates, _ = compute_det_curve(target_scores, nontarget_scores)
    return float(np.interp(0, miss_rates - false_positive_rates, miss_rates))


def compute_miss_rate_at(
    target_scores: ArrayLike, nontarget_scores: ArrayLike, max_false_positive_rate: float
) -> float:
    """Return the miss rate at the lowest threshold within `max_false_positive_rate`."""
    false_positive_rates, miss_rates, _ = compute_det_curve(target_scores, nontarget_scores)
    return float(miss_rates[np.argmax(false_positive_rates <= max_false_positive_rate)])


def compute_poisson_interval(event_count: int, confidence: float = 0.95) -> tuple[float, float]:
    """Return exact bounds on the expected count, having observed `event_count` (Garwood 1936)."""
    from scipy.special import gammaincinv  # imported late, since it takes 0.25 s to load

    tail_probability = (1 - confidence) / 2
    lower_bound = gammaincinv(event_count, tail_probability) if event_count else 0.0
    return float(lower_bound), float(gammaincinv(event_count + 1, 1 - tail_probability))
