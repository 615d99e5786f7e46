"""Creates the detector that the settings describe, and feeds it from the capture thread."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.history import AudioHistory
from shoutwatch.config import Settings
from shoutwatch.detection.bundle import TARGETS, Bundle
from shoutwatch.detection.detector import Detector, Output
from shoutwatch.detection.events import Ended, Score, SoundEnded, SoundStarted, Started, Suppressed
from shoutwatch.detection.room_store import RoomLevelStore
from shoutwatch.model_store import choose_bundle
from shoutwatch.reporting.controls import get_effective_sensitivity
from shoutwatch.reporting.outbox import read_outbox_status
from shoutwatch.sources.source import compute_source_key
from shoutwatch.speakers import EVENT_CONTEXT_S

CLIP_MARGIN_S = 1.5
_NO_SAMPLES = np.zeros(0, np.float32)


def create_room_store(settings: Settings) -> RoomLevelStore:
    return RoomLevelStore(settings.state / f"room-{settings.id}.json", compute_source_key(settings))


def create_detector(settings: Settings, bundle: Bundle, sensitivity: int) -> Detector:
    """Return a detector for the alert labels, and for the configured labels that `bundle` has."""
    sound_labels = [label.name for label in settings.labels if label.name in bundle.sounds]
    labels = [*TARGETS, *sound_labels]
    return Detector(bundle, settings.runtime, sensitivity, settings.loudness, labels)


def describe_missing_labels(settings: Settings, bundle: Bundle) -> str | None:
    """Return an error message if `bundle` lacks a label that `settings` enables."""
    missing_labels = [label.name for label in settings.labels if label.name not in bundle.sounds]
    if not missing_labels:
        return None
    return (
        f"labels: the model {bundle.name} has no label {', '.join(missing_labels)}; "
        f"choose from {', '.join(bundle.labels)}"
    )


def create_configured_detector(settings: Settings) -> Detector:
    """Return the detector that `run` would start with, less its site model. Writes nothing."""
    bundle = choose_bundle(settings.model, settings.state, settings.runtime)
    _, metadata = read_outbox_status(settings)
    detector = create_detector(settings, bundle, get_effective_sensitivity(settings, metadata))
    if detector.room:
        create_room_store(settings).restore(detector.room)
    return detector


class LiveEvent(NamedTuple):
    output: Started | Ended | Suppressed | SoundStarted | SoundEnded
    model: str  # the bundle's version
    age_s: float  # of the audio since the event's `alert_s`
    # For an Ended, if audio is retained: 16 kHz mono for speaker matching, and for a clip.
    voice_samples: np.ndarray = _NO_SAMPLES
    clip_samples: np.ndarray = _NO_SAMPLES


class LiveDetector:
    """The capture thread's audio sink. `on_events` gets each chunk's events, and must not block."""

    def __init__(self, detector: Detector, on_events: Callable[[list[LiveEvent]], None]) -> None:
        self.detector = detector
        self._on_events = on_events
        self._history = AudioHistory()
        self.retains_audio = False
        self.latest_score: Score | None = None

    def feed(self, samples: np.ndarray) -> None:
        if self.retains_audio:
            self._history.append(samples)
        else:
            self._history.skip(len(samples))
        self._dispatch_outputs(self.detector.feed(samples))

    def handle_gap(self, lost_samples: int) -> None:
        self._dispatch_outputs(self.detector.handle_gap(lost_samples))
        self._history.skip(lost_samples)

    def replace_detector(self, detector: Detector) -> None:
        """Continue with `detector`, on the same time axis and with the same room calibration."""
        self.handle_gap(0)
        detector.handle_gap(round(self.detector.time_s * RATE_HZ))
        if detector.room and self.detector.room:
            detector.room.calibration = self.detector.room.calibration
        self.detector = detector

    def _dispatch_outputs(self, outputs: Iterable[Output]) -> None:
        live_events = []
        for output in outputs:
            if isinstance(output, Score):
                self.latest_score = output
                continue
            event = output.event
            age_s = self.detector.time_s - event.alert_s
            live_event = LiveEvent(output, self.detector.bundle.version, age_s)
            if isinstance(output, Ended):
                live_event = live_event._replace(
                    voice_samples=self._history.get_segment(
                        event.start_s - EVENT_CONTEXT_S, event.end_s + EVENT_CONTEXT_S
                    ),
                    clip_samples=self._history.get_segment(
                        event.start_s - CLIP_MARGIN_S, event.end_s + CLIP_MARGIN_S
                    ),
                )
            live_events.append(live_event)
        # One call per chunk, so that a bout that is cut and restarted never appears to have ended.
        if live_events:
            self._on_events(live_events)
