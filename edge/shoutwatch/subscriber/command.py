"""Runs the command of `alerts --exec`."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time

from shoutwatch.errors import UsageError
from shoutwatch.subscriber.page_queue import SLOW_ATTEMPT_S

COMMAND_TIMEOUT_S = 30.0


class ExecCommand:
    """`command_line` is split by shell rules but runs without a shell. Payloads go to stdin."""

    live_wait_s = SLOW_ATTEMPT_S  # a user's script may not expect to run concurrently

    def __init__(self, command_line: str, timeout_s: float = COMMAND_TIMEOUT_S) -> None:
        try:
            self._argv = shlex.split(command_line)
        except ValueError as error:
            raise UsageError(
                f"--exec: cannot parse the command line ({error}); check its quotes"
            ) from None
        if not self._argv or not shutil.which(self._argv[0]):
            raise UsageError(
                f"--exec: {''.join(self._argv[:1])!r} is not an executable program; "
                "check its path and permissions"
            )
        self.name = self._argv[0]  # the arguments may contain a token, so they are never logged
        self._timeout_s = timeout_s
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith("SHOUTWATCH_") and name.endswith("_PASSWORD"))
        }

    def send_page(self, payload: bytes, cancelled: threading.Event) -> str | None:
        """Run the command with `payload` on stdin. Return None on success, else the failure.

        The process group is killed at the timeout, or when `cancelled` is set.
        """
        try:
            process = subprocess.Popen(
                self._argv,
                stdin=subprocess.PIPE,
                stdout=sys.stderr,
                stderr=subprocess.STDOUT,
                env=self._environment,
                start_new_session=True,  # so that killpg reaches its child processes
            )
        except OSError as error:
            return error.strerror
        deadline = time.monotonic() + self._timeout_s
        pending_input: bytes | None = payload + b"\n"
        with process:
            while not cancelled.is_set() and time.monotonic() < deadline:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(pending_input, 0.1)
                    return str(process.returncode) if process.returncode else None
                pending_input = None
            os.killpg(process.pid, signal.SIGKILL)
        return "stopped" if cancelled.is_set() else "timed out"
