"""`shoutwatch-tools rollout`: install a bundle on sensors over SSH, or roll it back."""

import argparse
import re
from dataclasses import astuple

from shoutwatch.detection.bundle import load_bundle
from shoutwatch.errors import UsageError
from shoutwatch_tools.commands.hosts import add_host_arguments, print_host_results, read_hosts
from shoutwatch_tools.commands.model_selection import add_model_arguments, load_validated_bundle
from shoutwatch_tools.deployment import rollout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    action_group = parser.add_mutually_exclusive_group()
    action_group.add_argument(
        "--back",
        action="store_true",
        help="revert the last roll-out, or with --model, that bundle or NAME@HASH",
    )
    action_group.add_argument("--show", action="store_true", help="only list the sensors' models")
    add_host_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not args.back and args.show == (args.model is not None):
        raise UsageError("give one of --model, --back and --show")
    rooms_by_host, ssh_client = read_hosts(args)
    hosts = list(rooms_by_host)
    if not hosts:
        raise UsageError("name at least one HOST, or give --fleet")
    if args.show:
        results = rollout.query_models(hosts, ssh_client)
    elif args.back:
        results = rollout.revert_model(hosts, ssh_client, _resolve_version(args.model))
    else:
        results = rollout.deploy_model(load_validated_bundle(args), hosts, ssh_client)
    return print_host_results(results, ["current", "previous", "running", ""], astuple)


def _resolve_version(model: str | None) -> str | None:
    """Return the version of the bundle `model`. A version such as `name@1a2b3c4d` is kept."""
    if model is None or re.fullmatch(".+@[0-9a-f]{8}", model):
        return model
    return load_bundle(model).version
