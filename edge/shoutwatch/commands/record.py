"""`shoutwatch record`: record the site's audio into the directories that `adapt` reads."""

import argparse
import logging
import signal
from pathlib import Path

from shoutwatch.commands import options
from shoutwatch.detection.labels import LABEL_PATTERN
from shoutwatch.sensor.clips import LABELS
from shoutwatch.sensor.recording import record_wav
from shoutwatch.sources.foreground import ForegroundCapture

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_arguments(parser, *options.MICROPHONE_FLAGS, "state")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: clips/ in the state directory"
    )
    parser.add_argument(
        "--label",
        type=_parse_label,
        default="other",
        help=f"{', '.join(LABELS)} (the default), or a sound of your own such as doorbell",
    )
    parser.add_argument(
        "--seconds",
        type=options.parse_seconds,
        default=300.0,
        help="default: 300; Ctrl-C ends it sooner",
    )


def _parse_label(text: str) -> str:
    if not LABEL_PATTERN.fullmatch(text):
        raise argparse.ArgumentTypeError(
            f"{text!r} must be 2 to 32 lower-case letters, digits or _, such as other or doorbell"
        )
    return text


def run(args: argparse.Namespace) -> int:
    settings = options.read_settings(args)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ForegroundCapture(settings) as capture:
        log.info("recording %.0f s of %s from %s", args.seconds, args.label, capture.source)
        output_directory = (args.out or settings.state / "clips") / args.label
        print(record_wav(capture, args.seconds, output_directory))
    return 0
