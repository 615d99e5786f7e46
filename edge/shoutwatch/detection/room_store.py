"""Keeps a room's calibration over a restart, without wearing out the SD card."""

import contextlib
import json
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.detection.room import NO_LEVEL_DB, Peak, RoomCalibration, RoomLevelTracker
from shoutwatch.errors import ShoutwatchError, check_format

FORMAT = 2
SAVE_INTERVAL_S = 3600.0
FORMAT_1_UNKNOWN_FLOOR_DB = 999.0

log = logging.getLogger(__name__)


class RoomLevelStore:
    """`source` identifies the microphone and its gain; levels stored for another are not used."""

    def __init__(
        self, path: Path, source: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._path, self._source, self._clock = path, source, clock
        self._saved_fields: dict[str, Any] | None = None
        self._next_save_s = clock() + SAVE_INTERVAL_S

    def restore(self, room: RoomLevelTracker) -> None:
        """Load the stored calibration into `room`. An unusable file is logged and ignored."""
        try:
            stored = json.loads(self._path.read_bytes())
            check_format(self._path, stored["format"], FORMAT)
            calibration = _parse_calibration(stored)
            if stored["source"] == self._source:
                room.calibration = calibration
                self._saved_fields = asdict(calibration)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError, KeyError, ShoutwatchError) as error:
            log.warning("learning the room anew, since %s is unusable: %s", self._path, error)

    def save(self, room: RoomLevelTracker) -> None:
        """Call this often. It writes when the speech level is first known, then once an hour."""
        is_first_save = room.speech_dbfs is not None and not self._saved_fields
        if not is_first_save and self._clock() < self._next_save_s:
            return
        self._next_save_s = self._clock() + SAVE_INTERVAL_S
        fields = asdict(room.calibration)
        if fields != self._saved_fields:
            self._saved_fields = fields
            stored = {"format": FORMAT, "source": self._source} | fields
            with contextlib.suppress(OSError):  # the outbox reports a full or read-only card
                write_file_atomically(self._path, json.dumps(stored).encode())


def _parse_calibration(stored: Mapping[str, Any]) -> RoomCalibration:
    if stored["format"] == 1:
        window_count, floor_db = stored["talk_windows"], stored["floor_db"]
        calibration = RoomCalibration(
            stored["talk_db"] if window_count else NO_LEVEL_DB,
            window_count,
            None if floor_db == FORMAT_1_UNKNOWN_FLOOR_DB else floor_db,
        )
    else:
        calibration = RoomCalibration(
            stored["speech_db"],
            stored["speech_window_count"],
            stored["min_noise_floor_db"],
            [Peak(*peak) for peak in stored["peaks"]],
        )
    levels_db = [calibration.speech_db, calibration.min_noise_floor_db or 0.0]
    levels_db += [level_db for peak in calibration.peaks for level_db in peak]
    if not all(map(math.isfinite, levels_db)) or not calibration.speech_window_count >= 0:
        raise ValueError("a level is not finite, or the speech window count is negative")
    return calibration
