"""Logs a network's miss rates on mixed scenes of the held-out sounds."""

import logging

import numpy as np
import torch

from shoutwatch_tools.corpus.clip import ALERT_LABELS
from shoutwatch_tools.models.learned.network import Network
from shoutwatch_tools.training.learned.excerpts import ExcerptSampler
from shoutwatch_tools.training.learned.loss import TrainingLoss, get_scored_mask
from shoutwatch_tools.training.learned.scenes import BatchMixer

log = logging.getLogger(__name__)

BATCH_COUNT = 24
FALSE_POSITIVE_RATE = 0.03  # at which the miss rates are given


class ValidationReporter:
    """Mixes scenes of the sounds of `sampler` once, so that every network gets the same ones."""

    def __init__(self, sampler: ExcerptSampler, classes: list[str]) -> None:
        recipe = sampler.recipe
        self._loss = TrainingLoss(sampler.sounds, classes, sampler.layout, recipe.device)
        self._labels = np.array([sound.label for sound in sampler.sounds])
        excerpt_count = min(BATCH_COUNT * recipe.stream_count * 3, 4 * len(self._labels))
        mixer = BatchMixer(sampler, excerpt_count, np.random.default_rng(recipe.seed))
        torch.manual_seed(recipe.seed)
        self._batches = [mixer.mix(recipe.stream_count) for _ in range(BATCH_COUNT)]

    def log_miss_rates(self, name: str, network: Network) -> None:
        """Log, under `name`, each alerting label's miss rate for `network` in evaluation mode."""
        peaks, sound_indices = self._score_scenes(network)
        labels = self._labels[sound_indices]
        threshold = np.quantile(peaks[~np.isin(labels, ALERT_LABELS)], 1 - FALSE_POSITIVE_RATE)
        rates = ", ".join(
            f"{label} {(peaks[labels == label] <= threshold).mean():.1%}"
            for label in ALERT_LABELS
            if label in labels
        )
        log.info("%s, held-out misses at %.0f%% false: %s", name, 100 * FALSE_POSITIVE_RATE, rates)

    @torch.no_grad()
    def _score_scenes(self, network: Network) -> tuple[np.ndarray, np.ndarray]:
        """Return each scene's peak logit, and the index of its sound."""
        peaks, sound_indices = [], []
        for batch in self._batches:
            mask = get_scored_mask(batch)
            peaks.append(self._loss.compute_scene_peaks(network(batch.log_mel), batch)[mask])
            sound_indices.append(batch.sound_indices[mask])
        return torch.cat(peaks).cpu().numpy(), torch.cat(sound_indices).cpu().numpy()
