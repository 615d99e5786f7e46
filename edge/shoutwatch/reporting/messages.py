"""Validates messages from the broker, which are untrusted input."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from shoutwatch.detection.labels import LABEL_PATTERN
from shoutwatch.reporting.payloads import EVENT_TYPES, SCHEMA_VERSION, Payload
from shoutwatch.validators import CONTROL_CODES, ID_PATTERN

MAX_PAYLOAD_BYTES = 32_768
MAX_TEXT_LENGTH = 128
VERDICTS = ("false", "real", "none")
_TIME_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)", re.ASCII)
_RETAINED_JSON_KINDS = ("health", "last_alert", "feedback")  # empty once a sensor is retired

_FieldRules = dict[str, Callable[[Any], bool]]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_TEXT_LENGTH


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and len(str(value)) <= MAX_TEXT_LENGTH


def _is_label(value: Any) -> bool:
    return isinstance(value, str) and bool(LABEL_PATTERN.fullmatch(value))


def _is_text_by_key(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())


_EVENT_FIELDS: _FieldRules = {"id": _is_text, "event_type": _is_label, "time": _is_text}
_SCORED_EVENT_FIELDS = _EVENT_FIELDS | {"sensor": _is_text, "score": _is_number}
_REQUIRED_FIELDS: dict[str, _FieldRules] = {
    **dict.fromkeys(("alert", "last_alert", "suppressed", "sound"), _SCORED_EVENT_FIELDS),
    "ended": {"id": _is_text, "duration_s": _is_number},
    "sound_ended": _EVENT_FIELDS | {"duration_s": _is_number},
    "health": {"microphone": _is_text},
    "feedback": {"marks": _is_text_by_key, "rejected": _is_text_by_key},
    "acknowledge": {"episode": _is_text},
    "set/feedback": {"episode": _is_text, "verdict": lambda value: value in VERDICTS},
}
# These may also be null or absent.
_OPTIONAL_FIELDS: _FieldRules = {
    **dict.fromkeys(("location", "speaker"), lambda value: isinstance(value, str)),
    **dict.fromkeys(("episode", "alert", "by"), _is_text),
}


def parse_message(topic: str, data: bytes) -> tuple[str, str, Payload]:
    """Return the sensor id, the kind (the rest of `topic`) and the payload. Raises ValueError."""
    sensor_id, _, kind = topic.partition("/")[2].partition("/")
    if not ID_PATTERN.fullmatch(sensor_id) or ("/" in kind and kind not in _REQUIRED_FIELDS):
        raise ValueError("the topic is not shoutwatch/<sensor id>/<kind>")
    if kind == "status":
        if data not in (b"online", b"offline", b""):  # emptied when a sensor is retired
            raise ValueError("neither online nor offline")
        return sensor_id, kind, {"status": data.decode()}
    if kind in _RETAINED_JSON_KINDS and not data:
        return sensor_id, kind, {}
    payload = _decode_payload(data)
    _validate_payload(sensor_id, kind, payload)
    return sensor_id, kind, payload


def _decode_payload(data: bytes) -> Payload:
    if len(data) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"over {MAX_PAYLOAD_BYTES // 1024} KB")
    try:
        payload: Any = json.loads(data.decode())
        json.dumps(payload, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise ValueError("not valid JSON") from None
    if not isinstance(payload, dict):
        raise ValueError("not a JSON object")
    return {name: _replace_control_codes(value) for name, value in payload.items()}


def _replace_control_codes(value: Any) -> Any:
    return CONTROL_CODES.sub("\ufffd", value) if isinstance(value, str) else value


def _is_valid_timestamp(value: Any) -> bool:
    """Years 1 and 9999 are excluded, because a time zone conversion could overflow."""
    try:
        return (
            bool(_TIME_PATTERN.fullmatch(value)) and 1 < datetime.fromisoformat(value).year < 9999
        )
    except (ValueError, TypeError):
        return False


def _validate_payload(sensor_id: str, kind: str, payload: Payload) -> None:
    if payload.get("schema", SCHEMA_VERSION) != SCHEMA_VERSION:
        raise ValueError(f"its schema is not {SCHEMA_VERSION}; upgrade shoutwatch")
    for name, is_valid in _REQUIRED_FIELDS.get(kind, {}).items():
        if not is_valid(payload.get(name)):
            raise ValueError(f"{name} is missing or malformed")
    for name, is_valid in _OPTIONAL_FIELDS.items():
        if payload.get(name) is not None and not is_valid(payload[name]):
            raise ValueError(f"{name} is not text, or its length is invalid")
    if payload.get("sensor", sensor_id) != sensor_id:
        raise ValueError("its sensor field names another sensor than its topic")
    is_sound = kind in ("sound", "sound_ended")
    if not is_sound and payload.get("event_type", "test") not in EVENT_TYPES:
        raise ValueError("unknown event_type")
    if "time" in payload and not _is_valid_timestamp(payload["time"]):
        raise ValueError("time is not RFC 3339")
