"""Tracks the files of `fleet write` by checksum, so that it overwrites no edit or other file."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.errors import ShoutwatchError, check_format, raise_if_problems

FORMAT = 1
REGISTRY_FILE = "written.json"

log = logging.getLogger(__name__)


class GeneratedFileRegistry:
    """The generated files in `directory`, by relative path. No other file is ever changed.

    Lines that a user appends to one of `appendable_paths` are not an edit: they are kept after the
    generated text when that changes.
    """

    def __init__(self, directory: Path, appendable_paths: Container[Path] = ()) -> None:
        self._directory = directory
        self._appendable_paths = appendable_paths
        self._digests: dict[Path, str] = {}
        registry_path = directory / REGISTRY_FILE
        self.has_registry_file = registry_path.exists()
        try:
            if self.has_registry_file:
                document = json.loads(registry_path.read_bytes())
                check_format(registry_path, document["format"], FORMAT)
                self._digests = {Path(name): digest for name, digest in document["files"].items()}
        except (ValueError, TypeError, KeyError, AttributeError):
            raise ShoutwatchError(f"{registry_path} is damaged; move it away") from None

    def register_existing(self, paths: Iterable[Path]) -> None:
        """Treat the current content of `paths` as generated."""
        self._digests |= {path: digest for path in paths if (digest := self._hash_file(path))}

    def is_intact(self, path: Path) -> bool:
        """Return whether `path` was generated and has not been edited since."""
        return path in self._digests and self._hash_file(path) == self._digests[path]

    def check_conflicts(self, files: Mapping[Path, bytes]) -> None:
        """Raise if writing `files` would overwrite an edit, or a file that was not generated."""
        problems = []
        for path, data in files.items():
            new_digest = _compute_digest(data)
            recorded_digest = self._digests.get(path)
            is_replaceable = self._hash_file(path) in (None, new_digest, recorded_digest)
            if not is_replaceable and new_digest != recorded_digest:
                problems.append(self._describe_conflict(path))
        raise_if_problems(self._directory, problems)

    def update(self, files: Mapping[Path, bytes], directories: Iterable[Path]) -> None:
        """Write `files`, and remove the other generated files in `directories`.

        Call `check_conflicts` first.
        """
        self.remove_files(directories, exclude=files)
        for path, data in files.items():
            new_digest = _compute_digest(data)
            current_digest = self._hash_file(path)
            if current_digest != new_digest:
                if current_digest and not self.is_intact(path):
                    log.warning("%s keeps its edit, until it has to change", self._directory / path)
                else:
                    write_private_file(self._directory / path, data + self._read_appended(path))
            self._digests[path] = new_digest
        digests_by_name = {str(path): digest for path, digest in sorted(self._digests.items())}
        document = json.dumps({"format": FORMAT, "files": digests_by_name}, indent=1)
        write_private_file(self._directory / REGISTRY_FILE, document.encode())

    def remove_files(self, directories: Iterable[Path], exclude: Container[Path] = ()) -> None:
        """Remove the unedited generated files in `directories`, except those in `exclude`."""
        directories = set(directories)
        for path in list(self._digests):
            if path not in exclude and not directories.isdisjoint(path.parents):
                self._remove_file(path)

    def _remove_file(self, path: Path) -> None:
        if self.is_intact(path):
            (self._directory / path).unlink()
        elif self._hash_file(path):
            log.warning(
                "%s is no longer needed, but is kept because it was edited", self._directory / path
            )
        del self._digests[path]
        with contextlib.suppress(OSError):  # stops at the first directory that is not empty
            for parent in path.parents[:-1]:
                (self._directory / parent).rmdir()

    def _describe_conflict(self, path: Path) -> str:
        if path not in self._digests:
            return f"{path} was not written by this command; move it, or write somewhere else"
        advice = "Put the change in the fleet's CSV or config, and move this file away"
        if path in self._appendable_paths:
            advice = "Move it away, run this again, and add your lines at the end of the new file"
        return f"{path} was edited, and the edit would be lost. {advice}"

    def _hash_file(self, path: Path) -> str | None:
        """Return the digest of `path` without its appended lines, or None if it is missing."""
        try:
            data = (self._directory / path).read_bytes()
        except FileNotFoundError:
            return None
        return _compute_digest(data.removesuffix(self._read_appended(path)))

    def _read_appended(self, path: Path) -> bytes:
        """Return what follows the generated text, which is found by its recorded digest."""
        if path in self._appendable_paths and (self._directory / path).exists():
            lines = (self._directory / path).read_bytes().splitlines(keepends=True)
            prefix_hash = hashlib.sha256()
            for line_count, line in enumerate(lines, 1):
                prefix_hash.update(line)
                if prefix_hash.hexdigest() == self._digests.get(path):
                    return b"".join(lines[line_count:])
        return b""


def write_private_file(path: Path, data: bytes) -> None:
    """Write `path` atomically, and create its parents, all accessible only to the owner."""
    for parent in reversed(path.parents):
        parent.mkdir(0o700, exist_ok=True)
    write_file_atomically(path, data)


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
