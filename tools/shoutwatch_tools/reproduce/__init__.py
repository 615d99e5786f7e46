"""The two papers' experiments."""

from pathlib import Path

from shoutwatch.errors import UsageError
from shoutwatch.outputs import check_output


def check_plot_path(path: Path) -> None:
    """Reject a plot `path` that is not a .png in an existing directory, or is another file."""
    if path.suffix.lower() != ".png" or not path.parent.is_dir():
        raise UsageError(f"--plot {path}: give a name ending in .png, in an existing directory")
    check_output(path, rb"Software\0Matplotlib")
