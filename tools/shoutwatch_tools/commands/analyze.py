"""`shoutwatch-tools analyze`: pitch, energy, formants and spectral slope of recordings."""

import argparse
import logging
import sys
from pathlib import Path

from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.outputs import check_output
from shoutwatch.terminal import escape_text
from shoutwatch_tools.analysis import measurement
from shoutwatch_tools.analysis.report import TITLE, write_report
from shoutwatch_tools.corpus.acoustic_measures import F0_CEILING_HZ
from shoutwatch_tools.corpus.clip import LABELS, Clip
from shoutwatch_tools.corpus.manifest import DATA_HELP, add_map_argument, read_manifest
from shoutwatch_tools.corpus.paths import is_recording
from shoutwatch_tools.corpus.table import write_table
from shoutwatch_tools.evaluation.html_page import check_page_output

log = logging.getLogger(__name__)

_COLUMNS_BY_FILE = {
    "recordings.csv": measurement.RECORDING_COLUMNS,
    "groups.csv": measurement.GROUP_COLUMNS,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", metavar="DATA", nargs="+", type=Path, help=f"a recording, or {DATA_HELP}"
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("analysis"), help="default: %(default)s"
    )
    add_map_argument(parser)
    parser.add_argument("--speaker", default="", help="of the recordings named directly")
    parser.add_argument("--label", choices=LABELS, help="of the recordings named directly")
    parser.add_argument(
        "--f0-max",
        metavar="HZ",
        type=float,
        default=F0_CEILING_HZ,
        help="the pitch ceiling (default: %(default)g; the paper: 600)",
    )


def run(args: argparse.Namespace) -> int:
    if not 100 <= args.f0_max <= 4000:
        raise UsageError(f"--f0-max {args.f0_max:g}: must be between 100 and 4000 Hz")
    if (args.speaker or args.label) and not any(map(is_recording, args.data)):
        raise UsageError("--speaker and --label are for recordings; a manifest has its own")
    clips: list[Clip] = []
    for path in args.data:
        if is_recording(path):
            clips.append(Clip(path, args.label or "", speaker=args.speaker))
        else:
            clips += read_manifest(path, args.map, allow_new_labels=True)
    check_page_output(args.out / "report.html", TITLE)
    for name, columns in _COLUMNS_BY_FILE.items():
        check_output(args.out / name, f"\\A\ufeff{','.join(columns)}\n".encode(), args.data)
    args.out.mkdir(parents=True, exist_ok=True)
    recordings, errors = measurement.measure_clips(clips, args.f0_max)
    if recordings:
        _write_results(args, recordings)
    if errors:
        raise ShoutwatchError("\n".join(errors))
    return 0


def _write_results(
    args: argparse.Namespace, recordings: list[measurement.MeasuredRecording]
) -> None:
    groups = measurement.build_group_rows(recordings)
    contents = (map(measurement.build_recording_row, recordings), groups)
    for (name, columns), rows in zip(_COLUMNS_BY_FILE.items(), contents, strict=True):
        with (args.out / name).open("w", encoding="utf-8-sig", errors="replace") as file:
            write_table(file, columns, rows)
    write_report(args.out / "report.html", recordings, args.f0_max)
    printable_rows = (row | {"speaker": escape_text(row["speaker"])} for row in groups)
    write_table(sys.stdout, measurement.GROUP_COLUMNS, printable_rows)
    if no_silence_count := sum(recording.silence_dbfs is None for recording in recordings):
        log.warning(
            "%d of %d recordings have no silence, so their energy is not measured",
            no_silence_count,
            len(recordings),
        )
    log.info("wrote report.html, recordings.csv and groups.csv in %s", args.out)
