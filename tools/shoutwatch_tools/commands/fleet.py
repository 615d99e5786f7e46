"""`shoutwatch-tools fleet`: write a fleet's configs and credentials, or retire a sensor."""

import argparse
import logging
import sys
from pathlib import Path

from shoutwatch.config import load_config
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.deployment import fleet
from shoutwatch_tools.deployment.retire import clear_retained_topics
from shoutwatch_tools.deployment.roster import read_roster

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="ACTION", required=True)
    write_parser = subparsers.add_parser(
        "write", help="write each sensor's boot files, and the broker's files"
    )
    write_parser.add_argument(
        "roster", type=Path, metavar="CSV", help="with columns id and location"
    )
    write_parser.add_argument(
        "--config", type=Path, required=True, help="the settings that all sensors share"
    )
    write_parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the fleet's directory"
    )
    write_parser.set_defaults(action=_run_write)
    retire_parser = subparsers.add_parser(
        "retire", help="revoke a sensor's password and clear its topics"
    )
    retire_parser.add_argument("sensor", metavar="ID")
    login_group = retire_parser.add_mutually_exclusive_group(required=True)
    login_group.add_argument(
        "--folder", dest="directory", type=Path, metavar="DIR", help="the fleet's directory"
    )
    login_group.add_argument(
        "--config", type=Path, help="the sensor's own config, if it is not in a fleet"
    )
    retire_parser.set_defaults(action=_run_retire)


def run(args: argparse.Namespace) -> int:
    args.action(args)
    return 0


def _run_write(args: argparse.Namespace) -> None:
    entries = read_roster(args.roster)
    for sensor_id in fleet.write_fleet(entries, args.config, args.out):
        log.warning("%s is not in %s, but can log in until you retire it", sensor_id, args.roster)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for entry in entries:
        print(args.out / "sensors" / entry.id, entry.location or "", sep="\t")


def _run_retire(args: argparse.Namespace) -> None:
    sensor_id = load_config(None, {"id": args.sensor}).id
    if is_revoked := args.directory and fleet.revoke_sensor(sensor_id, args.directory):
        print(f"revoked {sensor_id}: copy {args.directory}/broker/shoutwatch.passwd to the broker")
    settings = load_config(args.config or fleet.get_consumer_config_path(args.directory, "fleet"))
    if not clear_retained_topics(sensor_id, settings) and args.directory and not is_revoked:
        raise ShoutwatchError(f"neither {args.directory} nor the broker knows a sensor {sensor_id}")
    print(f"cleared the retained topics of {sensor_id}")
