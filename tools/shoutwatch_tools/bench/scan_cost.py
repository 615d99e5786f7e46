"""Measures the CPU cost of scanning a file."""

import resource
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile

from shoutwatch.audio import RATE_HZ
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.bench.scenes import loop_audio
from shoutwatch_tools.bench.systems import ENVIRONMENT, BenchmarkSystem

SHORT_FILE_S = 1
REPEAT_COUNT = 3  # the minimum is used, since other load on the machine only adds time


def measure_scan_costs(
    systems: Sequence[BenchmarkSystem], audio: np.ndarray, duration_s: float
) -> list[float]:
    """Return the CPU seconds per second of `audio`, looped to `duration_s`, for each system.

    The time for a short file is subtracted, which removes the start-up cost.
    """
    with tempfile.TemporaryDirectory() as directory:
        short_path = Path(directory, "short.wav")
        long_path = Path(directory, "long.wav")
        soundfile.write(short_path, loop_audio(audio, SHORT_FILE_S), RATE_HZ, "PCM_16")
        soundfile.write(long_path, loop_audio(audio, SHORT_FILE_S + duration_s), RATE_HZ, "PCM_16")
        cpu_times_s = [
            [
                (_measure_scan_cpu_s(system, long_path), _measure_scan_cpu_s(system, short_path))
                for system in systems
            ]
            for _ in range(REPEAT_COUNT)
        ]
    return [
        (long_cpu_s - short_cpu_s) / duration_s
        for long_cpu_s, short_cpu_s in np.min(cpu_times_s, axis=0).tolist()
    ]


def _measure_scan_cpu_s(system: BenchmarkSystem, file: Path) -> float:
    usage_before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = subprocess.run(
        system.build_scan_command(file), env=ENVIRONMENT, capture_output=True, text=True
    )
    if result.returncode:
        raise ShoutwatchError(f"{system.name} could not scan: {result.stderr.strip()}")
    usage_after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (
        usage_after.ru_utime + usage_after.ru_stime - usage_before.ru_utime - usage_before.ru_stime
    )
