"""Simulates episodes in random households from scored trials, with the sensor's decision rules."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from shoutwatch.speakers.decision import CALIBRATED_EVENT_COUNT, EpisodeEvidence, select_candidates
from shoutwatch_tools.evaluation.speakers.scoring import ScoredRound

HOUSEHOLDS_PER_ROUND = 50


class Scenario(Enum):
    """What precedes a test clip in its episode. The values are table labels."""

    ONE_EVENT = "one event"
    THREE_EVENTS = "three events"  # two other clips of the same speaker
    SPEAKER_CHANGE = "after another speaker"  # two clips of another, enrolled speaker


@dataclass(frozen=True)
class EpisodeTrial:
    """One speaker's events in one episode. An event is named if its score reaches the threshold."""

    speaker: str
    is_enrolled: bool
    correct_score: float  # of the last event if its candidate is the speaker, or else -inf
    false_score: float  # the highest of any event whose candidate is someone else, or -inf


def simulate_episodes(
    scored_round: ScoredRound,
    speaker_count: int,
    scenario: Scenario,
    rng: np.random.Generator,
    repeat_clips: bool = False,
) -> Iterator[EpisodeTrial]:
    """Yield a trial for each test clip in each of HOUSEHOLDS_PER_ROUND random households.

    A household is `speaker_count` of the round's enrolled speakers, and the others are strangers.
    Speakers with too few clips for THREE_EVENTS are skipped, unless `repeat_clips` is set.
    """
    names = list(scored_round.round.enrollments)
    speakers = [clip.speaker for clip in scored_round.round.tests]
    indices_by_speaker = defaultdict(list)
    for index, speaker in enumerate(speakers):
        indices_by_speaker[speaker].append(index)
    for _ in range(HOUSEHOLDS_PER_ROUND):
        columns = rng.choice(len(names), speaker_count, replace=False)
        household = [names[column] for column in columns]
        candidates = select_candidates(
            scored_round.scores[:, columns], scored_round.noise_scores[:, columns]
        )
        candidate_names = [household[index] for index in candidates.indices]
        normalized_scores = candidates.normalized_scores.tolist()
        for test_index, speaker in enumerate(speakers):
            if scenario is Scenario.SPEAKER_CHANGE:
                others = [
                    name for name in household if name != speaker and indices_by_speaker[name]
                ]
                if not others:
                    continue
                history = _sample_history(
                    indices_by_speaker[others[rng.integers(len(others))]], rng
                )
            elif scenario is Scenario.THREE_EVENTS:
                pool = [index for index in indices_by_speaker[speaker] if index != test_index]
                if len(pool) < CALIBRATED_EVENT_COUNT - 1 and not repeat_clips:
                    continue
                history = _sample_history(pool or [test_index], rng)
            else:
                history = []
            evidence = EpisodeEvidence()
            correct_score = false_score = -np.inf
            for index in (*history, test_index):
                score = evidence.add_event(candidate_names[index], normalized_scores[index])
                if speakers[index] != speaker or not candidates.has_margin[index]:
                    continue
                if candidate_names[index] != speaker:
                    false_score = max(false_score, score)
                elif index == test_index:
                    correct_score = score
            yield EpisodeTrial(speaker, speaker in household, correct_score, false_score)


def _sample_history(pool: Sequence[int], rng: np.random.Generator) -> list[int]:
    """Sample the earlier events of an episode from `pool`, without replacement if it suffices."""
    order = rng.permutation(len(pool)).tolist()
    return [pool[order[position % len(pool)]] for position in range(CALIBRATED_EVENT_COUNT - 1)]
