"""A run's data: split, read and ready to be mixed."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from shoutwatch_tools.augment.impulse_responses import build_impulse_responses
from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.corpus.split import split_by_group
from shoutwatch_tools.training.learned.dataset import (
    TrainingSound,
    build_training_sounds,
    read_audio_in_parallel,
)
from shoutwatch_tools.training.learned.recipe import TrainingRecipe
from shoutwatch_tools.training.thresholds import check_labels


@dataclass(frozen=True, eq=False)
class DataPart:
    clips: Sequence[Clip]
    sounds: list[TrainingSound]  # one for each clip, followed by synthetic ones

    @property
    def recorded_sounds(self) -> list[TrainingSound]:
        return self.sounds[: len(self.clips)]


@dataclass(frozen=True, eq=False)
class TrainingData:
    training: DataPart
    validation: DataPart  # shares no speaker or recording with `training`
    impulse_responses: np.ndarray  # [rooms, samples]

    @classmethod
    def load(
        cls,
        clips: Sequence[Clip],
        measured_responses: Sequence[np.ndarray],
        recipe: TrainingRecipe,
        base_sources: Collection[str] = (),
    ) -> Self:
        """Split and read `clips`. `measured_responses` are of real rooms, and may be empty.

        Clips of `base_sources` are split as they were for the model that was trained on them.
        """
        parts = _split_clips(clips, recipe, base_sources)
        check_labels(*parts)
        rng = np.random.default_rng(recipe.seed)
        impulse_responses = build_impulse_responses(measured_responses, rng)
        training, validation = (
            DataPart(part, build_training_sounds(part, read_audio_in_parallel(part), recipe, rng))
            for part in parts
        )
        return cls(training, validation, impulse_responses)

    def compute_fingerprint(self, recipe: TrainingRecipe) -> str:
        """Return a hash of all that a network trained on this data by `recipe` depends on."""
        digest = hashlib.sha256(repr(recipe).encode() + self.impulse_responses.tobytes())
        for sound in self.training.recorded_sounds:
            digest.update(repr((sound.label, sound.kind, sound.foreground_weight)).encode())
            digest.update(sound.audio.tobytes())
        return digest.hexdigest()


def _split_clips(
    clips: Sequence[Clip], recipe: TrainingRecipe, base_sources: Collection[str]
) -> tuple[list[Clip], list[Clip]]:
    """Return (training, validation). No group that the base was trained on is held out."""
    base_clips = [clip for clip in clips if clip.source in base_sources]
    if not base_clips:
        return split_by_group(clips, recipe.validation_fraction, recipe.seed)
    new_clips = [clip for clip in clips if clip.source not in base_sources]
    training, validation = split_by_group(base_clips, recipe.validation_fraction, recipe.seed)
    validation += split_by_group(new_clips, recipe.new_source_validation_fraction, recipe.seed)[1]
    held_out = {clip.group for clip in validation} - {clip.group for clip in training}
    return (
        [clip for clip in clips if clip.group not in held_out],
        [clip for clip in clips if clip.group in held_out],
    )
