"""Applies `set/feedback` marks to the site model, in a thread of its own so that no alert waits."""

import logging
import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from shoutwatch.config import Settings
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Ended, Started, Suppressed
from shoutwatch.reporting.messages import parse_message
from shoutwatch.reporting.topics import make_topic
from shoutwatch.site.store import MarkRejected, SiteStore, get_site_directory

REFRESH_INTERVAL_S = 5.0  # for changes by `shoutwatch site forget`
MIN_BATCH_INTERVAL_S = 0.2
MALFORMED_LOG_INTERVAL_S = 60.0
# Memory bounds for a hung disk or a flood of messages.
MAX_PENDING_EVENTS = 256
MAX_PENDING_MARKS = 20_000
# With these two, and the store's 300 marks, `feedback` stays under the consumers' 32 KB limit.
MAX_REJECTED_MARKS = 100
MAX_REASON_LENGTH = 100
_EPISODE_PATTERN = re.compile(r"[\w-]{1,64}", re.ASCII)

log = logging.getLogger(__name__)


class FeedbackStatus(NamedTuple):
    site_model_state: str  # as in `SiteStore.state`
    marks: dict[str, str]  # verdict by episode
    rejected: dict[str, str]  # reason by episode


class _EpisodeEvent(NamedTuple):
    episode: str
    model: str  # the version of the bundle that computed the features
    output: Started | Ended | Suppressed


class FeedbackWorker:
    """Keeps `detector.site_model` up to date. The `submit_` methods never block.

    `run` occupies a thread, in which it calls `on_change` whenever `status` has changed.
    """

    def __init__(
        self, settings: Settings, detector: Detector, on_change: Callable[[], None]
    ) -> None:
        self._settings, self._on_change = settings, on_change
        self._pending_events: deque[_EpisodeEvent] = deque(maxlen=MAX_PENDING_EVENTS)
        self._pending_marks: dict[str, str] = {}  # only the latest verdict of each episode
        self._lock = threading.Lock()  # for `_pending_marks`
        self._wake_event = threading.Event()
        self._rejected: dict[str, str] = {}
        self._next_log_s = -math.inf
        self._is_finishing = False
        self._next_detector = detector
        self._open_store(detector)
        self.status = self._update_site_model()

    def submit_detector(self, detector: Detector) -> None:
        """Switch to `detector`, which has another model."""
        self._next_detector = detector
        self._wake_event.set()

    def submit_event(self, episode: str, model: str, output: Started | Ended | Suppressed) -> None:
        """Store the features that `model` computed for `output`, for later marks on `episode`."""
        if self._settings.control.feedback:
            self._pending_events.append(_EpisodeEvent(episode, model, output))
            self._wake_event.set()

    def submit_message(self, data: bytes) -> None:
        """Queue the mark in a `set/feedback` payload. A malformed one is logged and dropped."""
        try:
            _, _, mark = parse_message(make_topic(self._settings.id, "set/feedback"), data)
            if not _EPISODE_PATTERN.fullmatch(mark["episode"]):
                raise ValueError("episode is not an episode's id")
        except ValueError as error:
            if time.monotonic() >= self._next_log_s:
                self._next_log_s = time.monotonic() + MALFORMED_LOG_INTERVAL_S
                log.warning("ignoring the feedback %.80r: %s", data, error)
            return
        with self._lock:
            if len(self._pending_marks) < MAX_PENDING_MARKS:
                self._pending_marks[mark["episode"]] = mark["verdict"]
        self._wake_event.set()

    def finish(self) -> None:
        """Make `run` return once it has processed what was submitted."""
        self._is_finishing = True
        self._wake_event.set()

    def run(self) -> None:
        while True:
            self._wake_event.wait(REFRESH_INTERVAL_S)
            self._wake_event.clear()
            is_last_batch = self._is_finishing
            start_cpu_s = time.thread_time()
            self.process_pending()
            if is_last_batch:
                return
            # The pause limits a flood of marks to half a core, and to five writes a second each.
            if not self._is_finishing:
                time.sleep(max(time.thread_time() - start_cpu_s, MIN_BATCH_INTERVAL_S))

    def process_pending(self) -> None:
        """Store the submitted events, apply the submitted marks, and refit the site model once."""
        # Marks are taken first, so that the events that they refer to are already in the queue.
        with self._lock:
            marks, self._pending_marks = self._pending_marks, {}
        events = [self._pending_events.popleft() for _ in range(len(self._pending_events))]
        if self._next_detector is not self._detector:
            self._open_store(self._next_detector)
        self._store.refresh()
        for event in events:
            if event.model == self._detector.bundle.version:  # or it precedes a model change
                self._store.add_event(event.episode, event.output)
        for episode, verdict in marks.items():
            self._apply_mark(episode, verdict)
        if (status := self._update_site_model()) != self.status:
            if status.site_model_state == "limited" != self.status.site_model_state:
                log.warning("the site model has reached its limit on lost recall")
            self.status = status
            self._on_change()

    def _open_store(self, detector: Detector) -> None:
        directory = get_site_directory(self._settings.state, self._settings.id)
        self._detector = detector
        self._store = SiteStore(directory, detector.bundle)

    def _apply_mark(self, episode: str, verdict: str) -> None:
        try:
            if not self._settings.control.feedback:
                raise MarkRejected("control.feedback is false in the sensor's config")
            if self._store.set_mark(episode, verdict):
                log.info("episode %s has the verdict %s", episode, verdict)
            self._rejected.pop(episode, None)
        except MarkRejected as error:
            self._rejected[episode] = str(error)[:MAX_REASON_LENGTH]
            if len(self._rejected) > MAX_REJECTED_MARKS:
                del self._rejected[next(iter(self._rejected))]

    def _update_site_model(self) -> FeedbackStatus:
        self._detector.site_model = self._store.model
        self._store.sensitivity = self._detector.sensitivity
        return FeedbackStatus(self._store.state, self._store.marks, dict(self._rejected))
