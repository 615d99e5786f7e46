"""Runs seeded jobs on all cores, in forked workers that share the caller's audio."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from shoutwatch.scanning import count_cores
from shoutwatch.workers import map_in_processes
from shoutwatch_tools.augment.effects import Rng

Result = TypeVar("Result")

# A worker inherits the job through `fork`. Pickling it would copy gigabytes of audio.
_jobs: list[Callable[[int], Any]] = []


def run_jobs(
    job: Callable[[int, Rng], Result], job_count: int, rng: Rng, description: str
) -> list[Result]:
    """Return `job(index, job_rng)` for each index under `job_count`, showing progress.

    Each job has its own generator, seeded from `rng`, so the number of cores changes no result.
    A job must not use torch.
    """
    seed = int(rng.integers(2**62))
    _jobs.append(lambda index: job(index, np.random.default_rng([seed, index])))
    worker_count = min(count_cores(), job_count) if sys.platform == "linux" else 1
    try:
        indices = range(job_count)
        results = (
            map_in_processes(_run_job, indices, worker_count)
            if worker_count > 1
            else map(_run_job, indices)
        )
        return list(tqdm(results, description, job_count, leave=False, disable=None))
    finally:
        _jobs.pop()


def _run_job(index: int) -> Any:
    return _jobs[-1](index)
