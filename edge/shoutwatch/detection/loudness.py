"""Adjusts the score of the sound alone by how loud the sound is against its room.

A voice must beat every other class, and level says more against some than others: speech is never
25 dB over the room's speech, but a baby may be. So each class has its own evidence.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shoutwatch.detection.loudness_weights import EvidenceInputs, LoudnessWeights
from shoutwatch.detection.room import (
    NO_LEVEL_DB,
    RECENT_WINDOWS,
    WINDOWS_PER_MINUTE,
    RoomLevelTracker,
    clamp,
)

DB_PER_LOG_ENERGY = 10 / math.log(10)
WARMUP_WINDOWS = 5  # for 10 s the sound alone decides, and by 30 s the room counts fully
MIN_SCORE, MAX_SCORE = -10.0, 10.0  # a block under MIN_SCORE is no voice, however loud it is
HISTORY_BLOCKS = 6
# Level lowers no score at the first headroom or less, and counts fully from the second up.
MIN_HEADROOM_DB, FULL_HEADROOM_DB = 12.0, 20.0
MAX_PENALTY = 8.0  # the most by which a score is lowered
VERDICT_SPEECH_WINDOWS = 5 * WINDOWS_PER_MINUTE  # before a lack of headroom is reported


class BlockSummary(NamedTuple):
    """What the loudness stage needs of one block."""

    margins: Sequence[float]  # of the likelier alerting label over each non-alerting class
    label_difference: float  # the first alerting label's score minus the second's
    log_energy: Sequence[float]  # [frames]
    is_complete: bool  # false where the audio begins or ends, and some frames are padding


class Evidence(NamedTuple):
    """All that an adjusted score is computed from: of one block, or with a leading axis of many."""

    margins: np.ndarray  # [classes], in the order of LoudnessWeights.classes
    inputs: np.ndarray  # [inputs], in the order of `list_input_names`
    bonus_weight: float | np.ndarray  # the fraction of a score increase that counts
    penalty_weight: float | np.ndarray  # the fraction of a score reduction that counts


class LoudnessResult(NamedTuple):
    score_change: float  # to add to the score of each alerting label
    over_talk_db: float | None  # the block's peak over the room's speech, where that is known
    over_quiet_db: float | None  # and over its noise floor


def compute_score_change(weights: LoudnessWeights, evidence: Evidence) -> np.ndarray:
    """Return what loudness adds to the score of the sound alone, for one block or `[blocks]`."""
    adjusted = weights.add_evidence(evidence.margins, evidence.inputs)
    change = -np.logaddexp.reduce(-adjusted, axis=-1) - evidence.margins.min(axis=-1)
    weight = np.where(change > 0, evidence.bonus_weight, evidence.penalty_weight)
    return weight * np.maximum(change, -MAX_PENALTY)


class LoudnessScorer:
    """`classes` names the entries of `BlockSummary.margins`.

    Those that `weights` do not know were added by `adapt`, and get no evidence.
    """

    def __init__(self, weights: LoudnessWeights, classes: Sequence[str]) -> None:
        self.room = RoomLevelTracker()
        self._weights = weights
        self._trained_indices = [classes.index(name) for name in weights.classes]
        self._added_indices = [i for i, name in enumerate(classes) if name not in weights.classes]
        self._past_scores = deque([MIN_SCORE] * HISTORY_BLOCKS, HISTORY_BLOCKS)
        self._past_peaks_db = deque([NO_LEVEL_DB] * 4, 4)  # of this block and the three before it

    @property
    def state(self) -> str:
        """Whether level can lower scores: "usable", "no_headroom", or "learning" until known."""
        if self.room.headroom_db >= (MIN_HEADROOM_DB + FULL_HEADROOM_DB) / 2:
            return "usable"
        is_known = self.room.calibration.speech_window_count >= VERDICT_SPEECH_WINDOWS
        return "no_headroom" if is_known else "learning"

    def process_block(self, block: BlockSummary) -> LoudnessResult:
        """Judge the next block against the room, and then learn the room's levels from it."""
        room, score_change = self.room, 0.0
        if evidence := self.collect_evidence(block):
            adjusted = min(evidence.margins) + compute_score_change(self._weights, evidence)
            # No loudness outweighs a class that `adapt` added.
            added_margins = [block.margins[index] for index in self._added_indices]
            score_change = float(min([adjusted, *added_margins])) - min(block.margins)
        if len(room.recent_windows) <= WARMUP_WINDOWS:
            return LoudnessResult(score_change, None, None)
        peak_db, speech_db = self._past_peaks_db[0], room.speech_dbfs
        over_speech_db = None if speech_db is None else peak_db - speech_db
        return LoudnessResult(score_change, over_speech_db, peak_db - room.noise_floor_db)

    def collect_evidence(self, block: BlockSummary) -> Evidence | None:
        """Like `process_block`, but return its inputs, or None if the sound alone decides."""
        full_scale_db, room = self._weights.full_scale_db, self.room
        levels_db = sorted([DB_PER_LOG_ENERGY * x - full_scale_db for x in block.log_energy])
        margins = [block.margins[index] for index in self._trained_indices]
        score, evidence = min(margins), None
        self._past_peaks_db.appendleft(levels_db[-1])
        warm_windows = len(room.recent_windows) - WARMUP_WINDOWS
        if score > MIN_SCORE and warm_windows > 0:
            room_weight = warm_windows / (RECENT_WINDOWS - WARMUP_WINDOWS)
            excess_db = room.current_headroom_db - MIN_HEADROOM_DB
            headroom = excess_db / (FULL_HEADROOM_DB - MIN_HEADROOM_DB)
            inputs = [
                *self._compute_inputs(block, sum(levels_db) / len(levels_db)),
                *(3 * math.sqrt(room.class_fractions.get(c, 0.0)) for c in self._weights.classes),
                1.0,
            ]
            penalty_weight = room_weight * clamp(headroom, 0, 1)
            evidence = Evidence(np.array(margins), np.array(inputs), room_weight, penalty_weight)
        self._past_scores.appendleft(clamp(score, MIN_SCORE, MAX_SCORE))
        if block.is_complete:
            room.add_block(levels_db, score, self._weights.classes[margins.index(score)])
        return evidence

    def _compute_inputs(self, block: BlockSummary, mean_db: float) -> EvidenceInputs:
        room, peak_db = self.room, max(self._past_peaks_db)
        previous_score, second_previous_score, *earlier_scores = self._past_scores
        confidence = room.speech_confidence
        return EvidenceInputs(
            over_speech=confidence * clamp(peak_db - room.calibration.speech_db - 10, -30, 35) / 10,
            over_noise_floor=clamp(peak_db - room.noise_floor_db - 35, -35, 35) / 15,
            over_median_peak=clamp(peak_db - room.median_peak_db - 15, -30, 45) / 15,
            over_max_peak=clamp(peak_db - room.max_peak_db - 5, -30, 40) / 15,
            over_program=clamp(peak_db - room.median_peak_db - 8, 0, 12) / 4,
            previous_score=previous_score / 5,
            second_previous_score=second_previous_score / 5,
            earlier_scores=sum(earlier_scores) / len(earlier_scores) / 5,
            label_difference=clamp(block.label_difference, -8, 8) / 5,
            crest=min(peak_db - mean_db, 30) / 10 - 1,
            speech_confidence=confidence,
        )
