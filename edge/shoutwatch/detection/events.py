"""Scores, events, and the tracker that turns one into the other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from shoutwatch.detection.bundle import TARGETS
from shoutwatch.detection.labels import ALERT_RULES, EventRules

TIME_TOLERANCE_S = 1e-6  # for the rounding of differences between block times


@dataclass(frozen=True, slots=True)
class Score(Mapping[str, float]):
    """One block's score for each label, as in `score["scream"]`. Times count from the first sample.

    It holds the alert labels, which are on one scale, and each sound that is switched on.
    """

    time_s: float  # how much audio the detector needed to compute it
    by_label: Mapping[str, float]
    level_dbfs: float  # of the block's loudest call
    start_s: float  # of the selected frames
    end_s: float
    # The block's peak level against the room, where loudness is on and the room's level is known.
    over_talk_db: float | None = None
    over_quiet_db: float | None = None

    def __getitem__(self, label: str) -> float:
        return self.by_label[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_label)

    def __len__(self) -> int:
        return len(self.by_label)

    @property
    def shout(self) -> float:
        return self.by_label["shout"]

    @property
    def scream(self) -> float:
        return self.by_label["scream"]

    @property
    def label(self) -> str:
        """The alert label with the highest score."""
        return max(TARGETS, key=self.by_label.__getitem__)

    @property
    def best(self) -> float:
        """The highest score of an alert label."""
        return self.by_label[self.label]


@dataclass(frozen=True)
class Event:
    label: str
    start_s: float
    alert_s: float  # how much audio the detector needed to report it
    end_s: float  # so far, until the event has ended
    score: float  # at `alert_s`
    peak_score: float
    level_dbfs: float  # the highest so far
    over_talk_db: float | None = None  # at `alert_s`, as in Score
    over_quiet_db: float | None = None


@dataclass(frozen=True, eq=False)
class BlockFeatures:
    """What the site model learns from: some blocks that alerted, or nearly did. It is no audio."""

    vectors: np.ndarray  # [blocks, features], the network's features over the selected frames
    margins: np.ndarray  # [blocks], the score that decided the event, minus the threshold

    def __len__(self) -> int:
        return len(self.margins)

    def __getitem__(self, blocks: np.ndarray | slice) -> Self:
        return type(self)(self.vectors[blocks], self.margins[blocks])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Return the blocks of all `parts`, of which there is at least one."""
        vectors = np.concatenate([part.vectors for part in parts])
        return cls(vectors, np.concatenate([part.margins for part in parts]))


@dataclass(frozen=True)
class Started:
    """An alert begins. `features` is None if the bundle's graph has no `features` output."""

    event: Event
    features: BlockFeatures | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Ended:
    """An alert is over. `features` covers the whole event, and replaces that of Started."""

    event: Event
    features: BlockFeatures | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Suppressed:
    """An event is over that would have been an alert without the site model."""

    event: Event
    features: BlockFeatures | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class SoundStarted:
    """A bout of a sound such as `baby_cry` begins. It is not an alert."""

    event: Event


@dataclass(frozen=True)
class SoundEnded:
    """A bout of a sound is over."""

    event: Event


class EventTracker:
    """Turns the highest score among `labels` into events, of which at most one is open."""

    def __init__(
        self, threshold: float, labels: Sequence[str] = TARGETS, rules: EventRules = ALERT_RULES
    ) -> None:
        self.threshold = threshold
        self._labels = labels
        self._rules = rules
        self._event: Event | None = None  # open, or still short of `rules.min_block_count`
        self._block_count = 0  # of `_event`, at or above the threshold
        self._last_above_s = 0.0  # when a score last reached the threshold
        self._previous_end_s = 0.0  # where the previous event ended

    @property
    def open_event(self) -> Event | None:
        """The event that has started and not ended, if there is one."""
        return self._event if self._block_count >= self._rules.min_block_count else None

    def update(self, score: Score) -> list[Started | Ended]:
        """Take the next block's `score`, and return the events that end or start with it."""
        label = max(self._labels, key=score.by_label.__getitem__)
        is_above = score.by_label[label] >= self.threshold
        changes: list[Started | Ended] = []
        if self._event:
            is_too_long = score.time_s - self._event.alert_s >= self._rules.max_duration_s
            pause_s = 0 if is_above else score.time_s - self._last_above_s
            if is_too_long or pause_s >= self._rules.hold_s - TIME_TOLERANCE_S:
                changes += self.close()
        if is_above:
            changes += self._add_block(score, label)
        return changes

    def close(self) -> list[Ended]:
        """End the open event, if there is one."""
        ended = [Ended(event)] if (event := self.open_event) else []
        if self._event:
            self._previous_end_s = self._event.end_s
        self._event = None
        self._block_count = 0
        return ended

    def _add_block(self, score: Score, label: str) -> list[Started]:
        value = score.by_label[label]
        start_s = max(score.start_s, self._previous_end_s)
        event = self._event or Event(
            label, start_s, score.time_s, start_s, value, value, score.level_dbfs
        )
        self._event = replace(
            event,
            end_s=max(event.end_s, score.end_s),
            peak_score=max(event.peak_score, value),
            level_dbfs=max(event.level_dbfs, score.level_dbfs),
        )
        self._last_above_s = score.time_s
        self._block_count += 1
        if self._block_count != self._rules.min_block_count:
            return []
        self._event = replace(
            self._event,
            alert_s=score.time_s,
            score=value,
            over_talk_db=score.over_talk_db,
            over_quiet_db=score.over_quiet_db,
        )
        return [Started(self._event)]
