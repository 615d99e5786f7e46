"""`shoutwatch model`: show, install or roll back this sensor's model."""

import argparse
import sys

from shoutwatch import model_store
from shoutwatch.commands.options import add_config_arguments, read_settings
from shoutwatch.config import Settings
from shoutwatch.detection.bundle import SHIPPED_MODELS, load_bundle
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.provisioning import transfer
from shoutwatch.terminal import escape_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "install", "back"), default="show")
    parser.add_argument(
        "bundle",  # not "model", which would override the setting of that name
        nargs="?",
        metavar="M",
        help="to install: a shipped name, a bundle directory, or - for a tar file on stdin",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="install M even if it records a regression against its base model",
    )
    add_config_arguments(parser, "state")


def run(args: argparse.Namespace) -> int:
    if (args.action == "install") != (args.bundle is not None):
        raise UsageError("give one of: model show, model install M, model back")
    settings = read_settings(args)
    if args.action == "install":
        model_store.install_model(_read_model_source(args.bundle), settings, force=args.force)
    elif args.action == "back":
        model_store.rollback_model(settings)
    _print_models(settings)
    return 0


def _read_model_source(source: str) -> str | dict[str, bytes]:
    """Return a shipped model's name, or the files by name of the bundle `source` (`-` is stdin)."""
    if source == "-":
        return transfer.unpack_bundle(sys.stdin.buffer)
    return source if source in SHIPPED_MODELS else transfer.read_bundle_files(load_bundle(source))


def _print_models(settings: Settings) -> None:
    selection, bundle = model_store.resolve_selection(settings.state, settings.runtime)
    current_version = bundle.version
    if settings.model:
        current_version = f"{load_bundle(settings.model).version} (set in the config)"
    previous_version = "none"
    if selection.previous:
        try:
            previous_bundle = model_store.load_installed_bundle(selection.previous, settings.state)
            previous_version = previous_bundle.version
        except ShoutwatchError as error:
            previous_version = f"unusable: {error}"
    running_version = model_store.read_running_version(settings.state)
    # `rollout` parses these lines, from this release and from earlier ones.
    print(f"current   {escape_text(current_version)}")
    print(f"previous  {escape_text(previous_version)}")
    print(f"running   {escape_text(running_version or 'nothing: the sensor is stopped')}")
