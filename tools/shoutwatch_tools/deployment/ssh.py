"""Runs `shoutwatch` on several sensors in parallel over SSH."""

import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE
from typing import TypeVar

from tqdm import tqdm

from shoutwatch.errors import ShoutwatchError

# deploy/sudoers lets administrators run this without a password.
REMOTE_COMMAND = "sudo -n -u shoutwatch /usr/local/bin/shoutwatch"
# The sshd of a jump host starts to drop connections at 10 concurrent logins.
DEFAULT_JOB_COUNT = 8
COMMAND_TIMEOUT_S = 600.0  # for a sensor that keeps the connection up, but never answers
_SSH_FAILED_STATUS = 255
_COMMAND_NOT_FOUND_STATUS = 127
_SSH_OPTIONS = ("-T", "-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=15")
_NEEDS_PROMPT_PATTERN = re.compile(rb"Host key verification failed|Permission denied \(")
_TERMINAL_LOCK = threading.Lock()

T = TypeVar("T")


@dataclass(frozen=True)
class SshClient:
    """Runs `command` on sensors. Users, keys and proxies come from the user's SSH config."""

    command: str = REMOTE_COMMAND
    ssh_config: Path | None = None
    job_count: int = DEFAULT_JOB_COUNT
    _processes: set[subprocess.Popen[bytes]] = field(default_factory=set, init=False, repr=False)

    def run(self, host: str, arguments: list[str], data: bytes = b"") -> bytes:
        """Run the command on `host` with `arguments` and `data` on stdin, and return its stdout.

        Prompts for a host key or a password are shown for one host at a time.
        """
        result = self._run_ssh(host, arguments, data, "-o", "BatchMode=yes")
        has_ssh_failed = result.returncode == _SSH_FAILED_STATUS
        if has_ssh_failed and _NEEDS_PROMPT_PATTERN.search(result.stderr) and sys.stdin.isatty():
            with _TERMINAL_LOCK, tqdm.external_write_mode():
                result = self._run_ssh(host, arguments, data)
        if result.returncode:
            raise ShoutwatchError(_describe_failure(result))
        return result.stdout

    def map_hosts(
        self, hosts: Iterable[str], task: Callable[[str], T]
    ) -> dict[str, T | ShoutwatchError]:
        """Run `task` for all `hosts` in parallel. Return each one's result or error, in order."""

        def run_task(host: str) -> T | ShoutwatchError:
            try:
                return task(host)
            except ShoutwatchError as error:
                return error

        pool = ThreadPoolExecutor(self.job_count)
        futures = {host: pool.submit(run_task, host) for host in dict.fromkeys(hosts)}
        try:
            completed_futures = as_completed(futures.values())
            for future in tqdm(
                completed_futures, total=len(futures), unit="sensor", disable=None, leave=False
            ):
                future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            # Tasks are still pending only after Ctrl-C or an unexpected exception.
            while pending_futures := [future for future in futures.values() if not future.done()]:
                for process in list(self._processes):
                    process.terminate()
                wait(pending_futures, 0.1)
        return {host: future.result() for host, future in futures.items()}

    def _run_ssh(
        self, host: str, arguments: list[str], data: bytes, *options: str
    ) -> subprocess.CompletedProcess[bytes]:
        ssh_command = ["ssh", *options, *_SSH_OPTIONS]
        ssh_command += ["-F", str(self.ssh_config)] if self.ssh_config else []
        ssh_command += ["--", host, f"{self.command} {shlex.join(arguments)}"]
        with subprocess.Popen(ssh_command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
            self._processes.add(process)
            try:
                stdout, stderr = process.communicate(data, COMMAND_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.terminate()
                raise ShoutwatchError(f"no answer within {COMMAND_TIMEOUT_S:g} s") from None
            finally:
                self._processes.remove(process)
        return subprocess.CompletedProcess(ssh_command, process.returncode, stdout, stderr)


def _describe_failure(result: subprocess.CompletedProcess[bytes]) -> str:
    stderr = (
        " ".join(result.stderr.decode(errors="replace").split()) or f"status {result.returncode}"
    )
    if result.returncode == _SSH_FAILED_STATUS:
        return f"SSH failed: {stderr}"
    if result.returncode == _COMMAND_NOT_FOUND_STATUS:
        return f"shoutwatch is not installed: {stderr}"
    if re.search("invalid choice|unrecognized arguments|a password is required", stderr):
        return "its release is too old for this, or its user may not sudo; run install.sh there"
    return stderr.removeprefix("shoutwatch: ")
