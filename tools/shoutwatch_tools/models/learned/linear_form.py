"""GMMs of unit variance, as planes.

A component's log density is linear in the features, but for a term that all classes share and that
no score depends on. A plane is its slopes and then its offset. Weights need not sum to one: they
also hold the class's prior.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from shoutwatch_tools.models.gmm import Gmm


def to_linear_form(mixtures: Mapping[str, Gmm]) -> np.ndarray:
    """Return the planes of `mixtures`, `[classes, components, features + 1]`."""
    means = np.stack([gmm.means for gmm in mixtures.values()])
    log_weights = np.log([gmm.weights for gmm in mixtures.values()])
    return np.dstack([means, log_weights - (means**2).sum(axis=2) / 2])


def to_mixtures(classes: Iterable[str], coefficients: np.ndarray) -> dict[str, Gmm]:
    """Return by class the GMMs of `coefficients`, which are planes as from `to_linear_form`."""
    means = coefficients[..., :-1]
    weights = np.exp(coefficients[..., -1] + (means**2).sum(axis=2) / 2)
    return {c: Gmm(weights[i], means[i], np.ones_like(means[i])) for i, c in enumerate(classes)}
