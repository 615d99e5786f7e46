"""`shoutwatch-tools dashboard`: follow a fleet, keep its history, and serve both as a web page."""

import argparse
import logging
import os
import signal
import socket
import time
from pathlib import Path

from shoutwatch.atomic_io import try_lock_file
from shoutwatch.commands import options
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.reporting.login import read_login
from shoutwatch.subscriber.session import open_session
from shoutwatch_tools.dashboard.access import MIN_PASSWORD_LENGTH, is_loopback
from shoutwatch_tools.dashboard.app import create_app
from shoutwatch_tools.dashboard.database import Database, wrap_database_errors
from shoutwatch_tools.dashboard.recorder import DEFAULT_KEEP_DAYS, Recorder
from shoutwatch_tools.dashboard.server import create_listener, start_server
from shoutwatch_tools.deployment.collection import DEFAULT_COLLECTION_DIRECTORY, ClipCollection
from shoutwatch_tools.deployment.roster import read_roster

PASSWORD_VARIABLE = "SHOUTWATCH_DASHBOARD_PASSWORD"

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_arguments(parser, "broker", "username", "state")
    parser.add_argument(
        "--fleet", type=Path, metavar="CSV", help="the rooms to expect (default: the config's)"
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help=f"address to listen on (default: %(default)s); others need ${PASSWORD_VARIABLE}",
    )
    parser.add_argument("--port", type=int, default=8080, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--clips",
        type=Path,
        default=DEFAULT_COLLECTION_DIRECTORY,
        metavar="DIR",
        help="the directory that `collect` fills (default: %(default)s)",
    )
    parser.add_argument(
        "--keep-days",
        type=int,
        metavar="N",
        help=f"delete older history (default: as last given, at first {DEFAULT_KEEP_DAYS})",
    )


def run(args: argparse.Namespace) -> int:
    password = _validate_arguments(args)
    settings = options.read_settings(args)
    login = read_login(settings)
    roster = dict(settings.sensors)
    if args.fleet:
        roster = {member.id: member.location for member in read_roster(args.fleet)}
    if settings.time_zone:
        os.environ["TZ"] = str(settings.time_zone)
        time.tzset()
    directory = settings.state / "dashboard"
    if not try_lock_file(directory / "lock"):
        raise ShoutwatchError(
            f"another dashboard uses {directory}; stop it, or give another --state"
        )
    listener = create_listener(args.host, args.port)
    with wrap_database_errors(database_path := directory / "history.sqlite"):
        recorder = Recorder(Database(database_path), roster, args.keep_days)
        app = create_app(recorder, ClipCollection(args.clips), password)
    session = open_session(settings.state, f"dashboard {login.broker}", max_keys=1_000)
    start_server(app, listener)
    for signal_number in signal.SIGTERM, signal.SIGINT:
        signal.signal(signal_number, lambda *_: recorder.stop())
    host = socket.gethostname() if args.host in ("0.0.0.0", "::") else args.host
    print(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/", flush=True)
    log.info("keeping %d days of history in %s", recorder.keep_days, directory)
    recorder.run(login, session)
    return 0


def _validate_arguments(args: argparse.Namespace) -> str | None:
    """Check `args` and return the dashboard's password, or None if it has none."""
    password = os.environ.get(PASSWORD_VARIABLE) or None
    if password is None and not is_loopback(args.host):
        raise UsageError(
            f"--host {args.host} lets other machines in, so it needs a login; "
            f"put a password in ${PASSWORD_VARIABLE}"
        )
    if password and len(password) < MIN_PASSWORD_LENGTH:
        raise UsageError(
            f"${PASSWORD_VARIABLE} must have at least {MIN_PASSWORD_LENGTH} characters"
        )
    if not 0 <= args.port <= 65_535:
        raise UsageError(f"--port {args.port} must be from 1 to 65535, or 0 for any free port")
    if args.keep_days is not None and not 1 <= args.keep_days <= 36_500:
        raise UsageError(f"--keep-days {args.keep_days} must be from 1 to 36500")
    return password
