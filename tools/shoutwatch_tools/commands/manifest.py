"""`shoutwatch-tools manifest`: list the clips of public data sets as a manifest."""

import argparse
import logging
from collections import Counter
from pathlib import Path

from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.outputs import check_output
from shoutwatch_tools.corpus.clip import ALERT_LABELS, LABELS, list_sound_labels
from shoutwatch_tools.corpus.manifest import DATA_HELP, add_map_argument, read_manifest
from shoutwatch_tools.corpus.manifest_builder import (
    MANIFEST_HEADER_PATTERN,
    MAX_CLIPS_PER_GROUP,
    collect_public_clips,
    write_manifest,
)
from shoutwatch_tools.corpus.public_datasets import PUBLIC_DATASETS, SOURCES
from shoutwatch_tools.corpus.sources import get_sources_path, read_sources
from shoutwatch_tools.evaluation.text_tables import format_aligned_table

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    titles = ", ".join(dataset.title for dataset in PUBLIC_DATASETS)
    parser.add_argument(
        "directories",
        nargs="*",
        type=Path,
        metavar="DIR",
        help=f"contains any of {titles}, unpacked",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="CSV", help="the manifest")
    parser.add_argument(
        "--add", type=Path, action="append", default=[], metavar="DATA", help=f"also {DATA_HELP}"
    )
    add_map_argument(parser)
    parser.add_argument(
        "--per-group",
        type=int,
        default=MAX_CLIPS_PER_GROUP,
        metavar="N",
        help="maximum clips of one kind from a speaker or recording of the three large sets; "
        "0 for all (default: %(default)s)",
    )
    parser.add_argument("--force", action="store_true", help="replace a manifest that it wrote")


def run(args: argparse.Namespace) -> int:
    _validate_arguments(args)
    clips = []
    sources = list(SOURCES)
    for data_path in args.add:
        clips += read_manifest(data_path, args.map, allow_new_labels=True)
        sources += read_sources(data_path).values()
    clips += collect_public_clips(args.directories, args.per_group)
    if not clips:
        raise ShoutwatchError("none of the files found has a class that is used; nothing written")
    write_manifest(args.out, clips, sources)
    counts = Counter((clip.source, clip.label) for clip in clips)
    labels = [*LABELS, *list_sound_labels(clips)]
    rows = [
        [source or "(your own)", terms, *(str(counts[source, label]) for label in labels)]
        for source, terms in sorted({clip.source: clip.terms for clip in clips}.items())
    ]
    print(format_aligned_table(["source", "terms", *labels], rows, text_columns=2))
    log.info("Wrote %d clips to %s", len(clips), args.out)
    if not any(clip.label in ALERT_LABELS for clip in clips):
        log.warning("No shouts or screams: `train` needs RAVDESS, EmoDB, EmoGator or your own")
    return 0


def _validate_arguments(args: argparse.Namespace) -> None:
    if not args.directories and not args.add:
        raise UsageError("give a directory with public data sets, or --add DATA")
    if args.per_group < 0:
        raise UsageError(f"--per-group {args.per_group}: cannot be negative")
    if args.out == get_sources_path(args.out) or args.out.is_dir():
        raise UsageError(f"--out {args.out}: give the manifest a name of its own, like train.csv")
    check_output(args.out, MANIFEST_HEADER_PATTERN)
    if args.out.exists() and not args.force:  # rows may have been deleted after listening
        raise UsageError(f"{args.out} exists; choose another --out, or replace it with --force")
    for directory in args.directories:
        if not directory.is_dir():
            raise ShoutwatchError(
                f"{directory}: not a directory; unpack the download and give its directory"
            )
