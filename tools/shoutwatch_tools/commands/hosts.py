"""Host arguments and the result table that `rollout` and `collect` share."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.terminal import escape_text
from shoutwatch_tools.deployment.roster import read_roster
from shoutwatch_tools.deployment.ssh import DEFAULT_JOB_COUNT, REMOTE_COMMAND, SshClient
from shoutwatch_tools.evaluation.text_tables import format_aligned_table

T = TypeVar("T")


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("hosts", nargs="*", metavar="HOST", help="an ssh destination, such as pi@yard.local")
    add("--fleet", type=Path, metavar="CSV", help="every sensor of this fleet")
    add(
        "--jobs",
        type=int,
        default=DEFAULT_JOB_COUNT,
        metavar="N",
        help="sensors at a time (default: 8)",
    )
    add("--ssh-config", type=Path, metavar="FILE", help="use this instead of ~/.ssh/config")
    add(
        "--remote-command",
        default=REMOTE_COMMAND,
        metavar="COMMAND",
        help="how to run shoutwatch on a sensor that install.sh did not set up",
    )


def read_hosts(args: argparse.Namespace) -> tuple[dict[str, str | None], SshClient]:
    """Return the room of each host, or None where --fleet gives none, and the SSH client."""
    rooms_by_host: dict[str, str | None] = dict.fromkeys(args.hosts)
    if args.fleet:
        rooms_by_host |= {
            entry.host: entry.location or entry.id for entry in read_roster(args.fleet)
        }
    if args.jobs < 1:
        raise UsageError(f"--jobs must be at least 1, not {args.jobs}")
    return rooms_by_host, SshClient(args.remote_command, args.ssh_config, args.jobs)


def print_host_results(
    results: Mapping[str, T | ShoutwatchError],
    header: Sequence[str],
    format_cells: Callable[[T], Sequence[str]],
) -> int:
    """Print a table of `results`, then each host's error to stderr. Return the exit status."""
    errors = {
        host: result for host, result in results.items() if isinstance(result, ShoutwatchError)
    }
    failure_cells = [*["-"] * (len(header) - 1), "FAILED"]
    rows = [
        [host, *(failure_cells if isinstance(result, ShoutwatchError) else format_cells(result))]
        for host, result in results.items()
    ]
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    print(format_aligned_table(["host", *header], rows, len(header) + 1), flush=True)
    for host, error in errors.items():
        print(escape_text(f"{host}: {error}"), file=sys.stderr)
    if errors:
        print(f"{len(errors)} of {len(results)} failed. It is safe to repeat.", file=sys.stderr)
    return 1 if errors else 0
