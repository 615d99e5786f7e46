"""The messages with which a person responds to an alert: an acknowledgement or a verdict."""

import contextlib
import time
from collections.abc import Collection
from datetime import datetime

from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch.reporting.connection import Connection
from shoutwatch.reporting.messages import MAX_TEXT_LENGTH, parse_message
from shoutwatch.reporting.payloads import SCHEMA_VERSION, Payload, encode_payload
from shoutwatch.reporting.topics import make_topic
from shoutwatch.validators import ID_PATTERN

RECENT_ALERT_AGE_S = 3600
RETAINED_IDLE_S = 1.0  # after this long without a message, no retained one is left


def make_acknowledgement(episode: str, alert_id: str | None, origin: str) -> Payload:
    """Build the payload of `acknowledge`.

    It covers the alerts of `episode` up to `alert_id`, or if that is None all received so far.
    `origin` is "dashboard" or "command".
    """
    return {
        "schema": SCHEMA_VERSION,
        "episode": episode,
        **({"alert": alert_id} if alert_id else {}),
        "time": format_rfc3339(time.time()),
        "by": origin,
    }


def make_feedback(episode: str, verdict: str) -> Payload:
    """Build the payload of `set/feedback`. `verdict` is "false", "real" or "none"."""
    return {"schema": SCHEMA_VERSION, "episode": episode, "verdict": verdict}


def validate_sensor_ids(argument_name: str, sensor_ids: Collection[str]) -> None:
    """Raise UsageError, naming `argument_name`, unless each of `sensor_ids` is well-formed."""
    for sensor_id in sensor_ids:
        if not ID_PATTERN.fullmatch(sensor_id):
            raise UsageError(
                f"{argument_name}: {sensor_id!r} is not a sensor id, which has 1 to 64 letters, "
                "digits, - or _; `shoutwatch alerts` prints the id before the location"
            )


def find_alerts(
    connection: Connection, sensor_ids: Collection[str], episode: str | None = None
) -> list[Payload]:
    """Return the alerts to respond to, each with at least `sensor` and `episode`.

    These are the retained `last_alert` of each of `sensor_ids`, or if that is empty, of each sensor
    that alerted in the last hour. `episode` selects an episode of a single sensor instead.
    """
    validate_sensor_ids("SENSOR", sensor_ids)
    if episode is not None:
        if len(sensor_ids) != 1 or not 0 < len(episode) <= MAX_TEXT_LENGTH:
            raise UsageError("--episode needs one sensor, and an `episode` from `alerts --json`")
        return [{"sensor": sensor_id, "episode": episode} for sensor_id in sensor_ids]
    alerts = _read_last_alerts(connection, sensor_ids)
    if missing_ids := [sensor_id for sensor_id in sensor_ids if sensor_id not in alerts]:
        raise ShoutwatchError(
            f"the broker has no alert of {', '.join(missing_ids)}; check the sensor id, and that "
            "the ACL lets this user read last_alert"
        )
    if sensor_ids:
        return list(alerts.values())
    start_s = time.time() - RECENT_ALERT_AGE_S
    recent_alerts = [
        alert
        for alert in alerts.values()
        if datetime.fromisoformat(alert["time"]).timestamp() > start_s
    ]
    if not recent_alerts:
        raise ShoutwatchError("no sensor has alerted in the last hour; name one for an older alert")
    return recent_alerts


def publish_response(connection: Connection, sensor_id: str, leaf: str, payload: Payload) -> None:
    """Publish `payload` under `sensor_id`. Raise ShoutwatchError if the broker refuses it."""
    topic = make_topic(sensor_id, leaf)
    if refusal := connection.publish(topic, encode_payload(payload)):
        raise ShoutwatchError(
            f"the broker refused {topic} ({refusal}); "
            f"its ACL must let this user write {make_topic('+', leaf)}"
        )


def _read_last_alerts(connection: Connection, sensor_ids: Collection[str]) -> dict[str, Payload]:
    connection.subscribe({make_topic(name, "last_alert"): 0 for name in sensor_ids or ["+"]})
    alerts: dict[str, Payload] = {}
    deadline_s = time.monotonic() + RETAINED_IDLE_S
    while time.monotonic() < deadline_s and not (sensor_ids and alerts.keys() >= {*sensor_ids}):
        if message := connection.receive(0.1):
            with contextlib.suppress(ValueError):
                sensor_id, _, alert = parse_message(message.topic, bytes(message.payload))
                if alert and sensor_id not in alerts:  # a later alert is one that nobody has seen
                    alerts[sensor_id] = alert | {"episode": alert.get("episode") or alert["id"]}
                    deadline_s = time.monotonic() + RETAINED_IDLE_S
    return alerts
