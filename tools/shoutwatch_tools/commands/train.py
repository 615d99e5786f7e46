"""`shoutwatch-tools train`: from labelled recordings to a bundle."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch_tools.adaptation.own_sounds import add_sounds
from shoutwatch_tools.augment.impulse_responses import read_impulse_responses
from shoutwatch_tools.corpus.clip import LABELS, Clip
from shoutwatch_tools.corpus.manifest import DATA_HELP, add_map_argument, read_manifest
from shoutwatch_tools.corpus.sources import TERMS
from shoutwatch_tools.export.bundle import check_destination, write_bundle
from shoutwatch_tools.models.families import load_learned_model
from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.models.paper.front_end import BAND_COUNT, PaperFrontEnd
from shoutwatch_tools.models.paper.spectra import ESTIMATORS
from shoutwatch_tools.training.learned.calibration import calibrate_model
from shoutwatch_tools.training.learned.data import TrainingData
from shoutwatch_tools.training.learned.recipe import TrainingRecipe
from shoutwatch_tools.training.paper import train_paper
from shoutwatch_tools.training.provenance import get_base_sources

FINE_TUNING_STEP_COUNT = 400
WARM_START_STEP_COUNT = 3_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=Path, help=DATA_HELP)
    add_map_argument(parser)
    parser.add_argument(
        "--preset", choices=["default", "paper"], default="default", help="the kind of detector"
    )
    parser.add_argument(
        "--out", metavar="BUNDLE", type=Path, required=True, help="the directory to write"
    )
    parser.add_argument("--terms", nargs="+", choices=TERMS, help="use only sources under these")
    parser.add_argument("--seed", type=int, default=0, help="for every random choice")
    default_group = parser.add_argument_group("--preset default")
    default_group.add_argument(
        "--rooms",
        metavar="DIR",
        type=Path,
        help="impulse responses, to use beside the synthetic ones",
    )
    default_group.add_argument(
        "--steps",
        metavar="N",
        type=int,
        help=f"length of training (default: {TrainingRecipe.step_count}; "
        f"{WARM_START_STEP_COUNT} with --warm-start; "
        f"{FINE_TUNING_STEP_COUNT} with --from)",
    )
    start_group = default_group.add_mutually_exclusive_group()
    start_group.add_argument(
        "--from", dest="base", metavar="BUNDLE", help="refit the GMMs of default, open or a bundle"
    )
    start_group.add_argument(
        "--warm-start",
        metavar="BUNDLE",
        help="train the network on all of DATA, starting from this bundle's weights",
    )
    default_group.add_argument(
        "--calibrate-only",
        action="store_true",
        help="with --from: keep the GMMs too, and fit only loudness weights and thresholds",
    )
    default_group.add_argument(
        "--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)"
    )
    default_group.add_argument(
        "--homes",
        metavar="FILE",
        type=Path,
        help="keep the scored simulated homes in this file, or read them from it",
    )
    paper_group = parser.add_argument_group("--preset paper")
    paper_group.add_argument(
        "--spectrum",
        choices=list(ESTIMATORS),
        default=PaperFrontEnd.spectrum,
        help="FFT, or a (weighted) linear prediction envelope, with or without the excitation "
        "(default: %(default)s)",
    )
    paper_group.add_argument(
        "--mfccs",
        metavar="N",
        type=int,
        default=PaperFrontEnd.mfccs,
        help=f"1 to {BAND_COUNT - 1} (default: %(default)s)",
    )
    paper_group.add_argument(
        "--deltas", action="store_true", help="append deltas and double deltas"
    )


def run(args: argparse.Namespace) -> int:
    front_end = PaperFrontEnd(args.spectrum, args.mfccs, args.deltas)
    if (args.steps is not None and args.steps < 1) or not 0 <= args.seed < 2**31:
        raise UsageError(f"--steps must be at least 1, and --seed from 0 to {2**31 - 1}")
    if args.preset != "paper" and front_end != PaperFrontEnd():
        raise UsageError("--spectrum, --mfccs and --deltas need --preset paper")
    if args.preset == "paper" and (args.base or args.warm_start or args.homes):
        raise UsageError("--from, --warm-start and --homes need --preset default")
    if args.calibrate_only and not args.base:
        raise UsageError("--calibrate-only needs --from")
    check_destination(args.out)
    name = args.out.resolve().name
    if args.preset == "paper":
        write_bundle(train_paper(_read_training_clips(args), front_end, args.seed, name), args.out)
    elif args.base:
        _train_from_base(args, name)
    else:
        _train_network(args, name)
    print(args.out)
    return 0


def _train_network(args: argparse.Namespace, name: str) -> None:
    from shoutwatch_tools.training.learned.preset import choose_device, train_default  # needs torch

    base = load_learned_model(args.warm_start, args.out.resolve()) if args.warm_start else None
    step_count = args.steps or (WARM_START_STEP_COUNT if base else TrainingRecipe.step_count)
    recipe = TrainingRecipe(seed=args.seed, step_count=step_count)
    if base:
        recipe = recipe.adjust_for_warm_start()
    recipe = recipe.adjust_for_device(choose_device(args.device))
    checkpoint_directory = args.out.resolve().with_name(f"{name}.checkpoints")
    clips = _read_training_clips(args)
    data = _load_data(args, clips, recipe, base)
    model = train_default(data, recipe, checkpoint_directory, name, base)
    model = calibrate_model(model, data, recipe, args.homes)
    write_bundle(add_sounds(model, clips, args.seed), args.out)
    shutil.rmtree(checkpoint_directory)


def _train_from_base(args: argparse.Namespace, name: str) -> None:
    base = load_learned_model(args.base, args.out.resolve())
    recipe = TrainingRecipe(seed=args.seed, step_count=args.steps or FINE_TUNING_STEP_COUNT)
    clips = _read_training_clips(args)
    data = _load_data(args, clips, recipe, base if args.calibrate_only else None)
    if args.calibrate_only:
        model = calibrate_model(replace(base, name=name), data, recipe, args.homes)
    else:
        from shoutwatch_tools.training.learned.fine_tuning import fine_tune_model  # needs torch

        model = fine_tune_model(base, data, recipe, name)
    write_bundle(add_sounds(model, clips, args.seed), args.out)


def _load_data(
    args: argparse.Namespace, clips: list[Clip], recipe: TrainingRecipe, base: LearnedModel | None
) -> TrainingData:
    """Load `clips` but those of the user's own sounds, which `add_sounds` learns afterwards.

    The clips that were held out from the network of `base` are held out again.
    """
    impulse_responses = read_impulse_responses(args.rooms) if args.rooms else []
    clips = [clip for clip in clips if clip.label in LABELS]
    base_sources = get_base_sources(base.trained_on) if base else []
    return TrainingData.load(clips, impulse_responses, recipe, base_sources)


def _read_training_clips(args: argparse.Namespace) -> list[Clip]:
    clips = read_manifest(args.data, args.map, allow_new_labels=args.preset != "paper")
    clips = [clip for clip in clips if clip.terms in (args.terms or TERMS)]
    if not clips:
        raise ShoutwatchError(
            f"{args.data}: no source has the terms {' or '.join(args.terms)}; "
            "terms come from a sources.csv beside the manifest"
        )
    return clips
