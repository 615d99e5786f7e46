"""Reads optional payload fields. A malformed one counts as absent, so it never costs an alert."""

from datetime import datetime

from shoutwatch.reporting.payloads import Payload

# A time outside these bounds comes from a wrong clock.
_MAX_CLOCK_AHEAD_S = 300
_MAX_CLOCK_BEHIND_S = 366 * 86_400


def get_string(payload: Payload, name: str) -> str | None:
    """Return the field `name` if it is a string."""
    return payload[name] if isinstance(payload.get(name), str) else None


def get_number(payload: Payload, name: str) -> float | None:
    """Return the field `name` if it is a number of plausible magnitude."""
    value = payload.get(name)
    return float(value) if isinstance(value, int | float) and abs(value) < 1e12 else None


def parse_trusted_time(payload: Payload, now_s: float) -> float | None:
    """Return the payload's `time` as Unix time, or None if the sender's clock cannot be trusted."""
    try:
        time_s = datetime.fromisoformat(get_string(payload, "time") or "").timestamp()
    except ValueError:
        return None
    is_plausible = max(now_s - _MAX_CLOCK_BEHIND_S, 0) < time_s < now_s + _MAX_CLOCK_AHEAD_S
    return time_s if is_plausible and payload.get("time_synced") is not False else None
