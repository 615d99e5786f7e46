"""Scores and bouts of one sound label. Neither loudness nor the site model applies to sounds."""

from collections import deque

import numpy as np

from shoutwatch.detection.bundle import Bundle
from shoutwatch.detection.events import (
    Ended,
    EventTracker,
    Score,
    SoundEnded,
    SoundStarted,
    Started,
)
from shoutwatch.detection.scorer import NO_SCORE, ScoredBlock


def compute_class_margin(likelihoods: list[float], class_index: int) -> float:
    """Return the log-likelihood at `class_index`, minus the best of the other `likelihoods`."""
    others = likelihoods[:class_index] + likelihoods[class_index + 1 :]
    return likelihoods[class_index] - max(others)


class SoundTracker:
    """Scores the sound `label` of `bundle` block by block, and tracks its bouts."""

    def __init__(self, bundle: Bundle, label: str) -> None:
        self._sound = sound = bundle.sounds[label]
        self._class_index = bundle.classes.index(sound.class_name) if sound.class_name else 0
        self._window: deque[float] = deque(maxlen=sound.window_blocks)
        self._events = EventTracker(np.inf, [label], sound.rules)

    @property
    def is_in_bout(self) -> bool:
        return self._events.open_event is not None

    def compute_score(self, block: ScoredBlock) -> float:
        """Return the sound's score for the next `block`, from all frames of that block."""
        if block.is_silent:
            self._window.clear()
            return NO_SCORE
        frame_count = len(block.frame_likelihoods)
        if head := self._sound.head:
            means = np.add.reduce(block.frame_features, dtype=np.float64) / frame_count
            self._window.append(float(head.compute_log_odds(means)))
        else:
            sums = np.add.reduce(block.frame_likelihoods, dtype=np.float64).tolist()
            self._window.append(compute_class_margin(sums, self._class_index) / frame_count)
        return max(sum(self._window) / len(self._window), NO_SCORE)

    def update(self, score: Score, sensitivity: int) -> list[SoundStarted | SoundEnded]:
        """Return the bouts that end or start with `score`."""
        self._events.threshold = self._sound.thresholds[sensitivity]
        return list(map(_to_sound_output, self._events.update(score)))

    def close(self) -> list[SoundStarted | SoundEnded]:
        """End the open bout, at a gap or at the end of the audio."""
        self._window.clear()
        return list(map(_to_sound_output, self._events.close()))


def _to_sound_output(change: Started | Ended) -> SoundStarted | SoundEnded:
    return SoundStarted(change.event) if isinstance(change, Started) else SoundEnded(change.event)
