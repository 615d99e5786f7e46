"""`shoutwatch clips`: the sensor's side of `shoutwatch-tools collect`."""

import argparse
import json
import sys

from shoutwatch.commands.options import add_config_arguments, read_settings
from shoutwatch.errors import UsageError
from shoutwatch.provisioning import transfer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("list", "send"),
        default="list",
        help="list the clips as JSON, or write the clips named on stdin to stdout as a tar file",
    )
    add_config_arguments(parser, "state")


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    clips_directory = settings.state / "clips"
    if args.action == "list":
        listing = {
            "format": transfer.CLIPS_FORMAT,
            "id": settings.id,
            "location": settings.location,
            "enabled": settings.clips.enabled,
            "clips": transfer.list_finished_clips(clips_directory),
        }
        print(json.dumps(listing, indent=1))
    elif sys.stdout.isatty():
        raise UsageError("`clips send` writes a tar file to stdout; redirect it to a file or pipe")
    else:
        transfer.send_clips(clips_directory, sys.stdin.read().splitlines(), sys.stdout.buffer)
    return 0
