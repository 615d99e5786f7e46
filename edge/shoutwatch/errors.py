"""Exceptions that commands print as a message, without a traceback."""

from collections.abc import Sequence

MAX_LISTED_PROBLEMS = 200


class ShoutwatchError(Exception):
    """A failure whose message names the file or setting, the fault and the fix. Exit status 1."""


class UsageError(ShoutwatchError):
    """The command line or the configuration is invalid. Exit status 2."""


class IncompleteScan(ShoutwatchError):
    """Some or all of a recording was unreadable. `found` holds the results of the readable part."""

    def __init__(self, message: str, found: Sequence[object] = ()) -> None:
        super().__init__(message)
        self.found = found


def check_format(path: object, stored_format: int, max_supported_format: int) -> None:
    """Raise if a later release wrote `path`, so that it is neither misread nor overwritten."""
    if stored_format > max_supported_format:
        raise ShoutwatchError(
            f"{path} has format {stored_format}, from a newer release, and this one reads up to "
            f"{max_supported_format}; upgrade shoutwatch"
        )


def raise_if_problems(subject: object, problems: Sequence[str]) -> None:
    """Raise one error that lists the `problems` of `subject`, such as a file, if there are any."""
    if len(problems) == 1:
        raise ShoutwatchError(f"{subject}: {problems[0]}")
    if problems:
        lines = [f"{subject}: {len(problems)} problems", *problems[:MAX_LISTED_PROBLEMS]]
        if len(problems) > MAX_LISTED_PROBLEMS:
            lines.append(f"and {len(problems) - MAX_LISTED_PROBLEMS} more")
        raise ShoutwatchError("\n  ".join(lines))
