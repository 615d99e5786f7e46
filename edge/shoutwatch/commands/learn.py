"""`shoutwatch learn`: mark alerts in a recording as false, or as real."""

import argparse
import re
import sys
from functools import partial
from pathlib import Path

from shoutwatch.commands.scan import (
    add_detector_arguments,
    parse_file,
    show_position,
    show_progress,
)
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.learning import mark_recording
from shoutwatch.site.store import SiteStore, describe_state


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=parse_file, metavar="FILE", help="a recording")
    parser.add_argument(
        "--at",
        type=_parse_time,
        action="extend",
        nargs="+",
        required=True,
        metavar="SECONDS",
        help="the `alert_s` that `scan --json` prints, or a time during the event, such as 1:23.5",
    )
    parser.add_argument(
        "--site", type=Path, required=True, metavar="DIR", help="the site model to create or extend"
    )
    parser.add_argument("--real", action="store_true", help="mark the events as real, not false")
    parser.add_argument("--model", default="default", help="default, open or a bundle")
    add_detector_arguments(parser)


def run(args: argparse.Namespace) -> int:
    bundle = load_bundle(args.model)
    detector = Detector(bundle, args.runtime, args.sensitivity, args.loudness)
    store = SiteStore(args.site, bundle, sensitivity=args.sensitivity)
    verdict = "real" if args.real else "false"
    on_progress = partial(show_position, args.file)
    try:
        events = mark_recording(Path(args.file), args.at, verdict, detector, store, on_progress)
    finally:
        show_progress("")
    for event in events:
        print(f"Marked the {event.label} at {event.alert_s:.2f} s as {verdict}.")
    print(describe_state(store.state), file=sys.stderr)
    return 0


def _parse_time(text: str) -> float:
    if not (match := re.fullmatch(r"(?:(\d+):)?(\d+\.?\d*)", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 83.5 or 1:23.5")
    return 60 * int(match[1] or 0) + float(match[2])
