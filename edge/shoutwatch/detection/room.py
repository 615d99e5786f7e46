"""Tracks a room's levels: its speech, its noise floor, its last 30 s and the microphone's headroom.

Levels are in dBFS. Only their differences are used, so a constant gain changes nothing. Blocks are
grouped into windows of 1.92 s, and no level is learned from a window that may hold a raised voice.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

WINDOW_BLOCKS = 8
WINDOWS_PER_MINUTE = 31.25
RECENT_WINDOWS = 16  # 30 s
NO_LEVEL_DB = -999.0  # under every level
RAISED_VOICE_SCORE = 0.0  # from here up, a shout or scream is likelier than any other class
AUDIBLE_DB = 10.0  # over the noise floor; the class of a fainter block is unreliable

# For a minute after a loud raised voice, speech this far over the usual level is part of a fight.
FIGHT_WINDOWS = 32
FIGHT_MARGIN_DB = 10.0

SPEECH_KNOWN_WINDOWS = 20  # of speech, before its level counts fully
SPEECH_MEMORY_WINDOWS = 32  # time constant of the speech level
SPEECH_EXPIRY_WINDOWS = 10 * WINDOWS_PER_MINUTE  # without speech, until its level no longer counts

SUSTAINED_BLOCKS = 3  # about 0.7 s, since a slow AGC lets a shorter sound through
HEADROOM_PEAK_COUNT = 3  # headroom must show in this many windows, so that one click is no proof
PEAK_DECAY_DB = 4 / (60 * WINDOWS_PER_MINUTE)  # for each window of speech: 4 dB in an hour of it

GAIN_DROP_DB = 10.0  # a noise floor this far under the lowest so far means another gain
GATE_DBFS = -100.0  # a noise floor under this is a closed gate or a dropout, not a level


class Peak(NamedTuple):
    """A loud, sustained sound."""

    level_db: float
    speech_db: float  # the speech level at that time


@dataclass
class RoomCalibration:
    """The long-term levels of one microphone at one gain. They outlast a restart."""

    speech_db: float = NO_LEVEL_DB
    speech_window_count: int = 0
    min_noise_floor_db: float | None = None
    peaks: list[Peak] = field(default_factory=list)  # at most HEADROOM_PEAK_COUNT


@dataclass
class _LevelWindow:
    max_db: float = NO_LEVEL_DB
    min_db: float = -NO_LEVEL_DB
    speech_db: float = NO_LEVEL_DB
    max_score: float = float("-inf")
    median_levels_db: list[float] = field(default_factory=list)  # of each block
    classes: list[str] = field(default_factory=list)  # of the audible blocks


class RoomLevelTracker:
    """Call `add_block` for every block, digital silence included."""

    def __init__(self) -> None:
        self.calibration = RoomCalibration()
        self._windows_since_speech = 0
        self.reset_recent()

    def reset_recent(self) -> None:
        """Forget the last 30 s, as after a long gap in capture."""
        self.recent_windows: deque[_LevelWindow] = deque(maxlen=RECENT_WINDOWS)
        self.noise_floor_db = self.median_peak_db = self.max_peak_db = 0.0
        self.class_fractions: dict[str, float] = {}  # of the recent blocks, by class
        self._window = _LevelWindow()
        self._pending_window: _LevelWindow | None = None
        self._fight_windows_left = 0

    @property
    def speech_dbfs(self) -> float | None:
        """The level of speech in this room, or None until enough speech has been received."""
        is_known = self.calibration.speech_window_count >= SPEECH_KNOWN_WINDOWS
        return self.calibration.speech_db if is_known else None

    @property
    def speech_confidence(self) -> float:
        """How much the speech level counts, from 0 to 1.

        It expires without speech, so that neither a party nor an old gain dulls the night.
        """
        known = self.calibration.speech_window_count / SPEECH_KNOWN_WINDOWS
        fresh = 2 * (1 - self._windows_since_speech / SPEECH_EXPIRY_WINDOWS)
        return clamp(min(known, fresh), 0, 1)

    @property
    def headroom_db(self) -> float:
        """How much louder than speech this microphone has shown that it can be; 0 if unknown."""
        calibration = self.calibration
        if not calibration.speech_window_count or len(calibration.peaks) < HEADROOM_PEAK_COUNT:
            return 0.0
        return min(map(self._compute_headroom_db, calibration.peaks))

    @property
    def current_headroom_db(self) -> float:
        """Like `headroom_db`, but over the last 30 s too, which may be louder than speech."""
        ceiling_db = min((peak.level_db for peak in self.calibration.peaks), default=NO_LEVEL_DB)
        return min(self.headroom_db, ceiling_db - self.median_peak_db)

    def add_block(self, levels_db: list[float], score: float, top_class: str) -> None:
        """Add one block.

        `levels_db` are its frames' levels in ascending order, `score` is that of the sound alone,
        and `top_class` is the likeliest class that does not alert.
        """
        window, max_db = self._window, levels_db[-1]
        window.max_db = max(window.max_db, max_db)
        window.min_db = min(window.min_db, levels_db[0])
        window.median_levels_db.append(levels_db[len(levels_db) // 2])
        window.max_score = max(window.max_score, score)
        noise_floor_db = self.noise_floor_db if self.recent_windows else window.min_db
        if max_db >= noise_floor_db + AUDIBLE_DB:
            window.classes.append(top_class)
            if top_class == "speech":
                window.speech_db = max(window.speech_db, max_db)
        if len(window.median_levels_db) == WINDOW_BLOCKS:
            self._window = _LevelWindow()
            self._close_window(window)

    def _close_window(self, window: _LevelWindow) -> None:
        calibration = self.calibration
        sustained_db = sorted(window.median_levels_db)[-SUSTAINED_BLOCKS]
        peaks = [*calibration.peaks, Peak(sustained_db, calibration.speech_db)]
        calibration.peaks = sorted(peaks, key=self._compute_headroom_db)[-HEADROOM_PEAK_COUNT:]
        for name in {*self.class_fractions, *window.classes}:
            fraction = self.class_fractions.get(name, 0.0)
            change = window.classes.count(name) / WINDOW_BLOCKS - fraction
            self.class_fractions[name] = fraction + change / RECENT_WINDOWS

        is_raised = window.max_score >= RAISED_VOICE_SCORE
        fight_db = calibration.speech_db + FIGHT_MARGIN_DB
        self._fight_windows_left = max(self._fight_windows_left - 1, 0)
        if is_raised and window.max_db >= fight_db:
            self._fight_windows_left = FIGHT_WINDOWS
        if is_raised or (self._fight_windows_left and window.speech_db > fight_db):
            self._pending_window = None  # it may hold the onset of the raised voice
            return
        previous_window, self._pending_window = self._pending_window, window
        if previous_window:
            self._update_recent_levels(previous_window)
            self._update_speech_level(previous_window)
            self._detect_gain_drop()

    def _compute_headroom_db(self, peak: Peak) -> float:
        return peak.level_db - max(peak.speech_db, self.calibration.speech_db)

    def _update_recent_levels(self, window: _LevelWindow) -> None:
        self.recent_windows.append(window)
        peaks_db = sorted(recent.max_db for recent in self.recent_windows)
        count = len(peaks_db)
        self.noise_floor_db = sorted(recent.min_db for recent in self.recent_windows)[count // 4]
        self.median_peak_db = peaks_db[count // 2]
        self.max_peak_db = peaks_db[-1 - count // RECENT_WINDOWS]

    def _update_speech_level(self, window: _LevelWindow) -> None:
        if window.classes.count("speech") <= max(len(window.classes) / 2, 2):
            self._windows_since_speech += 1
            return
        calibration, self._windows_since_speech = self.calibration, 0
        calibration.speech_window_count += 1
        window_count = min(calibration.speech_window_count, SPEECH_MEMORY_WINDOWS)
        calibration.speech_db += (window.speech_db - calibration.speech_db) / window_count
        calibration.peaks = [
            Peak(peak.level_db - PEAK_DECAY_DB, peak.speech_db) for peak in calibration.peaks
        ]

    def _detect_gain_drop(self) -> None:
        """Forget all levels if the gain has fallen, since every scream would then seem faint."""
        floor_db, min_floor_db = self.noise_floor_db, self.calibration.min_noise_floor_db
        if floor_db < GATE_DBFS or len(self.recent_windows) < RECENT_WINDOWS:
            return
        if min_floor_db is not None and floor_db < min_floor_db - GAIN_DROP_DB:
            self.calibration = RoomCalibration()
            self.reset_recent()
        elif min_floor_db is None or floor_db < min_floor_db:
            self.calibration.min_noise_floor_db = floor_db


def clamp(value: float, low: float, high: float) -> float:
    """Return `value`, limited to the range from `low` to `high`."""
    return low if value < low else high if value > high else value
