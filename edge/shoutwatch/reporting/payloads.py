"""Builds the payloads of event messages, which payloads.schema.json describes."""

import json
import os
from typing import Any

from shoutwatch.config import Settings
from shoutwatch.detection.bundle import TARGETS
from shoutwatch.detection.events import Event
from shoutwatch.reporting.clock import Clock, format_rfc3339

SCHEMA_VERSION = 1
EVENT_TYPES = (*TARGETS, "test")
EPISODE_GAP_S = 60.0
HEARTBEAT_INTERVAL_S = 60.0
HEALTH_EXPIRY_S = 150  # tolerates one lost heartbeat
# A last will cannot contain the time at which it is sent, but its remaining expiry gives its age.
OFFLINE_EXPIRY_S = 2 * 365 * 86_400

Payload = dict[str, Any]


def encode_payload(payload: Payload) -> bytes:
    return json.dumps(payload, separators=(",", ":")).encode()


def round_to_tenths(value: float | None) -> float | None:
    return None if value is None else round(float(value), 1)


class PayloadBuilder:
    """`last_episode` is the stored `[id, Unix time of its last alert]` of the latest episode."""

    def __init__(self, settings: Settings, clock: Clock, last_episode: list[Any] | None) -> None:
        self._settings, self._clock = settings, clock
        self.last_episode = last_episode or ["", 0.0]
        last_alert_epoch_s = self.last_episode[1]
        # In the detector's sample time, which a step of the wall clock does not affect.
        self._last_alert_s = (
            last_alert_epoch_s - clock.get_time()
            if last_alert_epoch_s <= clock.get_time()
            else -EPISODE_GAP_S
        )

    def build_header(self, age_s: float = 0) -> Payload:
        """Return the fields that all payloads share, with a `time` that is `age_s` ago."""
        return {
            "schema": SCHEMA_VERSION,
            "sensor": self._settings.id,
            "location": self._settings.location,
            "time": format_rfc3339(self._clock.get_time() - age_s),
            "time_synced": self._clock.is_synced(),
        }

    def build_alert(self, event: Event, model: str) -> Payload:
        """Return the `alert` for `event`, and start or extend the current episode."""
        alert = self.build_event(event, model)
        if event.label != "test":  # a test must not make a real alert look like a repeat
            if event.alert_s - self._last_alert_s < EPISODE_GAP_S:
                alert["episode"] = self.last_episode[0] or alert["id"]
            self.last_episode = [alert["episode"], self._clock.get_time()]
            self._last_alert_s = event.alert_s
        return alert

    def build_event(self, event: Event, model: str, age_s: float = 0) -> Payload:
        """Return the payload for `event`, detected `age_s` ago, in an episode of its own."""
        event_id = os.urandom(16).hex()
        return self.build_header(age_s) | {
            "id": event_id,
            "episode": event_id,
            "event_type": event.label,
            "score": round(float(event.score), 2),
            "level_dbfs": round(float(event.level_dbfs), 1),
            "over_talk_db": round_to_tenths(event.over_talk_db),
            "over_quiet_db": round_to_tenths(event.over_quiet_db),
            "model": model,
            "start_s": round(event.start_s, 2),
            "alert_s": round(event.alert_s, 2),
            "late": False,
        }

    def build_ended(self, alert: Payload, event: Event, interrupted: bool = False) -> Payload:
        """Return the `ended` for `alert`, given the final state of its `event`."""
        return self.build_header() | {
            **{key: alert[key] for key in ("id", "episode", "event_type")},
            "duration_s": round(event.end_s - event.start_s, 2),
            "peak_score": round(float(event.peak_score), 2),
            "level_dbfs": round(float(event.level_dbfs), 1),
            "interrupted": interrupted,
            "late": False,
        }

    def build_sound_ended(self, sound: Payload, event: Event, interrupted: bool = False) -> Payload:
        """Like `build_ended`, but with the time at which the bout started."""
        start_time = {key: sound[key] for key in ("time", "time_synced")}
        return self.build_ended(sound, event, interrupted) | start_time
