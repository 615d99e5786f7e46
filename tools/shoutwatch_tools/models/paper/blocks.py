"""Groups frames into the paper's 2 s blocks, and scores them with the sensor's code."""

from collections.abc import Mapping

import numpy as np

from shoutwatch.detection.hmm import select_frames
from shoutwatch.detection.scorer import compute_block_scores
from shoutwatch_tools.models.gmm import Gmm, compute_log_likelihoods

BLOCK_FRAMES = 200
SHIFT_FRAMES = 100


def compute_block_indices(frame_count: int, shift_frames: int = SHIFT_FRAMES) -> np.ndarray:
    """Return frame indices `[blocks, frames]`. The last block ends at `frame_count`."""
    length = min(frame_count, BLOCK_FRAMES)
    starts = [*range(0, frame_count - length, shift_frames), frame_count - length]
    return np.add.outer(starts, np.arange(length))


def select_loud_frames(log_energy: np.ndarray) -> np.ndarray:
    """Return the indices of the training frames: those in the HMM's high-energy state.

    `log_energy` is `[frames]`. Each index occurs once.
    """
    blocks = compute_block_indices(len(log_energy), shift_frames=BLOCK_FRAMES)
    return np.unique(blocks[select_frames(log_energy[blocks])])


def score_blocks(
    mixtures: Mapping[str, Gmm], features: np.ndarray, log_energy: np.ndarray
) -> np.ndarray:
    """Return the higher of each block's shout and scream score, `[blocks]`.

    `mixtures` is by label, `features` is `[frames, dimensions]` and `log_energy` is `[frames]`.
    """
    blocks = compute_block_indices(len(features))
    likelihoods = compute_log_likelihoods(mixtures.values(), features)
    scores, _ = compute_block_scores(likelihoods[blocks], log_energy[blocks], list(mixtures))
    return scores.max(axis=1)
