import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.mixture import GaussianMixture

from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.models import gmm


def generate_clusters(seed=0, offset=0.0):
    rng = np.random.default_rng(seed)
    centers = rng.normal(0, 2, (4, 5))
    return (offset + centers[rng.integers(4, size=3000)] + rng.normal(size=(3000, 5))).astype("f4")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("offset", [0.0, 300.0])
def test_fit_matches_scikit_learn(offset):
    frames = generate_clusters(offset=offset)
    frames_float64 = frames.astype(float)
    oracle = GaussianMixture(
        4,
        covariance_type="diag",
        max_iter=4,
        tol=0,
        reg_covar=0,
        weights_init=np.full(4, 0.25),
        means_init=gmm.select_katsavounidis_means(frames, 4).astype(float),
        precisions_init=np.tile(1 / (0.1 * frames_float64.var(axis=0)), (4, 1)),
    ).fit(frames_float64)

    fitted = gmm.fit_gmm(frames, 4)

    np.testing.assert_allclose(fitted.weights, oracle.weights_, atol=1e-4)
    np.testing.assert_allclose(fitted.means, oracle.means_, atol=1e-3)
    np.testing.assert_allclose(fitted.variances, oracle.covariances_, rtol=1e-3)
    np.testing.assert_allclose(
        fitted.compute_log_likelihood(frames), oracle.score_samples(frames_float64), atol=2e-3
    )


def test_initial_means_are_farthest_points():
    frames = generate_clusters()
    start = gmm.select_katsavounidis_means(frames, 6)

    assert (start[0] == frames[np.linalg.norm(frames, axis=1).argmax()]).all()
    for n in range(1, 6):
        assert (start[n] == frames[cdist(frames, start[:n]).min(axis=1).argmax()]).all()


def test_frame_weights_equal_repetition():
    frames = generate_clusters()
    model = gmm.fit_gmm(frames, 4)
    weights = np.arange(len(frames)) % 4

    weighted = gmm.compute_statistics(model, frames, weights)
    repeated = gmm.compute_statistics(model, frames.repeat(weights, axis=0))

    np.testing.assert_allclose(weighted.counts, repeated.counts, rtol=1e-4)
    np.testing.assert_allclose(weighted.squares, repeated.squares, rtol=1e-4)


def test_adaptation_matches_closed_form():
    prior = gmm.Gmm(np.array([0.5, 0.5]), np.array([[0.0], [50.0]]), np.ones((2, 1)))
    statistics = gmm.compute_statistics(prior, np.full((16, 1), 2.0))

    means_only = gmm.adapt_gmm(prior, statistics, relevance=16)
    fully_adapted = gmm.adapt_gmm(
        prior, statistics, relevance=16, adapt_weights=True, adapt_variances=True
    )

    np.testing.assert_allclose(means_only.means, [[1], [50]], atol=1e-5)
    assert (means_only.variances == 1).all() and (means_only.weights == 0.5).all()
    np.testing.assert_allclose(fully_adapted.weights, [0.6, 0.4], atol=1e-5)
    np.testing.assert_allclose(fully_adapted.variances, [[1.5], [1]], atol=1e-4)


def test_identical_frames_give_finite_model():
    model = gmm.fit_gmm(np.ones((50, 3), np.float32))

    assert np.isfinite(model.compute_log_likelihood(generate_clusters()[:, :3])).all()


def test_rejects_too_few_frames():
    with pytest.raises(ShoutwatchError, match="too few"):
        gmm.fit_gmm(generate_clusters()[:3])
