"""Calibrates a trained model on simulated homes: loudness weights and all thresholds."""

import logging
from pathlib import Path

from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.training.learned.data import TrainingData
from shoutwatch_tools.training.learned.loudness import fit_loudness
from shoutwatch_tools.training.learned.recipe import TrainingRecipe
from shoutwatch_tools.training.learned.scored_homes import read_homes, score_homes, write_homes
from shoutwatch_tools.training.learned.sound_labels import add_sound_labels

log = logging.getLogger(__name__)


def calibrate_model(
    model: LearnedModel, data: TrainingData, recipe: TrainingRecipe, homes_path: Path | None = None
) -> LearnedModel:
    """Return `model` fitted to homes of `data.validation`, or unchanged if that is too small.

    The scored homes are read from `homes_path` if that exists, and are written to it otherwise.
    """
    if homes_path and homes_path.exists():
        homes = read_homes(homes_path, model)
    else:
        clips, audio = data.validation.clips, [s.audio for s in data.validation.recorded_sounds]
        homes = score_homes(model, clips, audio, data.impulse_responses, recipe)
        if not homes:
            log.warning("too few recordings to fit loudness, so that is left as it is")
            return model
        if homes_path:
            write_homes(homes_path, homes, model)
    return add_sound_labels(fit_loudness(model, homes), homes)
