"""Skips calls of the graph while nothing rises above the background.

docs/detector.md states the rule and its bounds. The constants were chosen on scenes mixed from the
training split.
"""

import math
import operator
from collections import deque
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from typing import NamedTuple

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.detection.bundle import TARGETS, Bundle
from shoutwatch.detection.loudness import DB_PER_LOG_ENERGY
from shoutwatch.detection.runtime import GraphRunner, GraphState
from shoutwatch.detection.scorer import Frames, compute_frames, compute_level_dbfs

FFT_SAMPLES = 256
# Bands are 250 Hz wide. Voices lie in these, but a sound that the user added may lie in any.
VOICE_EDGES_HZ = range(375, 3626, 250)
ALL_EDGES_HZ = range(125, 7626, 250)
ENERGY_RANGE_HZ = (125, 7600)  # approximates the graph's mel filters, without the bins of DC
MIN_POWER = 1e-11  # about the graph's energy for digital silence, relative to full scale

RISE_RATIO = 10 ** (7 / 10)  # of a band over its floor; at 11 dB, alerts at 0 dB SNR were lost
# Of the whole energy over its floor. Loudness would raise a repeated score for a loud thump.
ENERGY_RISE_RATIO = 10 ** (15 / 10)
FLOOR_GROWTH = 10 ** (0.25 / 10)  # for each call: 1 dB a second, half the rate of the graph's floor
RISE_HOLD_CALLS = 2  # the frames of a sound come one call late, and belong to two blocks
CANDIDATE_MARGIN = 2.0  # under a label's lowest threshold
CANDIDATE_HOLD_CALLS = 4
CONTEXT_CALLS = 12  # the shipped networks' receptive field of 2.7 s
MAX_SKIPPED_CALLS = 60  # 14.4 s


def supports_gate(bundle: Bundle) -> bool:
    """Return whether the frames of `bundle` lag by one call, and each block is two calls."""
    framing = bundle.framing
    return (
        framing.hop_samples % FFT_SAMPLES == 0
        and framing.lookahead_samples == framing.call_samples
        and framing.shift_frames == framing.call_frames
        and framing.block_frames == 2 * framing.call_frames
    )


class ScoredCall(NamedTuple):
    frames: Frames
    revised_frames: Frames | None = None  # to replace those of the previous call


class SkippedCall(NamedTuple):
    log_energy: list[float]  # [frames], an estimate of the graph's output
    level_dbfs: float


@dataclass(slots=True)
class _BufferedCall:
    audio: np.ndarray  # [call_samples]
    state: GraphState  # of the graph before this call
    is_skipped: bool


class NetworkGate:
    """Runs `graph` on one segment of audio without gaps, call by call, and skips the background.

    The graph resumes with the state that it stopped with, as if the skipped audio had been cut out.
    If its scores then come near a label, it runs again on the uncut audio.
    """

    def __init__(self, bundle: Bundle, graph: GraphRunner) -> None:
        self._graph = graph
        self._meter = _BandMeter(bundle)
        self._calls: deque[_BufferedCall] = deque(maxlen=CONTEXT_CALLS + 1)
        self._required_count = CONTEXT_CALLS  # of the next calls, which must not be skipped
        self._skipped_count = 0  # of consecutive calls, up to the latest
        self._candidate_check = _CandidateCheck(bundle)

    def process_call(self, audio: np.ndarray) -> ScoredCall | SkippedCall:
        """Take the next call's `audio`, which the caller must not modify afterwards."""
        has_risen = self._meter.add_call(audio)
        if has_risen or self._skipped_count >= MAX_SKIPPED_CALLS:
            self._required_count = max(self._required_count, 1 + RISE_HOLD_CALLS)
        is_skipped = not self._required_count
        self._calls.append(_BufferedCall(audio, self._graph.state, is_skipped))
        if is_skipped:
            self._skipped_count += 1
            return SkippedCall(self._meter.estimate_log_energy(), compute_level_dbfs(audio))

        self._meter.mark_call_scored()
        self._required_count -= 1
        frames = compute_frames(self._graph, audio[None])
        if self._skipped_count:  # the graph's delayed energy is that of the call before the cut
            frames.log_energy[:] = self._meter.estimate_log_energy()
            self._skipped_count = 0
        if self._candidate_check.is_candidate(frames):
            self._required_count = max(self._required_count, CANDIDATE_HOLD_CALLS)
            if replayed := self.replay_skipped_calls():
                return ScoredCall(replayed[-1], revised_frames=replayed[-2])
        return ScoredCall(frames)

    def replay_skipped_calls(self) -> list[Frames]:
        """Run the buffered calls from the first skipped one, if any, and return their frames."""
        if calls := list(dropwhile(lambda call: not call.is_skipped, self._calls)):
            self._graph.state = calls[0].state
        frames = []
        for call in calls:
            call.state, call.is_skipped = self._graph.state, False
            frames.append(compute_frames(self._graph, call.audio[None]))
        return frames


class _CandidateCheck:
    """Tests whether any label of `bundle`, reported or not, is near its lowest threshold."""

    def __init__(self, bundle: Bundle) -> None:
        self._class_labels = []  # each is (its columns, the other columns, its minimum score)
        self._head_labels = []  # each is (its head, its minimum score)
        for label in (TARGETS[0], *bundle.sounds):  # the alert labels share their thresholds
            min_score = min(bundle.get_thresholds(label).values()) - CANDIDATE_MARGIN
            sound = bundle.sounds.get(label)
            if sound and sound.head:
                self._head_labels.append((sound.head, min_score))
                continue
            own_classes = (sound.class_name,) if sound else TARGETS
            is_own = np.array([name in own_classes for name in bundle.classes])
            columns = np.flatnonzero(is_own).tolist(), np.flatnonzero(~is_own).tolist()
            self._class_labels.append((*columns, min_score))

    def is_candidate(self, frames: Frames) -> bool:
        frame_count = len(frames.likelihoods)
        get_sum = np.add.reduce(frames.likelihoods).tolist().__getitem__
        return any(
            max(map(get_sum, own)) - max(map(get_sum, others)) >= frame_count * min_score
            for own, others, min_score in self._class_labels
        ) or any(
            head.compute_log_odds(np.add.reduce(frames.features) / frame_count) >= min_score
            for head, min_score in self._head_labels
        )


class _BandMeter:
    """Compares each call's power in some bands with a floor that falls at once and rises slowly."""

    def __init__(self, bundle: Bundle) -> None:
        window = np.hanning(FFT_SAMPLES + 1)[:-1]  # periodic, so a DC offset stays in two bins
        self._window = (window / math.sqrt(window @ window * FFT_SAMPLES / 2)).astype(np.float32)
        bins_hz = np.fft.rfftfreq(FFT_SAMPLES, 1 / RATE_HZ).repeat(2)  # real and imaginary parts
        has_head = any(sound.head for sound in bundle.sounds.values())
        ranges_hz = [*pairwise(ALL_EDGES_HZ if has_head else VOICE_EDGES_HZ), ENERGY_RANGE_HZ]
        self._filters = np.array(
            [(low_hz <= bins_hz) & (bins_hz < high_hz) for low_hz, high_hz in ranges_hz], np.float32
        ).T
        self._spectra_per_frame = bundle.framing.hop_samples // FFT_SAMPLES
        full_scale_db = bundle.loudness.full_scale_db if bundle.loudness else 0.0
        self._full_scale_log_energy = full_scale_db / DB_PER_LOG_ENERGY
        # Each is [spectra, bands], where the last band is the whole energy.
        self._powers = self._previous_powers = np.zeros((0, len(ranges_hz)))
        self._bands = self._scored_bands = self._floors = [math.inf] * len(ranges_hz)

    def add_call(self, audio: np.ndarray) -> bool:
        """Take the next call's `audio`, and return whether a band has risen far over its floor."""
        spectra = np.fft.rfft(audio.reshape(-1, FFT_SAMPLES) * self._window)
        parts = spectra.view(spectra.real.dtype)
        self._previous_powers, self._powers = self._powers, (parts * parts).dot(self._filters)
        self._bands = [x + MIN_POWER for x in np.add.reduce(self._powers).tolist()]
        # Only audio that the graph has scored can raise a floor, so no slow fade goes unscored.
        floors = list(map(min, [FLOOR_GROWTH * x for x in self._floors], self._scored_bands))
        self._floors = list(map(min, floors, self._bands))
        *ratios, energy_ratio = map(operator.truediv, self._bands, floors)
        return max(ratios) > RISE_RATIO or energy_ratio > ENERGY_RISE_RATIO

    def mark_call_scored(self) -> None:
        """Record that the graph runs on the latest call."""
        self._scored_bands = self._bands

    def estimate_log_energy(self) -> list[float]:
        """Return the graph's `log_energy` of the latest call, which describes the call before."""
        logs = [math.log(x + MIN_POWER) for x in self._previous_powers[:, -1].tolist()]
        count = self._spectra_per_frame
        means = [sum(logs[start : start + count]) / count for start in range(0, len(logs), count)]
        return [x + self._full_scale_log_energy for x in means]
