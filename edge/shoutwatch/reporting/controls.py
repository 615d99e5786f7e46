"""Sensitivity and arming, from the config, the schedule and MQTT commands."""

import math
import re
import time
from collections.abc import Mapping
from typing import Any

from shoutwatch.config import Settings
from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY, SENSITIVITIES
from shoutwatch.reporting.clock import Clock
from shoutwatch.reporting.outbox import Outbox
from shoutwatch.schedule import Schedule

MAX_DISARM_MINUTES = 1440  # so that a forgotten disarm command expires


def get_effective_sensitivity(
    settings: Settings, metadata: Mapping[str, Any], clock: Clock | None = None
) -> int:
    """Return the sensitivity in effect, given the commands stored in the outbox's `metadata`.

    A command applies until the next scheduled change. While the clock is unsynchronised, the
    schedule's highest sensitivity applies.
    """
    commanded = _get_commanded_sensitivity(settings, metadata)
    schedule = _make_schedule(settings)
    if schedule is None:
        return commanded or settings.sensitivity
    clock = clock or Clock()
    if not clock.is_synced():
        return max(commanded or 0, schedule.max_sensitivity)
    if commanded and clock.get_time() < (metadata.get("sensitivity_until") or 0):
        return commanded
    return schedule.get_sensitivity(clock.get_time())


def _get_commanded_sensitivity(settings: Settings, metadata: Mapping[str, Any]) -> int | None:
    """Return the last commanded value, unless the configured one has changed since."""
    commanded, configured = metadata.get("sensitivity") or (None, None)
    return (
        commanded if settings.control.sensitivity and configured == settings.sensitivity else None
    )


def _make_schedule(settings: Settings) -> Schedule | None:
    if not settings.schedule or settings.time_zone is None:
        return None
    return Schedule(settings.sensitivity, settings.schedule, settings.time_zone)


class Controls:
    """Applies `sensitivity` and `disarm` commands, and persists them in the outbox's metadata."""

    def __init__(self, settings: Settings, outbox: Outbox, clock: Clock) -> None:
        self._settings, self._outbox, self._clock = settings, outbox, clock
        # A command whose expiry time cannot be computed until the clock is synchronised.
        self._pending_sensitivity: int | None = None
        if _get_commanded_sensitivity(settings, outbox.metadata) is None:
            outbox.set_metadata("sensitivity", None)
        stored_period = outbox.metadata.get("disarmed") if settings.control.arming else None
        until_s, duration_s = stored_period or (0.0, 0.0)
        self._set_disarm_period(until_s, duration_s)

    @property
    def sensitivity(self) -> int:
        if self._pending_sensitivity and self._clock.is_synced():
            self._set_sensitivity(self._pending_sensitivity)
        return self._pending_sensitivity or get_effective_sensitivity(
            self._settings, self._outbox.metadata, self._clock
        )

    @property
    def sound_sensitivities(self) -> dict[str, int]:
        """The sensitivity of each configured sound label. Commands do not affect these."""
        sensitivities = {}
        for label in self._settings.labels:
            sensitivity = label.sensitivity or DEFAULT_SENSITIVITY
            if label.schedule and self._settings.time_zone:
                schedule = Schedule(sensitivity, label.schedule, self._settings.time_zone)
                sensitivity = schedule.max_sensitivity
                if self._clock.is_synced():
                    sensitivity = schedule.get_sensitivity(self._clock.get_time())
            sensitivities[label.name] = sensitivity
        return sensitivities

    @property
    def disarmed_s(self) -> float:
        """The remaining time: the lesser by wall and monotonic clock, in case one is wrong."""
        remaining_s = min(
            self._disarmed_until_s - self._clock.get_time(),
            self._monotonic_deadline_s - time.monotonic(),
        )
        if remaining_s <= 0 and self._disarmed_until_s:
            self._set_disarm_period(0.0, 0.0)
        return max(remaining_s, 0.0)

    @property
    def disarmed_minutes(self) -> int:
        return math.ceil(self.disarmed_s / 60)

    def apply_command(self, name: str, payload: bytes) -> None:
        """Apply the message `payload` of `set/<name>`. Raises ValueError if it is refused."""
        allowed = self._settings.control
        if name == "sensitivity" and allowed.sensitivity:
            value = _parse_number(payload)
            if value not in SENSITIVITIES:
                raise ValueError(f"give a whole number from 1 to 5, not {payload[:20]!r}")
            self._set_sensitivity(int(value))
        elif name == "disarm" and allowed.arming:
            minutes = _parse_number(payload)
            if not 0 <= minutes <= MAX_DISARM_MINUTES:
                raise ValueError(f"give 0 to {MAX_DISARM_MINUTES} minutes, not {payload[:20]!r}")
            self._set_disarm_period(
                self._clock.get_time() + 60 * minutes if minutes else 0.0, 60 * minutes
            )
        elif name in ("sensitivity", "disarm"):
            setting = "control.arming" if name == "disarm" else "control.sensitivity"
            raise ValueError(f"{setting} is false in the config")
        else:
            raise ValueError("the commands are test, sensitivity, disarm and feedback")

    def _set_sensitivity(self, sensitivity: int) -> None:
        schedule, until_s = _make_schedule(self._settings), None
        self._pending_sensitivity = (
            sensitivity if schedule and not self._clock.is_synced() else None
        )
        if schedule and not self._pending_sensitivity:
            until_s = schedule.find_next_change(self._clock.get_time())
        self._outbox.set_metadata("sensitivity_until", until_s)
        self._outbox.set_metadata("sensitivity", [sensitivity, self._settings.sensitivity])

    def _set_disarm_period(self, until_s: float, duration_s: float) -> None:
        self._disarmed_until_s, self._monotonic_deadline_s = until_s, time.monotonic() + duration_s
        self._outbox.set_metadata("disarmed", [until_s, duration_s] if until_s else None)


def _parse_number(payload: bytes) -> float:
    return float(payload) if re.fullmatch(rb"\s*\d{1,9}(\.\d{1,17})?\s*", payload) else math.nan
