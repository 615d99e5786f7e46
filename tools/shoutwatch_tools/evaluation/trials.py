"""Converts the clips of one recording to trials, and a detector's scores to their outcomes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shoutwatch.detection.events import EventTracker, Score, Started
from shoutwatch.detection.labels import ALERT_RULES, EventRules
from shoutwatch.detection.scorer import NO_SCORE
from shoutwatch_tools.corpus.clip import ALERT_LABELS, Clip
from shoutwatch_tools.corpus.intervals import Interval, reserve_interval
from shoutwatch_tools.corpus.labels import UNLABELED

GRACE_PERIOD_S = 2.5  # a sound affects the scores for one block, at most 2 s, plus the look-ahead
MAX_SEGMENT_S = 10.0  # the peak score of a longer segment is not comparable with a short clip's
_MIN_TRIAL_S = 0.01  # a shorter remainder comes from rounding


@dataclass(frozen=True)
class DetectionTrial:
    """An entire clip of an alert label, or a segment of up to MAX_SEGMENT_S of any other."""

    clip: Clip
    start_s: float
    end_s: float

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s

    def is_target(self, labels: Sequence[str] = ALERT_LABELS) -> bool:
        """Return whether an event of `labels` is expected in this trial."""
        return self.clip.label in labels

    def is_nontarget(self, labels: Sequence[str] = ALERT_LABELS) -> bool:
        """Return whether an event of `labels` in this trial is known to be false."""
        return self.clip.label not in (*labels, UNLABELED)


@dataclass(frozen=True)
class TrialOutcome:
    score: float  # the highest
    peak_s: float  # the time of that score
    # By sensitivity, the label of each event. A non-target trial has the events that start in it.
    # A target trial has at most one, which may have started earlier, since it was reported then.
    alerts: dict[int, tuple[str, ...]]


def get_label_group(label: str) -> Sequence[str]:
    """Return the labels that have a threshold and an event tracker in common with `label`."""
    return ALERT_LABELS if label in ALERT_LABELS else (label,)


def build_trials(clips: Sequence[Clip], duration_s: float) -> list[DetectionTrial]:
    """Return the trials of one file of `duration_s`. Time outside its `clips` is UNLABELED."""
    reserved: list[Interval] = []
    trials = []
    unlabeled_clip = Clip(clips[0].path, UNLABELED)
    for clip in sorted([*clips, unlabeled_clip], key=lambda clip: clip.label not in ALERT_LABELS):
        start_s, end_s = clip.get_extent_s(duration_s)
        if clip.label in ALERT_LABELS:
            reserve_interval(reserved, start_s, end_s + GRACE_PERIOD_S)
            trials.append(DetectionTrial(clip, start_s, end_s))
            continue
        for free_start_s, free_end_s in reserve_interval(reserved, start_s, end_s):
            segment_count = math.ceil((free_end_s - free_start_s - _MIN_TRIAL_S) / MAX_SEGMENT_S)
            boundaries_s = np.linspace(free_start_s, free_end_s, segment_count + 1).tolist()
            trials += [DetectionTrial(clip, *segment) for segment in pairwise(boundaries_s)]
    return trials


def compute_outcomes(
    trials: Sequence[DetectionTrial],
    scores: Sequence[Score],
    thresholds: Mapping[int, float],
    labels: Sequence[str] = ALERT_LABELS,
    rules: EventRules = ALERT_RULES,
    grace_period_s: float = GRACE_PERIOD_S,
) -> list[TrialOutcome]:
    """Return what the sensor would report for `labels` in each trial, at each of `thresholds`.

    `scores` are those of the trials' file. A trial's scores extend `grace_period_s` past its end.
    """
    times_s = np.array([score.time_s for score in scores])
    best_labels = [max(labels, key=score.__getitem__) for score in scores]
    values = np.array([score[label] for score, label in zip(scores, best_labels, strict=True)])
    edges_s = [(trial.start_s, trial.end_s + grace_period_s) for trial in trials]
    windows = [np.arange(*edges) for edges in np.searchsorted(times_s, edges_s, "right")]
    trial_indices = _assign_scores_to_trials(trials, windows, len(scores), labels)
    event_masks = {
        sensitivity: _replay_events(scores, values, EventTracker(threshold, labels, rules))
        for sensitivity, threshold in thresholds.items()
    }
    outcomes = []
    for trial_index, (trial, window) in enumerate(zip(trials, windows, strict=True)):
        is_target = trial.is_target(labels)
        indices = window if is_target else window[trial_indices[window] == trial_index]
        alerts = {}
        for sensitivity, (is_start, is_in_event) in event_masks.items():
            hits = indices[is_in_event[indices]][:1] if is_target else indices[is_start[indices]]
            alerts[sensitivity] = tuple(best_labels[index] for index in hits)
        if len(indices):
            peak = indices[values[indices].argmax()]
            outcomes.append(TrialOutcome(float(values[peak]), float(times_s[peak]), alerts))
        else:
            outcomes.append(TrialOutcome(NO_SCORE, trial.end_s, alerts))
    return outcomes


def _assign_scores_to_trials(
    trials: Sequence[DetectionTrial],
    windows: Sequence[np.ndarray],
    score_count: int,
    labels: Sequence[str],
) -> np.ndarray:
    """Return the index of the one trial that each score is attributed to, `[scores]`.

    Where `windows` overlap, a target of `labels` has priority, then the sound that is rarer in the
    file (a bark, not the background after it), then the later trial.
    """
    durations_s: Counter[tuple[str, str]] = Counter()
    for trial in trials:
        durations_s[trial.clip.label, trial.clip.kind] += math.ceil(trial.duration_s)

    def get_priority(index: int) -> tuple[bool, bool, float, float]:
        trial = trials[index]
        rarity = -durations_s[trial.clip.label, trial.clip.kind]
        return trial.is_target(labels), trial.is_nontarget(labels), rarity, trial.start_s

    trial_indices = np.full(score_count, -1)
    for index in sorted(range(len(trials)), key=get_priority):
        trial_indices[windows[index]] = index
    return trial_indices


def _replay_events(
    scores: Sequence[Score], values: np.ndarray, tracker: EventTracker
) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks `[scores]`: starts an event, and reaches the threshold within an event."""
    is_above = values >= tracker.threshold
    is_start = np.zeros(len(scores), bool)
    is_open = np.zeros(len(scores), bool)
    if is_above.any():
        for index, score in enumerate(scores):
            is_start[index] = any(isinstance(change, Started) for change in tracker.update(score))
            is_open[index] = tracker.open_event is not None
    return is_start, is_open & is_above
