"""Reads a fleet's CSV file, which has one row for each sensor and its own settings."""

import logging
import re
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from shoutwatch.config import Settings, load_config
from shoutwatch.errors import ShoutwatchError, raise_if_problems
from shoutwatch.provisioning.portable import to_hostname
from shoutwatch_tools.corpus.table import CsvRow, read_table

CONSUMERS = ("alerts", "homeassistant", "fleet")  # the broker's users that are not sensors
_IDENTITY_COLUMNS = ("id", "location", "host")
_NON_OVERRIDABLE_SETTINGS = ("id", "location", "state", "model", "sensors", "mqtt")
_COLUMN_ALIASES = {
    **{"sensor": "id", "sensor_id": "id", "place": "location", "room": "location"},
    **{"gain_db": "microphone_gain_db", "gain": "microphone_gain_db"},
    **{"clips": "clips_enabled", "timezone": "time_zone"},
}
_NUMBER_PATTERN = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d\d?)?")
_BOOLEAN_VALUES = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEAN_VALUES |= dict.fromkeys(("false", "no", "off", "0"), False)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RosterEntry:
    id: str
    location: str | None
    host: str  # an ssh destination
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted name, not yet validated


@dataclass(frozen=True)
class _SettingColumn:
    dotted_name: str
    value_type: Any


def read_roster(path: Path) -> list[RosterEntry]:
    """Read the CSV file `path`. Its columns are `id`, `location`, `host` and any settings.

    `host` defaults to `pi@<id>.local`. All invalid rows are reported in one error.
    """
    rows = read_table(path, ["id", "location"], _COLUMN_ALIASES)
    columns = _list_setting_columns()
    problems = _check_columns(path, rows)
    first_row_numbers: dict[str, int] = {}
    entries = []
    for row in rows:
        name = to_hostname(row["id"])
        first_row_number = first_row_numbers.setdefault(name, row.number)
        try:
            _check_identity(row)
            if first_row_number != row.number:
                raise ValueError(
                    f"id {row['id']} has the host name of row {first_row_number}, {name}"
                )
            overrides = {
                setting.dotted_name: _parse_cell(row[column], setting)
                for column, setting in columns.items()
                if row[column]
            }
        except ValueError as problem:
            problems.append(f"row {row.number}: {problem}")
        else:
            host = row["host"] or f"pi@{name}.local"
            entries.append(RosterEntry(row["id"], row["location"] or None, host, overrides))
    raise_if_problems(path, problems if rows else ["it lists no sensors"])
    return entries


def format_cell_error(error: ShoutwatchError) -> str:
    """Return the message of a config `error` without its advice on TOML quoting."""
    return re.sub(", without quotes| in quotes", "", str(error)).replace("\n", "; ")


def _list_setting_columns() -> dict[str, _SettingColumn]:
    """Return the settings that a row may override, by normalized column name."""
    value_types: dict[str, Any] = {}
    for settings_field in fields(Settings):
        if settings_field.name in _NON_OVERRIDABLE_SETTINGS:
            continue
        if section := settings_field.metadata.get("section"):
            value_types |= {
                f"{settings_field.name}.{section_field.name}": section_field.type
                for section_field in fields(section)
            }
        else:
            value_types[settings_field.name] = settings_field.type
    return {
        name.replace(".", "_"): _SettingColumn(name, value_type)
        for name, value_type in value_types.items()
    }


def _check_columns(path: Path, rows: list[CsvRow]) -> list[str]:
    """Return a problem for each misspelt setting. Other unknown columns only get a warning."""
    names = {column: setting.dotted_name for column, setting in _list_setting_columns().items()}
    used_columns = {column for row in rows for column, cell in row.cells.items() if cell}
    problems = []
    for column in sorted(used_columns - {*_IDENTITY_COLUMNS, *names}):
        if close_matches := get_close_matches(column, names, 1, 0.8):
            problems.append(
                f"the column {column} is not a setting; did you mean {names[close_matches[0]]}?"
            )
        else:
            suggested_names = [name for name in names.values() if name.endswith(f".{column}")]
            hint = f"; for the setting, name it {suggested_names[0]}" if suggested_names else ""
            log.warning("%s: ignoring the column %r, which sets nothing%s", path, column, hint)
    return problems


def _check_identity(row: CsvRow) -> None:
    if row.problem:
        raise ValueError(row.problem)
    if row["id"].lower() in CONSUMERS:
        raise ValueError(f"the broker has a user {row['id']} with other rights; choose another id")
    try:
        load_config(None, {"id": row["id"], "location": row["location"] or None})
    except ShoutwatchError as error:
        raise ValueError(format_cell_error(error)) from None


def _parse_cell(cell: str, setting: _SettingColumn) -> Any:
    """Convert `cell` to the setting's type. Invalid text is left for config validation."""
    value_type = setting.value_type
    if value_type is bool:
        return _BOOLEAN_VALUES.get(cell.lower(), cell)
    number = cell.replace("\N{MINUS SIGN}", "-")
    if {int, float} & {value_type, *get_args(value_type)} and _NUMBER_PATTERN.fullmatch(number):
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", number):
            raise ValueError(
                f"{setting.dotted_name} {cell} is ambiguous; write it with no thousands separator"
            )
        value = float(number.replace(",", "."))
        return int(value) if value.is_integer() else value
    return cell
