"""Replays scored homes through the sensor's loudness stage, and counts alerts and misses."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.detection.labels import ALERT_RULES
from shoutwatch.detection.loudness import BlockSummary, Evidence, LoudnessScorer
from shoutwatch.detection.loudness_weights import LoudnessWeights
from shoutwatch_tools.augment.homes import ACTIVITIES, TargetEvent
from shoutwatch_tools.models.learned.layout import CALL_SAMPLES
from shoutwatch_tools.training.learned.scored_homes import ScoredHome

BLOCK_S = CALL_SAMPLES / RATE_HZ
GRACE_S = 2.0  # an alert this long after a shout or scream still belongs to it
MIN_CANDIDATE_SCORE = -7.0  # no loudness has lifted a block from under this to an alert


@dataclass(frozen=True, eq=False)
class HomeTrial:
    """The blocks of one home that could alert, with their loudness evidence."""

    home: ScoredHome
    time_s: np.ndarray  # [blocks]
    evidence: Evidence  # of [blocks]

    @cached_property
    def sound_scores(self) -> np.ndarray:
        """The score of the sound alone, `[blocks]`."""
        return self.evidence.margins.min(axis=1)

    @cached_property
    def negative_mask(self) -> np.ndarray:
        """The blocks at which an alert would be false."""
        mask = np.ones(len(self.time_s), bool)
        for event in self.home.target_events:
            mask[self.get_blocks(event)] = False
        return mask

    @cached_property
    def activities(self) -> np.ndarray:
        """The activity at each block."""
        return get_activities(self.home, self.time_s)

    @cached_property
    def scored_events(self) -> list[TargetEvent]:
        """The shouts and screams, less those on TV that coincide with a real one."""
        events = self.home.target_events
        real = [event for event in events if event.location != "tv"]
        return [e for e in events if e.location != "tv" or not any(map(e.overlaps, real))]

    def get_blocks(self, event: TargetEvent, grace_s: float = GRACE_S) -> slice:
        """Return the blocks from the start of `event` to `grace_s` after its end."""
        return slice(*np.searchsorted(self.time_s, [event.start_s, event.end_s + grace_s]))

    def find_false_alerts(self, scores: np.ndarray, threshold: float) -> np.ndarray:
        """Return the indices of the blocks at which a false alert starts."""
        above = np.flatnonzero(scores >= threshold)
        starts = above[np.diff(self.time_s[above], prepend=-np.inf) >= ALERT_RULES.hold_s]
        return starts[self.negative_mask[starts]]


def replay_home(home: ScoredHome, weights: LoudnessWeights) -> HomeTrial:
    """Run the sensor's room tracker over `home`. Of `weights`, only the classes and scale count."""
    scorer, indices, rows = LoudnessScorer(weights, weights.classes), [], []
    is_candidate = (home.margins.min(axis=1) > MIN_CANDIDATE_SCORE).tolist()
    fields = home.margins.tolist(), home.label_differences.tolist(), home.log_energy.tolist()
    for index, block in enumerate(zip(*fields, strict=True)):
        evidence = scorer.collect_evidence(BlockSummary(*block, is_complete=True))
        if is_candidate[index]:
            indices.append(index)
            rows.append(evidence or Evidence(home.margins[index], 0 * weights.rows[0], 0.0, 0.0))
    evidence = Evidence(*(np.array(column, np.float32) for column in zip(*rows, strict=True)))
    return HomeTrial(home, home.first_time_s + BLOCK_S * np.array(indices), evidence)


def get_activities(home: ScoredHome, time_s: np.ndarray) -> np.ndarray:
    """Return the name of the activity in `home` at each of `time_s`."""
    ends_s = [segment.end_s for segment in home.segments[:-1]]
    names = np.array([segment.activity for segment in home.segments])
    return names[np.searchsorted(ends_s, time_s)]


def compute_daily_weights(homes: Sequence[ScoredHome]) -> dict[str, float]:
    """Return, by activity, how many false alerts a day one false alert in `homes` stands for."""
    durations_s: dict[str, float] = defaultdict(float)
    for home in homes:
        start_s = 0.0
        for segment in home.segments:
            durations_s[segment.activity] += segment.end_s - start_s
            start_s = segment.end_s
    return {name: ACTIVITIES[name].hours_per_day * 3600 / s for name, s in durations_s.items()}


def count_false_alerts_per_day(
    trials: Sequence[HomeTrial], scores: Sequence[np.ndarray], threshold: float
) -> float:
    """`scores` has the `[blocks]` of each trial."""
    weights = compute_daily_weights([trial.home for trial in trials])
    return sum(
        weights[activity]
        for trial, trial_scores in zip(trials, scores, strict=True)
        for activity in trial.activities[trial.find_false_alerts(trial_scores, threshold)]
    )


def compute_alert_rates(
    trials: Sequence[HomeTrial], scores: Sequence[np.ndarray], threshold: float
) -> dict[tuple[str, str], float]:
    """Return the fraction of shouts and screams that alert, by location and label."""
    outcomes = defaultdict(list)
    for trial, trial_scores in zip(trials, scores, strict=True):
        for event in trial.scored_events:
            is_found = (trial_scores[trial.get_blocks(event)] >= threshold).any()
            outcomes[event.location, event.label].append(is_found)
    return {key: float(np.mean(outcomes[key])) for key in sorted(outcomes)}
