"""`shoutwatch site`: list or forget what a sensor has learned from marked alerts."""

import argparse
from datetime import datetime
from pathlib import Path

from shoutwatch.commands.options import add_config_arguments, read_settings
from shoutwatch.config import Settings
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.model_store import choose_bundle
from shoutwatch.site.directory import EpisodeDirectory
from shoutwatch.site.episodes import get_episode_key
from shoutwatch.site.store import SiteStore, describe_state, get_site_directory
from shoutwatch.terminal import escape_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "forget"), default="list")
    parser.add_argument(
        "keys",
        nargs="*",
        metavar="MARK",
        help="to forget: a key or an episode that `list` shows (default: everything)",
    )
    parser.add_argument(
        "--site", type=Path, metavar="DIR", help="a directory of `learn` (default: this sensor's)"
    )
    add_config_arguments(parser, "state", "id", "model")


def run(args: argparse.Namespace) -> int:
    if args.keys and args.action == "list":
        raise UsageError("give one of: site list, site forget, site forget MARK...")
    if args.site and not args.site.is_dir():
        raise ShoutwatchError(f"{args.site}: no such directory")
    settings = read_settings(args)
    directory = EpisodeDirectory(args.site or get_site_directory(settings.state, settings.id))
    if not directory.is_readable:
        raise ShoutwatchError(f"{directory.path}: cannot be read; run this as the sensor's user")
    if args.action == "list":
        _print_marks(directory, settings)
    else:
        _forget_episodes(directory, args.keys)
    return 0


def _print_marks(directory: EpisodeDirectory, settings: Settings) -> None:
    bundle = choose_bundle(settings.model, settings.state, settings.runtime)
    marked = {key: x for key, x in directory.episodes.items() if x.verdict != "none"}
    for key, stored in sorted(marked.items(), key=lambda item: item[1].time):
        time_text = f"{datetime.fromtimestamp(stored.time).astimezone():%Y-%m-%d %H:%M}"
        note = "" if stored.network == bundle.network_id else "  (for another model)"
        line = f"{key}  {time_text}  {stored.verdict:5}  {stored.label:6}  {stored.episode}{note}"
        print(escape_text(line))
    unmarked_count = len(directory.episodes) - len(marked)
    print(f"{escape_text(directory.path)}: {len(marked)} marked, {unmarked_count} unmarked.")
    print(describe_state(SiteStore(directory.path, bundle, sensitivity=settings.sensitivity).state))


def _forget_episodes(directory: EpisodeDirectory, names: list[str]) -> None:
    all_keys = {*directory.episodes, *directory.damaged_keys, *directory.newer_keys}
    keys = {name if name in all_keys else get_episode_key(name): name for name in names}
    if unknown_keys := keys.keys() - all_keys:
        name = keys[min(unknown_keys)]
        raise UsageError(f"{directory.path} has no mark {name!r}; see `shoutwatch site list`")
    for key in keys or all_keys:
        directory.delete(key)
    print(f"{escape_text(directory.path)}: episodes deleted: {len(keys or all_keys)}.")
