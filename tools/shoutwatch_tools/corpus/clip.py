"""Labelled clips, and functions that read their audio."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.files import read_blocks
from shoutwatch.detection.bundle import TARGETS
from shoutwatch.errors import ShoutwatchError

ALERT_LABELS = TARGETS
BACKGROUND_LABELS = ("speech", "other")  # these never raise an event
LABELS = (*ALERT_LABELS, *BACKGROUND_LABELS)  # any other label is a sound label

# By source, the index of the Freesound recording id among the dash-separated fields of a file name.
_FREESOUND_ID_INDEX = {"esc10": 1, "esc50": 1, "urbansound8k": 0}


@dataclass(frozen=True)
class Clip:
    """A labelled recording, or a span of one. Text fields are empty where they are unknown."""

    path: Path
    label: str  # one of LABELS, or a sound label such as "doorbell"
    kind: str = ""  # the finer class, such as "dog"
    speaker: str = ""
    sex: str = ""  # "f" or "m"
    source: str = ""  # the data set
    original: str = ""  # the file's name in that data set
    terms: str = "unstated"  # or "open", or "non-commercial"
    start_s: float | None = None  # None: from the start of the file
    end_s: float | None = None  # None: to its end
    labelled_by: str = ""

    @property
    def group(self) -> str:
        """The id of the speaker, or else of the original recording. No split divides a group."""
        if self.speaker:
            return f"speaker:{self.speaker}"
        if self.source in _FREESOUND_ID_INDEX:
            fields = (self.original or self.path.name).split("-")
            if len(fields) >= 3:
                return f"freesound:{fields[_FREESOUND_ID_INDEX[self.source]]}"
        return f"original:{self.source}/{self.original}" if self.original else f"file:{self.path}"

    @property
    def is_span(self) -> bool:
        return self.start_s is not None or self.end_s is not None

    def get_extent_s(self, duration_s: float) -> tuple[float, float]:
        """Return (start_s, end_s) of the clip in a file that lasts `duration_s`."""
        end_s = duration_s if self.end_s is None else min(self.end_s, duration_s)
        return self.start_s or 0.0, end_s

    def read(self) -> np.ndarray:
        """Return float32 mono `[samples]` at 16 kHz. For many spans, `read_clips` is faster."""
        _, audio = next(iter_clip_audio([self]))
        return audio


def list_sound_labels(clips: Sequence[Clip]) -> list[str]:
    """Return the labels of `clips` that are not in `LABELS`, sorted."""
    return sorted({clip.label for clip in clips} - set(LABELS))


def list_labels(clips: Sequence[Clip]) -> list[str]:
    """Return the labels of `clips`: those of `LABELS` in that order, and then the sound labels."""
    labels = {clip.label for clip in clips}
    return [*filter(labels.__contains__, LABELS), *list_sound_labels(clips)]


def read_clips(clips: Sequence[Clip]) -> list[np.ndarray]:
    """Return the audio of each clip as float32 mono `[samples]` at 16 kHz. Shows progress."""
    audio = dict(tqdm(iter_clip_audio(clips), "reading", len(clips), unit="clip", disable=None))
    return [audio[index] for index in range(len(clips))]


def iter_clip_audio(clips: Sequence[Clip]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (index in `clips`, audio) file by file, decoding each file only once."""
    blocks_by_index: dict[int, list[np.ndarray]] = defaultdict(list)
    for index, block in iter_clip_blocks(clips):
        if block is None:
            yield index, np.concatenate(blocks_by_index.pop(index))
        else:
            blocks_by_index[index].append(block)


def group_indices_by_file(clips: Sequence[Clip]) -> dict[Path, list[int]]:
    """Return the indices into `clips` for each path, in order of first appearance."""
    indices_by_path = defaultdict(list)
    for index, clip in enumerate(clips):
        indices_by_path[clip.path].append(index)
    return dict(indices_by_path)


def iter_clip_blocks(clips: Sequence[Clip]) -> Iterator[tuple[int, np.ndarray | None]]:
    """Yield (index in `clips`, block of audio), and (index, None) at the end of each clip."""
    for indices in group_indices_by_file(clips).values():
        yield from _iter_file_blocks(clips, indices)


def _iter_file_blocks(
    clips: Sequence[Clip], indices: list[int]
) -> Iterator[tuple[int, np.ndarray | None]]:
    """Yield the blocks of the clips at `indices`, which share one file, in a single pass."""
    path = clips[indices[0]].path
    pending_indices = deque(sorted(indices, key=lambda index: clips[index].start_s or 0))
    active_indices: list[int] = []
    sample_offset = 0
    for block in read_blocks(path):
        block_end = sample_offset + len(block)
        while pending_indices and _get_start_sample(clips[pending_indices[0]]) < block_end:
            active_indices.append(pending_indices.popleft())
        for index in list(active_indices):
            start_sample = _get_start_sample(clips[index])
            end_sample = _get_end_sample(clips[index])
            yield index, block[max(start_sample - sample_offset, 0) : end_sample - sample_offset]
            if end_sample <= block_end:
                active_indices.remove(index)
                yield index, None
        sample_offset = block_end
        if not pending_indices and not active_indices:
            return
    if pending_indices:
        raise ShoutwatchError(
            f"{path}: a clip starts at {clips[pending_indices[0]].start_s or 0:g} s, but "
            f"the audio ends at {sample_offset / RATE_HZ:g} s"
        )
    for index in active_indices:
        yield index, None


def _get_start_sample(clip: Clip) -> int:
    return round((clip.start_s or 0) * RATE_HZ)


def _get_end_sample(clip: Clip) -> int:
    return np.iinfo(np.int64).max if clip.end_s is None else round(clip.end_s * RATE_HZ)
