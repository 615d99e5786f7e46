"""Reads an outbox of format 1, an SQLite file without checksums, even if it is corrupt."""

import contextlib
import json
import re
import sqlite3
from pathlib import Path
from typing import Any

from shoutwatch.detection.bundle import SENSITIVITIES
from shoutwatch.reporting.messages import parse_message
from shoutwatch.reporting.payloads import encode_payload
from shoutwatch.reporting.store import QueueContents, RowKey
from shoutwatch.reporting.topics import make_topic

_PAYLOAD_PATTERN = re.compile(rb'\{"schema":1,"sensor":[ -~]{,8192}?"late":false[ -~]*?\}')
_ALERT_KEY_PATTERN = re.compile(rb"alert([0-9a-f]{32})")  # starts a row and its index entry
_SQLITE_HEADER_BYTES = 100
_METADATA_TYPES = {"episode": (str, float), "sensitivity": (int, int), "disarmed": (float, float)}


def read_format_1(path: Path) -> QueueContents:
    """Return the recoverable contents of `path`. Raises OSError if it is unreadable or locked."""
    stored_rows, metadata, is_intact = _query_database(path)
    expected_count = sum(kind == b"alert" for kind, _ in stored_rows)
    is_truncated = False  # if so, the number of lost rows is unknown
    if not is_intact:  # payloads are stored verbatim, so they survive damage to the B-tree
        data = path.read_bytes()
        recovered_rows = [(b"", payload) for payload in _PAYLOAD_PATTERN.findall(data)]
        stored_rows += sorted(recovered_rows, key=lambda row: row[1].partition(b'"time":')[2])
        expected_count = max(expected_count, len(set(_ALERT_KEY_PATTERN.findall(data))))
        page_bytes, page_count = int.from_bytes(data[16:18]), int.from_bytes(data[28:32])
        is_truncated = len(data) < max(page_bytes * page_count, _SQLITE_HEADER_BYTES)
    rows: dict[RowKey, bytes] = {}
    for _, data in stored_rows:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            payload = json.loads(data)
            kind = "ended" if "duration_s" in payload else "alert"
            parse_message(make_topic(payload["sensor"], kind), data)
            rows.setdefault((kind, payload["id"]), encode_payload(payload))
    lost_count = expected_count - sum(kind == "alert" for kind, _ in rows)
    return QueueContents(rows, metadata, max(lost_count, int(is_truncated)))


def _query_database(path: Path) -> tuple[list[tuple[bytes, bytes]], dict[str, Any], bool]:
    """Return each row's kind and payload, the metadata, and whether the file is intact."""
    rows: list[tuple[bytes, bytes]] = []
    metadata: dict[str, Any] = {}
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=0.5)) as database:
            database.text_factory = bytes
            for name, value in database.execute("SELECT name, value FROM notes"):
                with contextlib.suppress(ValueError, TypeError, AttributeError):
                    if _is_valid_metadata(name.decode(), decoded_value := json.loads(value)):
                        metadata[name.decode()] = decoded_value
            rows += database.execute("SELECT kind, payload FROM messages ORDER BY rowid")
            is_intact = database.execute("PRAGMA integrity_check").fetchall() == [(b"ok",)]
            return rows, metadata, is_intact
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY:
            raise OSError(f"{path}: {error}") from None
    except (UnicodeDecodeError, MemoryError):  # raised while decoding SQLite's error message
        pass
    return rows, metadata, False


def _is_valid_metadata(name: str, value: Any) -> bool:
    if name == "dropped":
        return type(value) is int and value >= 0
    types_match = tuple(map(type, value)) == _METADATA_TYPES.get(name)
    return types_match and (name != "sensitivity" or value[0] in SENSITIVITIES)
