"""Detects a microphone that delivers samples but does not pick up sound."""

import contextlib
import json
from collections import deque
from pathlib import Path

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.config import MicrophoneSettings
from shoutwatch.sources.faults import MicrophoneFault
from shoutwatch.sources.pcm import AudioBlock
from shoutwatch.sources.signal_anomalies import (
    CAUSE_BY_STATE,
    SignalAnomaly,
    detect_anomaly,
    has_sound,
)

STATE_FORMAT = 1
FLAT_FAULT = MicrophoneFault("flat", "it gives only zeros or a constant")
MIN_FLAT_S = 2.8  # leaves time to report it within 5 s
WINDOW_S = 5.0  # the floor is the median level over this long
WINDOWS_TO_LEARN = 4
WINDOWS_TO_REPORT = 12  # a minute
WINDOWS_TO_CLEAR = 6
ANALYSIS_INTERVAL_WINDOWS = 6  # while no anomaly has been found
SOUNDS_TO_SUPPRESS = 3
ACTIVITY_MARGIN_DB = 15.0  # over the old floor: speech reaches it, but not through a cover
WINDOWS_PER_HOUR = 720
HISTORY_HOURS = 48
# Before the gain. A drop that ends above this level is a machine being switched off.
MAX_MUFFLED_FLOOR_DBFS = -55.0
FLOOR_TOLERANCE_DB = 6.0


class SignalFaultMonitor:
    """Reports a constant signal, a minute of one anomaly, or a collapsed noise floor."""

    def __init__(self, settings: MicrophoneSettings) -> None:
        self._settings = settings
        self._flat_s = self._window_s = 0.0
        self._levels_dbfs: list[float] = []
        self._blocks: list[AudioBlock] = []
        self._anomaly_monitor = _AnomalyMonitor()
        self._noise_floor_monitor = _NoiseFloorMonitor(settings)

    @property
    def fault(self) -> MicrophoneFault | None:
        if self._flat_s >= MIN_FLAT_S:
            return FLAT_FAULT
        return self._anomaly_monitor.fault or self._noise_floor_monitor.fault

    def process_block(self, block: AudioBlock) -> None:
        """Update `fault` with the next block of audio."""
        self._flat_s = self._flat_s + block.duration_s if block.flat else 0.0
        if not block.flat and len(self._levels_dbfs) <= self._window_s:  # once a second is enough
            self._levels_dbfs.append(block.level_dbfs - self._settings.gain_db)
        if self._anomaly_monitor.is_analysis_due:
            self._blocks.append(block)
        self._window_s += block.duration_s
        if self._window_s >= WINDOW_S:
            if levels_dbfs := sorted(self._levels_dbfs):
                self._anomaly_monitor.process_window(self._blocks)
                self._noise_floor_monitor.process_window(
                    levels_dbfs[len(levels_dbfs) // 2],
                    levels_dbfs[-1],
                    self._anomaly_monitor.is_fault_suspected,
                )
            self.start_segment()

    def start_segment(self) -> None:
        """Discard the incomplete window, because the next block may have another format."""
        self._levels_dbfs = []
        self._blocks = []
        self._window_s = 0.0

    @property
    def learned_state(self) -> dict:
        """The state to persist, so that a restart does not make a covered microphone normal."""
        suppressed_anomaly = self._anomaly_monitor.suppressed_anomaly
        return {
            "usual_dbfs": self._noise_floor_monitor.baseline_dbfs,
            "muffled": bool(self._noise_floor_monitor.fault),
            "excused": suppressed_anomaly and list(suppressed_anomaly),
        }

    def restore_state(self, learned_state: dict) -> None:
        """Continue from an earlier `learned_state`."""
        if learned_state["usual_dbfs"] is not None:
            self._noise_floor_monitor.restore_state(
                float(learned_state["usual_dbfs"]), bool(learned_state["muffled"])
            )
        if suppressed_anomaly := learned_state["excused"]:
            self._anomaly_monitor.suppress_anomaly(
                SignalAnomaly(str(suppressed_anomaly[0]), float(suppressed_anomaly[1]))
            )


class MonitorStateStore:
    """Persists the state of `monitor` for one source. I/O errors are ignored: it is relearned."""

    def __init__(self, path: Path, source_key: str, monitor: SignalFaultMonitor) -> None:
        self._path = path
        self._monitor = monitor
        self._header = {"format": STATE_FORMAT, "source": source_key}
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored_state = json.loads(path.read_bytes())
            if all(stored_state[key] == value for key, value in self._header.items()):
                monitor.restore_state(stored_state)
        self._stored_state = monitor.learned_state

    def save(self, include_noise_floor: bool) -> None:
        """Write the state if a verdict changed or, with `include_noise_floor`, the floor moved."""
        learned_state = self._monitor.learned_state
        stored_floor_dbfs = self._stored_state["usual_dbfs"]
        current_floor_dbfs = learned_state["usual_dbfs"]
        has_floor_changed = current_floor_dbfs is not None and (
            stored_floor_dbfs is None
            or abs(current_floor_dbfs - stored_floor_dbfs) > FLOOR_TOLERANCE_DB
        )
        if (include_noise_floor and has_floor_changed) or any(
            learned_state[key] != self._stored_state[key] for key in ("muffled", "excused")
        ):
            self._stored_state = learned_state
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                write_file_atomically(self._path, json.dumps(self._header | learned_state).encode())


class _AnomalyMonitor:
    """Reports a persistent anomaly. Hum or silence between real sounds is ignored for two days."""

    def __init__(self) -> None:
        self.suppressed_anomaly: SignalAnomaly | None = None
        self._state: str | None = None
        self._window_count = 0
        self._suppressed_until_window = 0
        self._anomalous_window_count = 0
        self._normal_window_count = 0
        self._sound_count = 0
        self._sound_detected = False

    @property
    def is_analysis_due(self) -> bool:
        return bool(self._state) or self._window_count % ANALYSIS_INTERVAL_WINDOWS == 0

    @property
    def is_fault_suspected(self) -> bool:
        return self._anomalous_window_count > 0

    @property
    def fault(self) -> MicrophoneFault | None:
        state = self._state if self._anomalous_window_count >= WINDOWS_TO_REPORT else None
        return MicrophoneFault(state, CAUSE_BY_STATE[state]) if state else None

    def suppress_anomaly(self, anomaly: SignalAnomaly) -> None:
        self._suppressed_until_window = self._window_count + HISTORY_HOURS * WINDOWS_PER_HOUR
        self._sound_count = 0
        if not self._is_suppressed(anomaly):
            self.suppressed_anomaly = anomaly

    def process_window(self, blocks: list[AudioBlock]) -> None:
        """Count one window. `blocks` is empty unless `is_analysis_due` was true."""
        self._window_count += 1
        if self._window_count > self._suppressed_until_window:
            self.suppressed_anomaly = None
        if not blocks:
            return
        if anomaly := detect_anomaly(blocks):
            self._record_anomaly(anomaly, self._sound_detected or has_sound(blocks))
            self._normal_window_count = 0
            self._sound_detected = False
        elif self._state and not self._normal_window_count:
            # Tolerate one normal window, which a knock or reopening the device can cause.
            self._normal_window_count = 1
            self._sound_detected = has_sound(blocks)
        else:
            self._state = None
            self._anomalous_window_count = 0
            self._sound_detected = False

    def _record_anomaly(self, anomaly: SignalAnomaly, sound_detected: bool) -> None:
        # The window in which a microphone fails contains both a sound and an anomaly.
        if sound_detected and anomaly.state == self._state and anomaly.state in ("hum", "silent"):
            self._sound_count += 1
            if self._sound_count >= SOUNDS_TO_SUPPRESS:
                self.suppress_anomaly(anomaly)
        self._state = anomaly.state
        self._anomalous_window_count = (
            0 if self._is_suppressed(anomaly) else self._anomalous_window_count + 1
        )

    def _is_suppressed(self, anomaly: SignalAnomaly) -> bool:
        suppressed = self.suppressed_anomaly
        return (
            suppressed is not None
            and suppressed.state == anomaly.state
            and anomaly.floor_db > suppressed.floor_db - FLOOR_TOLERANCE_DB
        )


class _NoiseFloorMonitor:
    """Reports a noise floor far under the quietest of two days. Levels are before the gain."""

    def __init__(self, settings: MicrophoneSettings) -> None:
        self._settings = settings
        self._hourly_floors_dbfs: deque[float] = deque(maxlen=HISTORY_HOURS)
        self._learned_window_count = 0
        self._low_floor_window_count = 0
        self._active_window_count = 0

    @property
    def baseline_dbfs(self) -> float | None:
        if self._learned_window_count < WINDOWS_TO_LEARN:
            return None
        return min(self._hourly_floors_dbfs)

    @property
    def fault(self) -> MicrophoneFault | None:
        if self._low_floor_window_count < WINDOWS_TO_REPORT:
            return None
        baseline_dbfs = min(self._hourly_floors_dbfs) + self._settings.gain_db
        return MicrophoneFault("muffled", f"its noise floor is far under {baseline_dbfs:.0f} dBFS")

    def restore_state(self, baseline_dbfs: float, is_muffled: bool) -> None:
        self._hourly_floors_dbfs.append(baseline_dbfs)
        self._learned_window_count = WINDOWS_TO_LEARN
        self._low_floor_window_count = WINDOWS_TO_REPORT * is_muffled

    def process_window(self, floor_dbfs: float, peak_dbfs: float, is_fault_suspected: bool) -> None:
        baseline_dbfs = self.baseline_dbfs
        if baseline_dbfs is None or floor_dbfs >= min(
            baseline_dbfs - self._settings.collapse_db, MAX_MUFFLED_FLOOR_DBFS
        ):
            # A bang gets through a cover, so it takes two good windows to withdraw a report.
            self._low_floor_window_count = (
                WINDOWS_TO_REPORT if self._low_floor_window_count > WINDOWS_TO_REPORT else 0
            )
        else:
            self._low_floor_window_count += 1
            self._active_window_count += peak_dbfs > baseline_dbfs + ACTIVITY_MARGIN_DB
            # The microphone picks up sounds normally, so the room itself has become quieter.
            if self._active_window_count >= WINDOWS_TO_CLEAR:
                self._low_floor_window_count = 0
        # Never learn from a suspect window, or a fault would become the baseline.
        if not self._low_floor_window_count and not is_fault_suspected:
            self._update_baseline(floor_dbfs)

    def _update_baseline(self, floor_dbfs: float) -> None:
        if self._learned_window_count % WINDOWS_PER_HOUR == 0:
            self._hourly_floors_dbfs.append(floor_dbfs)
        self._hourly_floors_dbfs[-1] = min(self._hourly_floors_dbfs[-1], floor_dbfs)
        self._learned_window_count += 1
        self._active_window_count = 0
