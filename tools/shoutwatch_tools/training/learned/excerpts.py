"""Excerpts: sounds rendered at a random speed in a random room, and kept as mel power."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.chunks import split_into_chunks
from shoutwatch_tools.augment.effects import (
    Rng,
    apply_random_clipping,
    apply_random_impulse_response,
    change_speed,
)
from shoutwatch_tools.graph import ops
from shoutwatch_tools.models.learned.layout import WINDOW, WINDOW_SAMPLES, NetworkLayout
from shoutwatch_tools.training.learned.dataset import TrainingSound, sample_systematically
from shoutwatch_tools.training.learned.recipe import TrainingRecipe
from shoutwatch_tools.training.parallel import run_jobs

MAX_DURATION_S, BACKGROUND_DURATION_S, TAIL_S = 3.5, 8.0, 0.4
FADE_SAMPLES = 120


class Excerpts(NamedTuple):
    """Many excerpts, concatenated. The first row of `spectra` is silence."""

    spectra: Tensor  # [spectra, bands]; each excerpt's loud spectra have a mean sum of 1
    loud_mask: Tensor  # [spectra], where the sound itself, not its echo, is near its peak
    starts: Tensor  # [excerpts]
    lengths: Tensor  # [excerpts]
    mean_spectra: Tensor  # [excerpts, bands], the mean of the loud spectra
    sound_indices: Tensor  # [excerpts]


class _Excerpt(NamedTuple):
    spectra: np.ndarray  # bfloat16 values in int16, since numpy has no such type
    loud_mask: np.ndarray
    mean_spectrum: np.ndarray


class ExcerptSampler:
    def __init__(
        self,
        sounds: Sequence[TrainingSound],
        impulse_responses: np.ndarray,
        layout: NetworkLayout,
        recipe: TrainingRecipe,
    ) -> None:
        self.sounds, self.layout, self.recipe = sounds, layout, recipe
        self._impulse_responses = impulse_responses
        # A sparse product needs no BLAS, whose threads would compete with the worker processes.
        self._filters = sparse.csr_array(layout.build_filterbank())
        self._peak_indices = [sound.peak_index for sound in sounds]

    def sample_foregrounds(self, count: int, rng: Rng) -> Excerpts:
        """Render `count` excerpts of up to 3.5 s, on the recipe's device."""
        weights = [sound.foreground_weight for sound in self.sounds]
        return self._sample_excerpts(self._render_foreground, weights, count, rng)

    def sample_backgrounds(self, count: int, rng: Rng) -> Excerpts:
        """Render `count` excerpts of up to 8 s of stationary sounds, on the recipe's device."""
        weights = [sound.background_weight for sound in self.sounds]
        return self._sample_excerpts(self._render_background, weights, count, rng)

    def compute_mel_power(self, audio: np.ndarray) -> np.ndarray:
        """Return `[spectra, bands]`, as the graph has them before its logarithm."""
        hop_samples = self.layout.spectrum_hop
        padded = np.pad(audio, (WINDOW_SAMPLES - hop_samples, 0))
        frames = ops.frame(padded, WINDOW_SAMPLES, hop_samples) * WINDOW.astype(np.float32)
        power = ops.power_spectrum(frames, WINDOW_SAMPLES)
        return np.ascontiguousarray(power @ self._filters, np.float32)

    def _sample_excerpts(
        self,
        render: Callable[[int, Rng], _Excerpt],
        weights: Sequence[float],
        count: int,
        rng: Rng,
    ) -> Excerpts:
        indices = sample_systematically(weights, count, rng)
        excerpts = run_jobs(lambda n, job_rng: render(indices[n], job_rng), count, rng, "excerpts")
        spectra, loud_masks, mean_spectra = zip(*excerpts, strict=True)
        lengths = np.array(list(map(len, spectra)))
        arrays = (
            np.concatenate([np.zeros((1, self.layout.bands), np.int16), *spectra]),
            np.concatenate([[False], *loud_masks]),
            lengths.cumsum() - lengths + 1,
            lengths,
            np.stack(mean_spectra),
            indices,
        )
        result = Excerpts(*(torch.from_numpy(array).to(self.recipe.device) for array in arrays))
        return result._replace(spectra=result.spectra.view(torch.bfloat16))

    def _render_foreground(self, index: int, rng: Rng) -> _Excerpt:
        recipe, hop_samples = self.recipe, self.layout.spectrum_hop
        is_truncated = rng.random() < recipe.truncation_probability
        duration_s = rng.uniform(0.45, 1.3) if is_truncated else MAX_DURATION_S
        keep_peak = is_truncated or self.sounds[index].is_target
        dry = self._sample_segment(index, duration_s, keep_peak, rng)
        if rng.random() < recipe.repeat_probability:
            period = np.pad(dry, (0, int(rng.integers(1, RATE_HZ // 2))))
            dry = np.tile(period, max(int(MAX_DURATION_S * RATE_HZ / len(period)), 1))
        dry = np.pad(dry, (int(rng.integers(hop_samples)), round(TAIL_S * RATE_HZ)))
        dry = apply_random_clipping(dry, recipe.clipping_probability, rng)
        wet = apply_random_clipping(self._add_reverb(dry, rng), recipe.clipping_probability, rng)
        hop_power = np.square(split_into_chunks(dry, hop_samples)).sum(1)
        power = np.convolve(hop_power, np.ones(4), "same")
        return _make_excerpt(self.compute_mel_power(wet), power >= power.max() / 30)

    def _render_background(self, index: int, rng: Rng) -> _Excerpt:
        segment = self._sample_segment(index, BACKGROUND_DURATION_S, False, rng)
        power = self.compute_mel_power(self._add_reverb(segment, rng))[2:]
        return _make_excerpt(power, np.ones(len(power), bool))

    def _add_reverb(self, audio: np.ndarray, rng: Rng) -> np.ndarray:
        probability = self.recipe.reverb_probability
        return apply_random_impulse_response(audio, self._impulse_responses, probability, rng)

    def _sample_segment(
        self, index: int, duration_s: float, keep_peak: bool, rng: Rng
    ) -> np.ndarray:
        audio = self.sounds[index].audio
        speed = np.exp(rng.triangular(-1, 0, 1) * self.recipe.max_log_speed)
        sample_count = min(int(duration_s * RATE_HZ * speed), len(audio))
        start = rng.uniform(0, len(audio) - sample_count)
        if keep_peak:
            start = self._peak_indices[index] - sample_count * rng.uniform(0.2, 0.7)
            start = np.clip(start, 0, len(audio) - sample_count)
        segment = change_speed(audio[int(start) :][:sample_count], speed)
        ramp = np.arange(len(segment), dtype=np.float32) / FADE_SAMPLES
        return segment * np.minimum(ramp, ramp[::-1]).clip(max=1)


def _make_excerpt(power: np.ndarray, loud_mask: np.ndarray) -> _Excerpt:
    mean_spectrum = power[loud_mask].mean(0) + np.float32(1e-20)
    total = mean_spectrum.sum()
    high_bits = ((power / total).view(np.int32) + 0x8000) >> 16  # rounded to bfloat16
    return _Excerpt(high_bits.astype(np.int16), loud_mask, mean_spectrum / total)
