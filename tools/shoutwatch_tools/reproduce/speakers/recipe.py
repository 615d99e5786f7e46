"""The GMM-UBM system of Hansen, Nandwana and Shokouhi 2017, sections V.B and VII."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.special import logsumexp

from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.evaluation.speakers.scoring import AS_RECORDED, ScoredRound
from shoutwatch_tools.evaluation.speakers.trials import TrialRound
from shoutwatch_tools.models import gmm

UBM_COMPONENTS = 512
FRAMES_PER_COMPONENT = 400  # larger training sets are subsampled to this
EM_ITERATIONS = 10

Features = Mapping[Clip, np.ndarray]


def fit_mixture(frames: np.ndarray, component_count: int) -> gmm.Gmm:
    """Fit a GMM of `component_count` Gaussians to a sample of `frames` `[frames, dimensions]`."""
    sample = np.random.default_rng(0).permutation(frames)[: FRAMES_PER_COMPONENT * component_count]
    return gmm.fit_gmm(
        sample, component_count, EM_ITERATIONS, initial_means=sample[:component_count]
    )


def score_rounds(
    rounds: Sequence[TrialRound], ubm: gmm.Gmm, features: Features
) -> Iterator[ScoredRound]:
    """Score `rounds` by mean log-likelihood ratio, with `ubm`'s means and variances MAP-adapted."""
    for trial_round in rounds:
        tests = [features[clip] for clip in trial_round.tests]
        frames = np.concatenate(tests)
        lengths = np.array([len(test) for test in tests])
        ubm_log_likelihood = ubm.compute_log_likelihood(frames)
        columns = []
        for enrollment_clips in trial_round.enrollments.values():
            statistics = gmm.compute_statistics(
                ubm, _collect_enrollment_frames(enrollment_clips, features)
            )
            speaker_model = gmm.adapt_gmm(ubm, statistics, adapt_variances=True)
            ratios = speaker_model.compute_log_likelihood(frames) - ubm_log_likelihood
            columns.append(np.add.reduceat(ratios, np.cumsum(lengths) - lengths) / lengths)
        scores = np.stack(columns, axis=1)
        yield ScoredRound(trial_round, AS_RECORDED, scores, np.zeros_like(scores))


def _collect_enrollment_frames(clips: Sequence[Clip], features: Features) -> np.ndarray:
    """Collect an equal number of frames for each label in `clips` (section V.C)."""
    labels = sorted({clip.label for clip in clips})
    styles = [
        np.concatenate([features[clip] for clip in clips if clip.label == label])
        for label in labels
    ]
    return np.concatenate(sample_equal_lengths(styles))


def sample_equal_lengths(pools: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Subsample each of `pools` at even intervals to the length of the shortest."""
    frame_count = min(map(len, pools))
    return [pool[np.arange(frame_count) * len(pool) // frame_count] for pool in pools]


def estimate_kl_divergence(f: gmm.Gmm, g: gmm.Gmm) -> float:
    """Estimate KL(f || g) in nats by the variational approximation of Hershey and Olsen 2007."""
    self_term = logsumexp(-_compute_component_divergences(f, f), axis=1, b=f.weights)
    cross_term = logsumexp(-_compute_component_divergences(f, g), axis=1, b=g.weights)
    return float(f.weights @ (self_term - cross_term))


def _compute_component_divergences(f: gmm.Gmm, g: gmm.Gmm) -> np.ndarray:
    """Return the Kullback-Leibler divergences, `[components of f, components of g]`, in nats."""
    ratios = f.variances[:, None] / g.variances
    squared_distances = (f.means[:, None] - g.means) ** 2 / g.variances
    return np.asarray(0.5 * (ratios + squared_distances - 1 - np.log(ratios)).sum(axis=2))
