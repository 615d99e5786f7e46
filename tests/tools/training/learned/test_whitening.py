import numpy as np

from shoutwatch_tools.models.learned.front_end import LearnedFrontEnd
from shoutwatch_tools.models.learned.held_out import PeakBlocks
from shoutwatch_tools.models.learned.layout import NetworkLayout
from shoutwatch_tools.models.learned.linear_form import to_mixtures
from shoutwatch_tools.training.learned.whitening import whiten_features


def test_whitening_preserves_scores():
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(200, 3, 6, 8))
    arrays = {"bottleneck.weights": rng.normal(size=(8, 4)), "bottleneck.bias": rng.normal(size=4)}

    def compute_features(arrays):
        return hidden @ arrays["bottleneck.weights"] + arrays["bottleneck.bias"]

    peaks = PeakBlocks(compute_features(arrays), rng.normal(size=(200, 3, 6)), np.zeros(200))
    mixtures = to_mixtures(["scream", "other"], rng.normal(size=(2, 3, 5)))
    front_end, whitened_mixtures, whitened_peaks = whiten_features(
        LearnedFrontEnd(NetworkLayout(features=4), arrays), mixtures, peaks
    )
    np.testing.assert_allclose(
        whitened_peaks.score_scenes(whitened_mixtures), peaks.score_scenes(mixtures), atol=1e-3
    )
    np.testing.assert_allclose(
        compute_features(front_end.arrays), whitened_peaks.features, atol=1e-4
    )
    np.testing.assert_allclose(
        np.cov(whitened_peaks.features.reshape(-1, 4).T), np.eye(4), atol=0.25
    )
