"""`shoutwatch alerts`: follow a fleet, and page people."""

import argparse
import contextlib
import io
import signal
import sys
from collections.abc import Callable
from datetime import tzinfo
from pathlib import Path
from typing import TYPE_CHECKING

from shoutwatch.commands import options
from shoutwatch.config import Settings
from shoutwatch.detection.labels import LABEL_PATTERN
from shoutwatch.errors import UsageError
from shoutwatch.reporting.login import Login, read_login
from shoutwatch.reporting.payloads import EVENT_TYPES, Payload, encode_payload
from shoutwatch.subscriber.command import ExecCommand
from shoutwatch.subscriber.fleet import Fleet
from shoutwatch.subscriber.notification_text import Notification
from shoutwatch.subscriber.output import (
    TABLE_HEADER,
    format_table_row,
    is_state_change,
    make_acknowledgement_notice,
)
from shoutwatch.subscriber.pager import (
    ALL_REASONS,
    ESCALATION_DELAY_S,
    REASONS,
    Pager,
    PagingPolicy,
)
from shoutwatch.subscriber.problems import GRACE_S
from shoutwatch.subscriber.responses import validate_sensor_ids
from shoutwatch.subscriber.session import Session, Subscriber, open_session
from shoutwatch.subscriber.streams import decouple_stream
from shoutwatch.terminal import hide_process_arguments

if TYPE_CHECKING:
    from shoutwatch.subscriber.notifier import Notifier


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(flag: str, metavar: str, help_text: str, value_type: type = str) -> None:
        parser.add_argument(
            flag,
            nargs="+",
            action="extend",
            default=[],
            type=value_type,
            metavar=metavar,
            help=help_text,
        )

    options.add_config_arguments(parser, "broker", "username", "state")
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")
    parser.add_argument(
        "--ended", action="store_true", help="also print each event's end and speaker"
    )
    add_list("--expect", "ID", "report these sensors if never seen, as well as the config's")
    add_list("--sounds", "LABEL", "also print and page these sounds, such as baby_cry, or all")
    add_list("--notify", "URL", "send notifications to this Apprise URL")
    add_list("--notify-file", "FILE", "the same for each URL in this file, one per line", Path)
    add_list("--escalate", "URL", "notify this URL when nobody acknowledges an alert")
    add_list("--escalate-file", "FILE", "the same for each URL in this file", Path)
    parser.add_argument(
        "--escalate-after",
        type=options.parse_seconds,
        metavar="SECONDS",
        help=f"the time allowed for an acknowledgement (default: {ESCALATION_DELAY_S:.0f})",
    )
    parser.add_argument(
        "--send-test", action="store_true", help="send a test notification to every URL, and exit"
    )
    parser.add_argument(
        "--exec",
        metavar="COMMAND",
        help="run this for each alert, with the JSON on stdin, until it succeeds; no shell",
    )
    add_list(
        "--on",
        "REASON",
        f"what to page about: {', '.join(REASONS)}, or all, which selects episode and every "
        "problem (default: alert for --exec, all for --notify)",
    )
    parser.add_argument(
        "--grace",
        type=options.parse_seconds,
        default=GRACE_S,
        metavar="SECONDS",
        help="how long a problem must last before it is paged (default: %(default).0f)",
    )
    parser.add_argument(
        "--session",
        metavar="NAME",
        help="which backlog to resume; give each of several pagers its own",
    )


def run(args: argparse.Namespace) -> int:
    if urls := args.notify + args.escalate:
        hide_process_arguments(urls)
    settings = options.read_settings(args)
    notifiers = _create_notifiers("--notify", args.notify, args.notify_file, settings.time_zone)
    escalation_notifiers = _create_notifiers(
        "--escalate", args.escalate, args.escalate_file, settings.time_zone
    )
    if args.send_test:
        return _send_test_notifications(notifiers + escalation_notifiers)
    policy = _build_policy(args, notifiers, escalation_notifiers)
    sounds = _parse_sounds(args.sounds)
    expected_ids = _split_arguments(args.expect)
    validate_sensor_ids("--expect", expected_ids)
    login = read_login(settings)
    kinds = ["alert", "acknowledge"]
    kinds += ["ended"] * bool(args.ended or notifiers or escalation_notifiers)
    kinds += ["sound"] * bool(sounds)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    with contextlib.ExitStack() as stack:
        if policy:
            stack.enter_context(decouple_stream("stderr"))
            stack.enter_context(decouple_stream("stdout"))
        session = _open_session(args, settings, login, has_pager=bool(policy))
        queue_path = session.path.with_suffix(".queue") if session.path else None
        pager = stack.enter_context(Pager(policy, queue_path)) if policy else None
        print_message = _start_output(args, settings.time_zone)

        def handle_message(kind: str, payload: Payload) -> None:
            if kind == "sound" and not sounds & {payload["event_type"], "all"}:
                return
            if pager:
                pager.submit(kind, payload)
            print_message(kind, payload)

        fleet = Fleet(dict.fromkeys(expected_ids) | dict(settings.sensors))
        subscriber = Subscriber(fleet, tuple(kinds), handle_message)
        for signal_number in signal.SIGTERM, signal.SIGINT:
            signal.signal(signal_number, lambda *_: subscriber.stop())
        subscriber.run(login, session)
    return 0


def _create_notifiers(
    flag: str, urls: list[str], paths: list[Path], time_zone: tzinfo | None
) -> list["Notifier"]:
    """Return a notifier for each of `urls` and each URL in `paths`. Errors name `flag`."""
    if not (urls or paths):
        return []
    from shoutwatch.subscriber.notifier import Notifier, read_url_file  # Apprise is an extra

    urls_by_origin = {f"{flag} URL {number}": url for number, url in enumerate(urls, 1)}
    for path in paths:
        urls_by_origin |= read_url_file(f"{flag}-file", path)
    return [Notifier(url, origin, time_zone) for origin, url in urls_by_origin.items()]


def _send_test_notifications(notifiers: list["Notifier"]) -> int:
    if not notifiers:
        raise UsageError("--send-test needs a URL; give --notify or --notify-file")
    notification = Notification("Test from shoutwatch", "Alerts will arrive like this.", True)
    exit_status = 0
    for notifier in notifiers:
        failure = notifier.send_notification(notification)
        print(f"{notifier.name}: {f'failed ({failure})' if failure else 'sent'}", flush=True)
        exit_status |= bool(failure)
    return exit_status


def _build_policy(
    args: argparse.Namespace, notifiers: list["Notifier"], escalation_notifiers: list["Notifier"]
) -> PagingPolicy | None:
    """Return None if nobody is to be paged."""
    reasons = set(_split_arguments(args.on))
    if invalid := sorted(reasons - {*REASONS, "all"}):
        raise UsageError(
            f"--on: {invalid[0]!r} is not one of {', '.join(REASONS)} and all; "
            "to page a sound, use --sounds"
        )
    if "all" in reasons:
        reasons |= ALL_REASONS
    if args.escalate_after and not escalation_notifiers:
        raise UsageError("--escalate-after needs a URL; give --escalate or --escalate-file")
    if escalation_notifiers and reasons and not reasons & {"alert", "episode"}:
        raise UsageError("--escalate applies only to alerts; add episode to --on")
    if args.exec is None and not (notifiers or escalation_notifiers):
        if reasons:
            raise UsageError("--on selects what to page about; it needs --notify or --exec")
        return None
    return PagingPolicy(
        command=None if args.exec is None else ExecCommand(args.exec),
        notifiers=notifiers,
        escalation_notifiers=escalation_notifiers,
        command_reasons=reasons or {"alert"},
        notify_reasons=reasons or ALL_REASONS,
        grace_s=args.grace,
        escalation_delay_s=args.escalate_after or ESCALATION_DELAY_S,
    )


def _parse_sounds(arguments: list[str]) -> set[str]:
    labels = set(_split_arguments(arguments))
    for label in sorted(labels):
        if label in EVENT_TYPES or not LABEL_PATTERN.fullmatch(label):
            raise UsageError(f"--sounds: {label!r} is not the label of a sound, such as baby_cry")
    return labels


def _split_arguments(arguments: list[str]) -> list[str]:
    """Return the words of `arguments`, which commas or spaces separate."""
    return " ".join(arguments).replace(",", " ").split()


def _open_session(
    args: argparse.Namespace, settings: Settings, login: Login, has_pager: bool
) -> Session:
    """Open the broker session that `--session` names, or else the one for these destinations."""
    if args.session:
        return open_session(settings.state, args.session)
    account = f"{login.broker} {login.username}"
    session_key = f"{account} {args.exec}"
    url_count = len(args.notify + args.escalate)
    url_paths = [str(path) for path in args.notify_file + args.escalate_file]
    if url_count or url_paths:  # not the URLs, since a weak one could be recovered from its hash
        session_key += f" {url_count} {url_paths}"
    return open_session(settings.state, session_key, group=account if has_pager else None)


def _start_output(
    args: argparse.Namespace, time_zone: tzinfo | None
) -> Callable[[str, Payload], None]:
    """Print the table's header, and return a function that prints one message."""
    if not args.json:
        print(TABLE_HEADER, flush=True)

    def print_message(kind: str, payload: Payload) -> None:
        if kind == "acknowledge":
            kind = "notice"
            payload = make_acknowledgement_notice(payload)
        if kind == "notice" and not is_state_change(payload):
            return
        if kind == "ended" and not args.ended:
            return
        if args.json:
            print(encode_payload(payload).decode(), flush=True)
        else:
            print(format_table_row(kind, payload, time_zone), flush=True)

    return print_message
