"""Finds the speech, shouts and screams in one person's recording."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.files import read_blocks
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Ended
from shoutwatch.errors import ShoutwatchError
from shoutwatch.scanning import run_detector
from shoutwatch.speakers import EVENT_CONTEXT_S
from shoutwatch.speakers.frames import MAX_DURATION_S, normalize_peak
from shoutwatch_tools.corpus.acoustic_measures import (
    MIN_AUDIO_DURATION_S,
    compute_frame_levels_db,
    measure_voiced_duration_s,
)

MAX_RECORDING_MINUTES = 30
SENSITIVITY = 4  # above the default: in an enrolment recording a miss is the more probable error
MIN_GAP_S = 2.0  # a shorter gap between events is breathing and reverberation, not speech
MIN_VOICED_S = 0.1
MIN_LEVEL_RANGE_DB = 8.0  # rejects hum, which has a pitch but a constant level
MAX_DB_BELOW_PEAK = 40.0  # quieter segments are taken to be another source


@dataclass(frozen=True, eq=False)
class VoiceSegment:
    kind: str  # speech, shout or scream
    samples: np.ndarray  # 16 kHz mono


def read_recording(path: Path) -> np.ndarray:
    """Read `path` as 16 kHz mono. Raises ShoutwatchError beyond MAX_RECORDING_MINUTES."""
    blocks = [np.zeros(0, np.float32)]
    sample_count = 0
    for block in read_blocks(path):
        blocks.append(block)
        sample_count += len(block)
        if sample_count > MAX_RECORDING_MINUTES * 60 * RATE_HZ:
            raise ShoutwatchError(f"{path}: longer than {MAX_RECORDING_MINUTES} minutes; split it")
    return np.concatenate(blocks)


def hash_audio(audio: np.ndarray) -> str:
    """Return the key of `audio` in `EnrolledVoice.recordings`."""
    return hashlib.sha256(audio.tobytes()).hexdigest()[:16]


class VoiceSegmenter:
    """Splits recordings into segments, labelled by the detector `model` unless `kind` is given."""

    def __init__(self, model: str = "default", kind: str | None = None) -> None:
        self._kind = kind
        self._detector = Detector(load_bundle(model), sensitivity=SENSITIVITY, loudness=False)

    def find_segments(self, audio: np.ndarray) -> list[VoiceSegment]:
        """Return the segments of `audio` (16 kHz mono) that contain voice, in order.

        Each is at most MAX_DURATION_S long.
        """
        if len(audio) < MIN_AUDIO_DURATION_S * RATE_HZ:
            return []
        audio = 0.5 * normalize_peak(audio)
        min_level_db = compute_frame_levels_db(audio).max() - MAX_DB_BELOW_PEAK
        max_samples = MAX_DURATION_S * RATE_HZ
        return [
            VoiceSegment(self._kind or span.kind, chunk)
            for span in self._iter_spans(audio)
            for chunk in np.array_split(span.samples, len(span.samples) // max_samples + 1)
            if span.kind != "speech" or _has_voice(chunk, min_level_db)
        ]

    def _iter_spans(self, audio: np.ndarray) -> Iterator[VoiceSegment]:
        """Yield each event, and the gaps as speech. A gap under MIN_GAP_S joins an event."""
        events = [
            output.event
            for output in run_detector(self._detector, [audio])
            if isinstance(output, Ended)
        ]
        cursor = 0
        min_gap_samples = MIN_GAP_S * RATE_HZ
        for event in events:
            start_sample = round((event.start_s - EVENT_CONTEXT_S) * RATE_HZ)
            end_sample = round((event.end_s + EVENT_CONTEXT_S) * RATE_HZ)
            if start_sample - cursor >= min_gap_samples:
                yield VoiceSegment("speech", audio[cursor:start_sample])
                cursor = start_sample
            end_sample = end_sample if len(audio) - end_sample >= min_gap_samples else len(audio)
            if end_sample > cursor:
                yield VoiceSegment(event.label, audio[cursor:end_sample])
                cursor = end_sample
        if cursor < len(audio):
            yield VoiceSegment("speech", audio[cursor:])


def _has_voice(audio: np.ndarray, min_level_db: float) -> bool:
    levels_db = compute_frame_levels_db(audio)
    if levels_db.max() < min_level_db or np.ptp(levels_db) < MIN_LEVEL_RANGE_DB:
        return False
    return measure_voiced_duration_s(audio) >= MIN_VOICED_S
