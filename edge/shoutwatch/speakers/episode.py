"""Speaker matching for a stream of events, with evidence accumulated over each episode."""

from collections.abc import Hashable

import numpy as np

from shoutwatch.detection.events import Event
from shoutwatch.reporting.payloads import EPISODE_GAP_S
from shoutwatch.speakers.decision import EpisodeEvidence
from shoutwatch.speakers.matcher import Match, SpeakerMatcher


class EpisodeMatcher:
    """Matches the events of one source, in order, against the speakers of `matcher`."""

    def __init__(self, matcher: SpeakerMatcher) -> None:
        self.matcher = matcher
        self._episode_id: Hashable = None
        self._evidence = EpisodeEvidence()

    def match_event(self, samples: np.ndarray, kind: str, episode_id: Hashable) -> Match:
        """Match like `SpeakerMatcher.match`, with the earlier events of the same `episode_id`."""
        if episode_id != self._episode_id:
            self._episode_id = episode_id
            self._evidence = EpisodeEvidence()
        return self.matcher.match(samples, kind, self._evidence)


class RecordingMatcher:
    """Matches the events of one recording, in order, grouped into episodes as a sensor would."""

    def __init__(self, matcher: SpeakerMatcher) -> None:
        self._episode_matcher = EpisodeMatcher(matcher)
        self._episode_index = 0
        self._last_alert_s = 0.0

    def match_event(self, samples: np.ndarray, event: Event) -> Match:
        """Match `event`, whose audio is `samples`, as in `SpeakerMatcher.match`."""
        if event.alert_s - self._last_alert_s >= EPISODE_GAP_S:
            self._episode_index += 1
        self._last_alert_s = event.alert_s
        return self._episode_matcher.match_event(samples, event.label, self._episode_index)
