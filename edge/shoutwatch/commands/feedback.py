"""`shoutwatch feedback`: mark a remote sensor's alert as false or real."""

import argparse
from contextlib import closing

from shoutwatch.commands import options
from shoutwatch.reporting.connection import Connection
from shoutwatch.reporting.login import read_login
from shoutwatch.reporting.messages import VERDICTS
from shoutwatch.subscriber.output import format_response_target
from shoutwatch.subscriber.responses import find_alerts, make_feedback, publish_response


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_arguments(parser, "broker", "username")
    parser.add_argument("sensor", metavar="SENSOR", help="the id of the sensor that alerted")
    parser.add_argument("verdict", choices=VERDICTS, help="none removes an earlier mark")
    parser.add_argument("--episode", metavar="ID", help="default: that of its latest alert")


def run(args: argparse.Namespace) -> int:
    settings = options.read_settings(args)
    with closing(Connection(read_login(settings))) as connection:
        (alert,) = find_alerts(connection, [args.sensor], args.episode)
        feedback = make_feedback(alert["episode"], args.verdict)
        publish_response(connection, args.sensor, "set/feedback", feedback)
    print(f"sent the verdict {args.verdict}: {format_response_target(alert, settings.time_zone)}")
    return 0
