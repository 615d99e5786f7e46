"""Measures many recordings, and aggregates the measures by speaker and label."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from multiprocessing import parent_process
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.files import read_blocks
from shoutwatch.errors import ShoutwatchError
from shoutwatch.scanning import map_files
from shoutwatch.terminal import escape_text
from shoutwatch_tools.corpus.acoustic_measures import (
    F0_CEILING_HZ,
    FRAME_SAMPLES,
    HOP_S,
    MIN_AUDIO_DURATION_S,
    AcousticMeasures,
    compute_measures,
    compute_spectral_slope,
    estimate_silence_level_db,
    iter_frame_levels_db,
    merge_measures,
)
from shoutwatch_tools.corpus.clip import Clip, group_indices_by_file, iter_clip_audio

CHUNK_S = 30.0  # a longer clip is measured in chunks of up to this duration
MAX_FORMANT_F0_HZ = 400  # from this F0 on, linear prediction finds harmonics, not formants
STATISTIC_COLUMNS = (
    *("f0_median_hz", "f0_mean_hz", "f0_rsd_percent", "energy_mean_db", "energy_sd_db"),
    *("f1_hz", "f2_hz", "f3_hz", "slope_db_per_octave"),
)
_METADATA_COLUMNS = ("file", "start_s", "speaker", "label", "seconds", "silence_dbfs")
RECORDING_COLUMNS = (*_METADATA_COLUMNS, *STATISTIC_COLUMNS, "note")
GROUP_COLUMNS = ("speaker", "label", "recordings", "without_silence", "seconds", *STATISTIC_COLUMNS)

Key = TypeVar("Key", bound=Hashable)
StatisticsRow = dict[str, object]


@dataclass(frozen=True)
class MeasuredRecording:
    """The measures of one clip, and the silence level of its whole file."""

    clip: Clip
    duration_s: float
    silence_dbfs: float | None
    measures: AcousticMeasures


def measure_clips(
    clips: Sequence[Clip], ceiling_hz: float = F0_CEILING_HZ
) -> tuple[list[MeasuredRecording], list[str]]:
    """Measure `clips` with pitch up to `ceiling_hz`; also return a message for each read error.

    Files are processed in parallel. A damaged file is measured as far as it can be read.
    """
    indices_by_path = group_indices_by_file(clips)
    clips_by_file = [[clips[index] for index in indices] for indices in indices_by_path.values()]
    measure_file = partial(_measure_file, ceiling_hz=ceiling_hz)
    results = map_files(measure_file, clips_by_file, indices_by_path)
    recordings = []
    errors = []
    for measured, error in tqdm(
        results, "measuring", len(clips_by_file), unit="file", disable=None
    ):
        recordings += measured
        errors += [error] if error else []
    return recordings, errors


def _measure_file(clips: Sequence[Clip], ceiling_hz: float) -> tuple[list[MeasuredRecording], str]:
    """Measure the `clips` of one file in two passes, since each needs the file's silence level."""
    levels_db, duration_s, error = _read_frame_levels_db(clips[0].path)
    if error and not duration_s:
        return [], error
    silence_db = estimate_silence_level_db(levels_db)
    extents = [clip.get_extent_s(duration_s) for clip in clips]
    chunks = [
        (index, replace(clips[index], start_s=chunk_start_s, end_s=chunk_end_s))
        for index, (start_s, end_s) in enumerate(extents)
        if end_s - start_s >= MIN_AUDIO_DURATION_S
        for chunk_start_s, chunk_end_s in pairwise(
            np.linspace(start_s, end_s, math.ceil((end_s - start_s) / CHUNK_S) + 1)
        )
    ]
    peaks_db = [
        levels_db[round(span_start_s / HOP_S) : round(span_end_s / HOP_S)].max(initial=-np.inf)
        for span_start_s, span_end_s in extents
    ]
    empty_measures = compute_measures(
        np.zeros(FRAME_SAMPLES * 4, np.float32), silence_db, ceiling_hz
    )
    measures = [empty_measures] * len(clips)
    disable_progress = True if parent_process() else None  # workers would overwrite each other
    audio = iter_clip_audio([chunk for _, chunk in chunks])
    name = escape_text(clips[0].path.name)
    for chunk_index, samples in tqdm(
        audio, name, len(chunks), delay=2, leave=False, disable=disable_progress
    ):
        index, _ = chunks[chunk_index]
        chunk_measures = compute_measures(samples, silence_db, ceiling_hz, peaks_db[index])
        if measures[index] is not empty_measures:
            chunk_measures = merge_measures([measures[index], chunk_measures])
        measures[index] = chunk_measures
    return [
        MeasuredRecording(clip, max(end_s - start_s, 0), silence_db, clip_measures)
        for clip, (start_s, end_s), clip_measures in zip(clips, extents, measures, strict=True)
    ], error


def _read_frame_levels_db(path: Path) -> tuple[np.ndarray, float, str]:
    """Return the frame levels and the duration of the readable audio, and any error message."""
    sample_count = 0
    error = ""

    def iter_blocks() -> Iterator[np.ndarray]:
        nonlocal sample_count, error
        try:
            for block in read_blocks(path):
                sample_count += len(block)
                yield block
        except ShoutwatchError as read_error:
            error = str(read_error)

    levels_db = np.concatenate([np.zeros(0, np.float32), *iter_frame_levels_db(iter_blocks())])
    return levels_db, sample_count / RATE_HZ, error


def group_recordings(
    recordings: Sequence[MeasuredRecording], key: Callable[[Clip], Key]
) -> dict[Key, list[MeasuredRecording]]:
    """Group `recordings` by the `key` of their clips."""
    groups = defaultdict(list)
    for recording in recordings:
        groups[key(recording.clip)].append(recording)
    return dict(groups)


def merge_recording_measures(recordings: Sequence[MeasuredRecording]) -> AcousticMeasures:
    """Pool `recordings`. Spectra are weighted by duration, so that a loud one does not dominate."""
    measures = [recording.measures for recording in recordings]
    weights = [item.duration_s / (item.measures.power.sum() or 1) for item in recordings]
    return merge_measures(measures, weights)


def compute_statistics(measures: AcousticMeasures) -> StatisticsRow:
    """Return those of STATISTIC_COLUMNS that `measures` has data for, rounded."""
    statistics = {}
    f0_hz = measures.f0_hz
    if f0_hz.total_count:
        statistics["f0_median_hz"] = float(f0_hz.compute_quantiles(0.5))
        statistics["f0_mean_hz"] = f0_hz.compute_mean()
        statistics["f0_rsd_percent"] = 100 * f0_hz.compute_std() / f0_hz.compute_mean()
    if measures.energy_db.total_count:
        statistics["energy_mean_db"] = measures.energy_db.compute_mean()
        statistics["energy_sd_db"] = measures.energy_db.compute_std()
    for formant_number, formant_hz in enumerate(measures.formants_hz, 1):
        if formant_hz.total_count:
            statistics[f"f{formant_number}_hz"] = float(formant_hz.compute_quantiles(0.5))
    if (slope := compute_spectral_slope(measures.power)) is not None:
        statistics["slope_db_per_octave"] = slope
    return {
        name: round(float(value), None if name.endswith("_hz") else 1)
        for name, value in statistics.items()
    }


def build_recording_row(recording: MeasuredRecording) -> StatisticsRow:
    """Return the row of recordings.csv for `recording`."""
    clip = recording.clip
    silence_db = recording.silence_dbfs
    return {
        "file": str(clip.path),
        "start_s": clip.start_s,
        "speaker": clip.speaker,
        "label": clip.label,
        "seconds": round(recording.duration_s, 2),
        "silence_dbfs": None if silence_db is None else round(silence_db, 1),
        **compute_statistics(recording.measures),
        "note": "; ".join(list_warnings(recording)),
    }


def build_group_rows(recordings: Sequence[MeasuredRecording]) -> list[StatisticsRow]:
    """Return the rows of groups.csv: one for each speaker and label."""
    groups = group_recordings(recordings, lambda clip: (clip.speaker, clip.label))
    return [
        {"speaker": speaker, "label": label} | summarize_recordings(group)
        for (speaker, label), group in sorted(groups.items())
    ]


def summarize_recordings(recordings: Sequence[MeasuredRecording]) -> StatisticsRow:
    """Return the counts and the pooled statistics of `recordings`."""
    return {
        "recordings": len(recordings),
        "without_silence": sum(recording.silence_dbfs is None for recording in recordings),
        "seconds": round(sum(recording.duration_s for recording in recordings), 1),
        **compute_statistics(merge_recording_measures(recordings)),
    }


def list_warnings(recording: MeasuredRecording) -> list[str]:
    """Return the reasons why a statistic of `recording` is missing or unreliable."""
    if recording.duration_s < MIN_AUDIO_DURATION_S:
        return ["too short to measure"]
    f0_hz = recording.measures.f0_hz
    warnings = [] if recording.silence_dbfs is not None else ["no silence, so no energy"]
    if not f0_hz.total_count:
        warnings.append("nothing voiced")
    elif f0_hz.compute_quantiles(0.5) > MAX_FORMANT_F0_HZ:
        warnings.append("pitch so high that formants are only the strongest harmonics")
    return warnings
