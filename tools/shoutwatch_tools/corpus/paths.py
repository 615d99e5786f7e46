"""Finds recordings on disk."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from shoutwatch.audio.files import estimate_duration_s
from shoutwatch.errors import ShoutwatchError

# An unreadable file with one of these suffixes is reported, not skipped.
_RECORDING_SUFFIXES = {
    *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".w64"),
    *(".m4a", ".aac", ".mp4", ".mov", ".wma", ".amr", ".3gp", ".webm", ".mkv", ".avi"),
}
_SIDECAR_SUFFIXES = {".txt", ".csv", ".json", ".jpg", ".png"}  # often one beside each recording
_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


def is_recording(path: Path) -> bool:
    """Return whether `path` has a recording's suffix, or else contains audio."""
    suffix = path.suffix.lower()
    if suffix in _RECORDING_SUFFIXES:
        return True
    if suffix in _SIDECAR_SUFFIXES or not os.path.isfile(path):  # noqa: PTH113
        return False
    try:
        return estimate_duration_s(path.absolute(), limit_s=0.1) >= 0.1
    except ShoutwatchError:
        return False


def iter_files(directory: Path) -> Iterator[Path]:
    """Yield the visible files under `directory` in sorted order, following symbolic links."""

    def raise_error(error: OSError) -> None:
        raise error

    visited = set()
    for parent, subdirectories, files in os.walk(directory, onerror=raise_error, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(
            name for name in subdirectories if name[0] != "." and name not in _SYSTEM_DIRECTORIES
        )
        yield from (Path(parent, name) for name in sorted(files) if name[0] != ".")


def resolve_recording_path(cell: str, directory: Path) -> Path:
    """Return the file that a manifest's `cell` names, relative to the manifest's `directory`.

    Raises ValueError, with a message for the user, if there is no such file.
    """
    text = cell.strip('"')  # Explorer's "Copy as path" adds quotes
    if not text:
        raise ValueError("no path")
    # Unlike os.path, pathlib raises on "~1.wav" and on a name that is too long.
    name = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111
    # macOS and other systems encode an accent differently, and the two look the same.
    for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        if os.path.isfile(directory / spelling):  # noqa: PTH113
            return directory / spelling
    raise ValueError(
        f"no file '{text}'; write its path relative to {directory.absolute()}, "
        "with the same letter case"
    )
