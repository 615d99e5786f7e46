"""Rotates and scales the features until they are uncorrelated. No score changes.

Training leaves most directions faint, and those are where a site model tells a site's sounds from
screams. At unit variance they survive 8-bit storage and the integer graph.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shoutwatch_tools.models.gmm import Gmm
from shoutwatch_tools.models.learned.front_end import LearnedFrontEnd
from shoutwatch_tools.models.learned.held_out import PeakBlocks
from shoutwatch_tools.models.learned.linear_form import to_linear_form, to_mixtures

MIN_VARIANCE = 0.01  # of the mean, so that no direction is amplified without bound


def whiten_features(
    front_end: LearnedFrontEnd, mixtures: Mapping[str, Gmm], peaks: PeakBlocks
) -> tuple[LearnedFrontEnd, dict[str, Gmm], PeakBlocks]:
    """Return the three arguments, transformed so that the features of `peaks` are white."""
    frames = peaks.features.reshape(-1, front_end.layout.features)
    mean = frames.mean(axis=0, dtype=np.float64)
    variances, eigenvectors = np.linalg.eigh(np.cov(frames.T))
    deviations = np.sqrt(variances + MIN_VARIANCE * variances.mean())

    def apply_whitening(x: np.ndarray) -> np.ndarray:
        return (x @ eigenvectors / deviations).astype(np.float32)

    bottleneck = {
        "bottleneck.weights": apply_whitening(front_end.arrays["bottleneck.weights"]),
        "bottleneck.bias": apply_whitening(front_end.arrays["bottleneck.bias"] - mean),
    }
    coefficients = to_linear_form(mixtures)
    slopes, offsets = coefficients[..., :-1], coefficients[..., -1]
    return (
        replace(front_end, arrays={**front_end.arrays, **bottleneck}),
        to_mixtures(
            mixtures, np.dstack([slopes @ eigenvectors * deviations, offsets + slopes @ mean])
        ),
        replace(peaks, features=apply_whitening(peaks.features - mean)),
    )
