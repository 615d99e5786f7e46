"""Declares the sounds that a model can report besides its alerts, with thresholds from homes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY
from shoutwatch.detection.labels import EventRules, SoundLabel
from shoutwatch_tools.augment.homes import PET_ACTIVITY
from shoutwatch_tools.corpus.clip import ALERT_LABELS
from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.training.learned.home_trials import (
    BLOCK_S,
    GRACE_S,
    compute_daily_weights,
    get_activities,
)
from shoutwatch_tools.training.learned.loudness import find_minimum
from shoutwatch_tools.training.learned.scored_homes import ScoredHome

log = logging.getLogger(__name__)

# Each is named after a class, which has the name of its kind. The thresholds are fitted.
SOUND_LABELS = {
    "baby_cry": SoundLabel({}, "baby", window_blocks=12, rules=EventRules(min_block_count=8)),
    "dog_bark": SoundLabel({}, "dog", window_blocks=4, rules=EventRules(min_block_count=6)),
}
# By sensitivity, away from babies and pets. Held-out homes reuse few clips, and real ones have more
# kinds of sound, so the default allows none, and the stricter thresholds keep a margin over that.
FALSE_EVENTS_PER_DAY = {1: 0.0, 2: 0.0, 3: 0.0, 4: 1.0, 5: 5.0}
THRESHOLD_MARGINS = {1: 1.0, 2: 0.5}


def add_sound_labels(model: LearnedModel, homes: Sequence[ScoredHome]) -> LearnedModel:
    """Return `model` with each of SOUND_LABELS that it has the class for, fitted to `homes`."""
    classes = [name for name in model.mixtures if name not in ALERT_LABELS]
    sounds = dict(model.sounds)
    for label, sound in SOUND_LABELS.items():
        if sound.class_name in classes:
            sounds[label], recall = fit_sound_label(sound, classes.index(sound.class_name), homes)
            log.info("held-out homes: %s is reported for %.0f%% of its clips", label, 100 * recall)
    return replace(model, sounds=sounds)


def fit_sound_label(
    sound: SoundLabel, class_index: int, homes: Sequence[ScoredHome]
) -> tuple[SoundLabel, float]:
    """Return `sound` with thresholds, and the fraction of its clips that start a bout by default.

    `class_index` is the column of its class in the homes' margins.
    """
    scores = [_compute_scores(home, class_index, sound.window_blocks) for home in homes]
    daily_weights = compute_daily_weights(homes) | {PET_ACTIVITY: 0.0}

    def count_false_events(threshold: float) -> float:
        count = 0.0
        for home, home_scores in zip(homes, scores, strict=True):
            starts_s = _find_bout_starts(_find_times_above(home, home_scores, threshold), sound)
            count += sum(daily_weights[name] for name in get_activities(home, starts_s - GRACE_S))
        return count

    def find_threshold(max_count: float) -> float:
        return find_minimum(lambda threshold: count_false_events(threshold) <= max_count, 0, 20)

    thresholds = {
        sensitivity: round(find_threshold(count) + THRESHOLD_MARGINS.get(sensitivity, 0), 2)
        for sensitivity, count in FALSE_EVENTS_PER_DAY.items()
    }
    is_found = []
    for home, home_scores in zip(homes, scores, strict=True):
        times_s = _find_times_above(home, home_scores, thresholds[DEFAULT_SENSITIVITY])
        for event in home.pet_events:
            if event.label == sound.class_name:
                is_inside = (times_s > event.start_s) & (times_s < event.end_s + GRACE_S)
                is_found.append(is_inside.sum() >= sound.rules.min_block_count)
    return replace(sound, thresholds=thresholds), sum(is_found) / max(len(is_found), 1)


def _compute_scores(home: ScoredHome, class_index: int, window_blocks: int) -> np.ndarray:
    """Return the class's margin over the best other class, averaged as the sensor does."""
    # The stored margins are those of the likelier alerting label, whose own margin is 0.
    best_other = np.delete(home.margins, class_index, axis=1).min(axis=1, initial=0)
    margins = best_other - home.margins[:, class_index]
    return np.convolve(margins, np.ones(window_blocks) / window_blocks)[: len(margins)]


def _find_times_above(home: ScoredHome, scores: np.ndarray, threshold: float) -> np.ndarray:
    return home.first_time_s + BLOCK_S * np.flatnonzero(scores >= threshold)


def _find_bout_starts(times_s: np.ndarray, sound: SoundLabel) -> np.ndarray:
    """Return when bouts start, given the times of all blocks over the threshold."""
    runs = np.split(times_s, np.flatnonzero(np.diff(times_s) >= sound.rules.hold_s) + 1)
    count = sound.rules.min_block_count
    return np.array([run[count - 1] for run in runs if len(run) >= count])
