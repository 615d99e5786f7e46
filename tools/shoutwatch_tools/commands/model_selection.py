"""The model arguments and the acceptance check that `rollout` and `image` share."""

import argparse
from pathlib import Path

from shoutwatch.detection.bundle import Bundle
from shoutwatch.model_store import load_verified_bundle
from shoutwatch_tools.corpus.manifest import add_map_argument, read_manifest


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="M", help="a shipped name or a bundle directory")
    add("--check", type=Path, metavar="DATA", help="labelled recordings to test M on")
    add_map_argument(parser)
    add("--force", action="store_true", help="use M even if it fails the acceptance check")


def load_validated_bundle(args: argparse.Namespace) -> Bundle:
    """Load --model, and unless --force is given, raise if it fails the acceptance check."""
    from shoutwatch_tools.deployment.acceptance import check_model  # slow, and unused by --show

    bundle = load_verified_bundle(args.model)
    if not args.force:
        clips = (
            read_manifest(args.check, args.map, sound_labels=bundle.sounds) if args.check else ()
        )
        check_model(bundle, clips)
    return bundle
