"""Escapes untrusted text for a terminal, and hides secret arguments from `ps`."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

# Control codes, line separators, bidirectional overrides, and surrogates from non-UTF-8 file names.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_text(text: object) -> str:
    r"""Return `text` as one line, with each control character escaped, as in `\x1b`."""
    return _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escape_lines(text: object) -> str:
    """Apply `escape_text` to each line of `text`, keeping the newlines."""
    return "\n".join(map(escape_text, str(text).split("\n")))


def hide_process_arguments(secrets: Iterable[str]) -> None:
    """Overwrite each of `secrets` with asterisks in the command line that `ps` shows.

    They remain visible until this is called, and wherever Linux's /proc is unavailable.
    """
    with contextlib.suppress(OSError), Path("/proc/self/mem").open("r+b", buffering=0) as memory:
        command_line = Path("/proc/self/cmdline").read_bytes()
        for secret in sorted(map(os.fsencode, secrets), key=len, reverse=True):
            command_line = command_line.replace(secret, b"*" * len(secret))
        # `arg_start` is field 48 of proc_pid_stat(5). Field 2 ends at the last parenthesis.
        fields_from_third = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        memory.seek(int(fields_from_third[48 - 3]))
        memory.write(command_line)


class EscapingFormatter(logging.Formatter):
    """A log formatter that applies `escape_lines` to each record."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_lines(super().format(record))
