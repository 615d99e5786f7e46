"""Trains the small classifier that scores a sound of the user's own, in numpy."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from shoutwatch.detection.labels import SoundHead

UNIT_COUNT = 16
STEP_COUNT = 400
BATCH_SIZE = 128  # from each pool of blocks
LEARNING_RATE = 0.02
WEIGHT_DECAY = 0.003
ADAM_BETAS = (0.9, 0.99)
INPUT_NOISE = 0.3  # standard deviation; the features' own is 1
STORED_DECIMALS = 4


def train_head(
    positives: np.ndarray, negative_pools: Sequence[np.ndarray], rng: np.random.Generator
) -> SoundHead:
    """Fit a head by Adam on the logistic loss. Each array is `[blocks, features]`.

    The positives and each of `negative_pools` have the same weight, whatever their sizes.
    """
    feature_count = positives.shape[1]
    head = SoundHead(
        hidden_weights=rng.normal(0, feature_count**-0.5, (feature_count, UNIT_COUNT)),
        hidden_bias=np.zeros(UNIT_COUNT),
        output_weights=rng.normal(0, UNIT_COUNT**-0.5, UNIT_COUNT),
        output_bias=np.zeros(()),
    )
    parameters = vars(head)  # updated in place
    first_moments = {name: np.zeros_like(array) for name, array in parameters.items()}
    second_moments = {name: np.zeros_like(array) for name, array in parameters.items()}
    pools = [positives, *(pool for pool in negative_pools if len(pool))]
    is_positive = np.arange(len(pools) * BATCH_SIZE) < BATCH_SIZE
    first_beta, second_beta = ADAM_BETAS
    for step in range(1, STEP_COUNT + 1):
        batch = np.concatenate([pool[rng.integers(len(pool), size=BATCH_SIZE)] for pool in pools])
        batch += INPUT_NOISE * rng.standard_normal(batch.shape, np.float32)
        rate = LEARNING_RATE * (1 - step / STEP_COUNT)
        rate *= np.sqrt(1 - second_beta**step) / (1 - first_beta**step)
        for name, gradient in compute_gradients(head, batch, is_positive).items():
            first_moments[name] += (1 - first_beta) * (gradient - first_moments[name])
            second_moments[name] += (1 - second_beta) * (gradient**2 - second_moments[name])
            parameters[name] -= rate * first_moments[name] / (np.sqrt(second_moments[name]) + 1e-8)
    return head


def compute_gradients(
    head: SoundHead, features: np.ndarray, is_positive: np.ndarray
) -> dict[str, np.ndarray]:
    """Return by field of `head` the gradient of the mean logistic loss, with weight decay."""
    hidden = np.maximum(features @ head.hidden_weights + head.hidden_bias, 0)
    errors = (expit(hidden @ head.output_weights + head.output_bias) - is_positive) / len(features)
    hidden_errors = np.outer(errors, head.output_weights) * (hidden > 0)
    return {
        "hidden_weights": features.T @ hidden_errors + WEIGHT_DECAY * head.hidden_weights,
        "hidden_bias": hidden_errors.sum(axis=0),
        "output_weights": errors @ hidden + WEIGHT_DECAY * head.output_weights,
        "output_bias": errors.sum(),
    }


def average_heads(heads: Sequence[SoundHead]) -> SoundHead:
    """Return one head whose log odds are the mean of those of `heads`, rounded for the manifest."""
    arrays = (
        np.hstack([head.hidden_weights for head in heads]),
        np.hstack([head.hidden_bias for head in heads]),
        np.hstack([head.output_weights for head in heads]) / len(heads),
        np.mean([head.output_bias for head in heads]),
    )
    return SoundHead(*(np.array(array.round(STORED_DECIMALS)) for array in arrays))
