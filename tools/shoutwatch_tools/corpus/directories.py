"""Reads a directory of recordings, labelled as LABEL/KIND/name.wav or by Audacity label files."""

import logging
from pathlib import Path

from shoutwatch.errors import UsageError
from shoutwatch.sensor.clips import UNSORTED
from shoutwatch_tools.corpus.audacity import is_label_file, read_labels
from shoutwatch_tools.corpus.clip import BACKGROUND_LABELS, Clip
from shoutwatch_tools.corpus.labels import SKIP, LabelParser
from shoutwatch_tools.corpus.paths import is_recording, iter_files
from shoutwatch_tools.corpus.validation import ClipCollector

log = logging.getLogger(__name__)


def read_directory(directory: Path, parser: LabelParser, collector: ClipCollector) -> None:
    """Add the recordings under `directory` to `collector`.

    Recordings without a label file are excluded if they are in `directory` itself or in `unsorted`.
    A subdirectory whose name starts with an underscore is ignored.
    """
    if (directory / "collected.json").exists():
        raise UsageError(
            f"{directory} was written by `collect`; give {directory / 'learn'} to adapt, "
            f"and {directory / 'check'} to evaluate"
        )
    files = [
        path
        for path in iter_files(directory)
        if not _get_subdirectory_names(path, directory)[0].startswith("_")
    ]
    label_files = {
        _get_stem_key(path): path
        for path in files
        if path.suffix.lower() == ".txt" and is_label_file(path)
    }
    unsorted_paths = []
    errors_by_subdirectory = {}
    for path in filter(is_recording, files):
        # The labels of yard.wav are in yard.txt or yard.wav.txt.
        label_file = label_files.pop(_get_stem_key(path), None)
        label_file = label_file or label_files.pop(str(path).casefold(), None)
        if label_file:
            prefix = f"{label_file.relative_to(directory)}, "
            read_labels(label_file, path, parser, collector, prefix)
        label_name, kind_name = _get_subdirectory_names(path, directory)
        if label_name in ("", UNSORTED):
            unsorted_paths += [] if label_file else [path]
            continue
        try:
            label, kind = parser.parse(label_name, kind_name)
        except ValueError as error:
            if not label_file:
                errors_by_subdirectory[label_name] = error
            continue
        # The time between the marked spans of a recording in scream/ is no scream.
        if not label_file or label in (*BACKGROUND_LABELS, SKIP):
            collector.add("", Clip(path, label, kind))
    for path in label_files.values():
        collector.reject(str(path.relative_to(directory)), "labels, but no recording has this name")
    for name, cause in errors_by_subdirectory.items():
        collector.reject(f"{name}/", f"{cause}; to exclude the directory, rename it _{name}")
    if unsorted_paths:
        log.warning(
            "%s: excluded %d recordings that are in no label's directory, such as %s",
            directory,
            len(unsorted_paths),
            unsorted_paths[0].relative_to(directory),
        )


def _get_subdirectory_names(path: Path, root: Path) -> tuple[str, str]:
    """Return the first two directory names between `root` and `path`; missing ones are empty."""
    label_name, kind_name, *_ = (*path.parent.relative_to(root).parts, "", "")
    return label_name, kind_name


def _get_stem_key(path: Path) -> str:
    """Return `path` without its suffix and letter case, to pair a recording with its label file."""
    return str(path.with_suffix("")).casefold()
