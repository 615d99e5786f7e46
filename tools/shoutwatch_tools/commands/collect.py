"""`shoutwatch-tools collect`: fetch new clips over SSH, or from a local state directory."""

import argparse
import logging
from pathlib import Path

from shoutwatch.config import get_default_state_directory
from shoutwatch.errors import UsageError
from shoutwatch_tools.commands.hosts import add_host_arguments, print_host_results, read_hosts
from shoutwatch_tools.deployment.clip_download import (
    ClipSource,
    FetchResult,
    LocalClipSource,
    RemoteClipSource,
    collect_clips,
)
from shoutwatch_tools.deployment.collection import DEFAULT_COLLECTION_DIRECTORY, ClipCollection

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_host_arguments(parser)
    parser.add_argument(
        "--state",
        type=Path,
        action="append",
        nargs="?",
        const=get_default_state_directory(),
        default=[],
        metavar="DIR",
        help="collect from a state directory on this machine (default: the one that `run` uses)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=DEFAULT_COLLECTION_DIRECTORY,
        metavar="DIR",
        help="the collection's directory (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    rooms_by_host, ssh_client = read_hosts(args)
    sources: dict[str, ClipSource] = {str(path): LocalClipSource(path) for path in args.state}
    for host, room in rooms_by_host.items():
        if host.startswith(("/", ".")):
            raise UsageError(f"{host} is not a host name; for a directory, give --state {host}")
        sources[host] = RemoteClipSource(ssh_client, host, room)
    if not sources:
        raise UsageError("name at least one HOST, or give --fleet or --state")
    collection = ClipCollection(args.out)
    results = collect_clips(sources, collection, ssh_client)
    exit_status = print_host_results(results, ["room", "new clips", ""], _format_cells)
    if unsorted_count := len(collection.list_unsorted()):
        log.info("%d unsorted; label them with `dashboard --clips %s`", unsorted_count, args.out)
    return exit_status


def _format_cells(result: FetchResult) -> list[str]:
    note = "" if result.clips_enabled else "keeps no clips of alerts: set clips.enabled = true"
    return [result.room, str(result.clip_count), note]
