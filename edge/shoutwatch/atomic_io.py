"""Atomic file writes and file locks, for state that must survive a power cut."""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path


def write_file_atomically(
    path: Path, data: bytes, mode: int = 0o600, owner: tuple[int, int] | None = None
) -> None:
    """Replace `path` with `data`. After a power cut it holds either the old or the new content.

    `mode` is the file's permission bits, and `owner` its (uid, gid).
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    temporary_path.unlink(missing_ok=True)
    descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    with os.fdopen(descriptor, "wb") as file:
        if owner:
            os.fchown(file.fileno(), *owner)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, so that a rename in it survives a power cut."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock_file(path: Path, exit_stack: ExitStack | None = None) -> bool:
    """Lock `path` until `exit_stack` closes or this process exits. Return False if it is locked.

    Return True if the file cannot be created: a full or read-only disk must not stop a sensor.
    """
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    except OSError:
        return True
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    if exit_stack:
        exit_stack.callback(os.close, descriptor)
    return True
