"""Estimates the cost of a whole day from two short measurements.

The cost is linear in the number of graph calls. So those are counted over the day's recordings,
and the cost is measured at two rates: in a quiet scene, and on excerpts that the gate lets through.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.files import read_blocks
from shoutwatch.detection.bundle import Bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.gate import MAX_SKIPPED_CALLS, RISE_HOLD_CALLS
from shoutwatch.errors import ShoutwatchError

DAY_ROW = "24 hours"
ACTIVE_SCENE = "the day's sounds"
EXCERPT_SAMPLES = round(1.92 * RATE_HZ)
EXCERPT_COUNT = 16
QUIET_CALL_RATE = (1 + RISE_HOLD_CALLS) / (1 + RISE_HOLD_CALLS + MAX_SKIPPED_CALLS)


class DayProfile(NamedTuple):
    """A call rate is the number of graph calls over that of a detector without the gate."""

    call_rate: float  # over the day
    active_audio: np.ndarray  # random excerpts in which the graph ran throughout
    active_call_rate: float

    def interpolate_costs(
        self, quiet_costs: Iterable[float], active_costs: Iterable[float]
    ) -> list[float]:
        """Return each system's mean cost over the day."""
        weight = (self.call_rate - QUIET_CALL_RATE) / (self.active_call_rate - QUIET_CALL_RATE)
        pairs = zip(quiet_costs, active_costs, strict=True)
        return [quiet + weight * (active - quiet) for quiet, active in pairs]


def profile_day(bundle: Bundle, directory: Path) -> DayProfile:
    """Run `bundle` on the WAV files in `directory`, which together are a sample of a day."""
    detector, rng = Detector(bundle, loudness=False), np.random.default_rng(0)
    call_samples = bundle.framing.call_samples
    excerpts: list[tuple[float, np.ndarray]] = []  # a reservoir, by random key
    sample_count = 0
    for path in tqdm(sorted(directory.glob("*.wav")), "day", unit="file", disable=None):
        detector.reset()
        for block in read_blocks(path):
            sample_count += len(block)
            for excerpt in np.split(block, range(EXCERPT_SAMPLES, len(block), EXCERPT_SAMPLES)):
                initial_count = detector.graph_call_count
                detector.feed(excerpt)
                if detector.graph_call_count - initial_count >= EXCERPT_SAMPLES // call_samples:
                    excerpts.append((rng.random(), excerpt.copy()))
            excerpts = sorted(excerpts, key=lambda pair: pair[0])[:EXCERPT_COUNT]
    if len(excerpts) < EXCERPT_COUNT:
        raise ShoutwatchError(
            f"{directory}: its WAV files need at least "
            f"{EXCERPT_COUNT * EXCERPT_SAMPLES / RATE_HZ:.0f} s of sound above the background"
        )
    day_count = detector.graph_call_count
    audio = np.concatenate([excerpt for _, excerpt in excerpts])
    detector.reset()
    detector.feed(audio)
    active_rate = (detector.graph_call_count - day_count) / (len(audio) // call_samples)
    return DayProfile(day_count * call_samples / sample_count, audio, active_rate)
