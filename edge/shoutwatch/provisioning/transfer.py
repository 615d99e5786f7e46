"""Packs bundles and clips as tar streams, for transfer over SSH."""

import contextlib
import io
import os
import tarfile
import time
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import IO

from shoutwatch.detection.bundle import MANIFEST_FILENAME, Bundle
from shoutwatch.errors import ShoutwatchError

MAX_BUNDLE_BYTES = 64_000_000  # it is held in memory, on boards with 512 MB
CLIPS_FORMAT = 1  # of the output of `shoutwatch clips list`
_MIN_UNMODIFIED_S = 1.5  # `record` writes several times a second


def read_bundle_files(bundle: Bundle) -> dict[str, bytes]:
    """Read the files that the manifest lists, by name, and no recording or voice beside them."""
    names = [MANIFEST_FILENAME, *bundle.manifest["files"]]
    return {name: (bundle.directory / name).read_bytes() for name in names}


def pack_bundle(bundle: Bundle) -> bytes:
    """Return the files of `bundle` as an uncompressed tar archive."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, data in read_bundle_files(bundle).items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


def unpack_bundle(stream: IO[bytes]) -> dict[str, bytes]:
    """Read the top-level regular files of the tar `stream`, by name. Other members are skipped."""
    data = stream.read(MAX_BUNDLE_BYTES + 1)
    if len(data) > MAX_BUNDLE_BYTES:
        raise ShoutwatchError(
            f"the bundle is over {MAX_BUNDLE_BYTES // 10**6} MB, too large for a sensor"
        )
    files = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            for member in archive:
                path = PurePosixPath(member.name)
                is_top_level = len(path.parts) == 1 and path.name not in ("", "..")
                if is_top_level and member.isfile() and (file := archive.extractfile(member)):
                    files[path.name] = file.read()
    except tarfile.TarError as error:
        raise ShoutwatchError(f"the bundle did not arrive as a whole tar file ({error})") from None
    return files


def list_finished_clips(directory: Path) -> dict[str, int]:
    """Return each clip's size in bytes, by path relative to `directory`.

    A file that is still growing is omitted, because a clip is collected only once.
    """
    initial_stats = _read_clip_stats(directory)
    ages_s = (abs(time.time() - file_stat.st_mtime) for file_stat in initial_stats.values())
    if any(age_s < _MIN_UNMODIFIED_S for age_s in ages_s):
        time.sleep(_MIN_UNMODIFIED_S)
    return {
        name: file_stat.st_size
        for name, file_stat in _read_clip_stats(directory).items()
        if name in initial_stats and file_stat.st_size == initial_stats[name].st_size
    }


def send_clips(directory: Path, names: Iterable[str], output_stream: IO[bytes]) -> None:
    """Write the clips `names` to `output_stream` as tar, skipping non-clips and expired clips."""
    with tarfile.open(fileobj=output_stream, mode="w|") as archive:
        for name in sorted(_read_clip_stats(directory).keys() & names):
            with contextlib.suppress(FileNotFoundError), (directory / name).open("rb") as file:
                member = tarfile.TarInfo(name)
                member.size = os.fstat(file.fileno()).st_size
                archive.addfile(member, file)


def _read_clip_stats(directory: Path) -> dict[str, os.stat_result]:
    stats_by_name = {}
    for path in sorted(directory.glob("*/**/*.wav")):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file() and not path.is_symlink():
                stats_by_name[path.relative_to(directory).as_posix()] = path.stat()
    return stats_by_name
