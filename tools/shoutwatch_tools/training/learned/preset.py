"""`train --preset default`: from data to a model with thresholds."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shoutwatch.audio.synthesis import synthesize_demo_scene
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus.clip import ALERT_LABELS
from shoutwatch_tools.graph.evaluate import stream_graph
from shoutwatch_tools.models.gmm import Gmm
from shoutwatch_tools.models.learned.extractor import FeatureExtractor
from shoutwatch_tools.models.learned.front_end import LearnedFrontEnd
from shoutwatch_tools.models.learned.held_out import HeldOutFeatures, PeakBlocks
from shoutwatch_tools.models.learned.layout import CALL_SAMPLES, MEL_EPS, NetworkLayout
from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.models.learned.network import Network
from shoutwatch_tools.training.learned.data import TrainingData
from shoutwatch_tools.training.learned.dataset import list_classes
from shoutwatch_tools.training.learned.excerpts import ExcerptSampler
from shoutwatch_tools.training.learned.loop import Trainer
from shoutwatch_tools.training.learned.loss import TrainingLoss
from shoutwatch_tools.training.learned.loudness import create_prior_weights
from shoutwatch_tools.training.learned.recipe import TrainingRecipe
from shoutwatch_tools.training.learned.scene_report import ValidationReporter
from shoutwatch_tools.training.learned.validation import (
    BLOCKS_PER_SCENE,
    extract_example_peaks,
    extract_scene_peaks,
)
from shoutwatch_tools.training.learned.warm_start import load_weights, restore_batch_norm
from shoutwatch_tools.training.learned.whitening import whiten_features
from shoutwatch_tools.training.provenance import build_provenance, get_base_sources
from shoutwatch_tools.training.thresholds import choose_thresholds, log_held_out

FALSE_POSITIVE_RATES = (0.002, 0.004, 0.008, 0.016, 0.032)  # of held-out scenes, by sensitivity
STATISTICS_BATCH_COUNT = 4  # for the normalization of a warm start
MAX_STORED_TARGETS, MAX_STORED_NEGATIVES = 1000, 600  # scenes in the bundle, at 1.2 KB each


def choose_device(requested: str | None) -> str:
    """Return `requested` if torch can use it. Without a request, return a GPU if there is one."""
    device = requested or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        if torch.zeros(1, device=device).device.type not in ("cpu", "cuda"):
            raise RuntimeError("only cpu and cuda are supported")
    except (RuntimeError, AssertionError) as error:  # a CPU build of torch asserts
        cause = str(error).partition("\n")[0]
        raise ShoutwatchError(f"--device {device}: {cause}; try --device cpu") from error
    return device


def train_default(
    data: TrainingData,
    recipe: TrainingRecipe,
    checkpoint_directory: Path,
    name: str,
    base: LearnedModel | None = None,
) -> LearnedModel:
    """Return a model called `name`, with thresholds for the sound alone.

    With `base`, training starts from its network, and its loudness weights are kept.
    Checkpoints of the same run in `checkpoint_directory` are resumed.
    """
    layout = base.front_end.layout if base else NetworkLayout()
    classes = list_classes(data.training.sounds)
    sampler, validation_sampler = (
        ExcerptSampler(part.sounds, data.impulse_responses, layout, recipe)
        for part in (data.training, data.validation)
    )
    loss = TrainingLoss(data.training.sounds, classes, layout, recipe.device)
    fingerprint = data.compute_fingerprint(recipe) + (base.front_end.compute_id() if base else "")
    trainer = Trainer(sampler, loss, checkpoint_directory, fingerprint)
    reporter, network = ValidationReporter(validation_sampler, classes), trainer.create_network()
    if base:
        load_weights(network.eval(), base, classes)
        reporter.log_miss_rates(base.name, network)
        batch = trainer.get_mixer(0).mix(STATISTICS_BATCH_COUNT * recipe.stream_count)
        restore_batch_norm(network, batch.log_mel)
        network.convs[: recipe.frozen_conv_count].requires_grad_(False)
    network = trainer.train(network)
    reporter.log_miss_rates(name, network)
    network.cpu()
    front_end = LearnedFrontEnd(layout, network.to_arrays())
    _check_graph(front_end, network, sampler)
    model = _build_model(front_end, _extract_mixtures(network, classes), data, recipe, name)
    loudness = (
        create_prior_weights(replace(model, loudness=base.loudness))
        if base and base.loudness
        else None
    )
    return replace(model, trained_on=_describe_training(data, base), loudness=loudness)


def _describe_training(data: TrainingData, base: LearnedModel | None) -> dict[str, Any]:
    """Return `trained_on`. The terms and recordings of `base` carry over, but not its counts."""
    clips = [*data.training.clips, *data.validation.clips]
    provenance = build_provenance(clips, base.trained_on | {"clips": {}} if base else None)
    if base:
        provenance["base_sources"] = get_base_sources(base.trained_on)
    return provenance


def _build_model(
    front_end: LearnedFrontEnd,
    mixtures: Mapping[str, Gmm],
    data: TrainingData,
    recipe: TrainingRecipe,
    name: str,
) -> LearnedModel:
    rng, validation = np.random.default_rng(recipe.seed), data.validation
    extractor = FeatureExtractor(front_end, mixtures, BLOCKS_PER_SCENE)
    peaks, sound_indices = extract_scene_peaks(
        validation.recorded_sounds, validation.sounds, data.impulse_responses, extractor, rng
    )
    front_end, mixtures, peaks = whiten_features(front_end, mixtures, peaks)
    labels = np.array([validation.sounds[index].label for index in sound_indices])
    scores, is_target = peaks.score_scenes(mixtures), np.isin(labels, ALERT_LABELS)
    thresholds = choose_thresholds(scores[is_target], scores[~is_target], FALSE_POSITIVE_RATES)
    log_held_out(scores[is_target], scores[~is_target], thresholds)
    examples = extract_example_peaks(data.training.sounds, front_end, mixtures, rng)
    held_out = _select_held_out(peaks, labels, scores, examples)
    return LearnedModel(front_end, mixtures, thresholds, held_out, name, trained_on={})


def _extract_mixtures(network: Network, classes: list[str]) -> dict[str, Gmm]:
    weights = network.compute_log_weights().detach().double().exp().numpy()
    means = network.means.detach().double().numpy()
    return {c: Gmm(weights[i], means[i], np.ones_like(means[i])) for i, c in enumerate(classes)}


def _select_held_out(
    peaks: PeakBlocks, labels: np.ndarray, scores: np.ndarray, examples: PeakBlocks
) -> HeldOutFeatures:
    targets = {c: peaks[labels == c][:MAX_STORED_TARGETS] for c in ALERT_LABELS if c in labels}
    negatives = np.flatnonzero(~np.isin(labels, ALERT_LABELS))
    hardest = negatives[np.argsort(-scores[negatives])[:MAX_STORED_NEGATIVES]]
    return HeldOutFeatures(targets, peaks[hardest], len(negatives), examples)


@torch.no_grad()
def _check_graph(front_end: LearnedFrontEnd, network: Network, sampler: ExcerptSampler) -> None:
    audio = synthesize_demo_scene()[0][: 40 * CALL_SAMPLES]
    log_mel = torch.tensor(np.log(sampler.compute_mel_power(audio) + MEL_EPS))
    expected = network(log_mel[None]).features[0].numpy()
    actual = stream_graph(front_end.build_features_graph(), audio)["features"]
    if not (error := np.abs(actual - expected).max()) < 0.05:
        raise ShoutwatchError(f"the graph's features differ from the network's by {error:.2g}")
