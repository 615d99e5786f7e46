"""Runs one sub-command, importing no other, and turns its errors into messages."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from shoutwatch import __version__
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.terminal import EscapingFormatter, escape_lines

_EXTRA_BY_MODULE = {
    "alsaaudio": "alsa",
    "apprise": "notify",
    "flask": "dashboard",
    "torch": "train",
    "waitress": "dashboard",
}


class _EscapingArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from shoutwatch.addresses import redact_urls

        if "://" in message and message.startswith(("unrecognized", "argument COMMAND")):
            message += "\ngive a camera as --source URL, and a broker as --broker URL"
        super().error(escape_lines(redact_urls(message)))


def dispatch_command(program: str, commands: Mapping[str, str], argv: Sequence[str] | None) -> int:
    """Run `<program>.commands.<name>`, a module with `add_arguments(parser)` and `run(args)`."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _EscapingArgumentParser(prog=program)
    parser.add_argument("--version", action="version", version=f"{program} {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter())
    logging.basicConfig(handlers=[handler])
    package = program.replace("-", "_")
    for name in ("shoutwatch", package):
        logging.getLogger(name).setLevel(logging.INFO)
    try:
        for name, summary in commands.items():
            subparser = subparsers.add_parser(name, help=summary, description=summary)
            if argv and argv[0] == name:
                module = importlib.import_module(f"{package}.commands.{name}")
                module.add_arguments(subparser)
        args = parser.parse_args(argv)
        return int(module.run(args))
    except BrokenPipeError:
        # Otherwise flushing stdout at exit raises the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ShoutwatchError, OSError) as error:
        print(f"{program}: {escape_lines(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except ModuleNotFoundError as error:
        extra = _EXTRA_BY_MODULE.get(error.name or "", "tools")
        print(
            f"{program}: {error.name} is not installed; "
            f"in the checkout, run: pip install '.[{extra}]'",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        return 130
