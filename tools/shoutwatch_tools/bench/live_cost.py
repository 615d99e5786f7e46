"""Measures the cost of live processes that capture 48 kHz through ALSA in real time.

The device is ALSA's `file` plugin on a FIFO, which is written two periods at a time: the sensor
then wakes once for each block, as it does on a sound card.
"""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shoutwatch.audio import synthesis
from shoutwatch.errors import ShoutwatchError
from shoutwatch.sources.alsa import PERIOD_S
from shoutwatch_tools.bench.scenes import encode_pcm16, loop_audio
from shoutwatch_tools.bench.systems import DEVICE, ENVIRONMENT, BenchmarkSystem
from shoutwatch_tools.bench.yamnet import LIVE_RATE_HZ

WRITE_INTERVAL_S = 2 * PERIOD_S
WRITE_BYTES = 2 * round(WRITE_INTERVAL_S * LIVE_RATE_HZ)
# Audio that is already in the FIFO at launch, so that the start-up time excludes capture.
PREFILL_S = 2 * WRITE_INTERVAL_S
WARM_UP_S = 3.0  # the gate skips nothing in the first 2.9 s
START_TIMEOUT_S = 30.0
MOSQUITTO_PATH = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")


class LiveCost(NamedTuple):
    cpu_fraction: float  # CPU seconds per second of audio
    peak_rss_bytes: int
    startup_s: float  # from launching the process to its first audio
    startup_cpu_s: float


class _CaptureProcess:
    """A running system, and the FIFO device that it captures from."""

    def __init__(
        self, system: BenchmarkSystem, stack: contextlib.ExitStack, broker_url: str | None
    ) -> None:
        self._name = system.name
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench")))
        self._fifo = stack.enter_context(_open_fifo_device(directory))
        self._log_path = directory / "log"
        self.write_audio(encode_pcm16(synthesis.synthesize_room_noise(PREFILL_S), LIVE_RATE_HZ))
        environment = ENVIRONMENT | {"ALSA_CONFIG_PATH": str(directory / "alsa.conf")}
        command = system.build_run_command(directory, broker_url)
        launch_time_s = time.monotonic()
        self._process = stack.enter_context(_run_process(command, self._log_path, environment))
        while "listening on" not in self._log_path.read_text():
            self._check_running(deadline_s=launch_time_s + START_TIMEOUT_S)
            time.sleep(0.002)
        self.startup_s = time.monotonic() - launch_time_s
        self.startup_cpu_s = self.read_cpu_s()

    def write_audio(self, data: bytes) -> None:
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while data:
            try:
                data = data[os.write(self._fifo, data) :]
            except BlockingIOError:
                self._check_running(deadline_s)
                time.sleep(PERIOD_S)

    def read_cpu_s(self) -> float:
        """Return the CPU time of all threads of the process, with nanosecond resolution."""
        tasks = Path(f"/proc/{self._process.pid}/task").iterdir()
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    def read_peak_rss_bytes(self) -> int:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        if not (peak_match := re.search(r"VmHWM:\s*(\d+) kB", status)):
            raise self._build_error()
        return 1024 * int(peak_match[1])

    def _check_running(self, deadline_s: float) -> None:
        if self._process.poll() is not None or time.monotonic() > deadline_s:
            raise self._build_error()

    def _build_error(self) -> ShoutwatchError:
        return ShoutwatchError(
            f"{self._name} is not listening: {self._log_path.read_text().strip()}"
        )


def measure_live_costs(
    systems: Sequence[BenchmarkSystem], audio: np.ndarray, duration_s: float
) -> list[LiveCost]:
    """Stream `audio` for `duration_s` to each of `systems`, and return the cost of each.

    The systems run at the same time, so that other load on the machine affects them equally.
    """
    with contextlib.ExitStack() as stack:
        broker_url = stack.enter_context(_run_broker()) if MOSQUITTO_PATH else None
        processes = [_CaptureProcess(system, stack, broker_url) for system in systems]
        _stream_audio(processes, loop_audio(audio, WARM_UP_S))
        initial_cpu_times_s = [process.read_cpu_s() for process in processes]
        _stream_audio(processes, loop_audio(audio, duration_s))
        return [
            LiveCost(
                (process.read_cpu_s() - initial_cpu_s) / duration_s,
                process.read_peak_rss_bytes(),
                process.startup_s,
                process.startup_cpu_s,
            )
            for process, initial_cpu_s in zip(processes, initial_cpu_times_s, strict=True)
        ]


def _stream_audio(processes: list[_CaptureProcess], audio: np.ndarray) -> None:
    """Write `audio` in real time, staggered so that no process warms the caches for another."""
    data = encode_pcm16(audio, LIVE_RATE_HZ)
    deadline_s = time.monotonic()
    for offset in range(0, len(data), WRITE_BYTES):
        for process in processes:
            process.write_audio(data[offset : offset + WRITE_BYTES])
            deadline_s += WRITE_INTERVAL_S / len(processes)
            time.sleep(max(deadline_s - time.monotonic(), 0))


@contextlib.contextmanager
def _open_fifo_device(directory: Path) -> Iterator[int]:
    os.mkfifo(directory / "fifo")
    (directory / "alsa.conf").write_text(
        f'pcm.{DEVICE} {{ type file; slave.pcm {{ type null }}; file "/dev/null"; '
        f'infile "{directory}/fifo"; format "raw" }}\n'
    )
    fifo = os.open(directory / "fifo", os.O_RDWR | os.O_NONBLOCK)
    try:
        yield fifo
    finally:
        os.close(fifo)


@contextlib.contextmanager
def _run_broker() -> Iterator[str]:
    """Run a private Mosquitto and yield its URL, so that a benchmark's alerts reach nobody."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(MOSQUITTO_PATH), "-p", str(port)]
    with _run_process(command, Path(os.devnull), ENVIRONMENT) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.01)
        else:
            raise ShoutwatchError(f"{MOSQUITTO_PATH} did not start on port {port}; try again")
        yield f"mqtt://127.0.0.1:{port}"


@contextlib.contextmanager
def _run_process(
    command: list[str], log_path: Path, environment: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    with (
        log_path.open("wb") as file,
        subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=file) as child,
    ):
        try:
            yield child
        finally:
            child.kill()
