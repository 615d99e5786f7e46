"""Assigns stored sessions to command lines, so that an edited command line keeps its backlog."""

import contextlib
import hashlib
import json
import logging
import os
from pathlib import Path

from shoutwatch.atomic_io import try_lock_file, write_file_atomically
from shoutwatch.config import derive_default_id
from shoutwatch.errors import check_format

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


def lock_session(state_directory: Path, session_key: str, group: str | None) -> Path | None:
    """Lock the session of `session_key`, and return the path of its files, without a suffix.

    Return None if another process holds it. A key that has no session yet takes over the most
    recently started session of the same `group` that no process holds, if there is one.
    """
    directory = state_directory / "alerts"
    key_hash = _hash_key(state_directory, session_key)
    default_path = directory / key_hash
    if group is None:
        return default_path if try_lock_file(default_path.with_suffix(".lock")) else None
    owner = {"format": FORMAT_VERSION, "group": _hash_key(state_directory, group), "key": key_hash}
    owners = _read_owners(directory)
    own_paths = [path for path, other in owners.items() if other["key"] == key_hash]
    if not own_paths and default_path not in owners and default_path.with_suffix(".lock").exists():
        own_paths = [default_path]  # from a release that wrote no owner file
    group_paths = [path for path, other in owners.items() if other["group"] == owner["group"]]
    new_path = directory / os.urandom(6).hex() if default_path in owners else default_path
    for path in own_paths or [*group_paths, new_path]:
        if try_lock_file(path.with_suffix(".lock")):
            if not own_paths and path != new_path:
                log.info("the command line has changed; taking over the backlog and waiting pages")
            with contextlib.suppress(OSError):  # the page queue reports an unwritable directory
                write_file_atomically(path.with_suffix(".owner"), json.dumps(owner).encode())
            return path
    return None


def _hash_key(state_directory: Path, key: str) -> str:
    """Return a short hash of `key` that is specific to this machine and `state_directory`."""
    text = f"{derive_default_id(state_directory)} {key}"
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]


def _read_owners(directory: Path) -> dict[Path, dict[str, str]]:
    """Return each readable owner file by session path, most recently written first."""
    owners = {}
    for path in sorted(directory.glob("*.owner"), key=lambda path: -path.stat().st_mtime_ns):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            owner = json.loads(path.read_bytes())
            check_format(path, owner["format"], FORMAT_VERSION)
            owners[path.with_suffix("")] = {"group": owner["group"], "key": owner["key"]}
    return owners
