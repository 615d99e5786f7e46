"""`shoutwatch-tools evaluate`: measure one bundle, or an old and a new one, on labelled data."""

import argparse
import json
import logging
from pathlib import Path

from shoutwatch.commands.scan import add_detector_arguments
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.terminal import escape_text
from shoutwatch_tools.corpus.manifest import DATA_HELP, add_map_argument, read_manifest
from shoutwatch_tools.evaluation.inference import Evaluation, evaluate_models
from shoutwatch_tools.evaluation.summary import Metrics, summarize_evaluation
from shoutwatch_tools.evaluation.tables import build_tables, describe_summary
from shoutwatch_tools.evaluation.text_tables import format_aligned_table

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help=DATA_HELP)
    add_map_argument(parser)
    parser.add_argument(
        "--model",
        action="append",
        metavar="M",
        help="default, open, paper or a bundle; give it twice to compare old, then new",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="HTML",
        help="write a report with DET curves and the worst clips",
    )
    parser.add_argument(
        "--worst",
        type=int,
        default=10,
        metavar="N",
        help="playable clips in each of the report's lists; 0 for no audio (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_detector_arguments(parser)


def run(args: argparse.Namespace) -> int:
    models = args.model or ["default"]
    _validate_arguments(args, models)
    sound_labels = {label for model in models for label in load_bundle(model).sounds}
    clips = read_manifest(args.data, args.map, sound_labels=sound_labels, allow_new_labels=True)
    evaluation = evaluate_models(clips, models, args.runtime, args.loudness, args.sensitivity)
    for error in evaluation.errors:
        log.error("excluded %s", error)
    if not evaluation.trials:
        raise ShoutwatchError(f"{args.data}: none of its recordings could be read")
    summary = summarize_evaluation(evaluation, models, args.sensitivity)
    try:
        print(json.dumps(summary) if args.json else _format_summary(summary), flush=True)
    finally:  # `| head` closes stdout, but the report is still written
        _write_html_report(args, evaluation, summary)
    return 1 if evaluation.errors else 0


def _write_html_report(args: argparse.Namespace, evaluation: Evaluation, summary: Metrics) -> None:
    if args.out:
        from shoutwatch_tools.evaluation.report import write_report  # matplotlib is slow to load

        write_report(args.out, args.data, evaluation, summary, args.worst)
        log.info("Wrote %s%s", args.out, ", which contains audio from DATA" if args.worst else "")
    elif not args.json:
        log.info("For DET curves and the worst clips, add --out report.html")


def _validate_arguments(args: argparse.Namespace, models: list[str]) -> None:
    if len(models) > 2:
        raise UsageError(f"{len(models)} models given; give --model once, or twice to compare")
    if args.worst < 0:
        raise UsageError(f"--worst {args.worst}: cannot be negative")
    if args.out and (args.out.suffix.lower() not in (".html", ".htm") or args.out.is_dir()):
        raise UsageError(f"--out {args.out}: the report is one HTML file, such as report.html")
    if args.out:
        from shoutwatch_tools.evaluation.html_page import check_page_output
        from shoutwatch_tools.evaluation.report import TITLE

        check_page_output(args.out, TITLE)
        args.out.parent.mkdir(parents=True, exist_ok=True)


def _format_summary(summary: Metrics) -> str:
    sections = [
        f"{table.title}\n{format_aligned_table(table.header, table.rows, table.text_columns)}"
        for table in build_tables(summary)
    ]
    return "\n\n".join([*sections, "\n".join(map(escape_text, describe_summary(summary)))]).rstrip()
