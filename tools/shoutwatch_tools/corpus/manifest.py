"""Reads DATA: a CSV manifest, a directory with a subdirectory per label, or an Audacity file."""

import argparse
import logging
from collections.abc import Collection
from pathlib import Path

from shoutwatch.errors import ShoutwatchError, raise_if_problems
from shoutwatch_tools.corpus.audacity import is_label_file, read_labels
from shoutwatch_tools.corpus.clip import BACKGROUND_LABELS, Clip, list_sound_labels
from shoutwatch_tools.corpus.directories import read_directory
from shoutwatch_tools.corpus.labels import (
    EMPTY_LABEL_MAP,
    LABEL_CHOICES_TEXT,
    LabelMap,
    LabelParser,
    parse_label_map,
)
from shoutwatch_tools.corpus.paths import is_recording, resolve_recording_path
from shoutwatch_tools.corpus.sources import read_sources
from shoutwatch_tools.corpus.spans import SpanColumns
from shoutwatch_tools.corpus.table import read_table
from shoutwatch_tools.corpus.validation import ClipCollector

log = logging.getLogger(__name__)

DATA_HELP = "a CSV manifest, a directory with a subdirectory per label, or an Audacity label file"

_COLUMN_ALIASES = {
    **dict.fromkeys(("file", "filename", "file_name", "filepath", "file_path"), "path"),
    **dict.fromkeys(("event_label", "annotation"), "label"),
    "gender": "sex",
}
_SEX_CODES = {"f": "f", "female": "f", "woman": "f", "m": "m", "male": "m", "man": "m"}


def add_map_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--map` to a command that reads DATA. Pass `args.map` to `read_manifest`."""
    parser.add_argument(
        "--map",
        action=_LabelMapAction,
        default=EMPTY_LABEL_MAP,
        metavar="YOURS=LABEL",
        help="what your own labels mean, as in yell=shout,dog=other,unsure=skip; '*' is any other",
    )


class _LabelMapAction(argparse.Action):
    def __call__(
        self, _: object, args: argparse.Namespace, text: object, __: object = None
    ) -> None:
        try:
            args.map = {**args.map, **parse_label_map(str(text))}
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def read_manifest(
    data: Path | str,
    label_map: LabelMap = EMPTY_LABEL_MAP,
    *,
    sound_labels: Collection[str] = (),
    allow_new_labels: bool = False,
) -> list[Clip]:
    """Return the clips of `data`, or raise one error that lists every problem found in it.

    `label_map` translates the user's labels. A clip's label is one of `LABELS` or of a bundle's
    `sound_labels`; with `allow_new_labels` it may also be a new name, such as `doorbell`.

    If a file has spans, each of its clips has both times, and only spans of alert labels overlap.
    """
    data = Path(data)
    parser = LabelParser(label_map, sound_labels, allow_new_labels)
    collector = ClipCollector()
    if data.is_dir():
        read_directory(data, parser, collector)
    elif not data.is_file():
        raise ShoutwatchError(f"{data}: no such file or directory; give {DATA_HELP}")
    elif is_recording(data):
        raise ShoutwatchError(f"{data}: a recording has no labels; give {DATA_HELP}")
    elif data.suffix.lower() == ".txt" and is_label_file(data):
        read_labels(data, _find_labeled_recording(data), parser, collector)
    else:
        _read_rows(data, parser, collector)
    clips, problems = collector.validate()
    raise_if_problems(data, problems)
    if not clips:
        directory_hint = f"sort them into subdirectories named {LABEL_CHOICES_TEXT}"
        hint = directory_hint if data.is_dir() else "add rows"
        raise ShoutwatchError(f"{data}: no labelled recordings; {hint}")
    new_labels = [label for label in list_sound_labels(clips) if label not in sound_labels]
    _report_new_labels(data, clips, new_labels)
    return clips


def _report_new_labels(data: Path, clips: list[Clip], new_labels: list[str]) -> None:
    """Log each of `new_labels`, or reject them if no clip has a background label.

    Without `other` or `speech`, the names are more likely rooms or dates than sounds.
    """
    if new_labels and not any(clip.label in BACKGROUND_LABELS for clip in clips):
        raise ShoutwatchError(
            f"{data}: unknown labels: {', '.join(new_labels)}. Write {LABEL_CHOICES_TEXT}, or add "
            f"--map {new_labels[0]}=other. A sound of your own also needs clips labelled other"
        )
    for label in new_labels:
        clip_count = sum(clip.label == label for clip in clips)
        log.info("%s: %s is read as a sound of your own, with %d clips", data, label, clip_count)


def _find_labeled_recording(label_file: Path) -> Path:
    name = label_file.stem.casefold()
    for path in sorted(label_file.parent.iterdir()):
        if is_recording(path) and name in (path.stem.casefold(), path.name.casefold()):
            return path
    raise ShoutwatchError(
        f"{label_file}: its directory has no recording named like {label_file.stem}.wav"
    )


def _read_rows(manifest: Path, parser: LabelParser, collector: ClipCollector) -> None:
    rows = read_table(manifest, ["path", "label"], _COLUMN_ALIASES)
    try:
        columns = SpanColumns(rows)
    except ValueError as error:
        raise ShoutwatchError(f"{manifest}: {error}") from None
    sources = read_sources(manifest) if any(row["source"] for row in rows) else {}
    speakers: dict[str, str] = {}  # the first spelling stands for "Ana", "ana" and "ANA"
    seen_rows = set()
    for row in rows:
        cells = frozenset((name, text) for name, text in row.cells.items() if text)
        if cells in seen_rows and not row.problem:
            continue  # a row that was pasted twice
        seen_rows.add(cells)
        try:
            if row.problem:
                raise ValueError(row.problem)
            label, kind = parser.parse(row["label"], row["kind"])
            start_s, end_s = columns.parse_span(row)
            path = resolve_recording_path(row["path"], manifest.parent)
        except ValueError as error:
            collector.reject(f"row {row.number}", error)
            continue
        source = row["source"].lower()
        clip = Clip(
            path,
            label,
            kind=kind,
            speaker=speakers.setdefault(row["speaker"].casefold(), row["speaker"]),
            sex=_SEX_CODES.get(row["sex"].lower(), ""),
            source=source,
            original=row["original"],
            terms=sources[source].terms if source in sources else "unstated",
            start_s=start_s,
            end_s=end_s,
            labelled_by=row["labelled_by"],
        )
        collector.add(f"row {row.number}", clip)
