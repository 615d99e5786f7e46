"""Adds sounds of the user's own, such as `doorbell`, to a model. No other score changes."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tqdm import tqdm

from shoutwatch.audio import RATE_HZ
from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY
from shoutwatch.detection.labels import EventRules, SoundHead, SoundLabel
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.adaptation.recordings import iter_clip_chunks
from shoutwatch_tools.adaptation.sound_head import average_heads, train_head
from shoutwatch_tools.augment.short_scenes import LEAD_IN_S, SceneAugmenter
from shoutwatch_tools.corpus.clip import BACKGROUND_LABELS, Clip, list_sound_labels
from shoutwatch_tools.models.learned.extractor import FeatureExtractor
from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.training.thresholds import choose_thresholds

log = logging.getLogger(__name__)

MIN_CLIP_COUNT = 5
MIN_NEGATIVE_CHUNK_COUNT = 10  # of about 5 s each
# For each label, which bounds the time and the memory.
MAX_CHUNKS, MIN_SCENES, MAX_SCENES_PER_CHUNK = 400, 300, 15
FOLD_COUNT = 3
# In natural logarithms of power, so 8 dB: a quieter block of an example may not hold its sound.
POSITIVE_ENERGY_RANGE = 1.85
WINDOW_BLOCKS = 2
FALSE_POSITIVE_RATES = (0.0005, 0.001, 0.002, 0.005, 0.01)  # of the other scenes, by sensitivity
RULES = EventRules(hold_s=10.0)
GENERIC_BLOCK_COUNT = 20_000


class _Chunk(NamedTuple):
    audio: np.ndarray
    fold: int


class _FeatureScene(NamedTuple):
    vectors: np.ndarray  # [blocks, features], means over all frames
    is_loud: np.ndarray  # [blocks]
    fold: int


def list_trainable_sounds(model: LearnedModel, clips: Sequence[Clip]) -> list[str]:
    """Return the sound labels of `clips`, except those that a class of `model` already scores."""
    built_in = {label for label, sound in model.sounds.items() if sound.class_name}
    return [label for label in list_sound_labels(clips) if label not in built_in]


def add_sounds(model: LearnedModel, clips: Sequence[Clip], seed: int = 0) -> LearnedModel:
    """Return `model` with a sound for each label of `list_trainable_sounds`.

    Each is trained against all other `clips`, and replaces an earlier sound of its name.
    """
    if not (labels := list_trainable_sounds(model, clips)):
        return model
    rng = np.random.default_rng(seed)
    clips_by_label = {label: [clip for clip in clips if clip.label == label] for label in labels}
    for label, examples in clips_by_label.items():
        if len(examples) < MIN_CLIP_COUNT:
            raise ShoutwatchError(
                f"{label} has {len(examples)} recordings; give at least {MIN_CLIP_COUNT}, and "
                "better 20 or more, with one occurrence in each"
            )
    negative_chunks = _sample_chunks([clip for clip in clips if clip.label not in labels], rng)
    if len(negative_chunks) < MIN_NEGATIVE_CHUNK_COUNT:
        raise ShoutwatchError(
            f"{labels[0]} must be compared with other sounds; label at least "
            f"{MIN_NEGATIVE_CHUNK_COUNT} recordings, or one minute, "
            f"as {' or '.join(BACKGROUND_LABELS)}"
        )
    scene_mixer = _SceneMixer(model, rng)
    background = scene_mixer.mix_scenes(negative_chunks, "other sounds")
    scenes_by_label = {
        label: scene_mixer.mix_scenes(_select_loudest_chunks(examples, rng), label)
        for label, examples in clips_by_label.items()
    }
    sounds = dict(model.sounds)
    for label, positives in scenes_by_label.items():
        others = [x for name, scenes in scenes_by_label.items() if name != label for x in scenes]
        sounds[label] = _train_sound(label, positives, background + others, model, rng)
    return replace(model, sounds=sounds)


def _sample_chunks(clips: Sequence[Clip], rng: np.random.Generator) -> list[_Chunk]:
    """Return a uniform sample of at most MAX_CHUNKS chunks, by reservoir sampling."""
    clips = [
        clips[index] for index in sorted(rng.permutation(len(clips))[: 2 * MAX_CHUNKS].tolist())
    ]
    chunks: list[np.ndarray] = []
    for count, (_, audio) in enumerate(_iter_audible_chunks(clips, "other sounds"), 1):
        if count <= MAX_CHUNKS:
            chunks.append(audio)
        elif (index := rng.integers(count)) < MAX_CHUNKS:
            chunks[index] = audio
    return [_Chunk(audio, index % FOLD_COUNT) for index, audio in enumerate(chunks)]


def _select_loudest_chunks(clips: Sequence[Clip], rng: np.random.Generator) -> list[_Chunk]:
    """Return the loudest chunk of each clip, since the rest of a long clip may be anything."""
    label = clips[0].label
    clips = [clips[index] for index in sorted(rng.permutation(len(clips))[:MAX_CHUNKS].tolist())]
    loudest: dict[int, np.ndarray] = {}
    for index, audio in _iter_audible_chunks(clips, label):
        loudest[index] = max(loudest.get(index, audio), audio, key=np.std)
    if len(loudest) < MIN_CLIP_COUNT:
        raise ShoutwatchError(
            f"only {len(loudest)} recordings of {label} are not silent; "
            f"give at least {MIN_CLIP_COUNT}"
        )
    # Neighbors share a fold, because they are often cut from one recording.
    return [_Chunk(x, n * FOLD_COUNT // len(loudest)) for n, x in enumerate(loudest.values())]


def _iter_audible_chunks(clips: Sequence[Clip], name: str) -> Iterator[tuple[int, np.ndarray]]:
    for chunk in tqdm(iter_clip_chunks(clips), f"reading {name}", unit=" chunks", disable=None):
        if np.ptp(chunk.audio):
            yield chunk.clip_index, chunk.audio


class _SceneMixer:
    """Varies chunks in speed, room and noise, and computes their features."""

    def __init__(self, model: LearnedModel, rng: np.random.Generator) -> None:
        self._framing = model.front_end.layout.framing
        self._extractor = FeatureExtractor(model.front_end, model.mixtures, block_count=0)
        self._augmenter = SceneAugmenter(rng)

    def mix_scenes(self, chunks: Sequence[_Chunk], name: str) -> list[_FeatureScene]:
        """Return about MIN_SCENES variations of `chunks`. `name` labels the progress bar."""
        repeat_count = min(math.ceil(MIN_SCENES / len(chunks)), MAX_SCENES_PER_CHUNK)
        return list(map(self._mix_scene, tqdm([*chunks] * repeat_count, name, disable=None)))

    def _mix_scene(self, chunk: _Chunk) -> _FeatureScene:
        features, log_energy = self._extractor.compute_frames(self._augmenter.augment(chunk.audio))
        indices = self._framing.compute_block_indices(len(features))
        energy = np.logaddexp.reduce(log_energy[indices], axis=1)
        is_lead_in = indices[:, -1] * self._framing.hop_samples < max(LEAD_IN_S) * RATE_HZ
        energy[is_lead_in] = -np.inf
        is_loud = energy >= energy.max() - POSITIVE_ENERGY_RANGE
        return _FeatureScene(features[indices].mean(axis=1), is_loud, chunk.fold)


def _train_sound(
    label: str,
    positives: list[_FeatureScene],
    negatives: list[_FeatureScene],
    model: LearnedModel,
    rng: np.random.Generator,
) -> SoundLabel:
    """Train one head for each fold. The held-out scenes of each set the thresholds."""
    feature_count = model.front_end.layout.features
    stored = (model.held_out.negatives.features, model.held_out.examples.features)
    stored_blocks = np.concatenate([x.mean(axis=2).reshape(-1, feature_count) for x in stored])
    # Training whitens the features, so this approximates the sounds that it had.
    generic_blocks = rng.standard_normal((GENERIC_BLOCK_COUNT, feature_count), np.float32)
    heads = []
    positive_scores: list[float] = []
    negative_scores: list[float] = []
    for fold in range(FOLD_COUNT):
        positive_blocks = [x.vectors[x.is_loud] for x in positives if x.fold != fold]
        negative_blocks = [x.vectors for x in negatives if x.fold != fold]
        negative_pools = (np.concatenate(negative_blocks), stored_blocks, generic_blocks)
        head = train_head(np.concatenate(positive_blocks), negative_pools, rng)
        heads.append(head)
        positive_scores += [
            compute_peak_score(head, x.vectors) for x in positives if x.fold == fold
        ]
        negative_scores += [
            compute_peak_score(head, x.vectors) for x in negatives if x.fold == fold
        ]
    scores = np.array(positive_scores), np.array(negative_scores)
    thresholds = choose_thresholds(*scores, FALSE_POSITIVE_RATES)
    recall, false_positive_rate = ((x >= thresholds[DEFAULT_SENSITIVITY]).mean() for x in scores)
    log.info(
        "%s: in cross-validation, with added noise, %.0f%% of its scenes are found, "
        "and %.1f%% of the others",
        label,
        100 * recall,
        100 * false_positive_rate,
    )
    return SoundLabel(
        thresholds, window_blocks=WINDOW_BLOCKS, rules=RULES, head=average_heads(heads)
    )


def compute_peak_score(head: SoundHead, vectors: np.ndarray) -> float:
    """Return the highest score of a scene whose blocks have the mean features `vectors`."""
    windows = sliding_window_view(head.compute_log_odds(vectors), WINDOW_BLOCKS)
    return float(windows.mean(axis=1).max())
