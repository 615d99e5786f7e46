"""Writes any kind of bundle to a staging directory, and moves it into position once verified."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.detection.bundle import compute_sha256
from shoutwatch.errors import ShoutwatchError, check_format

log = logging.getLogger(__name__)

FILE_MODE = 0o644


class BundleKind(NamedTuple):
    name: str  # for messages
    manifest_filename: str
    format_version: int


class StagingDirectory:
    """A bundle in a temporary directory, where it can be loaded and verified."""

    def __init__(self, directory: Path, output_directory: Path, kind: BundleKind) -> None:
        self.directory = directory
        self._output_directory = output_directory
        self._kind = kind
        self._manifest: dict[str, Any] = {}

    def write(
        self,
        manifest: Mapping[str, Any],
        files: Mapping[str, bytes],
        graphs: Mapping[str, str | list[str]],
    ) -> None:
        """Write `files` and `manifest`. `graphs` has the file name or names for each runtime."""
        for name, data in files.items():
            self.add_file(name, data)
        checksums = {name: compute_sha256(self.directory / name) for name in files}
        self._manifest = {**manifest, "graphs": dict(graphs), "files": checksums}
        self._write_manifest()

    def add_file(self, name: str, data: bytes) -> None:
        """Write a file without listing it in the manifest."""
        write_file_atomically(self.directory / name, data, FILE_MODE)

    def remove_faulty_graphs(
        self, faults: Mapping[str, str | None], require_integer: bool = False
    ) -> None:
        """Remove the integer graphs whose runtime has a message in `faults`.

        Raises ShoutwatchError for a faulty float graph, and with `require_integer` for any faulty
        graph. An integer graph alone is no reason to lose a training run.
        """
        for runtime in filter(faults.get, faults):
            problem = f"against the trained model, the {runtime} graph {faults[runtime]}"
            if require_integer or not runtime.endswith("-int"):
                raise ShoutwatchError(f"{self._output_directory}: not written; {problem}")
            log.warning("%s: %s, so it is omitted", self._output_directory, problem)
            names = self._manifest["graphs"].pop(runtime)
            for name in [names] if isinstance(names, str) else names:
                del self._manifest["files"][name]
                (self.directory / name).unlink()
        self._write_manifest()

    def _write_manifest(self) -> None:
        text = json.dumps(self._manifest, indent=1) + "\n"
        self.add_file(self._kind.manifest_filename, text.encode())


@contextmanager
def open_staging_directory(output_directory: Path, kind: BundleKind) -> Iterator[StagingDirectory]:
    """Yield a staging directory, which replaces `output_directory` unless an error is raised."""
    check_destination(output_directory, kind)
    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=f".{output_directory.name}-", dir=output_directory.parent
    ) as temporary_directory:
        directory = Path(temporary_directory) / "new"
        directory.mkdir()
        yield StagingDirectory(directory, output_directory, kind)
        _copy_unlisted_files(output_directory, directory, kind)
        _replace_directory(directory, output_directory)


def check_destination(output_directory: Path, kind: BundleKind) -> None:
    """Raise ShoutwatchError if `output_directory` is unwritable, or exists and is no bundle."""
    if output_directory.exists():
        _list_bundle_files(output_directory, kind)
    parent = next(
        directory for directory in output_directory.resolve().parents if directory.exists()
    )
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise ShoutwatchError(f"{output_directory}: cannot write in {parent}; choose another --out")


def _list_bundle_files(directory: Path, kind: BundleKind) -> set[str]:
    """Return the file names of the bundle in `directory`; none if the directory is empty."""
    if directory.is_dir() and not any(directory.iterdir()):
        return set()
    try:
        manifest = json.loads((directory / kind.manifest_filename).read_bytes())
        check_format(directory, manifest["format"], kind.format_version)
        return {kind.manifest_filename, *manifest["files"]}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ShoutwatchError(
            f"{directory}: exists and is not a {kind.name}; choose another --out"
        ) from error


def _copy_unlisted_files(old_directory: Path, new_directory: Path, kind: BundleKind) -> None:
    """Copy the files that are not part of the old bundle, such as its model card."""
    if old_directory.exists():
        new_names = {path.name for path in new_directory.iterdir()}
        replaced = _list_bundle_files(old_directory, kind) | new_names
        shutil.copytree(
            old_directory,
            new_directory,
            symlinks=True,
            dirs_exist_ok=True,
            ignore=lambda directory, _: replaced if Path(directory) == old_directory else (),
        )


def _replace_directory(staging_directory: Path, output_directory: Path) -> None:
    """Swap the directories. Readers see the old bundle, the new one, or briefly neither."""
    backup_directory = staging_directory.with_name("old")
    try:
        if output_directory.exists():
            output_directory.rename(backup_directory)
        staging_directory.rename(output_directory)
    finally:
        if backup_directory.exists() and not output_directory.exists():
            backup_directory.rename(output_directory)
