"""Parses times as users type them, and finds the columns of a manifest that contain spans.

The text of each ValueError is a message for the user.
"""

import re
from collections.abc import Iterable, Sequence

from shoutwatch_tools.corpus.table import CsvRow

_CLOCK_PATTERN = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)")
_SECONDS_PATTERN = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?")
_AMBIGUOUS_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_DIGITS_PATTERN = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?!\1)[.,]\d+")  # 1,234.5 or 1.234,5

# The column names that labelling tools use.
_ROLE_PATTERNS = {
    "start": "start|begin|onset|from|tmin|t_min|xmin|t0",
    "end": "end|stop|finish|to|tmax|t_max|xmax",
    "offset": "offset",  # an end beside an onset (DCASE), a start beside a duration (NeMo)
    "duration": "duration|dur|length",
}
_COLUMN_PATTERN_TEMPLATE = (
    r"(?:(?:t|time|event|segment)_?)?(?:{})(?:_?time)?(?:_?(?:s|secs?|seconds|ms|msec|millis\w*))?"
)
_TIME_COLUMN_PATTERN = re.compile(
    r"(\w+_)?(start|begin|onset|end|stop)(_\w*|time)?|t[0-2]|t_?m(in|ax)"
)


def detect_decimal_separators(times: Iterable[str]) -> set[str]:
    """Return the decimal separators of the unambiguous `times`, or {"."} if they have none."""
    separators = set()
    for time in times:
        if not _AMBIGUOUS_THOUSANDS_PATTERN.fullmatch(time):
            separators.update(re.findall("[.,]", time)[-1:])
    return separators or {"."}


def parse_time(text: str, decimal_separators: set[str]) -> float | None:
    """Return the seconds in "62.5", "62,5", "62.5 s", "1:02.5" or "0:01:02.5"; None if empty.

    A time such as "1,234" is rejected unless its separator is one of `decimal_separators`.
    """
    if not text:
        return None
    number = re.sub(r"\s|s(ec(ond)?s?)?$", "", text.lower())
    if clock_match := _CLOCK_PATTERN.fullmatch(number.replace(",", ".")):
        hours, minutes, seconds = map(float, clock_match.groups("0"))
        return 3600 * hours + 60 * minutes + seconds
    if grouped_match := _GROUPED_DIGITS_PATTERN.fullmatch(number):
        number = number.replace(grouped_match[1], "")
    elif _AMBIGUOUS_THOUSANDS_PATTERN.fullmatch(number) and number[-4] not in decimal_separators:
        integer = re.sub("[.,]", "", number)
        raise ValueError(f"the time {text!r} is ambiguous; write {integer} or {number}0")
    if not _SECONDS_PATTERN.fullmatch(number):
        raise ValueError(f"{text!r} is not a time; write seconds (62.5) or minutes (1:02.5)")
    return float(number.replace(",", "."))


class SpanColumns:
    """The start column and the end or duration column of a manifest's `rows`, if it has them."""

    def __init__(self, rows: Sequence[CsvRow]) -> None:
        names = list(dict.fromkeys(name for row in rows for name in row.cells))
        start, end, offset, duration = (
            _find_column(names, role) for role in ("start", "end", "offset", "duration")
        )
        if offset and start:
            end = end or offset
        elif offset and (duration or end):
            start = offset
        self._is_duration = not end
        self._columns = (start, end or duration) if start and (end or duration) else ()
        # Ignoring a time column would silently give a span's label to its whole recording.
        time_columns = filter(None, [start, end, *filter(_TIME_COLUMN_PATTERN.fullmatch, names)])
        if not self._columns and (name := next(time_columns, None)):
            raise ValueError(
                f"cannot use the column {name}; give spans in seconds, "
                "in columns named start_s and end_s"
            )
        self._decimal_separators = detect_decimal_separators(
            row[name] for row in rows for name in self._columns
        )

    def parse_span(self, row: CsvRow) -> tuple[float, float] | tuple[None, None]:
        """Return (start_s, end_s) of `row`, or (None, None) if it labels its whole recording."""
        if not self._columns:
            return None, None
        start_s, value_s = (self._parse_cell_s(row, name) for name in self._columns)
        if start_s is None and (value_s is None or self._is_duration):
            return None, None
        if start_s is None or value_s is None:
            raise ValueError(f"a span needs both {' and '.join(self._columns)}")
        return start_s, start_s + value_s if self._is_duration else value_s

    def _parse_cell_s(self, row: CsvRow, column: str) -> float | None:
        """Return the time in `column` of `row` in seconds, or None if the cell is empty."""
        time = parse_time(row[column], self._decimal_separators)
        return time * 0.001 if time and _is_millisecond_column(column) else time


def _find_column(names: Sequence[str], role: str) -> str:
    """Return the one of `names` that has `role`, preferably in seconds, or an empty string."""
    if f"{role}_s" in names:
        return f"{role}_s"
    pattern = re.compile(_COLUMN_PATTERN_TEMPLATE.format(_ROLE_PATTERNS[role]))
    matches = list(filter(pattern.fullmatch, names))
    matches = [name for name in matches if not _is_millisecond_column(name)] or matches
    if len(matches) > 1 and role in ("start", "end"):
        raise ValueError(
            f"both {matches[0]} and {matches[1]} could be the {role}; name one {role}_s"
        )
    return matches[0] if matches else ""


def _is_millisecond_column(name: str) -> bool:
    return bool(re.search(r"(ms|msec|millis\w*)$", name))
