import numpy as np
import pytest
from hmmlearn.hmm import GaussianHMM

from shoutwatch.detection.hmm import select_frames


def generate_log_energy(seed, frame_count=200):
    rng = np.random.default_rng(seed)
    loud = np.cumsum(rng.random(frame_count) < 0.08) % 2
    return rng.uniform(0.5, 6) * loud + rng.normal(-8, 1, frame_count)


def select_with_hmmlearn(energy):
    x = energy[:, None]
    hmm = GaussianHMM(2, n_iter=1, init_params="", covars_prior=0, implementation="log")
    hmm.startprob_, hmm.transmat_ = np.full(2, 0.5), np.full((2, 2), 0.5)
    hmm.means_ = np.array([[x.max()], [x.min()]])
    hmm.covars_ = np.full((2, 1), 0.1 * x.var())
    hmm.n_features = 1
    previous = None
    while not np.array_equal(high := hmm.predict_proba(x)[:, 0] >= 0.5, previous):
        previous = high
        hmm.fit(x)
    return high


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_hmmlearn(seed):
    energy = generate_log_energy(seed)
    assert np.array_equal(select_frames(energy[None])[0], select_with_hmmlearn(energy))


def test_blocks_are_independent():
    blocks = np.stack([generate_log_energy(seed, 24) for seed in range(60)])
    unbatched = np.concatenate([select_frames(block[None]) for block in blocks])
    assert np.array_equal(select_frames(blocks), unbatched)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("energy", "expected"),
    [
        ([-23.0] * 5, [1] * 5),
        ([3.0], [1]),
        ([0.0, 9.0], [0, 1]),
        ([-23.0] * 199 + [5.0], [0] * 199 + [1]),
        ([5.0] + [-23.0] * 199, [1] + [0] * 199),
        ([0.0, 40.0] * 100, [0, 1] * 100),
    ],
)
def test_degenerate_blocks(energy, expected):
    assert select_frames(np.array([energy]))[0].tolist() == expected
