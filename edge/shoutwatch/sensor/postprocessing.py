"""Speaker matching and clip storage, in a separate thread so that they delay no alert."""

import logging
import os
import queue
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from shoutwatch.config import Settings
from shoutwatch.errors import ShoutwatchError
from shoutwatch.reporting.payloads import Payload
from shoutwatch.sensor.clips import ClipStore

if TYPE_CHECKING:
    from shoutwatch.speakers.episode import EpisodeMatcher

PRUNE_INTERVAL_S = 3600.0
# The audio of further events is discarded, so that a hung disk cannot exhaust the memory.
MAX_QUEUED_EVENTS = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class PostProcessingJob:
    ended_payload: Payload
    voice_samples: np.ndarray  # the event with EVENT_CONTEXT_S on each side
    clip_samples: np.ndarray


class PostProcessor:
    """Adds the speaker and the clip to each `ended` payload, and passes it to `on_complete`.

    The payload is passed on even if a step fails. `errors` has each step's latest error, or None.
    """

    def __init__(self, settings: Settings, on_complete: Callable[[Payload], None]) -> None:
        self._settings = settings
        self._on_complete = on_complete
        self._clip_store = ClipStore(settings.state / "clips", settings.clips)
        self._episode_matcher: EpisodeMatcher | None = None
        self._jobs: queue.SimpleQueue[PostProcessingJob | None] = queue.SimpleQueue()
        self.errors: dict[str, str | None] = {"speakers": None, "clips": None}

    @property
    def requires_audio(self) -> bool:
        """Whether clips are enabled or the speakers directory exists."""
        return self._settings.clips.enabled or os.access(self._settings.speakers, os.F_OK)

    def submit(
        self, ended_payload: Payload, voice_samples: np.ndarray, clip_samples: np.ndarray
    ) -> None:
        """Queue an event and its 16 kHz mono audio. If the queue is full, complete it at once."""
        if self._jobs.qsize() < MAX_QUEUED_EVENTS:
            self._jobs.put(PostProcessingJob(ended_payload, voice_samples, clip_samples))
        else:
            self._on_complete(ended_payload)

    def finish(self) -> None:
        """Make `run` return after the jobs that are already queued."""
        self._jobs.put(None)

    def run(self) -> None:
        """Process jobs until `finish` is called, and prune expired clips while idle."""
        self._try_step("speakers", self._refresh_voices)  # so that health reports damaged files
        self._try_step("clips", self._clip_store.prune)
        while True:
            try:
                job = self._jobs.get(timeout=PRUNE_INTERVAL_S)
            except queue.Empty:
                self._try_step("clips", self._clip_store.prune)
                continue
            if job is None:
                return
            self._process_job(job)

    def _process_job(self, job: PostProcessingJob) -> None:
        self._try_step("speakers", lambda: self._match_speaker(job))
        if self._settings.clips.enabled:
            self._try_step("clips", lambda: self._save_clip(job))
        else:
            self._try_step("clips", self._clip_store.prune)
        self._on_complete(job.ended_payload)

    def _match_speaker(self, job: PostProcessingJob) -> None:
        self._refresh_voices()
        payload = job.ended_payload
        kind = payload["event_type"]
        if self._episode_matcher and self._episode_matcher.matcher:
            match = self._episode_matcher.match_event(job.voice_samples, kind, payload["episode"])
            score = None if match.score is None else round(match.score, 2)
            payload.update(speaker=match.speaker, speaker_score=score)

    def _save_clip(self, job: PostProcessingJob) -> None:
        payload = job.ended_payload
        payload["clip"] = self._clip_store.save(
            payload["event_type"], payload["id"], job.clip_samples
        )

    def _refresh_voices(self) -> None:
        if self._episode_matcher:
            self._episode_matcher.matcher.refresh()
        elif self._settings.speakers.exists():
            from shoutwatch.speakers.episode import EpisodeMatcher
            from shoutwatch.speakers.matcher import SpeakerMatcher

            matcher = SpeakerMatcher(self._settings.speakers, self._settings.runtime or "tflite")
            self._episode_matcher = EpisodeMatcher(matcher)

    def _try_step(self, name: str, step: Callable[[], object]) -> None:
        try:
            step()
            self.errors[name] = None
        except (ShoutwatchError, OSError) as error:
            log.error("%s: %s", name, error)
            # `errors` is published in health, so it omits the path, which may hold a person's name.
            self.errors[name] = getattr(error, "strerror", None) or "see the sensor's log"
