"""Mixes excerpts into streams: one scene after another, over a background, through a microphone.

Mixing adds mel powers, which is many times quicker than mixing audio and taking its spectrum.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shoutwatch.audio import RATE_HZ
from shoutwatch_tools.augment import dynamics
from shoutwatch_tools.augment.effects import Rng
from shoutwatch_tools.augment.timbre import (
    TimbreAugmenter,
    sample_bernoulli,
    sample_uniform,
    to_power_ratio,
)
from shoutwatch_tools.models.learned.layout import FULL_SCALE_POWER, MEL_EPS
from shoutwatch_tools.training.learned.excerpts import ExcerptSampler

FRAME_COUNT = 240  # in a stream: 19.2 s
MAX_SCENES = 20  # in a stream
MAX_LOG_TEMPO = 0.15  # the largest change of tempo, as a natural logarithm
MAX_NEAR_FIELD_GAIN_DB = 25.0  # as for a scream beside the microphone in a quiet room
# Relative to that of two noises. If it were constant, the network would judge a faint voice by it.
INTERFERENCE_SCALE = (0.2, 1.2)
NOISE_DBFS = (-65.0, -25.0)
QUANTIZATION_NOISE_DBFS = -101.0  # of 16-bit audio
MAX_MASK_BANDS = 10
FOREGROUNDS_PER_BACKGROUND = 18
NOISE_ONLY_PROBABILITY = 0.25


class Batch(NamedTuple):
    log_mel: Tensor  # [streams, spectra, bands]
    band_mask: Tensor  # [streams, spectra, bands], 0 where a band is hidden from the network
    scene_indices: Tensor  # [streams, frames]; a scene lasts from its onset to the next
    loud_mask: Tensor  # [streams, frames], where the scene's foreground is loud
    sound_indices: Tensor  # [scenes], the foreground of each
    is_complete: Tensor  # [scenes], whether enough of it comes before the stream ends


class _ExcerptSequence(NamedTuple):
    power: Tensor  # [streams, spectra, bands]
    scene_indices: Tensor  # [streams, spectra]
    loud_mask: Tensor  # [streams, spectra]
    excerpt_indices: Tensor  # [scenes]
    is_complete: Tensor  # [scenes]


class BatchMixer:
    """Renders `excerpt_count` excerpts with `rng`, and then draws from torch's global generator."""

    def __init__(self, sampler: ExcerptSampler, excerpt_count: int, rng: Rng) -> None:
        layout, self._recipe = sampler.layout, sampler.recipe
        self._spectra_per_frame = layout.hop_samples // layout.spectrum_hop
        self._spectrum_count = FRAME_COUNT * self._spectra_per_frame
        self._foregrounds = sampler.sample_foregrounds(excerpt_count, rng)
        background_count = excerpt_count // FOREGROUNDS_PER_BACKGROUND + 1
        self._backgrounds = sampler.sample_backgrounds(background_count, rng)
        noises = rng.standard_normal((2, 120 * RATE_HZ), "f")
        with torch.device(self._recipe.device):
            self._timbre = TimbreAugmenter(layout.build_filterbank())
            is_target = torch.tensor([sound.is_target for sound in sampler.sounds])
            self._is_target = is_target[self._foregrounds.sound_indices]
            self._all_indices = torch.arange(excerpt_count)
            first, second, both = (
                torch.tensor(sampler.compute_mel_power(noise)) for noise in (*noises, noises.sum(0))
            )
        self._distractor_indices = self._all_indices[~self._is_target]
        self._white_noise = first / first.mean(0)
        # Two sounds add or cancel by their phases, alike in neighboring bands and spectra.
        self._interference = (both - first - second) / (first * second).sqrt()

    def mix(self, stream_count: int) -> Batch:
        """Return a new batch of `stream_count` streams, on the recipe's device."""
        with torch.device(self._recipe.device):
            return self._mix(stream_count)

    def _mix(self, stream_count: int) -> Batch:
        recipe, scene_count = self._recipe, stream_count * MAX_SCENES
        microphone_gains = self._timbre.sample_band_limit_gains(
            0.6 * recipe.band_limit_probability, stream_count, 1
        )
        sequence = self._sample_sequence(self._all_indices, microphone_gains)
        scenes = sequence.scene_indices

        def sample_by_scene(low: float, high: float) -> Tensor:
            return sample_uniform(low, high, scene_count, 1)[scenes]

        def select_scenes(probability: float) -> Tensor:
            return sample_bernoulli(probability, scene_count, 1)[scenes]

        shift = recipe.formant_shift_bands * torch.randn(scene_count, 1)[scenes]
        foreground = self._timbre.shift_formants(sequence.power, shift)
        distractor = self._sample_sequence(self._distractor_indices, microphone_gains).power
        distractor_gain = to_power_ratio(sample_by_scene(-20, 0))
        foreground += distractor * (distractor_gain * select_scenes(recipe.distractor_probability))
        bursts = dynamics.sample_static_bursts(recipe.static_probability, scenes, scene_count)
        foreground += bursts * self._sample_static_noise(microphone_gains)
        near_db = sample_by_scene(0, MAX_NEAR_FIELD_GAIN_DB)
        near_db *= select_scenes(recipe.near_field_probability)
        snr = to_power_ratio(sample_by_scene(*recipe.snr_range_db) + near_db)
        foreground *= snr

        level = to_power_ratio(sample_uniform(*NOISE_DBFS, stream_count, 1, 1))
        quantization_noise = 10 ** (QUANTIZATION_NOISE_DBFS / 10) / level
        noise = self._sample_background(microphone_gains, quantization_noise)
        power = (foreground * noise).sqrt_()
        power *= self._sample_segments(self._interference, stream_count)
        power.mul_(sample_by_scene(*INTERFERENCE_SCALE)).add_(foreground).add_(noise).clamp_(0)
        gate = dynamics.sample_noise_gate(recipe.noise_gate_probability, power, snr)
        power *= dynamics.sample_noise_suppression(
            recipe.noise_suppression_probability, power, noise
        )
        compression = dynamics.sample_compression(recipe.compression_probability, power)
        power *= compression * gate * level * FULL_SCALE_POWER

        band_count = power.shape[2]
        mask_width = sample_by_scene(0, MAX_MASK_BANDS)
        mask_width *= select_scenes(recipe.band_mask_probability)
        mask_distance = (torch.arange(band_count) - sample_by_scene(0, band_count)).abs_()
        return Batch(
            log_mel=power.add_(MEL_EPS).log_(),
            band_mask=mask_distance >= mask_width / 2,
            scene_indices=scenes[:, :: self._spectra_per_frame],
            loud_mask=sequence.loud_mask.view(stream_count, FRAME_COUNT, -1).any(2),
            sound_indices=self._foregrounds.sound_indices[sequence.excerpt_indices],
            is_complete=sequence.is_complete,
        )

    def _sample_sequence(self, candidates: Tensor, microphone_gains: Tensor) -> _ExcerptSequence:
        """Lay excerpts in a row, each at its own tempo and timbre. Times are in spectra."""
        excerpts, stream_count = self._foregrounds, len(microphone_gains)
        shape = (stream_count, MAX_SCENES)
        excerpt_indices = candidates[torch.randint(len(candidates), shape)]
        is_target = self._is_target[excerpt_indices]
        tempo = sample_uniform(-MAX_LOG_TEMPO, MAX_LOG_TEMPO, *shape).exp()
        length = (excerpts.lengths[excerpt_indices] / tempo).long()
        pause = sample_uniform(5, 40, *shape) + 25 * is_target
        pause += sample_bernoulli(0.12, *shape) * sample_uniform(30, 110, *shape)
        frame_counts = ((length + pause) / self._spectra_per_frame).ceil().long()
        lead_in_frames = sample_uniform(-10, 25, stream_count, 1).clamp(0).long()
        onset = (lead_in_frames + frame_counts.cumsum(1) - frame_counts) * self._spectra_per_frame
        is_complete = onset + length.where(is_target, length.clamp(max=50)) <= self._spectrum_count

        time = torch.arange(self._spectrum_count).repeat(stream_count, 1)
        scenes = (torch.searchsorted(onset, time, right=True) - 1).clamp(0)
        scenes += MAX_SCENES * torch.arange(stream_count)[:, None]
        offset = time - onset.take(scenes)
        rows = excerpts.starts[excerpt_indices].take(scenes) + (offset * tempo.take(scenes)).long()
        rows *= (offset >= 0) & (offset < length.take(scenes))
        gains = self._sample_gains(excerpts.mean_spectra[excerpt_indices], microphone_gains)
        power = _select_rows(excerpts.spectra, rows) * _select_rows(gains.flatten(0, 1), scenes)
        return _ExcerptSequence(
            power,
            scenes,
            excerpts.loud_mask[rows],
            excerpt_indices.flatten(),
            is_complete.flatten(),
        )

    def _sample_background(self, microphone_gains: Tensor, quantization_noise: Tensor) -> Tensor:
        """Return a looped background plus colored noise, of unit power."""
        backgrounds, timbre, stream_count = self._backgrounds, self._timbre, len(microphone_gains)
        shape = (stream_count, 1, 1)
        indices = torch.randint(len(backgrounds.starts), (stream_count, 1))
        start = torch.randint(self._spectrum_count, (stream_count, 1))
        offset = (start + torch.arange(self._spectrum_count)) % backgrounds.lengths[indices]
        background = _select_rows(backgrounds.spectra, backgrounds.starts[indices] + offset)

        noise_fraction = to_power_ratio(sample_uniform(-35, -3, *shape))
        noise_fraction.masked_fill_(sample_bernoulli(NOISE_ONLY_PROBABILITY, *shape), 1)
        white = timbre.band_widths / timbre.band_widths.sum()
        slope = (timbre.center_frequencies_hz + 60) ** sample_uniform(-2.4, 0.2, *shape)
        noise = white * slope * timbre.sample_equalizer_gains(stream_count, 1) * microphone_gains
        noise = noise * noise_fraction / noise.sum(2, keepdim=True) + white * quantization_noise

        gains = self._sample_gains(backgrounds.mean_spectra[indices], microphone_gains)
        background *= gains * (1 - noise_fraction)
        background.addcmul_(self._sample_segments(self._white_noise, stream_count), noise)
        return background * ~sample_bernoulli(self._recipe.no_background_probability, *shape)

    def _sample_static_noise(self, microphone_gains: Tensor) -> Tensor:
        """Return noise of unit power, with another spectrum for each stream."""
        stream_count = len(microphone_gains)
        gains = self._timbre.sample_equalizer_gains(stream_count, 1) * microphone_gains
        spectrum = self._timbre.band_widths * gains
        noise = self._sample_segments(self._white_noise, stream_count)
        return noise * (spectrum / spectrum.sum(2, keepdim=True))

    def _sample_gains(self, mean_spectra: Tensor, microphone_gains: Tensor) -> Tensor:
        """Return band gains that change each excerpt's timbre and keep its level."""
        timbre, recipe, shape = self._timbre, self._recipe, mean_spectra.shape[:2]
        gains = timbre.sample_equalizer_gains(*shape) * microphone_gains
        gains *= timbre.sample_band_limit_gains(recipe.band_limit_probability, *shape)
        gains *= timbre.sample_wall_gains(recipe.wall_probability, *shape)
        return gains / (gains * mean_spectra).sum(2, keepdim=True)

    def _sample_segments(self, spectra: Tensor, stream_count: int) -> Tensor:
        starts = torch.randint(len(spectra) - self._spectrum_count, (stream_count, 1))
        return _select_rows(spectra, starts + torch.arange(self._spectrum_count))


def _select_rows(table: Tensor, indices: Tensor) -> Tensor:
    return torch.embedding(table, indices).float()
