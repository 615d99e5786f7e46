"""Periods of local time: presets, parsing and formatting."""

import time
from dataclasses import dataclass
from datetime import date, datetime, timedelta

NIGHT_START_H = 20
NIGHT_END_H = 8
HOUR_S = 3_600
DAY_S = 86_400
PRESETS = {"night": "Night", "1": "24 hours", "7": "7 days", "30": "30 days", "365": "Year"}
_VALID_YEARS = range(1971, 2100)


@dataclass(frozen=True)
class LocalPeriod:
    """A period between two local times, so a night stays 20:00 to 08:00 when the clocks change."""

    start: datetime
    end: datetime

    @property
    def start_s(self) -> int:
        return int(self.start.timestamp())

    @property
    def end_s(self) -> int:
        return int(self.end.timestamp())

    def shift_days(self, steps: int) -> "LocalPeriod":
        """Return the same hours `steps` periods later, moving by a whole number of days."""
        days = timedelta(max(1, round((self.end - self.start) / timedelta(1))) * steps)
        shifted = LocalPeriod(self.start + days, self.end + days)
        if shifted.end_s <= shifted.start_s:  # it starts in an hour that is repeated or skipped
            end_s = shifted.start_s + self.end_s - self.start_s
            return LocalPeriod(*map(datetime.fromtimestamp, (shifted.start_s, end_s)))
        return shifted

    def to_query(self) -> dict[str, str]:
        """Return the `from` and `to` query parameters that `parse_period` accepts.

        A local time that occurs twice gets its UTC offset.
        """
        return {
            name: (bound.astimezone() if _is_ambiguous(bound) else bound).isoformat("T", "minutes")
            for name, bound in (("from", self.start), ("to", self.end))
        }

    def __str__(self) -> str:
        return " to ".join(
            f"{bound:%a %-d %b %Y, %H:%M}{_get_zone_suffix(bound)}"
            for bound in (self.start, self.end)
        )


def _is_ambiguous(local_time: datetime) -> bool:
    """Return whether `local_time` occurs twice because the clocks go back."""
    return local_time.replace(fold=0).timestamp() < local_time.replace(fold=1).timestamp()


def _get_zone_suffix(local_time: datetime) -> str:
    return f" {local_time.astimezone():%Z}" if _is_ambiguous(local_time) else ""


def get_night_period(evening: date) -> LocalPeriod:
    """Return the night that starts on the date `evening`."""
    midnight = datetime(evening.year, evening.month, evening.day)
    return LocalPeriod(
        midnight + timedelta(hours=NIGHT_START_H), midnight + timedelta(1, hours=NIGHT_END_H)
    )


def get_day_period(day: date) -> LocalPeriod:
    """Return the time on the date `day` between two nights."""
    return LocalPeriod(get_night_period(day - timedelta(1)).end, get_night_period(day).start)


def get_preset_period(name: str, now_s: float) -> LocalPeriod:
    """Return the latest night that has begun, or `name` days up to the end of the current hour."""
    now = datetime.fromtimestamp(now_s)
    if name not in PRESETS:
        raise ValueError(f"The range must be one of {', '.join(PRESETS)}, not {name!r:.40}.")
    if name == "night":
        return get_night_period((now - timedelta(hours=NIGHT_START_H)).date())
    end = now.replace(minute=0, second=0, microsecond=0) + timedelta(hours=1)
    return LocalPeriod(end - timedelta(int(name)), end)


def parse_period(start: str, end: str) -> LocalPeriod:
    """Parse two ISO 8601 times, or raise ValueError. A date as `end` includes that whole day."""
    end_offset = timedelta(len(end.strip()) == len("2026-12-31"))
    start_time = parse_local_time(start)
    end_time = parse_local_time(end)
    period = LocalPeriod(start_time, end_time + end_offset if end_offset else end_time)
    if period.end_s <= period.start_s:  # a form cannot say which of two equal local times it means
        period = LocalPeriod(start_time, period.end.replace(fold=1))
    if period.end_s <= period.start_s:
        raise ValueError(f"The range must end after it starts, at {start_time:%Y-%m-%d %H:%M}.")
    return period


def parse_local_time(text: str) -> datetime:
    """Parse the ISO 8601 date or time `text` into local time, or raise ValueError."""
    try:
        local_time = datetime.fromisoformat(text.strip())
        if local_time.year in _VALID_YEARS:
            return datetime.fromtimestamp(local_time.timestamp())
    except ValueError:
        pass
    raise ValueError(f"{text!r:.40} is not a date and time such as 2026-12-31T22:00.")


def format_clock_time(time_s: float, include_seconds: bool = False) -> str:
    """Format Unix time `time_s`, adding the date unless it is today, and the year if it differs."""
    local_time = datetime.fromtimestamp(time_s)
    today = date.today()
    time_format = "%H:%M:%S" if include_seconds else "%H:%M"
    if local_time.date() != today:
        date_format = "%a %-d %b" if local_time.year == today.year else "%-d %b %Y"
        time_format = f"{date_format}, {time_format}"
    return local_time.strftime(time_format) + _get_zone_suffix(local_time)


def format_short_time(time_s: float) -> str:
    """Format Unix time `time_s` for a tile, with less precision for older times."""
    local_time, age_s = time.localtime(time_s), time.time() - time_s
    if local_time[:3] == time.localtime()[:3]:
        return time.strftime("%H:%M", local_time)
    return time.strftime("%a %H:%M" if age_s < 6 * DAY_S else "%-d %b %Y", local_time)


def format_duration(seconds: float) -> str:
    """Format `seconds` in its two largest units, without seconds from ten minutes on."""
    rounded_s = round(seconds) if seconds < 600 else 60 * round(seconds / 60)
    for major_unit_s, major_unit, minor_unit_s, minor_unit in (
        (DAY_S, "d", HOUR_S, "h"),
        (HOUR_S, "h", 60, "min"),
        (60, "min", 1, "s"),
    ):
        if rounded_s >= major_unit_s:
            minor_count = rounded_s % major_unit_s // minor_unit_s
            return (
                f"{rounded_s // major_unit_s}\xa0{major_unit}"
                + f" {minor_count}\xa0{minor_unit}" * bool(minor_count)
            )
    return f"{rounded_s}\xa0s"
