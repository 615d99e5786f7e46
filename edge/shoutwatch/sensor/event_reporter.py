"""Turns the detector's events into messages: alerts, suppressed events and sounds."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from shoutwatch.detection.events import (
    Ended,
    Event,
    SoundEnded,
    SoundStarted,
    Started,
    Suppressed,
)
from shoutwatch.reporting.controls import Controls
from shoutwatch.reporting.payloads import Payload, PayloadBuilder
from shoutwatch.reporting.publisher import Publisher
from shoutwatch.sensor.feedback import FeedbackWorker
from shoutwatch.sensor.live import LiveEvent
from shoutwatch.sensor.postprocessing import PostProcessor

log = logging.getLogger(__name__)


@dataclass
class _Bout:
    sound: Payload
    interrupted_end: Payload
    is_published: bool = False


class EventReporter:
    """Publishes events unless `controls` has disarmed the sensor. For use by the main thread."""

    def __init__(
        self,
        payloads: PayloadBuilder,
        publisher: Publisher,
        controls: Controls,
        postprocessor: PostProcessor,
        feedback: FeedbackWorker,
    ) -> None:
        self._payloads, self._publisher, self._controls = payloads, publisher, controls
        self._postprocessor, self._feedback = postprocessor, feedback
        self._bouts: dict[str, _Bout] = {}  # by label
        self.active_alert: Payload | None = None

    @property
    def active_sounds(self) -> list[str]:
        """The labels that are in a published bout."""
        return sorted(label for label, bout in self._bouts.items() if bout.is_published)

    def report_events(self, live_events: Iterable[LiveEvent]) -> None:
        """Publish `live_events`. New bouts wait for `publish_new_bouts`, so alerts go first."""
        for live_event in live_events:
            output, model = live_event.output, live_event.model
            if isinstance(output, Started):
                self._start_alert(output, model)
            elif isinstance(output, Ended):
                self._end_alert(output, live_event)
            elif isinstance(output, Suppressed):
                self._report_suppressed(output, model, live_event.age_s)
            elif isinstance(output, SoundStarted):
                sound = self._payloads.build_event(output.event, model)
                interrupted_end = self._payloads.build_sound_ended(sound, output.event, True)
                self._bouts[output.event.label] = _Bout(sound, interrupted_end)
            elif isinstance(output, SoundEnded):
                self._end_bout(output.event)
        self.publish_new_bouts()

    def publish_new_bouts(self) -> None:
        """Publish the open bouts that have just started, or that started while disarmed."""
        for bout in self._bouts.values():
            self._publish_bout(bout)

    def report_test(self, event: Event, model: str) -> None:
        """Publish the alert and the end of a test `event`, even while disarmed."""
        alert = self._publish_alert(event, model)
        self._publisher.publish_ended(self._payloads.build_ended(alert, event))

    def _publish_alert(self, event: Event, model: str) -> Payload:
        alert = self._payloads.build_alert(event, model)
        interrupted_end = self._payloads.build_ended(alert, event, interrupted=True)
        self._publisher.publish_alert(alert, interrupted_end, self._payloads.last_episode)
        log.info("%s, score %.1f, id %s", event.label, event.score, alert["id"])
        return alert

    def _start_alert(self, started: Started, model: str) -> None:
        if not self._controls.disarmed_s:
            self.active_alert = self._publish_alert(started.event, model)
            self._feedback.submit_event(self.active_alert["episode"], model, started)

    def _end_alert(self, ended: Ended, live_event: LiveEvent) -> None:
        if alert := self.active_alert:
            self.active_alert = None
            self._feedback.submit_event(alert["episode"], live_event.model, ended)
            payload = self._payloads.build_ended(alert, ended.event)
            self._postprocessor.submit(payload, live_event.voice_samples, live_event.clip_samples)

    def _report_suppressed(self, suppressed: Suppressed, model: str, age_s: float) -> None:
        if not self._controls.disarmed_s:
            event = suppressed.event
            payload = self._payloads.build_event(event, model, age_s)
            payload["suppressed"] = True
            self._feedback.submit_event(payload["episode"], model, suppressed)
            self._publisher.publish_suppressed(payload)
            log.info("the site model suppressed a %s, episode %s", event.label, payload["episode"])

    def _publish_bout(self, bout: _Bout) -> None:
        if not bout.is_published and not self._controls.disarmed_s:
            bout.is_published = True
            self._publisher.publish_sound(bout.sound, bout.interrupted_end)

    def _end_bout(self, event: Event) -> None:
        bout = self._bouts.pop(event.label)
        self._publish_bout(bout)  # in case it started in the same batch
        if bout.is_published:
            self._publisher.publish_sound_ended(self._payloads.build_sound_ended(bout.sound, event))
