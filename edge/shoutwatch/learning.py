"""Marks the alerts of a recording, as feedback marks those of a sensor."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from shoutwatch.audio.files import read_blocks
from shoutwatch.detection.detector import Detector, Output
from shoutwatch.detection.events import Ended, Event, Score, Suppressed
from shoutwatch.detection.labels import ALERT_RULES
from shoutwatch.errors import UsageError
from shoutwatch.scanning import run_detector
from shoutwatch.site.store import SiteStore, check_learnable

MAX_TIME_ERROR_S = 1.0  # between a given time and its event
MAX_LISTED_TIMES = 10

_FinishedEvent = Ended | Suppressed


def mark_recording(
    path: Path,
    times_s: Sequence[float],
    verdict: str,
    detector: Detector,
    store: SiteStore,
    on_progress: Callable[[float], None] | None = None,
) -> list[Event]:
    """Give `verdict` to the alert or suppressed event at each of `times_s` in the file `path`.

    Return those events. If one of the times has no event, raise UsageError and mark nothing.
    `on_progress` gets the seconds of audio scanned so far.
    """
    check_learnable(detector.bundle)

    def iter_blocks() -> Iterator[np.ndarray]:
        for block in read_blocks(path):
            yield block
            if on_progress:
                on_progress(detector.time_s)

    detector.site_model = store.model
    outputs = _collect_outputs(run_detector(detector, iter_blocks()), times_s)
    selected = {_find_output(outputs, time_s, path): None for time_s in times_s}
    for output in selected:
        episode = f"{path.resolve()} at {output.event.alert_s:.2f} s"
        store.add_event(episode, output)
        store.set_mark(episode, verdict)
    return [output.event for output in selected]


def _collect_outputs(outputs: Iterable[Output], times_s: Sequence[float]) -> list[_FinishedEvent]:
    """Return the finished events in `outputs`, stopping early once each of `times_s` has one."""
    finished: list[_FinishedEvent] = []
    # Every event near one of the times has ended by then.
    stop_s = max(times_s) + 2 * ALERT_RULES.max_duration_s
    for output in outputs:
        if isinstance(output, _FinishedEvent):
            finished.append(output)
        elif isinstance(output, Score) and output.time_s > stop_s:
            if all(
                any(_compute_distance_s(x.event, time_s) <= MAX_TIME_ERROR_S for x in finished)
                for time_s in times_s
            ):
                break
            stop_s = math.inf  # the error will list the nearest events of the whole file
    return finished


def _compute_distance_s(event: Event, time_s: float) -> float:
    """Return how far `time_s` is before or after `event`, or 0 if it is during the event."""
    return max(event.start_s - time_s, time_s - max(event.end_s, event.alert_s), 0)


def _find_output(outputs: Sequence[_FinishedEvent], time_s: float, path: Path) -> _FinishedEvent:
    """Return the one of `outputs` at `time_s`, or raise a UsageError that names `path`."""
    nearest = sorted(
        outputs, key=lambda x: (_compute_distance_s(x.event, time_s), abs(x.event.alert_s - time_s))
    )
    if nearest and _compute_distance_s(nearest[0].event, time_s) <= MAX_TIME_ERROR_S:
        return nearest[0]
    times = sorted(output.event.alert_s for output in nearest[:MAX_LISTED_TIMES])
    found = (
        f"the nearest are at {', '.join(f'{x:.2f}' for x in times)} s" if times else "it has none"
    )
    raise UsageError(
        f"{path}: no alert at {time_s:g} s; {found}. Nothing was marked. "
        "Use the same --model, --sensitivity and --no-loudness as for `scan`"
    )
