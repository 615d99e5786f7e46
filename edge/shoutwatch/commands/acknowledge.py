"""`shoutwatch acknowledge`: tell every consumer that someone is answering an alert."""

import argparse
from contextlib import closing

from shoutwatch.commands import options
from shoutwatch.reporting.connection import Connection
from shoutwatch.reporting.login import read_login
from shoutwatch.subscriber.output import format_response_target
from shoutwatch.subscriber.responses import find_alerts, make_acknowledgement, publish_response


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_arguments(parser, "broker", "username")
    parser.add_argument(
        "sensors",
        nargs="*",
        metavar="SENSOR",
        help="acknowledge its latest alert (default: every sensor that alerted in the last hour)",
    )
    parser.add_argument("--episode", metavar="ID", help="this episode of SENSOR instead")


def run(args: argparse.Namespace) -> int:
    settings = options.read_settings(args)
    with closing(Connection(read_login(settings))) as connection:
        for alert in find_alerts(connection, args.sensors, args.episode):
            acknowledgement = make_acknowledgement(alert["episode"], alert.get("id"), "command")
            publish_response(connection, alert["sensor"], "acknowledge", acknowledgement)
            print(f"acknowledged: {format_response_target(alert, settings.time_zone)}")
    return 0
