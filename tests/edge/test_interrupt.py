"""Ctrl-C while files are shared among processes."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from rigs.waiting import WAIT_TIMEOUT_S, wait_until

# Each job would outlast the test, so the command can only end by giving them up.
SCRIPT = """
import os, signal, sys, time
from pathlib import Path
from shoutwatch import cli, scanning

def block_scan(file, **_):
    Path(f"{os.getpid()}.busy").touch()
    time.sleep(600)

scanning.scan_file, scanning.MIN_PARALLEL_BYTES = block_scan, 0
os.sched_getaffinity = lambda _: {0, 1}
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
sys.exit(cli.main(["scan", "a.wav", "b.wav", "c.wav"]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the workers must be forked")
@pytest.mark.parametrize(
    ("send_signal", "signal_number", "expected_exit_code"),
    [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGINT, 130), (os.kill, signal.SIGKILL, -9)],
    ids=["Ctrl-C", "SIGINT to the parent", "parent killed"],
)
def test_signal_terminates_all_workers(tmp_path, send_signal, signal_number, expected_exit_code):
    command = [sys.executable, "-c", SCRIPT]
    process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, process_group=0)
    try:
        wait_until(lambda: len(list(tmp_path.glob("*.busy"))) == 2, "two busy workers")
        send_signal(process.pid, signal_number)
        _, stderr = process.communicate(timeout=WAIT_TIMEOUT_S)  # the workers hold stderr too
        assert (process.returncode, stderr) == (expected_exit_code, b"")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
