"""Groups the graph's frames into blocks, and scores each block for the alert labels."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Self, TypedDict

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.detection.bundle import TARGETS, Bundle
from shoutwatch.detection.hmm import select_frames
from shoutwatch.detection.loudness import BlockSummary
from shoutwatch.detection.runtime import GraphRunner

NO_SCORE = -99.0  # the lowest score: of digital silence, and of a label that the graph lacks
SILENCE_DBFS = -115.0  # under the dither of 16-bit audio, so only zeros or a constant
MIN_POWER = 1e-12  # -120 dBFS


class Frames(NamedTuple):
    """Consecutive frames of the graph's outputs."""

    likelihoods: np.ndarray  # [frames, classes], natural logarithms
    log_energy: np.ndarray  # [frames]
    level_dbfs: np.ndarray  # [frames], of the call that produced each frame
    features: np.ndarray  # [frames, features]; no columns if the graph has no such output

    @classmethod
    def create_empty(cls, bundle: Bundle) -> Self:
        shapes = ((0, len(bundle.classes)), 0, 0, (0, bundle.feature_count))
        return cls(*(np.zeros(shape, np.float32) for shape in shapes))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Return the frames of all `parts`, of which there is at least one."""
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def get_range(self, start: int | None, stop: int | None) -> Self:
        """Return the frames from index `start` to `stop`, as in a slice."""
        return type(self)(*[array[start:stop] for array in self])


def compute_frames(graph: GraphRunner, chunks: np.ndarray) -> Frames:
    """Run `graph` on `chunks`, `[calls, samples]` with at least one call."""
    outputs = graph.run(chunks)
    likelihoods = outputs["scores"]
    levels_dbfs = np.array(list(map(compute_level_dbfs, chunks)), np.float32)
    return Frames(
        likelihoods,
        outputs["log_energy"],
        levels_dbfs.repeat(len(likelihoods) // len(chunks)),
        outputs.get("features", likelihoods[:, :0]),
    )


def compute_level_dbfs(samples: np.ndarray) -> float:
    """Return the RMS level of `samples` without their mean."""
    centered = samples - float(np.add.reduce(samples)) / len(samples)
    return 10 * math.log10(float(centered @ centered) / len(samples) + MIN_POWER)


class ScoredBlock(NamedTuple):
    """One block, judged by its sound alone. Times are as in Score."""

    time_s: float
    start_s: float
    end_s: float
    level_dbfs: float
    scores: list[float]  # in the order of TARGETS
    margins: list[float]  # of the likelier alert label over each non-alerting class
    log_energy: list[float]  # [frames]
    is_selected: list[bool]  # [frames]
    frame_likelihoods: np.ndarray  # [frames, classes]
    frame_features: np.ndarray  # [frames, features]
    is_complete: bool  # false where the audio begins or ends, and some frames are padding

    @property
    def is_silent(self) -> bool:
        return self.level_dbfs < SILENCE_DBFS

    def summarize(self) -> BlockSummary:
        """Return what the loudness stage needs of this block."""
        first_score, second_score = self.scores
        difference = first_score - second_score
        return BlockSummary(self.margins, difference, self.log_energy, self.is_complete)

    def compute_feature_vector(self) -> np.ndarray:
        """Return the mean of the selected frames' features, `[features]`."""
        return self.frame_features[self.is_selected].mean(axis=0)


class _BlockTimes(TypedDict):
    time_s: float
    start_s: float
    end_s: float


class _ClassColumns(NamedTuple):
    has_target: np.ndarray  # [TARGETS], whether the graph has that class
    targets: np.ndarray  # [targets, 1], the columns of those that it has
    others: np.ndarray  # [others], the columns of the non-alerting classes


def compute_block_scores(
    likelihoods: np.ndarray,
    log_energy: np.ndarray,
    classes: Sequence[str],
    select_above: float = -math.inf,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores `[blocks, TARGETS]` and the mask `[blocks, frames]` of selected frames.

    A score is the label's mean log-likelihood over the selected frames, minus that of the best
    non-alerting class. `likelihoods` is `[blocks, frames, classes]` and `log_energy` is
    `[blocks, frames]`. A block that no selection could lift to `select_above` keeps all its frames.
    """
    columns = _get_class_columns(tuple(classes))
    margins, selected = _compute_margins(likelihoods, log_energy, columns, select_above)
    return _compute_target_scores(margins, columns), selected


def _compute_margins(
    likelihoods: np.ndarray, log_energy: np.ndarray, columns: _ClassColumns, select_above: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each target's margin over each other class, `[targets, others, blocks]`."""
    by_class = likelihoods.transpose(2, 0, 1)
    margins = by_class.take(columns.targets, 0) - by_class.take(columns.others, 0)
    selected = np.ones(log_energy.shape, bool)
    is_candidate = margins.max(axis=3).min(axis=1).max(axis=0) >= select_above
    if not is_candidate.any():
        return margins.sum(axis=3, dtype=np.float64) / likelihoods.shape[1], selected
    selected[is_candidate] = select_frames(log_energy[is_candidate])
    return (margins * selected).sum(axis=3, dtype=np.float64) / selected.sum(axis=1), selected


def _compute_target_scores(margins: np.ndarray, columns: _ClassColumns) -> np.ndarray:
    scores = np.full((len(TARGETS), margins.shape[2]), NO_SCORE)
    scores[columns.has_target] = np.maximum(margins.min(axis=1), NO_SCORE)
    return scores.T


@cache
def _get_class_columns(classes: tuple[str, ...]) -> _ClassColumns:
    return _ClassColumns(
        has_target=np.array([label in classes for label in TARGETS]),
        targets=np.array([[classes.index(label)] for label in TARGETS if label in classes]),
        others=np.flatnonzero([label not in TARGETS for label in classes]),
    )


class BlockScorer:
    """Scores one segment of audio without gaps, which begins at `start_sample`."""

    def __init__(self, bundle: Bundle, start_sample: int) -> None:
        self._framing = bundle.framing
        self._select_above = bundle.select_above
        self._columns = _get_class_columns(bundle.classes)
        self._start_sample = start_sample
        self._frames = Frames.create_empty(bundle)  # the newest frames
        self._frame_count = 0  # since `start_sample`
        self._repeated_block: ScoredBlock | None = None  # the newest, if `repeat_frames` made it

    def add_frames(self, frames: Frames, final_sample: int | None = None) -> list[ScoredBlock]:
        """Take the next `frames`, and return the blocks that they complete.

        With `final_sample`, the audio ends at that sample, and a last block ends with it.
        """
        block_frames = self._framing.block_frames
        shift_frames = self._framing.shift_frames
        self._repeated_block = None
        self._frames = Frames.join([self._frames.get_range(-block_frames, None), frames])
        first_end = (self._frame_count // shift_frames + 1) * shift_frames
        self._frame_count += len(frames.log_energy)
        ends = list(range(first_end, self._frame_count + 1, shift_frames))
        if final_sample is not None and self._frame_count % shift_frames:
            ends.append(self._frame_count)
        blocks = []
        # The first blocks are short, so that the first sound has no more latency than any other.
        while ends and ends[0] < block_frames:
            end = ends.pop(0)
            blocks += self._score_blocks([end], length=end)
        if ends:
            blocks += self._score_blocks(ends, length=block_frames)
        if final_sample is None:
            return blocks
        return [_truncate_block(block, final_sample / RATE_HZ) for block in blocks]

    def repeat_frames(self, log_energy: list[float], level_dbfs: float) -> ScoredBlock:
        """Repeat the newest likelihoods and features with other levels, and return their block.

        A block must be two shifts long, and `log_energy` one shift.
        """
        count = len(log_energy)
        previous, block = self._frames, self._repeated_block
        frames = Frames(
            previous.likelihoods[-count:],
            np.array(log_energy, np.float32),
            np.array([level_dbfs] * count, np.float32),
            previous.features[-count:],
        )
        level_dbfs = max(level_dbfs, previous.level_dbfs.item(-1))
        if block and block.is_silent == (level_dbfs < SILENCE_DBFS):  # its scores are unchanged
            self._frames = frames
            self._frame_count += count
            block = block._replace(
                **self._compute_times(self._frame_count, block.is_selected),
                level_dbfs=level_dbfs,
                log_energy=block.log_energy[count:] + log_energy,
            )
        else:
            (block,) = self.add_frames(frames)
        self._repeated_block = block
        return block

    def revise_frames(self, frames: Frames) -> None:
        """Replace the newest frames by `frames`, for the blocks that are not complete yet."""
        self._frames = Frames.join([self._frames.get_range(0, -len(frames.log_energy)), frames])

    def _score_blocks(self, ends: list[int], length: int) -> list[ScoredBlock]:
        """Score the blocks of `length` frames that end before each of the frame indices `ends`."""
        framing = self._framing
        frames = self._frames
        indices = np.add.outer(ends, np.arange(-length, 0) - self._frame_count)
        likelihoods = frames.likelihoods.take(indices, axis=0)
        log_energy = frames.log_energy.take(indices)
        margins, selected = _compute_margins(
            likelihoods, log_energy, self._columns, self._select_above
        )
        scores = _compute_target_scores(margins, self._columns).tolist()
        class_margins = np.maximum.reduce(margins).T.tolist()
        levels_dbfs = list(map(max, frames.level_dbfs.take(indices).tolist()))
        features = frames.features.take(indices, axis=0)
        blocks = []
        for index, (end, is_selected) in enumerate(zip(ends, selected.tolist(), strict=True)):
            block = ScoredBlock(
                **self._compute_times(end, is_selected),
                level_dbfs=levels_dbfs[index],
                scores=scores[index],
                margins=class_margins[index],
                log_energy=log_energy[index].tolist(),
                is_selected=is_selected,
                frame_likelihoods=likelihoods[index],
                frame_features=features[index],
                is_complete=(end - length) * framing.hop_samples > framing.lookahead_samples,
            )
            blocks.append(_clear_scores(block) if block.is_silent else block)
        return blocks

    def _compute_times(self, end: int, is_selected: list[bool]) -> _BlockTimes:
        """Return the times of the block that ends before the frame index `end`."""
        call_count = -(-end // self._framing.call_frames)
        return {
            "time_s": (self._start_sample + call_count * self._framing.call_samples) / RATE_HZ,
            "start_s": self._compute_time_s(end - len(is_selected) + is_selected.index(True)),
            "end_s": self._compute_time_s(end - is_selected[::-1].index(True)),
        }

    def _compute_time_s(self, frame_index: int) -> float:
        sample = frame_index * self._framing.hop_samples - self._framing.lookahead_samples
        return (self._start_sample + max(sample, 0)) / RATE_HZ


def _clear_scores(block: ScoredBlock) -> ScoredBlock:
    return block._replace(scores=[NO_SCORE] * len(TARGETS), margins=[NO_SCORE] * len(block.margins))


def _truncate_block(block: ScoredBlock, final_s: float) -> ScoredBlock:
    return block._replace(
        time_s=min(block.time_s, final_s), end_s=min(block.end_s, final_s), is_complete=False
    )
