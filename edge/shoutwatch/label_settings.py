"""The `labels` setting: which sounds a sensor reports besides its alerts, and their sensitivity."""

import re
from dataclasses import dataclass
from typing import Any

from shoutwatch.detection.bundle import SENSITIVITIES, TARGETS
from shoutwatch.detection.labels import LABEL_PATTERN
from shoutwatch.schedule import SchedulePeriod, parse_periods

MAX_LABELS = 32


@dataclass(frozen=True)
class LabelSettings:
    name: str
    sensitivity: int | None = None  # None selects the default, not the alerts' sensitivity
    schedule: tuple[SchedulePeriod, ...] = ()


def parse_labels(value: Any) -> tuple[LabelSettings, ...]:
    """Parse comma-separated names, a list of names, or a table of settings by name.

    The alert labels are accepted, as `scan --labels` accepts them, but are left out of the result:
    a sensor always reports them. Raises ValueError with the expected format.
    """
    if isinstance(value, str):
        value = [name.strip() for name in re.split("[,;]", value) if name.strip()]
    if not isinstance(value, list | dict) or not all(
        isinstance(name, str) and LABEL_PATTERN.fullmatch(name) for name in value
    ):
        raise ValueError(
            "a list of the model's labels, each in quotes and made of 2 to 32 lower-case letters, "
            "digits or _, or a [labels.NAME] heading for each"
        )
    if len(value) > MAX_LABELS:
        raise ValueError(f"at most {MAX_LABELS} labels")
    tables = value if isinstance(value, dict) else {name: {} for name in value}
    labels = [_parse_label_table(name, table) for name, table in tables.items()]
    return tuple(label for label in labels if label.name not in TARGETS)


def _parse_label_table(name: str, table: Any) -> LabelSettings:
    if not isinstance(table, dict) or table.keys() - {"sensitivity", "schedule"}:
        raise ValueError(f"a [labels.{name}] heading over only sensitivity and schedule")
    if table and name in TARGETS:
        raise ValueError(
            f"without settings for {name}, which uses the top-level sensitivity and schedule"
        )
    sensitivity = table.get("sensitivity")
    if sensitivity is not None and (
        type(sensitivity) is not int or sensitivity not in SENSITIVITIES
    ):
        raise ValueError(
            f"a table with a whole number from 1 to 5 as {name}.sensitivity, without quotes"
        )
    try:
        schedule = parse_periods(table["schedule"]) if "schedule" in table else ()
    except ValueError as error:
        raise ValueError(f"a table with {name}.schedule {error}") from None
    return LabelSettings(name, sensitivity, schedule)
