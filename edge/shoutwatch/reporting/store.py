"""An on-disk queue that tolerates a full disk, corruption and power loss.

Each row is a line with its own CRC, and is overwritten with zeros when it is removed, so corruption
affects only the rows that it touches. A database cannot guarantee that, because many rows share
its pages and indexes. A second file holds two copies of the metadata and of the row count, from
which lost rows are detected.
"""

import contextlib
import errno
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shoutwatch.atomic_io import sync_directory, write_file_atomically
from shoutwatch.errors import check_format

FORMAT_VERSION = 2  # format 1 was SQLite
RESERVE_BYTES = 65_536  # preallocated, so that rows can still be written to a full disk

RowKey = tuple[str, str]  # kind, id
_LINE_PATTERN = re.compile(rb"\x1e([0-9a-f]{8})([^\x1e\n\0]+)\n")  # delimited as in RFC 7464


class QueueContents(NamedTuple):
    rows: dict[RowKey, bytes]  # oldest first
    metadata: dict[str, Any]
    lost_count: int  # rows of the counted kind


class QueueStore:
    """Each call reopens the files, so the store recovers when a failed disk does.

    Methods raise OSError on I/O failure. Call `load` before the first `save`.
    """

    def __init__(self, path: Path, counted_kind: str) -> None:
        self.path, self._counted_kind = path, counted_kind
        self._metadata_path = path.with_suffix(".notes")
        self._spans: dict[RowKey, tuple[int, int]] = {}  # each row's start and end offset
        self._end_offset = 0

    def load(self) -> QueueContents:
        """Read the intact rows and the metadata. Raises ShoutwatchError for a newer format."""
        copies = [
            json.loads(body) for body, _ in _iter_valid_lines(_read_or_empty(self._metadata_path))
        ]
        summary = copies[0] if copies else {}
        check_format(self._metadata_path, summary.get("format", FORMAT_VERSION), FORMAT_VERSION)
        data, rows = _read_or_empty(self.path), {}
        for body, span in _iter_valid_lines(data):
            key, _, payload = body.partition(b"\t")
            kind, row_id = json.loads(key)
            rows[kind, row_id] = payload
            self._spans[kind, row_id] = span
            self._end_offset = span[1]
        # Without a stored count, estimate it from the row keys that remain in the file.
        expected_count = summary.get("count", data.count(f'["{self._counted_kind}", '.encode()))
        return QueueContents(
            rows, summary.get("notes", {}), max(expected_count - self._count_rows(rows), 0)
        )

    def save(self, rows: Mapping[RowKey, bytes], metadata: Mapping[str, Any]) -> None:
        """Write the changes to `rows` and `metadata`, and sync them to disk.

        Payloads are single-line JSON. The payload of a key that is already stored is not updated.
        """
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # In this order the file never holds fewer rows than the count, even after a crash.
        with _open_for_update(self.path) as fd:
            try:
                self._append_rows(fd, rows)
            finally:  # rows that did not fit are counted
                try:
                    count = self._count_rows(rows)
                    self._save_metadata(
                        {"format": FORMAT_VERSION, "count": count, "notes": metadata}
                    )
                finally:
                    self._clear_rows(fd, self._spans.keys() - rows.keys())
        used_bytes = sum(end - start for start, end in self._spans.values())
        if self._end_offset > RESERVE_BYTES + 2 * used_bytes:
            compacted = b"".join(map(_encode_row, rows.items())).ljust(RESERVE_BYTES, b"\0")
            with contextlib.suppress(OSError):  # compaction needs free space, and is optional
                write_file_atomically(self.path, compacted)
            self._spans, self._end_offset = {}, 0
            self.load()

    def _append_rows(self, fd: int, rows: Mapping[RowKey, bytes]) -> None:
        size = os.fstat(fd).st_size
        if size < self._end_offset:  # the file was removed or replaced
            self._spans, self._end_offset = {}, 0
        if size < RESERVE_BYTES:
            with contextlib.suppress(OSError):
                os.posix_fallocate(fd, 0, RESERVE_BYTES)
        lines = {row[0]: _encode_row(row) for row in rows.items() if row[0] not in self._spans}
        written_end = self._end_offset + os.pwrite(fd, b"".join(lines.values()), self._end_offset)
        for key, line in lines.items():
            if self._end_offset + len(line) > written_end:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._spans[key] = self._end_offset, self._end_offset + len(line)
            self._end_offset += len(line)

    def _save_metadata(self, summary: Mapping[str, Any]) -> None:
        two_copies = 2 * _encode_line(json.dumps(summary).encode())
        if two_copies != _read_or_empty(self._metadata_path):
            with _open_for_update(self._metadata_path) as fd:
                _write_at(fd, 0, two_copies)
                os.ftruncate(fd, len(two_copies))

    def _clear_rows(self, fd: int, keys: Iterable[RowKey]) -> None:
        for key in keys:
            start, end = self._spans[key]
            _write_at(fd, start, bytes(end - start))
            del self._spans[key]
        self._end_offset = max((end for _, end in self._spans.values()), default=0)

    def _count_rows(self, rows: Mapping[RowKey, bytes]) -> int:
        return sum(kind == self._counted_kind for kind, _ in rows)


def _encode_line(body: bytes) -> bytes:
    return b"\x1e%08x%s\n" % (zlib.crc32(body), body)


def _encode_row(row: tuple[RowKey, bytes]) -> bytes:
    return _encode_line(json.dumps(row[0]).encode() + b"\t" + row[1])


def _iter_valid_lines(data: bytes) -> Iterator[tuple[bytes, tuple[int, int]]]:
    """Yield the body and the offsets of each line whose CRC matches."""
    for match in _LINE_PATTERN.finditer(data):
        if int(match[1], 16) == zlib.crc32(match[2]):
            yield match[2], match.span()


def _read_or_empty(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


@contextlib.contextmanager
def _open_for_update(path: Path) -> Iterator[int]:
    """Open `path` for in-place writes, which need no free space, and sync it on exit."""
    is_new = not path.exists()
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)  # a row may name a person
    try:
        if is_new:
            sync_directory(path.parent)
        yield fd
    finally:
        try:
            os.fdatasync(fd)
        finally:
            os.close(fd)


def _write_at(fd: int, offset: int, data: bytes) -> None:
    while data:
        written_bytes = os.pwrite(fd, data, offset)
        offset, data = offset + written_bytes, data[written_bytes:]
