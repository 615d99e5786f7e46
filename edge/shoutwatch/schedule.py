"""Sensitivity by time of day, written as in "5 from 22:00 to 07:00"."""

import re
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import combinations
from typing import Any

MINUTES_PER_DAY = 1440
_TIME_PATTERN = r"(?:[01]?\d|2[0-3]):[0-5]\d|24:00"
_PERIOD_PATTERN = re.compile(
    rf"(?P<sensitivity>[1-5]) from (?P<start>{_TIME_PATTERN}) to (?P<end>{_TIME_PATTERN})"
)
_FORMAT_HINT = 'like "5 from 22:00 to 07:00", on the 24-hour clock, with commas between periods'


@dataclass(frozen=True)
class SchedulePeriod:
    sensitivity: int
    start_minute: int  # since midnight
    end_minute: int  # exclusive; less than start_minute if the period spans midnight

    def contains_minute(self, minute: int) -> bool:
        duration_minutes = (self.end_minute - self.start_minute) % MINUTES_PER_DAY
        return (minute - self.start_minute) % MINUTES_PER_DAY < duration_minutes


@dataclass(frozen=True)
class Schedule:
    """Periods in the local time of `time_zone`, so they follow daylight saving changes."""

    default_sensitivity: int  # the sensitivity outside the periods
    periods: tuple[SchedulePeriod, ...]
    time_zone: tzinfo

    @property
    def max_sensitivity(self) -> int:
        return max(self.default_sensitivity, *(period.sensitivity for period in self.periods))

    def get_sensitivity(self, epoch_s: float) -> int:
        """Return the sensitivity at the Unix time `epoch_s`."""
        local_time = datetime.fromtimestamp(epoch_s, self.time_zone)
        minute = 60 * local_time.hour + local_time.minute
        return next(
            (period.sensitivity for period in self.periods if period.contains_minute(minute)),
            self.default_sensitivity,
        )

    def find_next_change(self, epoch_s: float) -> float:
        """Return the Unix time of the first change after `epoch_s`, at most a day later."""
        current_sensitivity = self.get_sensitivity(epoch_s)
        start_s = epoch_s // 60 * 60
        for minutes in range(1, MINUTES_PER_DAY):
            if self.get_sensitivity(start_s + 60 * minutes) != current_sensitivity:
                return start_s + 60 * minutes
        return start_s + 60 * MINUTES_PER_DAY


def parse_periods(value: Any) -> tuple[SchedulePeriod, ...]:
    """Parse a `schedule` setting. Raises ValueError with the expected format."""
    if not isinstance(value, str):
        raise ValueError(f"text in quotes, {_FORMAT_HINT}")
    periods = []
    for text in re.split("[,;]", value.lower()):
        if not (match := _PERIOD_PATTERN.fullmatch(" ".join(text.split()))):
            raise ValueError(_FORMAT_HINT)
        start_minute, end_minute = _parse_minute(match["start"]), _parse_minute(match["end"])
        periods.append(SchedulePeriod(int(match["sensitivity"]), start_minute, end_minute))
    if any(period.start_minute == period.end_minute for period in periods):
        raise ValueError("periods shorter than a day; `sensitivity` sets the whole day")
    if any(
        first.contains_minute(second.start_minute) or second.contains_minute(first.start_minute)
        for first, second in combinations(periods, 2)
    ):
        raise ValueError("periods that do not overlap")
    return tuple(periods)


def _parse_minute(text: str) -> int:
    hour, minute = map(int, text.split(":"))
    return (60 * hour + minute) % MINUTES_PER_DAY


def parse_time_zone(value: Any) -> tzinfo:
    """Parse a `time_zone` setting. Raises ValueError with the expected format."""
    from zoneinfo import ZoneInfo

    try:
        # The database also has names such as EST, which silently ignore daylight saving time.
        if value == "UTC" or "/" in value:
            return ZoneInfo(value)
    except (KeyError, ValueError, TypeError, OSError):
        pass
    raise ValueError('a name from the tz database, such as "Europe/London", or "UTC"')
