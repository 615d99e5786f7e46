"""Validates labelled clips against their recordings and each other, before any long work."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from shoutwatch.audio.files import estimate_duration_s
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus.clip import ALERT_LABELS, BACKGROUND_LABELS, Clip
from shoutwatch_tools.corpus.intervals import Interval, reserve_interval
from shoutwatch_tools.corpus.labels import SKIP

MIN_SPAN_S = 0.05  # two analysis frames
_END_TOLERANCE_S = 1.0  # a span may end this far past its file, as when a time was rounded up


@dataclass(frozen=True)
class _Entry:
    location: str  # "row 7" or "yard.txt, line 2"; empty for a recording in a label's directory
    clip: Clip
    order: int  # the position in the input


class ClipCollector:
    """Collects the clips and the problems that a reader finds, in the order of its input."""

    def __init__(self) -> None:
        self._entries_by_path: dict[Path, list[_Entry]] = defaultdict(list)
        self._problems: list[tuple[int, str]] = []  # (order, message)
        self._counter = itertools.count()

    def add(self, location: str, clip: Clip) -> None:
        """Add `clip`. Messages about it start with `location`."""
        self._entries_by_path[clip.path].append(_Entry(location, clip, next(self._counter)))

    def reject(self, location: str, cause: object) -> None:
        """Record that the input at `location` is invalid because of `cause`."""
        self._problems.append((next(self._counter), _format_problem(location, cause)))

    def validate(self) -> tuple[list[Clip], list[str]]:
        """Return the valid clips and a message for each problem. No audio is decoded."""
        accepted: list[_Entry] = []
        problems = list(self._problems)
        files = tqdm(self._entries_by_path.values(), "checking", unit="file", delay=1, disable=None)
        for entries in files:
            if all(entry.clip.label == SKIP for entry in entries):
                continue
            valid, invalid = _validate_file_entries(entries)
            accepted += [entry for entry in valid if entry.clip.label != SKIP]
            for entry, cause in invalid:
                problems.append((entry.order, _format_problem(entry.location, cause)))
        accepted.sort(key=lambda entry: entry.order)
        return [entry.clip for entry in accepted], [message for _, message in sorted(problems)]


def _format_problem(location: str, cause: object) -> str:
    return f"{location}: {cause}" if location else str(cause)


def _validate_file_entries(entries: list[_Entry]) -> tuple[list[_Entry], list[tuple[_Entry, str]]]:
    """Return the valid `entries` of one recording, and each invalid one with its cause."""
    path = entries[0].clip.path
    has_spans = any(entry.clip.is_span for entry in entries)
    try:
        duration_s = estimate_duration_s(path, math.inf if has_spans else 10 * MIN_SPAN_S)
    except ShoutwatchError as error:
        return [], [(entries[0], str(error))]
    if duration_s < MIN_SPAN_S:
        cause = f"{path}: has {duration_s:g} s of audio, but at least {MIN_SPAN_S} s is needed"
        return [], [(entries[0], cause)]
    entries_by_span: dict[tuple[float | None, float | None], _Entry] = {}
    invalid = []
    for entry in entries:
        clip = entry.clip
        cause = _describe_span_problem(clip, duration_s) if clip.is_span else ""
        # A valid skipped span is kept for now, so that its time is removed from other labels.
        if clip.label == SKIP and (cause or not clip.is_span):
            continue
        first_entry = entries_by_span.setdefault((clip.start_s, clip.end_s), entry)
        if first_entry.clip.label != clip.label:
            cause = f"{clip.label} here, but {first_entry.clip.label} in {first_entry.location}"
        elif first_entry is not entry and not clip.is_span:
            cause = (
                f"{clip.path.name} is also in {first_entry.location}, with no span; "
                "give each sound's start_s and end_s, or list the file once"
            )
        elif has_spans and not clip.is_span and clip.label not in BACKGROUND_LABELS:
            cause = f"this {clip.label} needs start_s and end_s, since its file has other spans"
        if cause:
            invalid.append((entry, cause))
    if invalid:
        return [], invalid
    accepted = list(entries_by_span.values())
    return _resolve_overlaps(accepted, duration_s) if has_spans else accepted, []


def _describe_span_problem(clip: Clip, duration_s: float) -> str:
    start_s, end_s = clip.get_extent_s(duration_s)
    max_time_s = max(start_s, clip.end_s or 0)
    if start_s > duration_s - MIN_SPAN_S or max_time_s > duration_s + _END_TOLERANCE_S:
        return f"{max_time_s:g} s is past the end of {clip.path.name}, which lasts {duration_s:g} s"
    if end_s < start_s:
        return f"ends at {end_s:g} s, before its start at {start_s:g} s"
    if end_s - start_s < MIN_SPAN_S - 1e-9:
        return f"marks only a point at {start_s:g} s; mark the sound from its start to its end"
    return ""


def _resolve_overlaps(entries: list[_Entry], duration_s: float) -> list[_Entry]:
    """Trim overlapping spans. Alert labels have priority, and then the shorter span has.

    A row without times therefore labels the remainder of its file, and no part of a scream is also
    `other`.
    """

    def get_priority(entry: _Entry) -> tuple[bool, float]:
        start_s, end_s = entry.clip.get_extent_s(duration_s)
        return entry.clip.label not in ALERT_LABELS, end_s - start_s

    reserved: list[Interval] = []
    resolved = []
    for entry in sorted(entries, key=get_priority):
        extent = entry.clip.get_extent_s(duration_s)
        free_intervals = reserve_interval(reserved, *extent)
        for start_s, end_s in [extent] if entry.clip.label in ALERT_LABELS else free_intervals:
            if end_s - start_s >= MIN_SPAN_S - 1e-9:
                clip = replace(entry.clip, start_s=start_s, end_s=end_s)
                resolved.append(replace(entry, clip=clip))
    return resolved
