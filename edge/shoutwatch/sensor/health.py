"""Publishes `health` on each change and as a heartbeat, and logs the microphone's state."""

import logging
import time

from shoutwatch import __version__
from shoutwatch.reporting.payloads import (
    HEARTBEAT_INTERVAL_S,
    Payload,
    PayloadBuilder,
    round_to_tenths,
)
from shoutwatch.reporting.publisher import Publisher
from shoutwatch.sensor.live import LiveDetector
from shoutwatch.sensor.systemd import ServiceNotifier
from shoutwatch.sources.capture import CaptureSupervisor

# A noise gate alternates between ok and flat, and a camera on Wi-Fi between ok and stalled.
FLAPPING_STATES = ({"ok", "flat"}, {"ok", "stalled"})
MAX_LOGGED_FLAPS = 4
FLAP_LOG_INTERVAL_S = 3600.0

log = logging.getLogger(__name__)


class HealthReporter:
    """For use by the sensor's main thread."""

    def __init__(
        self,
        payloads: PayloadBuilder,
        publisher: Publisher,
        notifier: ServiceNotifier,
        capture: CaptureSupervisor,
        live_detector: LiveDetector,
    ) -> None:
        self._payloads = payloads
        self._publisher = publisher
        self._notifier = notifier
        self._capture = capture
        self._live_detector = live_detector
        self._start_time_s = time.monotonic()
        self._next_heartbeat_s = self._flap_log_reset_s = 0.0
        self._flap_count = 0
        self.reported_state: Payload = {}

    def report_if_due(self, state: Payload) -> None:
        """Publish `state` with the current levels, if it has changed or a heartbeat is due."""
        now_s = time.monotonic()
        if now_s < self._next_heartbeat_s and state == self.reported_state:
            return
        if state["microphone"] != self.reported_state.get("microphone", "starting"):
            self._log_microphone_state(state["microphone"])
        self.reported_state = state
        self._next_heartbeat_s = now_s + HEARTBEAT_INTERVAL_S
        readings = {
            **{name: round_to_tenths(level) for name, level in self._take_levels().items()},
            "uptime_s": round(now_s - self._start_time_s),
            "version": __version__,
        }
        self._publisher.publish_health(self._payloads.build_header() | state | readings)

    def _take_levels(self) -> dict[str, float | None]:
        """Return health's level fields, and start a new interval for the peak and the mean."""
        room = self._live_detector.detector.room
        level_dbfs = self._capture.level_dbfs
        score = self._live_detector.latest_score if level_dbfs is not None else None
        summary = self._capture.take_level_summary()
        return {
            "level_dbfs": level_dbfs,
            "level_peak_dbfs": summary.peak_dbfs if summary else None,
            "level_mean_dbfs": summary.mean_dbfs if summary else None,
            "room_talk_dbfs": room.speech_dbfs if room else None,
            "room_quiet_dbfs": room.noise_floor_db if room and room.recent_windows else None,
            "over_talk_db": score.over_talk_db if score else None,
        }

    def _log_microphone_state(self, state: str) -> None:
        fault = self._capture.fault
        if self._capture.end_of_input and fault:  # `Sensor.run` raises it
            return
        text = str(fault) if fault else f"listening on {self._capture.device}"
        self._notifier.notify_status(text, is_fault=bool(fault))
        if {state, self.reported_state.get("microphone")} in FLAPPING_STATES:
            if time.monotonic() >= self._flap_log_reset_s:
                self._flap_log_reset_s = time.monotonic() + FLAP_LOG_INTERVAL_S
                self._flap_count = 0
            self._flap_count += 1
            if self._flap_count > MAX_LOGGED_FLAPS:
                return
        log.log(logging.ERROR if fault else logging.INFO, "%s", text)
