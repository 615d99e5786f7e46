"""`shoutwatch-tools adapt`: teach a detector one site's sounds."""

import argparse
from pathlib import Path

from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY, SENSITIVITIES, load_bundle
from shoutwatch_tools.adaptation.adapt import adapt_model
from shoutwatch_tools.adaptation.own_sounds import list_trainable_sounds
from shoutwatch_tools.corpus.manifest import DATA_HELP, add_map_argument, read_manifest
from shoutwatch_tools.export.bundle import check_destination, write_derived_bundle
from shoutwatch_tools.models.families import load_learned_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=Path, help=DATA_HELP)
    add_map_argument(parser)
    parser.add_argument("--model", default="default", help="default, open or a bundle")
    parser.add_argument(
        "--out", metavar="BUNDLE", type=Path, required=True, help="output directory"
    )
    parser.add_argument(
        "--sensitivity",
        type=int,
        choices=SENSITIVITIES,
        default=DEFAULT_SENSITIVITY,
        help="the one that the sensor uses (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    model = load_learned_model(args.model, args.out)
    check_destination(args.out)
    clips = read_manifest(args.data, args.map, sound_labels=model.sounds, allow_new_labels=True)
    adapted_model, changes = adapt_model(model, clips, args.out.resolve().name, args.sensitivity)
    write_derived_bundle(adapted_model, load_bundle(args.model), args.out)
    print(f"{f'Alerts at sensitivity {args.sensitivity}':32}{'of':>6}{'before':>15}{'after':>15}")
    for change in changes:
        counts = (
            f"{n:7} {n / change.scene_count:7.1%}"
            for n in (change.alerts_before, change.alerts_after)
        )
        print(f"{change.description:32}{change.scene_count:6}{''.join(counts)}")
    if labels := list_trainable_sounds(model, clips):
        print(
            f"New sounds, which `--labels` or the setting `labels` switches on: {','.join(labels)}"
        )
    print(f"Wrote {args.out}. It has learned these recordings: check it on others with `evaluate`.")
    return 0
