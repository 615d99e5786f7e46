"""The rule for every command's output file: replace only what that command wrote before.

An earlier output is recognized by its content, so the rule also holds for files that were moved
or written by an earlier release. Check the output before the work, not after it.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from shoutwatch.errors import UsageError

HEADER_BYTES = 4096


def check_output(path: Path, signature: bytes, inputs: Iterable[Path] = ()) -> None:
    """Raise UsageError unless `path` is unused, or is an earlier output and none of `inputs`.

    `signature` is a regular expression that occurs in the first HEADER_BYTES of every such output.
    """
    if not path.exists() and not path.is_symlink():
        return
    if not path.is_file() or not _has_signature(path, signature):
        raise UsageError(
            f"{path} was not written by this command, and would be lost; "
            "move it, or write somewhere else"
        )
    if any(input_path.exists() and path.samefile(input_path) for input_path in inputs):
        raise UsageError(f"{path} is an input too, and would be lost; write somewhere else")


def _has_signature(path: Path, signature: bytes) -> bool:
    """Return whether the file `path` is empty, or its header matches the pattern `signature`."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    # An empty file comes from mktemp, or from a run that was killed.
    return not header or bool(re.search(signature, header))
