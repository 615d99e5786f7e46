"""Builds a manifest and its sources.csv from downloaded public data sets."""

import io
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus.clip import ALERT_LABELS, Clip
from shoutwatch_tools.corpus.paths import iter_files
from shoutwatch_tools.corpus.public_datasets import PUBLIC_DATASETS, SOURCES, PublicDataset
from shoutwatch_tools.corpus.sources import SOURCE_COLUMNS, DatasetSource, get_sources_path
from shoutwatch_tools.corpus.table import read_table, write_table

MAX_CLIPS_PER_GROUP = 4  # training holds its audio in memory, and LibriSpeech alone has 1,000 hours
MANIFEST_HEADER_PATTERN = (
    rb"\Apath,label,kind,speaker,sex,start_s,end_s,source,labelled_by,original\n"
)
_COLUMNS = [
    *("path", "label", "kind", "speaker", "sex", "start_s", "end_s"),
    *("source", "labelled_by", "original"),
]

FilesByDataset = dict[PublicDataset, dict[str, tuple[Path, re.Match[str]]]]


def collect_public_clips(
    directories: Sequence[Path], max_per_group: int = MAX_CLIPS_PER_GROUP
) -> list[Clip]:
    """Label the files of every public data set under `directories`, listing each file once.

    A large data set contributes at most `max_per_group` clips of one kind from a speaker or
    recording; shouts and screams are exempt. With 0 there is no limit.
    """
    files_by_dataset: FilesByDataset = {}
    for directory in directories:
        _find_dataset_files(directory, files_by_dataset)
    terms_by_source = {source.source: source.terms for source in SOURCES}
    clips = []
    for dataset, files in files_by_dataset.items():
        labeled_clips = [
            replace(
                clip,
                original=clip.path.name,
                terms=terms_by_source[clip.source],
                labelled_by=clip.labelled_by or "source",
            )
            for clip in dataset.classify(list(files.values()))
        ]
        if dataset.has_near_duplicates and max_per_group:
            labeled_clips = _limit_clips_per_group(labeled_clips, max_per_group)
        clips += labeled_clips
    return clips


def write_manifest(path: Path, clips: Sequence[Clip], sources: Iterable[DatasetSource]) -> None:
    """Write `clips` to `path` with relative paths, and add missing `sources` to sources.csv."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sources_csv = get_sources_path(path)
    rows = []
    if sources_csv.exists():
        rows = [row.cells for row in read_table(sources_csv, ["source", "terms"])]
    listed_names = {row.get("source", "").lower() for row in rows}
    missing_names = {clip.source for clip in clips} - listed_names
    new_rows = {item.source: asdict(item) for item in sources if item.source in missing_names}
    if new_rows:
        columns = dict.fromkeys([*SOURCE_COLUMNS, *(name for row in rows for name in row)])
        _write_csv(sources_csv, list(columns), [*rows, *new_rows.values()])
    manifest_directory = path.parent.resolve()
    relative_paths = (
        os.path.relpath(clip.path.parent.resolve() / clip.path.name, manifest_directory)
        for clip in clips
    )
    manifest_rows = (
        {**vars(clip), "path": name} for clip, name in zip(clips, relative_paths, strict=True)
    )
    _write_csv(path, _COLUMNS, manifest_rows)


def _write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    text = io.StringIO()
    write_table(text, columns, rows)
    write_file_atomically(path, text.getvalue().encode(errors="replace"), 0o644)


def _find_dataset_files(directory: Path, files_by_dataset: FilesByDataset) -> None:
    patterns = [(dataset, re.compile(dataset.pattern + "$")) for dataset in PUBLIC_DATASETS]
    has_match = False
    for path in iter_files(directory.absolute()):
        for dataset, pattern in patterns:
            if match := pattern.search(path.as_posix()):
                files_by_dataset.setdefault(dataset, {}).setdefault(path.stem, (path, match))
                has_match = True
    if not has_match:
        titles = ", ".join(dataset.title for dataset in PUBLIC_DATASETS)
        raise ShoutwatchError(
            f"{directory}: no file here is from {titles}; "
            "unpack the download and keep its names, or use --add for recordings of your own"
        )


def _limit_clips_per_group(clips: list[Clip], max_per_group: int) -> list[Clip]:
    """Select by a hash of the file name, which is uniform and the same on every machine."""
    counts: Counter[tuple[str, str]] = Counter()
    selected = set()
    for clip in sorted(clips, key=lambda clip: zlib.crc32(clip.original.encode())):
        counts[clip.group, clip.kind] += 1
        if counts[clip.group, clip.kind] <= max_per_group or clip.label in ALERT_LABELS:
            selected.add(clip)
    return [clip for clip in clips if clip in selected]
