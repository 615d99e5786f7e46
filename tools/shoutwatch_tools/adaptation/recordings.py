"""Turns a site's recordings, of any length, into scenes of features."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from shoutwatch.audio import RATE_HZ
from shoutwatch.detection.loudness import LoudnessScorer
from shoutwatch.detection.scorer import BlockScorer, Frames
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.augment.short_scenes import SceneAugmenter
from shoutwatch_tools.corpus.clip import ALERT_LABELS, Clip, iter_clip_blocks
from shoutwatch_tools.models.gmm import compute_log_likelihoods
from shoutwatch_tools.models.learned.extractor import SEGMENT_SAMPLES, FeatureExtractor
from shoutwatch_tools.models.learned.held_out import PeakBlocks
from shoutwatch_tools.models.learned.layout import CALL_SAMPLES
from shoutwatch_tools.models.learned.model import LearnedModel

MAX_RETAINED_CHUNKS = 800  # the hardest ones, which bounds the memory
MAX_AUGMENTED_CHUNKS = 150  # the hardest of those
MAX_AUGMENTATIONS = 900  # in all, which bounds the time
MAX_AUGMENTATIONS_PER_CHUNK = 60
BLOCKS_PER_CHUNK = 9  # suppressing only a sound's peak would leave its onset to alert
CHUNK_SAMPLES = round(SEGMENT_SAMPLES / CALL_SAMPLES) * CALL_SAMPLES
SHORT_CLIP_S = 35  # the longest clip that a sensor saves
ONSET_MARGIN = 2.0  # loudness also raises blocks that score this far under a sound's highest
MAX_ASSUMED_EVIDENCE = 6.0  # from loudness, for a clip that is too short to show its room


@dataclass(frozen=True)
class SiteScenes:
    chunk_count: int  # in all recordings
    recorded: PeakBlocks  # the hardest chunks as they are
    hardest: list[tuple[np.ndarray, float]]  # the audio and the evidence of the very hardest


class ClipChunk(NamedTuple):
    clip_index: int
    audio: np.ndarray  # about 5 s
    is_clip_short: bool  # whether the clip is too short to show its room's levels


class _Scene(NamedTuple):
    score: float
    peaks: PeakBlocks
    audio: np.ndarray


class _RankedPeaks(NamedTuple):
    difficulty: float  # the score, negated for a scene that should alert
    sequence_number: int  # breaks ties
    peaks: PeakBlocks
    audio: np.ndarray | None = None


class SiteReader:
    """Extracts the scenes that `model` gets most wrong at `threshold`."""

    def __init__(self, model: LearnedModel, threshold: float, seed: int) -> None:
        self._model = model
        self._threshold = threshold
        self._extractor = FeatureExtractor(model.front_end, model.mixtures, BLOCKS_PER_CHUNK)
        self._augmenter = SceneAugmenter(np.random.default_rng(seed))

    def read_scenes(self, clips: Sequence[Clip], description: str) -> SiteScenes:
        """Read `clips`, of which either all or none should alert. `description` names them."""
        should_alert = clips[0].label in ALERT_LABELS
        scenes = self._iter_positives(clips) if should_alert else self._iter_negatives(clips)
        retained: list[_RankedPeaks] = []
        hardest: list[_RankedPeaks] = []
        chunk_count = 0
        for scene in tqdm(scenes, description, unit=" chunks", disable=None):
            chunk_count += 1
            difficulty = -scene.score if should_alert else scene.score
            ranked = _RankedPeaks(difficulty, chunk_count, scene.peaks)
            _push_bounded(retained, ranked, MAX_RETAINED_CHUNKS)
            _push_bounded(hardest, ranked._replace(audio=scene.audio), MAX_AUGMENTED_CHUNKS)
        if not chunk_count:
            raise ShoutwatchError(
                f"the {description} hold only silence, {clips[0].path} among them"
            )
        return SiteScenes(
            chunk_count,
            PeakBlocks.join([ranked.peaks for ranked in retained]),
            [(x.audio, x.peaks.evidence[0]) for x in hardest if x.audio is not None],
        )

    def augment_scenes(self, scenes: SiteScenes) -> PeakBlocks:
        """Return the hardest of `scenes` at other speeds, in other rooms and in noise."""
        repeat_count = min(MAX_AUGMENTATIONS // len(scenes.hardest), MAX_AUGMENTATIONS_PER_CHUNK)
        augmented = [
            self._augment_scene(audio, evidence)
            for audio, evidence in tqdm(scenes.hardest, "augmenting", disable=None)
            for _ in range(repeat_count)
        ]
        return PeakBlocks.join(augmented)

    def _augment_scene(self, audio: np.ndarray, evidence: float) -> PeakBlocks:
        peaks = self._extractor.extract_peak_blocks(self._augmenter.augment(audio))
        return peaks.replace_evidence(evidence)

    def _iter_positives(self, clips: Sequence[Clip]) -> Iterator[_Scene]:
        """Yield only the highest-scoring chunk of each clip: the rest of it may be anything."""
        best_by_clip: dict[int, _Scene] = {}
        for chunk, peaks, _ in self._iter_chunk_peaks(clips):
            scene = self._create_scene(peaks, chunk.audio)
            previous = best_by_clip.setdefault(chunk.clip_index, scene)
            if scene.score > previous.score:
                best_by_clip[chunk.clip_index] = scene
        yield from best_by_clip.values()

    def _iter_negatives(self, clips: Sequence[Clip]) -> Iterator[_Scene]:
        """Yield a scene for each audible chunk of `clips`, with its evidence from loudness."""
        for chunk, peaks, evidence in self._iter_chunk_peaks(clips):
            if chunk.is_clip_short and self._model.loudness:
                # This may be a sensor's clip of a false alarm, which was loud enough to alert.
                deficit = self._threshold - self._create_scene(peaks, chunk.audio).score
                evidence = max(deficit + ONSET_MARGIN, 0) if deficit <= MAX_ASSUMED_EVIDENCE else 0
            yield self._create_scene(peaks.replace_evidence(evidence), chunk.audio)

    def _create_scene(self, peaks: PeakBlocks, audio: np.ndarray) -> _Scene:
        return _Scene(float(peaks.score_scenes(self._model.mixtures)[0]), peaks, audio)

    def _iter_chunk_peaks(
        self, clips: Sequence[Clip]
    ) -> Iterator[tuple[ClipChunk, PeakBlocks, float]]:
        """Yield each audible chunk, its peak blocks, and the evidence that loudness gives it.

        Each clip is processed as one stream, as on a sensor, and is cut into chunks afterwards.
        """
        clip_index = -1
        clip_state = _ClipState(self._model)
        for chunk in iter_clip_chunks(clips):
            is_continued = chunk.clip_index == clip_index
            features, energy = self._extractor.compute_frames(chunk.audio, is_continued)
            if not is_continued:
                clip_index = chunk.clip_index
                clip_state = _ClipState(self._model)
            evidence = clip_state.compute_evidence(features, energy, self._threshold)
            features, energy = clip_state.prepend_previous_call(features, energy)
            if np.ptp(chunk.audio):
                yield chunk, self._extractor.select_peak_blocks(features, energy), evidence


def _push_bounded(heap: list[_RankedPeaks], item: _RankedPeaks, max_size: int) -> None:
    """Add `item` to `heap`, and drop the least difficult item beyond `max_size`."""
    heapq.heappush(heap, item)
    if len(heap) > max_size:
        heapq.heappop(heap)


class _ClipState:
    """The state that carries over from one chunk of a clip to the next."""

    def __init__(self, model: LearnedModel) -> None:
        bundle = model.to_bundle({})
        self._mixtures = model.mixtures
        self._scorer = BlockScorer(bundle, 0)
        self._call_frames = bundle.framing.call_frames
        weights = bundle.loudness
        self._loudness = LoudnessScorer(weights, bundle.non_alerting_classes) if weights else None
        self._previous_call: list[np.ndarray] = []

    def compute_evidence(self, features: np.ndarray, energy: np.ndarray, threshold: float) -> float:
        """Return the most that loudness adds to a block that alerts, or else to the highest one."""
        if not self._loudness:
            return 0.0
        likelihoods = compute_log_likelihoods(self._mixtures.values(), features)
        levels_dbfs = np.zeros(len(energy))  # only used to recognize digital silence
        blocks = self._scorer.add_frames(Frames(likelihoods, energy, levels_dbfs, features))
        acoustic_scores = np.array([max(block.scores) for block in blocks])
        results = [self._loudness.process_block(block.summarize()) for block in blocks]
        weighted_scores = acoustic_scores + [result.score_change for result in results]
        alert_evidence = (weighted_scores - acoustic_scores)[weighted_scores >= threshold]
        return float(alert_evidence.max(initial=weighted_scores.max() - acoustic_scores.max()))

    def prepend_previous_call(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Extend `arrays` by the previous chunk's last frames, so that no block is skipped."""
        previous_call = self._previous_call or [array[:0] for array in arrays]
        self._previous_call = [array[-self._call_frames :] for array in arrays]
        return [np.concatenate(pair) for pair in zip(previous_call, arrays, strict=True)]


def iter_clip_chunks(clips: Sequence[Clip]) -> Iterator[ClipChunk]:
    """Yield `clips` in chunks of about 5 s, without holding a long clip in memory."""
    pending_audio: dict[int, np.ndarray] = {}
    long_clip_indices: set[int] = set()
    for index, block in iter_clip_blocks(clips):
        audio = pending_audio.pop(index, np.zeros(0, np.float32))
        if block is None:
            boundaries = CHUNK_SAMPLES * np.arange(1, round(len(audio) / CHUNK_SAMPLES))
            for chunk in filter(len, np.split(audio, boundaries)):
                yield ClipChunk(index, chunk, index not in long_clip_indices)
            continue
        audio = np.concatenate([audio, block])
        while len(audio) > SHORT_CLIP_S * RATE_HZ:
            long_clip_indices.add(index)
            yield ClipChunk(index, audio[:CHUNK_SAMPLES].copy(), is_clip_short=False)
            audio = audio[CHUNK_SAMPLES:]
        pending_audio[index] = audio
