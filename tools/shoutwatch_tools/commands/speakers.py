"""`shoutwatch-tools speakers`: list or remove enrolled voices, and manage the background model."""

import argparse
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.speakers.background import (
    CALIBRATED_SPEAKER_COUNTS,
    MANIFEST,
    PARAMETERS,
    BackgroundModel,
)
from shoutwatch.speakers.voices import list_voice_files, read_voice
from shoutwatch_tools.corpus.manifest import add_map_argument, read_manifest
from shoutwatch_tools.enrolment import registry

if TYPE_CHECKING:
    from shoutwatch_tools.evaluation.speakers.scoring import ScoredRound

log = logging.getLogger(__name__)

DEFAULT_STEP_COUNT = 6000

Action = Callable[[argparse.Namespace], int | None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="ACTION", required=True)

    def add_action(name: str, action: Action, summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(action=action)
        return subparser

    list_parser = add_action("list", _run_list, "list the enrolled speakers")
    remove_parser = add_action("remove", _run_remove, "delete all that is stored about a person")
    train_parser = add_action("train", _run_train, "train and calibrate a background model")
    export_parser = add_action("export", _run_export, "write a background model's graphs again")
    calibrate_parser = add_action(
        "calibrate", _run_calibrate, "set a background model's thresholds on new speakers"
    )
    evaluate_parser = add_action(
        "evaluate", _run_evaluate, "measure a background model's naming rates on new speakers"
    )
    for subparser in list_parser, remove_parser:
        subparser.add_argument(
            "--speakers",
            metavar="DIR",
            type=Path,
            required=True,
            help="the directory of enrolled voices",
        )
    remove_parser.add_argument("name", metavar="NAME")
    for subparser in export_parser, calibrate_parser, evaluate_parser:
        subparser.add_argument("directory", metavar="DIR", type=Path, help="the background model")
    for subparser in train_parser, calibrate_parser, evaluate_parser:
        subparser.add_argument(
            "data", metavar="DATA", type=Path, help="a manifest with a speaker column"
        )
        subparser.add_argument(
            "--rooms", metavar="DIR", type=Path, help="measured impulse responses"
        )
        add_map_argument(subparser)
    train_parser.add_argument(
        "--out", metavar="DIR", type=Path, required=True, help="the output directory"
    )
    add_training_arguments(train_parser)
    for subparser in calibrate_parser, evaluate_parser:
        subparser.add_argument(
            "--sources", metavar="NAME", nargs="+", help="use only these sources' speakers"
        )
    evaluate_parser.add_argument(
        "--enrolled",
        metavar="N",
        type=int,
        default=5,
        help="the number of enrolled speakers (default: %(default)s)",
    )
    evaluate_parser.add_argument(
        "--offsets",
        metavar="X",
        type=float,
        nargs="+",
        default=[0.0],
        help="print a table for each of these offsets to the thresholds (default: 0)",
    )


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `speakers train` and `reproduce speakers` have in common."""
    parser.add_argument(
        "--steps",
        metavar="N",
        type=int,
        default=DEFAULT_STEP_COUNT,
        help="training steps for each network (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="the random seed")
    parser.add_argument(
        "--cache", metavar="DIR", type=Path, help="saves trained networks for a rerun"
    )


def check_training_arguments(args: argparse.Namespace) -> None:
    """Raise UsageError if an option of `add_training_arguments` is out of range."""
    if args.steps < 1:
        raise UsageError(f"--steps must be at least 1, not {args.steps}")
    if args.seed < 0:
        raise UsageError(f"--seed must be at least 0, not {args.seed}")


def run(args: argparse.Namespace) -> int:
    return int(args.action(args) or 0)


def _run_list(args: argparse.Namespace) -> int:
    if not args.speakers.is_dir():
        raise ShoutwatchError(f"{args.speakers}: no such directory")
    paths = list_voice_files(args.speakers)
    has_errors = False
    for path in paths:
        try:
            print(read_voice(path).format_summary())
        except ShoutwatchError as error:
            log.error("%s", error)
            has_errors = True
    if not paths:
        log.info("%s: nobody is enrolled", args.speakers)
    return int(has_errors)


def _run_remove(args: argparse.Namespace) -> None:
    registry.remove_speaker(args.speakers, args.name)
    print(f"removed {args.name}")


def _run_train(args: argparse.Namespace) -> None:
    from shoutwatch_tools.augment.impulse_responses import read_impulse_responses
    from shoutwatch_tools.export.background import check_destination, write_background
    from shoutwatch_tools.training.provenance import build_provenance
    from shoutwatch_tools.training.speakers import calibration
    from shoutwatch_tools.training.speakers.trainer import SpeakerTrainer  # slow to import

    check_training_arguments(args)
    clips = read_manifest(args.data, args.map)
    impulse_responses = read_impulse_responses(args.rooms) if args.rooms else []
    check_destination(args.out)
    trainer = SpeakerTrainer(clips, impulse_responses, args.steps, args.seed, args.cache)
    metadata = {
        "thresholds": calibration.calibrate_thresholds(trainer.compute_calibration_scores()),
        "trained_on": build_provenance(trainer.list_used_clips())
        | {"steps": args.steps, "seed": args.seed},
    }
    _print_score_errors(write_background(trainer.train_model().to_bytes(), metadata, args.out))


def _run_export(args: argparse.Namespace) -> None:
    from shoutwatch_tools.export.background import write_background

    BackgroundModel(args.directory)  # verifies the checksums
    metadata = json.loads((args.directory / MANIFEST).read_bytes())
    parameters = (args.directory / PARAMETERS).read_bytes()
    _print_score_errors(write_background(parameters, metadata, args.directory))


def _run_calibrate(args: argparse.Namespace) -> None:
    from shoutwatch_tools.export.background import write_thresholds
    from shoutwatch_tools.training.speakers.calibration import calibrate_thresholds

    BackgroundModel(args.directory)  # verifies the checksums
    results = _score_held_out_speakers(args)
    thresholds = calibrate_thresholds(results)
    write_thresholds(args.directory, thresholds, {result.round.source for result in results})
    print("thresholds for", *CALIBRATED_SPEAKER_COUNTS, "enrolled speakers")
    for kind, values in thresholds.items():
        print(f"{kind}:", *values)


def _run_evaluate(args: argparse.Namespace) -> None:
    from shoutwatch_tools.evaluation.speakers.tables import format_identification_table

    if args.enrolled < 1:
        raise UsageError(f"--enrolled must be at least 1, not {args.enrolled}")
    background = BackgroundModel(args.directory)
    if not background.normalize_by_household:
        raise ShoutwatchError(
            f"{args.directory}: its thresholds have format 1; run `speakers calibrate` first"
        )
    results = _score_held_out_speakers(args, args.enrolled)
    for offset in args.offsets:
        print(f"With {args.enrolled} enrolled and thresholds {offset:+g}, % (95% interval)\n")
        table = format_identification_table(results, [background.thresholds], args.enrolled, offset)
        print(table, end="\n\n")


def _score_held_out_speakers(
    args: argparse.Namespace, enrolled_count: int | None = None
) -> list["ScoredRound"]:
    """Score the speakers of DATA; with `enrolled_count`, only the rounds that `evaluate` prints."""
    from shoutwatch_tools.augment.impulse_responses import read_impulse_responses
    from shoutwatch_tools.evaluation.speakers import held_out
    from shoutwatch_tools.models.speaker import SpeakerModel

    responses = read_impulse_responses(args.rooms) if args.rooms else []
    clips = read_manifest(args.data, args.map)
    rounds = held_out.make_held_out_rounds(clips, args.sources)
    if enrolled_count:
        rounds = held_out.select_identification_rounds(rounds, enrolled_count)
    model = SpeakerModel.load(args.directory / PARAMETERS)
    return held_out.score_held_out_rounds(model, rounds, clips, responses)


def _print_score_errors(errors: dict[str, float]) -> None:
    for runtime, error in errors.items():
        print(f"{runtime}: scores within {error:.4f} of the trained model's")
