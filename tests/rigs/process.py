"""A background process whose output is captured in temporary files."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rigs.waiting import WAIT_TIMEOUT_S, wait_until


class BackgroundProcess:
    """A context manager, which kills the program if it still runs."""

    def __init__(self, command, env=None, stdin=subprocess.DEVNULL):
        self._files = [tempfile.TemporaryFile("a+b") for _ in range(2)]  # noqa: SIM115
        self.popen = subprocess.Popen(
            [str(argument) for argument in command],
            stdin=stdin,
            stdout=self._files[0],
            stderr=self._files[1],
            env=os.environ | (env or {}),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        for file in self._files:
            file.close()

    @property
    def stdout(self):
        return self._read_output(0)

    @property
    def log(self):
        return self._read_output(1)

    @property
    def json_lines(self):
        return [json.loads(line) for line in self.stdout.split("\n")[:-1]]

    def wait_for_log(self, text, count=1):
        wait_until(lambda: self.log.count(text) >= count, lambda: f"{text!r} in:\n{self.log}")

    def wait(self):
        return self.popen.wait(WAIT_TIMEOUT_S)

    def stop(self):
        self.popen.terminate()
        return self.wait()

    def kill(self):
        self.popen.kill()
        self.wait()

    def read_proc_field(self, file_name, field):
        """Read an integer from /proc/PID, such as ("status", "VmRSS")."""
        lines = Path(f"/proc/{self.popen.pid}/{file_name}").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))

    def _read_output(self, index):
        descriptor = self._files[index].fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def start_shoutwatch(*arguments, env=None, stdin=subprocess.DEVNULL):
    """Start the `shoutwatch` command, isolated from this machine's config file."""
    command = [sys.executable, "-m", "shoutwatch", *arguments]
    return BackgroundProcess(command, {"SHOUTWATCH_CONFIG": os.devnull} | (env or {}), stdin)
