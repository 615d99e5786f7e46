"""Trains the background model: once per fold for calibration, and then on all speakers."""

import hashlib
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.augment.impulse_responses import build_impulse_responses
from shoutwatch_tools.augment.sites import make_sites, read_noises, select_noise_clips
from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.evaluation.speakers import trials
from shoutwatch_tools.evaluation.speakers.scoring import ScoredRound, score_rounds
from shoutwatch_tools.models.speaker import DenseLayer, SpeakerModel, apply_layers
from shoutwatch_tools.training.speakers.batches import SpeakerBatchSampler
from shoutwatch_tools.training.speakers.dataset import (
    SpeakerExample,
    make_examples,
    select_voice_clips,
)

log = logging.getLogger(__name__)

CALIBRATION_SITE_COUNT = 6
FRAMES_PER_EXAMPLE = 48
EMBEDDING_SIZE = 192
COHORT_SIZE = 768
SHRINKAGE = 0.3  # fraction of the mean within-speaker variance that is added to each eigenvalue
SHOUT_WEIGHT = 6.0  # weight of real shouts in the within-speaker covariance, which LDA suppresses


class SpeakerTrainer:
    """Trains speaker models on `clips` for `steps` batches each.

    `measured_responses` are room impulse responses to add to the synthetic ones. Each finished
    model is saved in `cache_directory`, if given, and later runs load it.
    """

    def __init__(
        self,
        clips: Sequence[Clip],
        measured_responses: Sequence[np.ndarray],
        steps: int,
        seed: int = 0,
        cache_directory: Path | None = None,
    ) -> None:
        self._clips = clips
        self._steps = steps
        self._seed = seed
        self._cache_directory = cache_directory
        self.folds = trials.assign_folds(clips)
        self._rounds = trials.make_rounds(clips, self.folds)
        trials.require_rounds(self._rounds)
        rng = np.random.default_rng(seed)
        impulse_responses = list(rng.permutation(build_impulse_responses(measured_responses, rng)))
        self._noises = read_noises(clips)
        self._sites = make_sites(impulse_responses, self._noises, rng)
        if cache_directory:
            cache_directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def fold_models(self) -> list[SpeakerModel]:
        """For each fold, a model trained without that fold's speakers."""
        return [self.train_model(excluded_fold=fold) for fold in range(trials.FOLD_COUNT)]

    def list_used_clips(self) -> list[Clip]:
        """List the voice and noise clips that training reads."""
        return select_voice_clips(self._clips) + select_noise_clips(self._clips)

    def compute_calibration_scores(self) -> list[ScoredRound]:
        """Score the trials with the fold models, at sites that training does not use."""
        return score_rounds(self._rounds, self.fold_models, self._sites[:CALIBRATION_SITE_COUNT])

    def train_model(self, excluded_fold: int | None = None) -> SpeakerModel:
        """Train a model on all speakers except those of `excluded_fold`, or load it from cache."""
        excluded_speakers = {name for name, fold in self.folds.items() if fold == excluded_fold}
        path = (
            self._cache_directory
            and self._cache_directory / f"{self._compute_cache_key(excluded_speakers)}.npz"
        )
        if path and path.exists():
            return SpeakerModel.load(path)
        from shoutwatch_tools.training.speakers.loop import train_layers  # imports torch

        examples = [
            example for example in self._examples if example.clip.speaker not in excluded_speakers
        ]
        if not examples:
            raise ShoutwatchError(
                f"all speakers are in fold {excluded_fold}, so none is left to train on; add more"
            )
        log.info(
            "training on %d examples, with %d speakers held out",
            len(examples),
            len(excluded_speakers),
        )
        sampler = SpeakerBatchSampler(examples, self._noises, np.random.default_rng(self._seed))
        model = build_voice_model(
            train_layers(sampler, self._steps, self._seed), sampler, self._seed
        )
        if path:
            write_file_atomically(path, model.to_bytes())
        return model

    @cached_property
    def _examples(self) -> list[SpeakerExample]:
        return make_examples(self._clips, self._sites[CALIBRATION_SITE_COUNT:], self._seed)

    def _compute_cache_key(self, excluded_speakers: set[str]) -> str:
        clips = [
            (clip.path.name, clip.path.stat().st_size, clip.label, clip.speaker, clip.start_s)
            for clip in self._clips
        ]
        digest = hashlib.sha256(
            repr((clips, sorted(excluded_speakers), self._steps, self._seed)).encode()
        )
        for site in self._sites:
            digest.update(site.impulse_response.tobytes())
        return digest.hexdigest()[:16]


def build_voice_model(
    hidden_layers: list[DenseLayer], sampler: SpeakerBatchSampler, seed: int
) -> SpeakerModel:
    """Complete `hidden_layers` with an output layer and a cohort, fitted on `sampler`'s examples.

    The output layer is a linear discriminant analysis of the last hidden layer's mean. It replaces
    the training head.
    """
    example_indices = np.arange(len(sampler.speaker_indices))
    pooled = np.concatenate(
        [
            apply_layers(hidden_layers, sampler.sample_inputs(batch_indices, FRAMES_PER_EXAMPLE))
            .reshape(len(batch_indices), FRAMES_PER_EXAMPLE, -1)
            .mean(1)
            for batch_indices in np.array_split(example_indices, len(example_indices) // 64 + 1)
        ]
    )
    mean = pooled.mean(axis=0)
    pooled -= mean
    projection = _fit_lda(pooled, sampler.speaker_indices, sampler.labels)
    cohort = np.random.default_rng(seed).choice(pooled, COHORT_SIZE) @ projection
    cohort /= np.linalg.norm(cohort, axis=1, keepdims=True)
    output_layer = DenseLayer(
        projection.astype(np.float32), (-mean @ projection).astype(np.float32)
    )
    return SpeakerModel([*hidden_layers, output_layer], cohort.astype(np.float32))


def _fit_lda(pooled: np.ndarray, speaker_indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    means = np.zeros((speaker_indices.max() + 1, pooled.shape[1]))
    np.add.at(means, speaker_indices, pooled)
    means /= np.bincount(speaker_indices)[:, None]
    weights = np.where(labels == "shout", SHOUT_WEIGHT, 1)
    within_class = (pooled - means[speaker_indices]) * np.sqrt(weights / weights.sum())[:, None]
    variances, eigenvectors = np.linalg.eigh(within_class.T @ within_class)
    whitening_matrix = eigenvectors / np.sqrt(variances + SHRINKAGE * variances.mean())
    between_class = means @ whitening_matrix
    return np.asarray(
        whitening_matrix @ np.linalg.eigh(between_class.T @ between_class)[1][:, -EMBEDDING_SIZE:]
    )
