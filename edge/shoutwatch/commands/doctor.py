"""`shoutwatch doctor`: check the set-up, and say what to do about each fault."""

import argparse
import logging

from shoutwatch.commands import options
from shoutwatch.sensor.checks import FAIL, run_checks

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_arguments(parser, *options.ALL_FLAGS)
    parser.add_argument(
        "--seconds",
        type=options.parse_seconds,
        default=2.0,
        help="how long to listen (default: 2, and for a camera until its sample rate is measured)",
    )


def run(args: argparse.Namespace) -> int:
    settings = options.read_settings(args)
    log.info("checking the sensor %s", settings.id)
    failed = False
    for result in run_checks(settings, args.seconds):
        print(f"{result.status:4}  {result.subject:10}  {result.text}", flush=True)
        failed |= result.status == FAIL
    return int(failed)
