"""The one streaming detector behind `run`, `scan`, `demo` and every evaluation."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.detection.alerts import AlertTracker
from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY, TARGETS, Bundle
from shoutwatch.detection.events import Ended, Score, SoundEnded, SoundStarted, Started, Suppressed
from shoutwatch.detection.gate import NetworkGate, SkippedCall, supports_gate
from shoutwatch.detection.loudness import LoudnessScorer
from shoutwatch.detection.room import RoomLevelTracker
from shoutwatch.detection.runtime import open_graph
from shoutwatch.detection.scorer import NO_SCORE, BlockScorer, Frames, ScoredBlock, compute_frames
from shoutwatch.detection.site_model import CANDIDATE_MARGIN, SiteModel, fit_site_model
from shoutwatch.detection.site_reference import load_site_reference
from shoutwatch.detection.sounds import SoundTracker
from shoutwatch.errors import UsageError

Output = Score | Started | Ended | Suppressed | SoundStarted | SoundEnded
MAX_GAP_S = 30  # after a longer gap, the room's recent levels are out of date


class Detector:
    """Turns 16 kHz mono audio into scores and events, independently of how it is chunked.

    `sensitivity`, `sound_sensitivities` and `site_model` may be changed between calls of `feed`.
    """

    def __init__(
        self,
        bundle: Bundle,
        runtime: str | None = None,
        sensitivity: int = DEFAULT_SENSITIVITY,
        loudness: bool = True,
        labels: Sequence[str] | None = None,
        site_model: SiteModel | None = None,
        gate: bool = True,
    ) -> None:
        """Report the events of `labels`, by default the alert labels.

        Without `loudness`, or without weights for it in `bundle`, the sound alone decides.
        Without `gate`, the graph runs on the background too.
        """
        self.bundle = bundle
        self.labels = tuple(dict.fromkeys(TARGETS if labels is None else labels))
        for label in self.labels:
            if label not in bundle.labels:
                raise UsageError(
                    f"the model {bundle.name} has no label {label!r}; "
                    f"choose from {', '.join(bundle.labels)}"
                )
        self.sensitivity = sensitivity
        self.sound_sensitivities: dict[str, int] = {}  # by label, where `sensitivity` does not do
        self.site_model = site_model  # it includes the bundle's own marks
        self._bundle_site_model = None
        if bundle.has_marks:
            self._bundle_site_model = fit_site_model(load_site_reference(bundle))
        self._loudness_weights = bundle.loudness if loudness else None
        self._alert_labels = [label for label in TARGETS if label in self.labels]
        self._uses_gate = gate and supports_gate(bundle)
        self._graph = open_graph(bundle, runtime)
        self.reset()

    @property
    def threshold(self) -> float:
        """The threshold of the alert labels at the current sensitivity."""
        return self.bundle.thresholds[self.sensitivity]

    @property
    def time_s(self) -> float:
        """The duration of the audio so far, gaps included."""
        return self._sample_count / RATE_HZ

    @property
    def graph_call_count(self) -> int:
        """How often the graph has run since the detector was created."""
        return self._graph.call_count

    @property
    def room(self) -> RoomLevelTracker | None:
        """The room's learned levels, if loudness is on."""
        return self.loudness.room if self.loudness else None

    @property
    def active_sounds(self) -> list[str]:
        """The labels of the sounds that are in a bout."""
        return [label for label, sound in self._sounds.items() if sound.is_in_bout]

    def reset(self) -> None:
        """Discard all state, to begin another recording at time 0."""
        bundle = self.bundle
        weights = self._loudness_weights
        self._sample_count = 0
        self.loudness = LoudnessScorer(weights, bundle.non_alerting_classes) if weights else None
        self._alerts = AlertTracker(self._alert_labels) if self._alert_labels else None
        self._sounds = {x: SoundTracker(bundle, x) for x in self.labels if x in bundle.sounds}
        self._start_segment()

    def feed(self, samples: np.ndarray) -> list[Output]:
        """Take the next `samples`, mono at 16 kHz from -1 to 1, in a chunk of any size.

        Return a Score for each block that they complete, each followed by the events that end or
        start with that block.
        """
        self._sample_count += len(samples)
        audio = np.concatenate([self._pending_samples, samples], dtype=np.float32)
        aligned_count = len(audio) - len(audio) % self.bundle.framing.call_samples
        self._pending_samples: np.ndarray = audio[aligned_count:]
        if not aligned_count:
            return []
        chunks = audio[:aligned_count].reshape(-1, self.bundle.framing.call_samples)
        if self._gate:
            return self._process_blocks(self._score_gated_calls(self._gate, chunks))
        return self._process_blocks(self._scorer.add_frames(compute_frames(self._graph, chunks)))

    def finish(self) -> list[Output]:
        """End the recording: score the remaining samples, and end all open events."""
        return self.handle_gap(0)

    def handle_gap(self, lost_samples: int) -> list[Output]:
        """Like `finish`, and the audio that is fed next begins `lost_samples` later."""
        outputs: list[Output] = []
        if self._sample_count > self._segment_start:
            if self._gate and (replayed := self._gate.replay_skipped_calls()):
                self._scorer.revise_frames(replayed[-1])
            blocks = self._scorer.add_frames(self._compute_final_frames(), self._sample_count)
            outputs += self._process_blocks(blocks)
        for tracker in (self._alerts, *self._sounds.values()):
            outputs += tracker.close() if tracker else []
        self._sample_count += lost_samples
        if self.room and lost_samples > MAX_GAP_S * RATE_HZ:
            self.room.reset_recent()
        self._start_segment()
        return outputs

    def _start_segment(self) -> None:
        self._graph.reset()
        self._segment_start = self._sample_count
        self._scorer = BlockScorer(self.bundle, self._segment_start)
        self._gate = NetworkGate(self.bundle, self._graph) if self._uses_gate else None
        self._pending_samples = np.zeros(0, np.float32)

    def _score_gated_calls(self, gate: NetworkGate, chunks: np.ndarray) -> list[ScoredBlock]:
        blocks: list[ScoredBlock] = []
        batch: list[Frames] = []  # one call of the scorer for many frames makes `scan` faster
        for chunk in chunks:
            call = gate.process_call(chunk)
            if batch and (isinstance(call, SkippedCall) or call.revised_frames):
                blocks += self._scorer.add_frames(Frames.join(batch))
                batch = []
            if isinstance(call, SkippedCall):
                blocks.append(self._scorer.repeat_frames(*call))
                continue
            if call.revised_frames:
                self._scorer.revise_frames(call.revised_frames)
            batch.append(call.frames)
        return blocks + self._scorer.add_frames(Frames.join(batch)) if batch else blocks

    def _compute_final_frames(self) -> Frames:
        framing = self.bundle.framing
        pending = self._pending_samples
        remaining_count = len(pending) + framing.lookahead_samples
        if not remaining_count:
            return Frames.create_empty(self.bundle)
        padded_count = math.ceil(remaining_count / framing.call_samples) * framing.call_samples
        # Padding with the mean keeps a DC offset from ending in a step.
        audio = np.full(padded_count, pending.mean() if len(pending) else 0, np.float32)
        audio[: len(pending)] = pending
        frame_count = math.ceil(remaining_count / framing.hop_samples)
        frames = compute_frames(self._graph, audio.reshape(-1, framing.call_samples))
        return frames.get_range(0, frame_count)

    def _process_blocks(self, blocks: list[ScoredBlock]) -> list[Output]:
        return [output for block in blocks for output in self._process_block(block)]

    def _process_block(self, block: ScoredBlock) -> list[Output]:
        score = unsuppressed_score = self._compute_score(block)
        threshold = self.threshold
        vector = None
        if self.bundle.feature_count and score.best >= threshold - CANDIDATE_MARGIN:
            vector = block.compute_feature_vector()
            if site_model := self.site_model or self._bundle_site_model:
                penalty = site_model.compute_penalties(vector[None], self.sensitivity).item()
                lowered = {label: _add_to_score(score[label], -penalty) for label in TARGETS}
                score = replace(score, by_label={**score.by_label, **lowered})
        outputs: list[Output] = [score]
        if self._alerts:
            outputs += self._alerts.update(score, unsuppressed_score, threshold, vector)
        for label, sound in self._sounds.items():
            outputs += sound.update(score, self.sound_sensitivities.get(label, self.sensitivity))
        return outputs

    def _compute_score(self, block: ScoredBlock) -> Score:
        """Return the block's score with loudness, but without the site model."""
        change, over_talk_db, over_quiet_db = 0.0, None, None
        if self.loudness:
            change, over_talk_db, over_quiet_db = self.loudness.process_block(block.summarize())
        by_label = {
            label: _add_to_score(value, change)
            for label, value in zip(TARGETS, block.scores, strict=True)
        }
        for label, sound in self._sounds.items():
            by_label[label] = sound.compute_score(block)
        return Score(
            block.time_s,
            by_label,
            block.level_dbfs,
            block.start_s,
            block.end_s,
            over_talk_db,
            over_quiet_db,
        )


def _add_to_score(score: float, change: float) -> float:
    return score if score == NO_SCORE else max(score + change, NO_SCORE)
