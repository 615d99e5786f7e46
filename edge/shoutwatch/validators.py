"""Validates the value of one setting, as TOML or a flag gives it."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

ID_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")  # also what Home Assistant accepts
CONTROL_CODES = re.compile(r"[\0-\x1f\x7f-\x9f]")

# Returns the parsed value, or raises ValueError with a phrase that completes "NAME must be ...".
Validator = Callable[[Any], Any]


def validate_text(value: Any) -> str:
    """Return `value` if it is one line of 1 to 1024 characters."""
    if not isinstance(value, str) or not 0 < len(value) <= 1024 or CONTROL_CODES.search(value):
        raise ValueError("one line of text in quotes, 1 to 1024 characters")
    return value


def validate_path(value: Any) -> Path:
    """Return `value` as a path, with a leading `~` expanded."""
    text = validate_text(str(value) if isinstance(value, Path) else value)
    return Path(os.path.expanduser(text))  # noqa: PTH111


def validate_bool(value: Any) -> bool:
    """Return `value` if it is a TOML boolean."""
    if not isinstance(value, bool):
        raise ValueError("true or false, without quotes")
    return value


def make_range_validator(min_value: int, max_value: int, integer_only: bool = True) -> Validator:
    """Return a validator of numbers from `min_value` to `max_value`, both included."""
    allowed_types = (int,) if integer_only else (int, float)
    noun = "whole number" if integer_only else "number"

    def validate_value(value: Any) -> float:
        if type(value) not in allowed_types or not min_value <= value <= max_value:
            raise ValueError(f"a {noun} from {min_value} to {max_value}, without quotes")
        return value

    return validate_value


def make_choice_validator(*choices: str) -> Validator:
    """Return a validator that accepts only `choices`."""

    def validate_value(value: Any) -> str:
        if value not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return value

    return validate_value


def validate_id(value: Any) -> str:
    """Return `value` if it is a valid sensor id."""
    if not isinstance(value, str) or not ID_PATTERN.fullmatch(value):
        raise ValueError("1 to 64 letters, digits, - or _ in quotes, the first a letter or digit")
    return value


def validate_device(value: Any) -> str:
    """Return `value` if it can be an ALSA PCM, and is neither a URL nor a file name."""
    is_url = "://" in validate_text(value) or value == "-"
    if is_url or re.fullmatch(r"[^:]*/.*|(?!pcm\.)[^:]*\.\w{2,4}", value):
        advice = "--source for a stream" if is_url else "`shoutwatch scan` for a file"
        raise ValueError(f"an ALSA device, as `arecord -L` lists them; use {advice}")
    return value


def validate_sensors(value: Any) -> tuple[tuple[str, str | None], ...]:
    """Return (id, location or None) for each entry of the `[sensors]` table `value`."""
    try:
        return tuple(
            (validate_id(sensor_id), None if location == "" else validate_text(location))
            for sensor_id, location in value.items()
        )
    except (AttributeError, ValueError):
        raise ValueError('a [sensors] heading over lines like yard = "Back yard"') from None
