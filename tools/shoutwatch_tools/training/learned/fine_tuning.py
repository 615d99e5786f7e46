"""`train --from`: refits a trained model's GMMs to new data, and keeps what the data lacks.

The network stays as it is. So the scenes that the base bundle stores, as features, remain valid:
some are replayed during the fit, and the others show exactly what has changed.
"""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from shoutwatch import model_regression
from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus.clip import ALERT_LABELS
from shoutwatch_tools.models.gmm import Gmm
from shoutwatch_tools.models.learned.extractor import FeatureExtractor
from shoutwatch_tools.models.learned.held_out import PeakBlocks
from shoutwatch_tools.models.learned.linear_form import to_linear_form, to_mixtures
from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.training.learned.data import DataPart, TrainingData
from shoutwatch_tools.training.learned.recipe import TrainingRecipe
from shoutwatch_tools.training.learned.validation import BLOCKS_PER_SCENE, extract_scene_peaks
from shoutwatch_tools.training.provenance import build_provenance

log = logging.getLogger(__name__)

MAX_SCENES_PER_CLIP = 24
LEARNING_RATE = 0.02


def fine_tune_model(
    base: LearnedModel, data: TrainingData, recipe: TrainingRecipe, name: str
) -> LearnedModel:
    """Return `base` refitted to `data`, with its thresholds and loudness weights.

    Raises ShoutwatchError if the result is clearly worse on the base's own held-out scenes.
    """
    _check_base(base, data)
    rng = np.random.default_rng(recipe.seed)
    repeat_count = recipe.fine_tuning_scene_count // len(data.training.clips) + 1
    repeat_count = min(repeat_count, MAX_SCENES_PER_CLIP)
    stored_negatives = base.held_out.negatives
    replayed = [base.held_out.examples, stored_negatives[::2]]
    scenes, is_target = _extract_scenes(base, data.training, data, repeat_count, rng)
    coefficients = _fit_coefficients(base, scenes, is_target, replayed, recipe)
    mixtures = _limit_false_alerts(base, coefficients, stored_negatives[::2])
    model = replace(base, mixtures=mixtures, name=name)

    scenes, is_target = _extract_scenes(base, data.validation, data, repeat_count, rng)
    _compare_models(base, model, scenes[is_target], scenes[~is_target], "your held-out clips")
    targets = PeakBlocks.join(list(base.held_out.targets.values()))
    comparison = _compare_models(
        base, model, targets, stored_negatives[1::2], f"the held-out scenes of {base.name}"
    )
    trained_on = build_provenance([*data.training.clips, *data.validation.clips], base.trained_on)
    trained_on = base.trained_on | trained_on | {"base_comparison": comparison}
    if regressions := model_regression.list_regressions(trained_on):
        raise ShoutwatchError(
            f"the fine-tuned model was not written: {'; '.join(regressions)}. Check the labels of "
            "the data, add more kinds of sound, or use fewer --steps"
        )
    return replace(model, trained_on=trained_on)


def _check_base(base: LearnedModel, data: TrainingData) -> None:
    if "adapted_on" in base.trained_on:
        raise ShoutwatchError(
            f"--from {base.name}: it has been adapted; train from the model that it was adapted "
            "from, and add the site's recordings to the data"
        )
    labels = {clip.label for clip in data.training.clips} & set(ALERT_LABELS)
    if missing := labels - set(base.mixtures):
        raise ShoutwatchError(f"{base.name} has no class {min(missing)}; train without --from")
    if not base.held_out.targets or not len(base.held_out.examples):
        raise ShoutwatchError(f"{base.name} stores no scenes to check with; train without --from")


def _extract_scenes(
    base: LearnedModel,
    part: DataPart,
    data: TrainingData,
    repeat_count: int,
    rng: np.random.Generator,
) -> tuple[PeakBlocks, np.ndarray]:
    """Return scenes of the clips of `part`, and whether each is a shout or a scream."""
    extractor = FeatureExtractor(base.front_end, base.mixtures, BLOCKS_PER_SCENE)

    scenes, indices = extract_scene_peaks(
        part.recorded_sounds, part.sounds, data.impulse_responses, extractor, rng, repeat_count
    )
    return scenes, np.array([part.sounds[index].is_target for index in indices])


def _fit_coefficients(
    base: LearnedModel,
    scenes: PeakBlocks,
    is_target: np.ndarray,
    replayed: list[PeakBlocks],
    recipe: TrainingRecipe,
) -> np.ndarray:
    """Return the GMMs in linear form, fitted to `scenes` and held in place on `replayed`."""
    initial = torch.tensor(to_linear_form(base.mixtures), dtype=torch.float32)
    coefficients = initial.clone().requires_grad_()
    is_alert_class = torch.tensor([name in ALERT_LABELS for name in base.mixtures])

    def compute_scores(features: Tensor, coefficients: Tensor) -> Tensor:
        """From blocks' mean features `[..., features]` to their scores."""
        components = torch.einsum("...d,ckd->...ck", features, coefficients[..., :-1])
        likelihoods = (components + coefficients[..., -1]).logsumexp(-1)
        return likelihoods[..., is_alert_class].amax(-1) - likelihoods[..., ~is_alert_class].amax(
            -1
        )

    features, labels = torch.tensor(scenes.compute_means()), torch.tensor(is_target).float()
    weights = torch.where(labels > 0, 1 - labels.mean(), labels.mean())  # balances the two sides
    replayed_features = [torch.tensor(part.compute_means()) for part in replayed]
    replayed_scores = [compute_scores(part, initial) for part in replayed_features]
    optimizer = torch.optim.Adam([coefficients])
    for step in trange(recipe.step_count, desc="fitting", leave=False, disable=None):
        logits = (
            compute_scores(features, coefficients).amax(1) - base.thresholds[DEFAULT_SENSITIVITY]
        )
        errors = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        loss = errors @ weights / weights.sum()
        for part, scores in zip(replayed_features, replayed_scores, strict=True):
            loss += recipe.replay_weight * functional.mse_loss(
                compute_scores(part, coefficients), scores
            )
        loss += recipe.anchor_weight * (coefficients - initial).square().sum()
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / recipe.step_count)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return coefficients.detach().double().numpy()


def _limit_false_alerts(
    base: LearnedModel, coefficients: np.ndarray, negatives: PeakBlocks
) -> dict[str, Gmm]:
    """Return the GMMs of `coefficients`, lowered until no more `negatives` alert than in `base`."""
    threshold = base.thresholds[DEFAULT_SENSITIVITY]
    base_count = int((negatives.score_scenes(base.mixtures) >= threshold).sum())
    scores = np.sort(negatives.score_scenes(to_mixtures(base.mixtures, coefficients)))[::-1]
    excess = max(scores[min(base_count, len(scores) - 1)] - threshold, 0)
    lowered = coefficients.copy()
    lowered[[name in ALERT_LABELS for name in base.mixtures], :, -1] -= excess
    return to_mixtures(base.mixtures, lowered)


def _compare_models(
    base: LearnedModel, model: LearnedModel, targets: PeakBlocks, negatives: PeakBlocks, where: str
) -> dict[str, Any]:
    """Log and return both models' errors at the default sensitivity, by the sound alone."""
    threshold = base.thresholds[DEFAULT_SENSITIVITY]
    misses, false_alerts = {"trials": len(targets)}, {"trials": len(negatives)}
    for key, mixtures in ("base", base.mixtures), ("model", model.mixtures):
        misses[key] = int((targets.score_scenes(mixtures) < threshold).sum()) if targets else 0
        false_alerts[key] = int((negatives.score_scenes(mixtures) >= threshold).sum())
    for description, counts in ("misses", misses), ("false alerts", false_alerts):
        log.info(
            "on %s, %s went from %d to %d of %d",
            *(where, description, counts["base"], counts["model"], counts["trials"]),
        )
    return {
        "format": model_regression.FORMAT,
        "base": base.name,
        "misses": misses,
        "false_alerts": false_alerts,
    }
