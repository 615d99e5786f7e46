"""Finds the events in audio files."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO, TypeVar

import numpy as np

from shoutwatch.audio.history import AudioHistory
from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY, Bundle, load_bundle
from shoutwatch.detection.detector import Detector, Output
from shoutwatch.detection.events import Ended, Event, Score, SoundEnded, Suppressed
from shoutwatch.detection.site_model import SiteModel
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.outputs import check_output
from shoutwatch.site.store import SiteStore
from shoutwatch.speakers import EVENT_CONTEXT_S

if TYPE_CHECKING:
    from shoutwatch.speakers.matcher import Match, SpeakerMatcher

log = logging.getLogger(__name__)

MIN_PARALLEL_BYTES = 4 << 20  # less than this is scanned before a second process would be ready
_SCORES_FILE_PATTERN = rb"\Atime_s(,[a-z][a-z0-9_]+)+\n(\d+\.\d{3}(,-?\d+\.\d{3})+\n|\Z)"

Item = TypeVar("Item")
Result = TypeVar("Result")
ProgressCallback = Callable[[str, float], None]  # the file, and the seconds of it scanned so far


@dataclass(frozen=True)
class ScanSettings:
    model: str | Path = "default"
    runtime: str | None = None
    sensitivity: int = DEFAULT_SENSITIVITY
    scores_directory: Path | None = None  # gets one CSV file for each input file
    speakers_directory: Path | None = None
    loudness: bool = True
    labels: tuple[str, ...] | None = None  # by default the alert labels
    site_directory: Path | None = None
    gate: bool = True


@dataclass(frozen=True)
class ScannedEvent:
    event: Event
    match: "Match | None" = None  # for an alert, if voices are enrolled
    is_suppressed: bool = False


@dataclass(frozen=True)
class ScanResult:
    file: str
    events: list[ScannedEvent]  # in the order of `alert_s`
    error: str | None  # which part of the file could not be read, and why


def create_detector(settings: ScanSettings) -> Detector:
    """Load the bundle and the site model that `settings` name, and return their detector."""
    bundle = load_bundle(settings.model)
    site_directory = settings.site_directory
    return Detector(
        bundle,
        settings.runtime,
        settings.sensitivity,
        settings.loudness,
        settings.labels,
        _load_site_model(site_directory, bundle) if site_directory else None,
        settings.gate,
    )


def run_detector(detector: Detector, blocks: Iterable[np.ndarray]) -> Iterator[Output]:
    """Reset `detector`, and yield its outputs for one whole recording, given as `blocks` of audio.

    If reading fails part-way, the outputs for the audio so far come before the error.
    """
    detector.reset()
    try:
        for block in blocks:
            yield from detector.feed(block)
    except ShoutwatchError:
        yield from detector.finish()
        raise
    yield from detector.finish()


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return (len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()) or 1


def map_files(
    function: Callable[[Item], Result], items: Sequence[Item], paths: Iterable[Path]
) -> Iterator[Result]:
    """Like `map`, but on every core if `paths`, the files of `items`, are large enough."""
    worker_count = min(len(items), count_cores())
    total_bytes = sum(path.stat().st_size for path in paths if path.is_file())
    if worker_count < 2 or total_bytes < MIN_PARALLEL_BYTES:
        yield from map(function, items)
        return
    from shoutwatch.workers import map_in_processes  # multiprocessing is slow to import

    yield from map_in_processes(function, items, worker_count)


def scan_files(
    files: Sequence[str], settings: ScanSettings, on_progress: ProgressCallback | None = None
) -> Iterator[ScanResult]:
    """Yield a result for each of `files`, in order. `on_progress` may run in another process."""
    _load_detector_and_matcher.cache_clear()  # the model or the marks may have changed on disk
    _load_detector_and_matcher(settings)  # a bad model gives one error, not one for each file
    if settings.scores_directory:
        _check_scores_paths(files, settings.scores_directory)
        settings.scores_directory.mkdir(parents=True, exist_ok=True)
    scan = partial(scan_file, settings=settings, on_progress=on_progress)
    # A worker process cannot read this process's pipes.
    has_pipe = any(file == "-" or Path(file).is_fifo() for file in files)
    yield from map(scan, files) if has_pipe else map_files(scan, files, map(Path, files))


def scan_file(
    file: str, settings: ScanSettings, on_progress: ProgressCallback | None = None
) -> ScanResult:
    """Return the events in `file`, which is a path or "-" for stdin, and write its scores."""
    from shoutwatch.audio.files import read_blocks  # `run_detector` alone needs no decoder

    detector, matcher = _load_detector_and_matcher(settings)
    history = AudioHistory()
    recording_matcher = None
    if matcher:
        from shoutwatch.speakers.episode import RecordingMatcher

        recording_matcher = RecordingMatcher(matcher)

    def iter_blocks() -> Iterator[np.ndarray]:
        for block in read_blocks(Path(file)):
            if matcher:
                history.append(block)
            yield block
            if on_progress:
                on_progress(file, detector.time_s)

    def match_speaker(event: Event) -> "Match | None":
        audio = history.get_segment(event.start_s - EVENT_CONTEXT_S, event.end_s + EVENT_CONTEXT_S)
        return recording_matcher.match_event(audio, event) if recording_matcher else None

    outputs = run_detector(detector, iter_blocks())
    if settings.scores_directory:
        path = _get_scores_path(file, settings.scores_directory)
        outputs = _write_scores(outputs, detector.labels, path)
    events = []
    try:
        for output in outputs:
            match output:
                case Ended(event):
                    events.append(ScannedEvent(event, match_speaker(event)))
                case SoundEnded(event):
                    events.append(ScannedEvent(event))
                case Suppressed(event):
                    events.append(ScannedEvent(event, is_suppressed=True))
        error_message = None if detector.time_s else f"{file}: there is no audio in it"
    except ShoutwatchError as error:
        error_message = str(error)
    events.sort(key=lambda scanned: scanned.event.alert_s)
    return ScanResult(file, events, error_message)


def _write_scores(outputs: Iterable[Output], labels: Sequence[str], path: Path) -> Iterator[Output]:
    """Pass `outputs` on, and write their scores to `path`, which the first score creates."""
    with ExitStack() as stack:
        file: TextIO | None = None
        for output in outputs:
            if isinstance(output, Score):
                if file is None:
                    file = stack.enter_context(path.open("w"))
                    file.write(f"time_s,{','.join(labels)}\n")
                values = ",".join([f"{output[label]:.3f}" for label in labels])
                file.write(f"{output.time_s:.3f},{values}\n")
            yield output


@cache
def _load_detector_and_matcher(settings: ScanSettings) -> tuple[Detector, "SpeakerMatcher | None"]:
    """Load both once in each process."""
    detector = create_detector(settings)
    if not settings.speakers_directory:
        return detector, None
    if not settings.speakers_directory.is_dir():
        raise ShoutwatchError(
            f"{settings.speakers_directory}: no such directory; enroll a voice there first"
        )
    from shoutwatch.speakers.matcher import SpeakerMatcher

    return detector, SpeakerMatcher(settings.speakers_directory, settings.runtime or "tflite")


def _load_site_model(directory: Path, bundle: Bundle) -> SiteModel | None:
    if not directory.is_dir():
        raise ShoutwatchError(f"{directory}: no such directory; `shoutwatch learn` creates it")
    store = SiteStore(directory, bundle)
    if store.state == "inactive":
        log.warning(
            "%s: its marks are not for the model %s, and are ignored", directory, bundle.name
        )
    elif store.state == "none":
        log.warning("%s: it holds no marks", directory)
    return store.model


def _get_scores_path(file: str, directory: Path) -> Path:
    return directory / f"{'stdin' if file == '-' else Path(file).stem}.csv"


def _check_scores_paths(files: Sequence[str], directory: Path) -> None:
    file_by_path: dict[Path, str] = {}
    for file in files:
        if (path := _get_scores_path(file, directory)) in file_by_path:
            raise UsageError(
                f"{file_by_path[path]} and {file} would both write {path.name}; "
                "scan them separately, into different --scores directories"
            )
        file_by_path[path] = file
        check_output(path, _SCORES_FILE_PATTERN)
