"""Alert events after the site model, the events that it suppressed, and the features of both."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shoutwatch.detection.events import (
    BlockFeatures,
    Ended,
    EventTracker,
    Score,
    Started,
    Suppressed,
)

CONTEXT_S = 20.0  # an event's features include candidate blocks from this long before it


class _CandidateBlock(NamedTuple):
    time_s: float
    vector: np.ndarray  # [features]
    margin: float  # its score minus the threshold
    unsuppressed_margin: float  # the same without the site model


class AlertTracker:
    """Tracks the events of the alert `labels` twice: with the site model, and without it."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._alerts = EventTracker(np.inf, labels)
        self._unsuppressed = EventTracker(np.inf, labels)
        self._has_alerted = False  # during the open event of `_unsuppressed`
        self._candidates: deque[_CandidateBlock] = deque()  # since the previous event

    def update(
        self, score: Score, unsuppressed_score: Score, threshold: float, vector: np.ndarray | None
    ) -> list[Started | Ended | Suppressed]:
        """Take the next block, and return the events that end or start with it.

        `score` includes the site model and `unsuppressed_score` does not. `vector` holds the
        block's features, if it is a candidate.
        """
        self._alerts.threshold = self._unsuppressed.threshold = threshold
        changes = self._alerts.update(score)
        outputs = self._finish_events(changes, self._unsuppressed.update(unsuppressed_score))
        if vector is not None:
            margin, unsuppressed_margin = (
                max(x[label] for label in self._labels) - threshold
                for x in (score, unsuppressed_score)
            )
            self._candidates.append(
                _CandidateBlock(score.time_s, vector, margin, unsuppressed_margin)
            )
        if self._unsuppressed.open_event:
            self._has_alerted |= self._alerts.open_event is not None
        while self._candidates and self._candidates[0].time_s < self._get_context_start_s(score):
            self._candidates.popleft()
        started = [change.event for change in changes if isinstance(change, Started)]
        return [*outputs, *(Started(event, self._collect_features()) for event in started)]

    def close(self) -> list[Ended | Suppressed]:
        """End the open event, at a gap or at the end of the audio."""
        outputs = self._finish_events(self._alerts.close(), self._unsuppressed.close())
        self._candidates.clear()
        return outputs

    def _finish_events(
        self, changes: Sequence[Started | Ended], unsuppressed_changes: Sequence[Started | Ended]
    ) -> list[Ended | Suppressed]:
        """Return the events that have ended. No later event gets their blocks."""
        outputs: list[Ended | Suppressed] = [
            Ended(change.event, self._collect_features())
            for change in changes
            if isinstance(change, Ended)
        ]
        for change in unsuppressed_changes:
            if isinstance(change, Ended):
                if not self._has_alerted:
                    features = self._collect_features(is_suppressed=True)
                    outputs.append(Suppressed(change.event, features))
                self._has_alerted = False
        if outputs:
            self._candidates.clear()
        return outputs

    def _get_context_start_s(self, score: Score) -> float:
        """Return the time of the oldest candidate block that an open or new event includes."""
        events = filter(None, (self._alerts.open_event, self._unsuppressed.open_event))
        return min((event.alert_s for event in events), default=score.time_s) - CONTEXT_S

    def _collect_features(self, is_suppressed: bool = False) -> BlockFeatures | None:
        """Return the candidate blocks; with `is_suppressed`, their margins omit the site model."""
        if not (blocks := self._candidates):
            return None
        margins = [x.unsuppressed_margin if is_suppressed else x.margin for x in blocks]
        return BlockFeatures(np.array([block.vector for block in blocks]), np.array(margins))
