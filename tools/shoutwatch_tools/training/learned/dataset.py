"""The sounds that scenes are mixed from, and how often each is drawn."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch_tools.augment import synthetic
from shoutwatch_tools.augment.effects import Rng
from shoutwatch_tools.corpus.clip import ALERT_LABELS, LABELS, Clip, iter_clip_audio
from shoutwatch_tools.training.learned.recipe import TrainingRecipe
from shoutwatch_tools.training.parallel import run_jobs

# The fraction of scenes whose foreground has each label, or is each kind of synthetic sound.
LABEL_FRACTIONS = {"shout": 0.14, "scream": 0.23, "speech": 0.19, "other": 0.39}
TONAL_FRACTION, CROWD_FRACTION, SONG_FRACTION = 0.03, 0.02, 0.02
BACKGROUND_TONAL_FRACTION, BACKGROUND_CROWD_FRACTION = 0.02, 0.3

# Kinds of `other` with a class of their own, since their levels in a home differ so much.
# A murmur is a voice at ease, as speech is.
CLASS_BY_KIND = {"murmur": "speech", "laugh": "laugh", "baby": "baby"}
CLASS_BY_KIND |= dict.fromkeys(("music", "singing", "instrument"), "music")
CLASS_BY_KIND |= {"animal": "animal", "cat": "animal", "dog": "dog"}
CLASS_BY_KIND |= dict.fromkeys(("alarm", "tonal"), "alarm")
CLASSES = tuple(dict.fromkeys((*LABELS, *CLASS_BY_KIND.values())))

DURATION_EXPONENT = 0.65  # a kind's weight is its duration to this power, which favors rare kinds
EVERYDAY_KINDS = ("murmur", "cough", "music")  # like speech: present all day, and near to a voice
EVERYDAY_WEIGHT = 2.0
MAX_STATIONARY_RANGE_DB = 14.0  # between a background's 10th and 90th percentiles of level
FRAME_SAMPLES = 800
CLIPS_PER_JOB = 100


@dataclass(frozen=True)
class TrainingSound:
    audio: np.ndarray
    label: str
    kind: str
    foreground_weight: float  # how often it is the foreground of a scene
    background_weight: float  # how often it is the background of a stream
    has_weak_label: bool = False  # labelled by a rule on its sound, which is often wrong

    @property
    def is_target(self) -> bool:
        return self.label in ALERT_LABELS

    @property
    def class_name(self) -> str:
        """Its class in the model."""
        return CLASS_BY_KIND.get(self.kind, "other") if self.label == "other" else self.label

    @property
    def is_everyday(self) -> bool:
        return self.label == "speech" or self.kind in (*EVERYDAY_KINDS, "crowd")

    @property
    def peak_index(self) -> int:
        """The index of the sample in the middle of the loudest 0.25 s."""
        power = np.convolve(_compute_frame_power(self.audio), np.ones(5))[2:-2]
        return min(int((power.argmax() + 0.5) * FRAME_SAMPLES), len(self.audio) - 1)


def read_audio_in_parallel(clips: Sequence[Clip]) -> list[np.ndarray]:
    """Return the audio of each clip, in order."""

    def read_chunk(chunk_index: int, _: Rng) -> list[np.ndarray]:
        audio = dict(iter_clip_audio(clips[chunk_index * CLIPS_PER_JOB :][:CLIPS_PER_JOB]))
        return [audio[index] for index in range(len(audio))]

    chunk_count = -(-len(clips) // CLIPS_PER_JOB)
    chunks = run_jobs(read_chunk, chunk_count, np.random.default_rng(0), "reading")
    return [audio for chunk in chunks for audio in chunk]


def build_training_sounds(
    clips: Sequence[Clip], audio: Sequence[np.ndarray], recipe: TrainingRecipe, rng: Rng
) -> list[TrainingSound]:
    """Return one sound for each clip, in order, followed by synthetic tones, songs and crowds."""
    weights = _compute_sampling_weights(clips, audio, recipe)
    is_other = np.array([clip.label == "other" for clip in clips])
    background_weights = weights * is_other * list(map(_is_stationary, audio))
    background_weights *= (1 - BACKGROUND_CROWD_FRACTION) / max(background_weights.sum(), 1e-9)
    sounds = [
        TrainingSound(
            audio[index],
            clip.label,
            clip.kind or clip.label,
            weights[index],
            background_weights[index],
            has_weak_label=clip.labelled_by in ("acoustics", "effort"),
        )
        for index, clip in enumerate(clips)
    ]
    return sounds + _synthesize_sounds(sounds, rng)


def list_classes(sounds: Sequence[TrainingSound]) -> list[str]:
    """Return the classes that `sounds` can teach, the alerting ones first."""
    names = {sound.class_name for sound in sounds} | {"other"}
    return [name for name in CLASSES if name in names]


def sample_systematically(weights: Sequence[float], sample_count: int, rng: Rng) -> np.ndarray:
    """Return `sample_count` ascending indices, each as often as its weight says, within one."""
    cumulative_weights = np.cumsum(weights)
    positions = (np.arange(sample_count) + rng.random()) / sample_count
    return np.searchsorted(cumulative_weights, positions * cumulative_weights[-1])


def _synthesize_sounds(sounds: Sequence[TrainingSound], rng: Rng) -> list[TrainingSound]:
    count = min(max(len(sounds) // 10, 8), 600)

    def synthesize_kind(
        kind: str, synthesize: Callable[[Rng], np.ndarray], fraction: float, background: float
    ) -> list[TrainingSound]:
        results = run_jobs(lambda _, job_rng: synthesize(job_rng), count, rng, "synthesizing")
        weights = fraction / count, background / count
        return [TrainingSound(audio, "other", kind, *weights) for audio in results]

    results = synthesize_kind(
        "tonal", synthetic.synthesize_tonal_sound, TONAL_FRACTION, BACKGROUND_TONAL_FRACTION
    )
    singing = [sound.audio for sound in sounds if sound.kind == "singing"]
    music = [sound.audio for sound in sounds if sound.kind == "music"]
    if singing and music:
        song = partial(synthetic.synthesize_song, singing, music)
        results += synthesize_kind("music", song, SONG_FRACTION, 0)
    if voices := [s.audio for s in sounds if s.label == "speech" or s.kind == "laugh"]:
        shouts = [sound.audio for sound in sounds if sound.label == "shout"]
        crowd = partial(synthetic.synthesize_crowd, voices, shouts)
        results += synthesize_kind("crowd", crowd, CROWD_FRACTION, BACKGROUND_CROWD_FRACTION)
    return results


def _compute_sampling_weights(
    clips: Sequence[Clip], audio: Sequence[np.ndarray], recipe: TrainingRecipe
) -> np.ndarray:
    durations_s = np.array([max(len(samples) / RATE_HZ, 3.0) for samples in audio])
    keys = [(clip.label, clip.source, clip.kind) for clip in clips]
    totals_s: defaultdict[tuple[str, str, str], float] = defaultdict(float)
    for key, duration_s in zip(keys, durations_s, strict=True):
        totals_s[key] += duration_s
    weights = durations_s * np.array([totals_s[key] for key in keys]) ** (DURATION_EXPONENT - 1)
    weights[[clip.kind in EVERYDAY_KINDS for clip in clips]] *= EVERYDAY_WEIGHT
    weights[[clip.labelled_by == "acoustics" for clip in clips]] *= recipe.acoustics_label_weight
    weights[[clip.labelled_by == "effort" for clip in clips]] *= recipe.effort_label_weight
    labels = np.array([clip.label for clip in clips])
    for label in set(labels):
        weights[labels == label] *= LABEL_FRACTIONS[label] / weights[labels == label].sum()
    return weights


def _is_stationary(audio: np.ndarray) -> bool:
    low_power, high_power = np.quantile(_compute_frame_power(audio), [0.1, 0.9])
    max_ratio = 10 ** (MAX_STATIONARY_RANGE_DB / 10)
    return len(audio) >= 3 * RATE_HZ and high_power < low_power * max_ratio


def _compute_frame_power(audio: np.ndarray) -> np.ndarray:
    frames = np.pad(audio, (0, -len(audio) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)
    return np.einsum("ij,ij->i", frames, frames)
