"""`shoutwatch scan`: find shouts, screams and other sounds in audio files."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY, SENSITIVITIES, TARGETS
from shoutwatch.detection.runtime import RUNTIMES
from shoutwatch.scanning import ScannedEvent, ScanSettings, scan_files
from shoutwatch.terminal import escape_text

CLEAR_LINE = "\r\x1b[K"
MIN_PROGRESS_POSITION_S = 600  # a shorter file is scanned too quickly to need progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", type=parse_file, metavar="FILE", help="audio or video, or - for stdin"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON line for each event")
    parser.add_argument("--scores", type=Path, metavar="DIR", help="write DIR/<stem>.csv")
    parser.add_argument("--model", default="default", help="default, open, paper or a bundle")
    parser.add_argument(
        "--labels",
        type=_parse_labels,
        metavar="L,...",
        help=f"the labels to report, such as baby_cry,dog_bark (default: {','.join(TARGETS)})",
    )
    parser.add_argument("--speakers", type=Path, metavar="DIR", help="name enrolled voices")
    parser.add_argument("--site", type=Path, metavar="DIR", help="apply what `learn` stored in DIR")
    parser.add_argument(
        "--show-suppressed",
        action="store_true",
        help="also print the events that marked false alerts have suppressed",
    )
    parser.add_argument(
        "--no-gate",
        dest="gate",
        action="store_false",
        help="run the network on the background too, instead of repeating its last scores",
    )
    add_detector_arguments(parser)


def add_detector_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --runtime, --sensitivity and --no-loudness to `parser`."""
    parser.add_argument("--runtime", choices=RUNTIMES, help="default: the fastest")
    parser.add_argument(
        "--sensitivity",
        type=int,
        choices=SENSITIVITIES,
        default=DEFAULT_SENSITIVITY,
        help="higher misses less and gives more false alerts (default: %(default)s)",
    )
    parser.add_argument(
        "--no-loudness",
        dest="loudness",
        action="store_false",
        help="judge the sound alone, not its level: for edited or compressed recordings",
    )


def parse_file(text: str) -> str:
    """An argparse type that refuses a URL, so that no later message can show its password."""
    if "://" in text and not Path(text).exists():
        raise argparse.ArgumentTypeError(
            "this command reads files, not URLs; for a camera, use `shoutwatch run --source URL`"
        )
    return text


def run(args: argparse.Namespace) -> int:
    settings = ScanSettings(
        model=args.model,
        runtime=args.runtime,
        sensitivity=args.sensitivity,
        scores_directory=args.scores,
        speakers_directory=args.speakers,
        loudness=args.loudness,
        labels=args.labels,
        site_directory=args.site,
        gate=args.gate,
    )
    failed_count = printed_count = hidden_count = 0
    for scanned_count, result in enumerate(scan_files(args.files, settings, show_position), 1):
        show_progress("")
        events = [x for x in result.events if args.show_suppressed or not x.is_suppressed]
        for scanned in events:
            record = _build_record(result.file, scanned)
            print(json.dumps(record) if args.json else _format_record(record), flush=True)
        if result.error:
            print(f"shoutwatch: {escape_text(result.error)}", file=sys.stderr)
        failed_count += bool(result.error)
        printed_count += len(events)
        hidden_count += len(result.events) - len(events)
        show_progress(f"{scanned_count} of {len(args.files)} files")
    show_progress("")
    if not printed_count and not failed_count and not args.json:
        subject = f"events of {', '.join(args.labels)}" if args.labels else "shouts or screams"
        print(f"No {subject}.", file=sys.stderr)
    if hidden_count:
        print(f"Suppressed events: {hidden_count}. --show-suppressed lists them.", file=sys.stderr)
    return 1 if failed_count else 0


def show_position(file: str, time_s: float) -> None:
    """Show that `time_s` seconds of `file` have been scanned, if it is a long file."""
    if time_s >= MIN_PROGRESS_POSITION_S:
        show_progress(f"{escape_text(Path(file).name)[-40:]}: {time_s / 60:.0f} min")


def show_progress(text: str) -> None:
    """Replace the progress line with `text`, if stderr is a terminal."""
    if sys.stderr.isatty():
        print(CLEAR_LINE + text, end="", file=sys.stderr, flush=True)


def _parse_labels(text: str) -> tuple[str, ...]:
    if not (labels := text.lower().replace(",", " ").split()):
        raise argparse.ArgumentTypeError("give at least one label")
    return tuple(labels)


def _build_record(file: str, scanned: ScannedEvent) -> dict[str, Any]:
    event = scanned.event
    record: dict[str, Any] = {
        "file": file,
        "label": event.label,
        "start_s": round(event.start_s, 3),
        "alert_s": round(event.alert_s, 3),
        "end_s": round(event.end_s, 3),
        "score": round(event.peak_score, 3),
        "level_dbfs": round(event.level_dbfs, 1),
        "over_talk_db": event.over_talk_db and round(event.over_talk_db, 1),
    }
    if scanned.match:
        record |= {"speaker": scanned.match.speaker, "speaker_score": scanned.match.score}
    if scanned.is_suppressed:
        record["suppressed"] = True
    return record


def _format_record(record: dict[str, Any]) -> str:
    time_range = f"{_format_time(record['start_s'])} to {_format_time(record['end_s'])}"
    columns = [record["file"], time_range, f"{record['label']:6}", f"score {record['score']:.1f}"]
    if record["over_talk_db"] is not None:
        columns.append(f"{record['over_talk_db']:+.0f} dB over talk")
    if "speaker" in record:
        columns.append(record["speaker"] or "unknown voice")
    if "suppressed" in record:
        columns.append("suppressed")
    return escape_text("  ".join(columns))


def _format_time(time_s: float) -> str:
    minutes, tenths = divmod(round(time_s * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
