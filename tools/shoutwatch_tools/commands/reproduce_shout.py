"""`shoutwatch-tools reproduce shout`: Tables 1 and 2 of "Shout detection in noise"."""

import argparse
from pathlib import Path

from shoutwatch.audio.files import read_audio
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.corpus.paths import is_recording
from shoutwatch_tools.reproduce import check_plot_path
from shoutwatch_tools.reproduce.shout.experiment import join_voices, run_experiment
from shoutwatch_tools.reproduce.shout.tables import format_table, plot_tables

PAPER_NOISES = ("factory1", "babble")  # in the order of its tables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        metavar="DIR",
        type=Path,
        help="holds voices.csv (path, label, speaker) and noise/, a recording for each table",
    )
    parser.add_argument("--seed", type=int, default=0, help="the random seed of the noise offsets")
    parser.add_argument("--plot", metavar="FILE.png", type=Path, help="also draw the tables")


def run(args: argparse.Namespace) -> int:
    if args.seed < 0:
        raise UsageError(f"--seed must be at least 0, not {args.seed}")
    if args.plot:
        check_plot_path(args.plot)
    noise_paths = sorted(filter(is_recording, args.directory.glob("noise/*")))
    if not noise_paths or not (args.directory / "voices.csv").is_file():
        raise ShoutwatchError(f"{args.directory}: needs voices.csv, and recordings in noise/")
    noise_paths.sort(key=lambda path: (*PAPER_NOISES, path.stem).index(path.stem))
    voices = join_voices(read_manifest(args.directory / "voices.csv"))
    tables = run_experiment(
        voices, {path.name: read_audio(path) for path in noise_paths}, args.seed
    )
    print("\n\n".join(format_table(noise, rates) for noise, rates in tables.items()))
    if args.plot:
        plot_tables(tables, args.plot)
    return 0
