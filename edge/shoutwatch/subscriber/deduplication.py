"""Persists the received alert ids and numbers, to detect duplicates and gaps across restarts."""

import logging
import re
import time
from pathlib import Path

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.errors import check_format
from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch.reporting.payloads import Payload

FORMAT_VERSION = 2  # format 1 had no lines that start with "="
MAX_DEDUPLICATION_KEYS = 100_000
MAX_SERIES = 40_000

log = logging.getLogger(__name__)


class Deduplicator:
    """Stores the last `max_keys` keys (single lines) and the last number of each alert series.

    If `path` is None, nothing is persisted.
    """

    def __init__(self, path: Path | None, max_keys: int = MAX_DEDUPLICATION_KEYS) -> None:
        self._path = path
        self._max_keys = max_keys
        self._keys: dict[str, None] = {}
        self._last_numbers: dict[str, int] = {}  # by sensor and series
        self._start_time = format_rfc3339(time.time())
        if path and path.is_file():
            self._read(path)
        self._prune_and_save()

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def add(self, key: str, alert: Payload | None = None) -> None:
        """Record `key`, and the series number of `alert` if it has one."""
        self._keys[key] = None
        lines = f"{key}\n"
        if alert and (series := _get_series_key(alert)):
            number = max(alert["number"], self._last_numbers.pop(series, 0))
            self._last_numbers[series] = number
            lines += f"={number} {series}\n"
        if len(self._keys) >= 1.5 * self._max_keys:
            self._prune_and_save()
        else:
            self._write(lines, append=True)

    def find_missing_numbers(self, alert: Payload) -> range | None:
        """Return the numbers between the last recorded alert of the series and `alert`.

        Return None if the last number is unknown, or if `alert` is not newer than it.
        """
        if not (series := _get_series_key(alert)):
            return None
        # A series is named after the time of its first alert.
        is_new_series = alert["series"] > self._start_time
        last_number = self._last_numbers.get(series, 0 if is_new_series else None)
        if last_number is None or alert["number"] <= last_number:
            return None
        return range(last_number + 1, alert["number"])

    def _read(self, path: Path) -> None:
        header, *lines = path.read_text("utf-8", "replace").split("\n")
        if match := re.fullmatch(r"shoutwatch seen (\d+)(?: since (\S+))?", header):
            check_format(path, int(match[1]), FORMAT_VERSION)
            self._start_time = match[2] or self._start_time
        for line in lines[:-1]:
            if match := re.fullmatch(r"=(\d{1,18}) (.+)", line):
                self._last_numbers[match[2]] = int(match[1])
            else:
                self._keys[line] = None

    def _prune_and_save(self) -> None:
        """Evict the oldest keys and series, and rewrite the file."""
        self._keys = dict.fromkeys(list(self._keys)[-self._max_keys :])
        self._last_numbers = dict(list(self._last_numbers.items())[-MAX_SERIES:])
        numbers = (f"={number} {series}" for series, number in self._last_numbers.items())
        header = f"shoutwatch seen {FORMAT_VERSION} since {self._start_time}"
        self._write("\n".join([header, *self._keys, *numbers, ""]), append=False)

    def _write(self, text: str, append: bool) -> None:
        try:
            if self._path and append:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(text)
            elif self._path:
                write_file_atomically(self._path, text.encode())
        except OSError as error:
            log.warning(
                "cannot write %s (%s); after a restart, alerts may be repeated or reported missing",
                self._path,
                error.strerror,
            )
            self._path = None


def _get_series_key(alert: Payload) -> str | None:
    """Return the key of the numbered sequence that `alert` belongs to, or None without a number."""
    series = alert.get("series")
    number = alert.get("number")
    is_numbered = isinstance(series, str) and len(series) <= 64 and type(number) is int
    return f"{alert['sensor']} {series}" if is_numbered and 0 < alert["number"] < 10**18 else None
