"""The sensor: audio in, shouts and screams out.

    import shoutwatch
    events = shoutwatch.scan("yard.wav")

Importing it is instant: each function imports what it needs when it is first called.
"""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from shoutwatch.errors import IncompleteScan, ShoutwatchError

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    import numpy as np

    from shoutwatch.detection.detector import Detector, Output
    from shoutwatch.detection.events import Event, Score

    Recording = str | PathLike[str] | np.ndarray
    Result = TypeVar("Result")

__version__ = "0.3.0"
__all__ = ["IncompleteScan", "ShoutwatchError", "detector", "read", "scan", "scores"]


def scan(recording: Recording, rate_hz: int = 16_000, **options: Any) -> list[Event]:
    """Return the events in a file, or in `[samples]` or `[samples, channels]` at `rate_hz`.

    `options` are those of `detector`. If part of a file cannot be read, IncompleteScan is raised,
    and its `found` holds the events of the rest.
    """
    from shoutwatch.detection.events import Ended, SoundEnded

    def select_event(output: Output) -> Event | None:
        return output.event if isinstance(output, Ended | SoundEnded) else None

    events = _collect_results(recording, rate_hz, options, select_event)
    return sorted(events, key=lambda event: event.alert_s)


def scores(recording: Recording, rate_hz: int = 16_000, **options: Any) -> list[Score]:
    """Like `scan`, but return every block's score, whether or not it reaches a threshold."""
    from shoutwatch.detection.events import Score

    return _collect_results(
        recording, rate_hz, options, lambda output: output if isinstance(output, Score) else None
    )


def read(path: str | PathLike[str]) -> np.ndarray:
    """Return a file's audio as the detector takes it: float32 `[samples]`, mono at 16 kHz."""
    from shoutwatch.audio.files import read_audio

    return read_audio(Path(path))


def detector(
    model: str | PathLike[str] = "default",
    *,
    sensitivity: int = 3,
    loudness: bool = True,
    runtime: str | None = None,
    labels: Sequence[str] | None = None,
    site: str | PathLike[str] | None = None,
) -> Detector:
    """Return a detector whose `feed` takes float32 mono audio at 16 kHz, in chunks of any size.

    `model` is a shipped name or a bundle's directory. `labels` are the labels to report, by default
    "shout" and "scream". `site` is a directory that `shoutwatch learn` has written.
    """
    from shoutwatch.detection.bundle import SENSITIVITIES
    from shoutwatch.scanning import ScanSettings, create_detector

    if sensitivity not in SENSITIVITIES:
        raise ShoutwatchError(f"the sensitivity is 1 to 5, not {sensitivity!r}")
    if isinstance(labels, str):
        labels = [labels]
    settings = ScanSettings(
        model=model if isinstance(model, str) else Path(model),
        runtime=runtime,
        sensitivity=sensitivity,
        loudness=loudness,
        labels=None if labels is None else tuple(labels),
        site_directory=None if site is None else Path(site),
    )
    return create_detector(settings)


def _collect_results(
    recording: Recording,
    rate_hz: int,
    options: dict[str, Any],
    select_result: Callable[[Output], Result | None],
) -> list[Result]:
    """Scan `recording`, and return each result of `select_result` that is not None."""
    from shoutwatch.scanning import run_detector

    outputs = run_detector(detector(**options), _iter_blocks(recording, rate_hz))
    results = []
    try:
        for output in outputs:
            if (result := select_result(output)) is not None:
                results.append(result)
    except ShoutwatchError as error:
        raise IncompleteScan(str(error), results) from None
    return results


def _iter_blocks(recording: Recording, rate_hz: int) -> Iterator[np.ndarray]:
    if isinstance(recording, str | PathLike):
        from shoutwatch.audio.files import read_blocks

        return read_blocks(Path(recording))
    from shoutwatch.audio.mono import iter_array_blocks

    return iter_array_blocks(recording, rate_hz)
