"""Reads Audacity's exported label files, which have a start, an end and a text on each line."""

import re
from pathlib import Path

from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus.clip import LABELS, Clip
from shoutwatch_tools.corpus.labels import LabelParser
from shoutwatch_tools.corpus.spans import detect_decimal_separators, parse_time
from shoutwatch_tools.corpus.table import read_text
from shoutwatch_tools.corpus.validation import ClipCollector

_TIME_PATTERN = r'"?(-?[\d.,:]+(?:[eE][+-]?\d+)?)"?'
_LINE_PATTERN = re.compile(rf'{_TIME_PATTERN}[\s;]+{_TIME_PATTERN}(?:[\s;]+"?(.*?)"?)?')
_LABEL_NAME_PATTERN = re.compile("|".join(LABELS), re.IGNORECASE)


def is_label_file(path: Path) -> bool:
    """Return whether the text file at `path` contains labels, and not notes or a transcript."""
    with path.open("rb") as file:
        lines = file.read(4096).replace(b"\0", b"").splitlines()
    return any(_LINE_PATTERN.fullmatch(line.decode("ascii", "ignore").strip()) for line in lines)


def read_labels(
    path: Path,
    recording_path: Path,
    parser: LabelParser,
    collector: ClipCollector,
    prefix: str = "",
) -> None:
    """Add each line of the label file `path` to `collector`, as a span of `recording_path`.

    In messages, `prefix` precedes the line number.
    """
    try:
        lines = [line.strip() for line in read_text(path).split("\n")]
    except ShoutwatchError as error:
        collector.reject("", error)
        return
    matches = [_LINE_PATTERN.fullmatch(line) for line in lines]
    decimal_separators = detect_decimal_separators(
        time for match in matches if match for time in match.group(1, 2)
    )
    first_label_number = next((number for number, match in enumerate(matches, 1) if match), 0)
    for line_number, (line, match) in enumerate(zip(lines, matches, strict=True), 1):
        if line_number < first_label_number and _is_heading(line):
            continue
        if not line or line.startswith("\\"):  # a backslash starts a label's frequency range
            continue
        location = f"{prefix}line {line_number}"
        try:
            if not match:
                raise ValueError(f"{line[:60]!r} is not a start, an end and a label")
            start_s, end_s = (parse_time(time, decimal_separators) for time in match.group(1, 2))
            label, kind = parser.parse(match[3] or "")
            collector.add(location, Clip(recording_path, label, kind, start_s=start_s, end_s=end_s))
        except ValueError as error:
            collector.reject(location, error)


def _is_heading(line: str) -> bool:
    """Return whether `line` is a heading, and not a first label with a mistyped time."""
    has_time_cell = "\t" in line and any(
        re.fullmatch(_TIME_PATTERN, cell.strip()) for cell in line.split("\t")[:2]
    )
    return not has_time_cell and not _LABEL_NAME_PATTERN.search(line)
