"""The rules that turn speaker scores into a name, for the sensor and for evaluation alike.

The constants were chosen on speakers of the training split; docs/speaker-accuracy.md has the rates.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

MIN_SCORE_MARGIN = 0.03  # over the second-best speaker; a smaller margin is ambiguous
NOISE_WEIGHT = 0.5  # the smallest weight at which impostors score in noise as they do in quiet
# The mean of n other speakers' scores is weighted by n / (n + HOUSEHOLD_PRIOR_COUNT). That
# matches the weights of a logistic regression with 2 and with 5 enrolled speakers.
HOUSEHOLD_PRIOR_COUNT = 1.4

# The mean score of n events is multiplied by n ** EPISODE_EXPONENT. Independent events would have
# the exponent 0.5, but one impostor's events are correlated, so the factor also stops growing.
EPISODE_EXPONENT = 0.2
CALIBRATED_EVENT_COUNT = 3
# Each event is another opportunity for a false accept. Subtracting this from all but the first
# leaves most of an episode's false accept rate to its first event, which is often the only one.
LATER_EVENT_PENALTY = 0.06
# With a larger gain, a stranger who shouts after an enrolled speaker inherits that name too often.
MAX_EPISODE_GAIN = 0.15


@dataclass(frozen=True, eq=False)
class Candidates:
    """The best-scoring enrolled speaker of each event. All arrays are `[events]`."""

    indices: np.ndarray
    normalized_scores: np.ndarray  # the score minus what the room and the noise explain
    has_margin: np.ndarray  # whether the score exceeds all others by MIN_SCORE_MARGIN


def select_candidates(
    scores: np.ndarray, noise_scores: np.ndarray, normalize_by_household: bool = True
) -> Candidates:
    """Select each event's best speaker from `scores` `[events, speakers]`.

    An embedding also encodes the room, the microphone and the noise, so any voice scores higher
    where the speakers were enrolled. The larger of two estimates of that offset is subtracted:
    from `noise_scores`, the scores of the event's pauses in the same shape, and, if
    `normalize_by_household`, from the event's scores for the other speakers (as in T-norm).
    """
    indices = scores.argmax(axis=1)
    rows = np.arange(len(scores))
    best_scores = scores[rows, indices]
    offsets = NOISE_WEIGHT * np.maximum(noise_scores[rows, indices], 0)
    if normalize_by_household:
        other_sums = scores.sum(axis=1) - best_scores
        other_count = scores.shape[1] - 1
        offsets = np.maximum(offsets, other_sums / (other_count + HOUSEHOLD_PRIOR_COUNT))
    has_margin = (scores > best_scores[:, None] - MIN_SCORE_MARGIN).sum(axis=1) == 1
    return Candidates(indices, best_scores - offsets, has_margin)


class EpisodeEvidence:
    """Accumulates the normalised scores of one episode's events, separately for each candidate.

    An event supports only its own best speaker, so two people who take turns are not averaged.
    """

    def __init__(self) -> None:
        self._score_sums: dict[Hashable, float] = defaultdict(float)
        self._event_counts: dict[Hashable, int] = defaultdict(int)

    def add_event(self, candidate: Hashable, normalized_score: float) -> float:
        """Record an event whose best speaker is `candidate`, and return its combined score.

        The first event keeps its `normalized_score`. For later events, the result is at most
        LATER_EVENT_PENALTY below it, and at most MAX_EPISODE_GAIN above it.
        """
        penalty = LATER_EVENT_PENALTY if self._event_counts else 0.0
        self._score_sums[candidate] += normalized_score
        self._event_counts[candidate] += 1
        event_count = self._event_counts[candidate]
        factor = min(event_count, CALIBRATED_EVENT_COUNT) ** EPISODE_EXPONENT
        pooled_score = factor * self._score_sums[candidate] / event_count
        combined_score = max(pooled_score, normalized_score) - penalty
        return min(combined_score, normalized_score + MAX_EPISODE_GAIN)
