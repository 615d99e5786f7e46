"""Reads CSV tables as spreadsheets save them, and writes tables that are safe to open in one."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from shoutwatch.errors import ShoutwatchError

MAX_TEXT_BYTES = 100_000_000  # about a million rows of a manifest
_MAX_HEADER_ROW = 50
# OWASP, "CSV Injection". A spreadsheet that splits cells at semicolons or tabs ignores our quotes,
# so a formula can also start after one of those, or after a line break.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"
_BEFORE_FORMULA = r"""(?=[\s"']*[=+\-@]|'*[\t\r])"""


@dataclass(frozen=True)
class CsvRow:
    """One row of a table. Indexing it by a column that the table lacks gives an empty string."""

    number: int  # as a spreadsheet shows it, from 1
    cells: dict[str, str]  # by lower-case column name, trimmed
    problem: str = ""  # why the row is malformed; the caller reports it

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path` with newlines normalized, up to `MAX_TEXT_BYTES`."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ShoutwatchError(f"{path}: larger than {MAX_TEXT_BYTES // 10**6} MB; split it")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ShoutwatchError(
            f'{path}: not UTF-8 text; save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")'
        ) from None


def read_table(
    path: Path, required: Sequence[str], aliases: Mapping[str, str] | None = None
) -> list[CsvRow]:
    """Return the rows below the header, which is the first row with every `required` column.

    Commas, semicolons or tabs separate cells. Titles above the header, empty rows and repeats of
    the header are skipped. Column names are lower-cased, and "Start (s)" becomes "start_s".
    `aliases` maps alternative names to a column name, and applies only if the table lacks that
    column.
    """
    text = read_text(path)
    try:
        delimiter, header_row_number, names = _find_header(path, text, required, aliases or {})
        header, *records = islice(_iter_records(text, delimiter), header_row_number - 1, None)
    except csv.Error as error:
        raise ShoutwatchError(f"{path}: not a CSV table: {error}") from None
    return [
        _parse_row(row_number, names, cells, delimiter)
        for row_number, cells in enumerate(records, header_row_number + 1)
        if any(cells) and cells != header
    ]


def escape_formula(text: str) -> str:
    """Escape `text` so that no spreadsheet runs it as a formula. `read_table` unescapes it."""
    return re.sub(_CELL_START + _BEFORE_FORMULA, "'", text)


def write_table(file: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write `columns` of `rows` to `file` as CSV, with formulas escaped and None as empty."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        cells = (row.get(column) for column in columns)
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in cells)


def _iter_records(text: str, delimiter: str) -> Iterable[list[str]]:
    for cells in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True):
        yield [cell.strip() for cell in cells]


def _normalize_column_names(cells: list[str], aliases: Mapping[str, str]) -> list[str]:
    names = [re.sub(r"\W+", "_", cell.lower()).strip("_") for cell in cells]
    return [name if aliases.get(name) in names else aliases.get(name, name) for name in names]


def _find_header(
    path: Path, text: str, required: Sequence[str], aliases: Mapping[str, str]
) -> tuple[str, int, list[str]]:
    """Return the delimiter, the header's row number from 1, and the column names."""
    for delimiter in ",;\t":
        records = islice(_iter_records(text, delimiter), _MAX_HEADER_ROW)
        for row_number, cells in enumerate(records, 1):
            names = _normalize_column_names(cells, aliases)
            if set(required) <= set(names):
                if duplicates := [name for name in names if name and names.count(name) > 1]:
                    raise ShoutwatchError(
                        f"{path}: row {row_number}: two columns are named {duplicates[0]}"
                    )
                return delimiter, row_number, names
    raise ShoutwatchError(
        f"{path}: no row names the columns {' and '.join(required)}; add that header, "
        "with commas, semicolons or tabs between the names"
    )


def _parse_row(row_number: int, names: list[str], cells: list[str], delimiter: str) -> CsvRow:
    problem = ""
    if any(cells[len(names) :]):
        problem = f"more cells than the header has; put text that contains {delimiter!r} in quotes"
    elif any("\n" in cell and delimiter in cell for cell in cells):
        problem = "a quote is not closed on this row, so the cell includes the following rows"
    unescaped = (re.sub(f"{_CELL_START}'{_BEFORE_FORMULA}", "", cell) for cell in cells)
    return CsvRow(row_number, dict(zip(names, unescaped, strict=False)), problem)
