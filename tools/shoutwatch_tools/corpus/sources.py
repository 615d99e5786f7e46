"""Reads the sources.csv beside a manifest, which has each data set's credit and terms of use."""

from dataclasses import dataclass, fields
from pathlib import Path

from shoutwatch.errors import raise_if_problems
from shoutwatch_tools.corpus.table import read_table

TERMS = ("open", "non-commercial", "unstated")


@dataclass(frozen=True)
class DatasetSource:
    source: str  # as in the manifest's column
    corpus: str
    credit: str
    licence: str
    terms: str  # one of TERMS


SOURCE_COLUMNS = [field.name for field in fields(DatasetSource)]


def get_sources_path(manifest: Path) -> Path:
    """Return the path of the sources.csv that belongs to `manifest`."""
    return manifest.parent / "sources.csv"


def read_sources(data: Path) -> dict[str, DatasetSource]:
    """Return the sources of the manifest `data` by name; none if it has no sources.csv."""
    path = get_sources_path(data)
    if data.is_dir() or not path.is_file():
        return {}
    sources = {}
    problems = []
    for row in read_table(path, ["source", "terms"], {"license": "licence"}):
        name = row["source"].lower()
        terms = row["terms"].lower() or "unstated"
        if row.problem or terms not in TERMS:
            cause = row.problem or f"unknown terms {row['terms']!r}; write {' or '.join(TERMS)}"
            problems.append(f"row {row.number}: {cause}")
        sources[name] = DatasetSource(name, row["corpus"], row["credit"], row["licence"], terms)
    raise_if_problems(path, problems)
    return sources
