"""Samples training frames, with a new random filter and noise for each draw.

Any property that stayed constant in an example would let the network identify the example by it.
"""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter1d

from shoutwatch.speakers.frames import normalize_peak
from shoutwatch_tools.models.speaker import (
    BAND_COUNT,
    CONTEXT_FRAMES,
    FRAMING,
    compute_log_mel,
    normalize_level,
)
from shoutwatch_tools.training.speakers.dataset import SpeakerExample

SPAN_FRAMES = (20, 100)  # range of the number of voice frames that one draw is sampled from
# Standard deviations in nats of the random filter's smooth and per-band components.
SMOOTH_FILTER_STD = 0.35
BAND_FILTER_STD = 0.15
NOISE_PROBABILITY = 0.4
SNR_DB = (5.0, 30.0)
NOISE_SHIFT_BANDS = 12  # maximum random frequency shift, which diversifies tonal noises


class SpeakerBatchSampler:
    """Samples network inputs from `examples`, mixed with `noises` (16 kHz audio)."""

    def __init__(
        self,
        examples: Sequence[SpeakerExample],
        noises: Sequence[np.ndarray],
        rng: np.random.Generator,
    ) -> None:
        self._rng = rng
        self.speaker_indices = np.unique(
            [example.speaker_id for example in examples], return_inverse=True
        )[1]
        self.labels = np.array([example.clip.label for example in examples])
        self._voices = _FrameStore(
            [example.log_mel for example in examples],
            [example.voice_frame_indices for example in examples],
        )
        mels = [compute_log_mel(FRAMING.pad_context(normalize_peak(noise))) for noise in noises]
        self._noises = _FrameStore(mels, [np.arange(len(mel) - 2) for mel in mels])
        # Oversample the scarce raised voices, and undersample speakers with many clips.
        label_weights = np.select([self.labels == "shout", self.labels == "scream"], [4, 2], 1)
        self._cumulative_weights = np.cumsum(
            label_weights / np.bincount(self.speaker_indices)[self.speaker_indices] ** 0.25
        )

    def sample_indices(self, count: int) -> np.ndarray:
        """Sample `count` example indices with replacement."""
        return np.searchsorted(
            self._cumulative_weights, self._rng.random(count) * self._cumulative_weights[-1]
        )

    def sample_inputs(self, example_indices: np.ndarray, frame_count: int) -> np.ndarray:
        """Sample network inputs, `[examples * frame_count, CONTEXT_FRAMES * BAND_COUNT]`."""
        rng = self._rng
        count = len(example_indices)
        power = self._voices.sample_frames(example_indices, frame_count, rng)
        power = power * self._sample_filters(count)
        noisy_indices = np.flatnonzero(rng.random(count) < NOISE_PROBABILITY)
        noise = self._noises.sample_frames(
            rng.integers(len(self._noises), size=len(noisy_indices)), frame_count, rng
        )
        bands = np.arange(BAND_COUNT) + rng.integers(-NOISE_SHIFT_BANDS, NOISE_SHIFT_BANDS + 1)
        noise = noise[..., bands.clip(0, BAND_COUNT - 1)] * self._sample_filters(len(noisy_indices))
        ratio = power[noisy_indices].mean(axis=(1, 2, 3)) / noise.mean(axis=(1, 2, 3))
        gain = (ratio * 10 ** (-rng.uniform(*SNR_DB, len(noisy_indices)) / 10)).astype(np.float32)
        power[noisy_indices] += noise * gain[:, None, None, None]
        return np.asarray(
            normalize_level(np.log(power).reshape(-1, CONTEXT_FRAMES * BAND_COUNT))[0]
        )

    def _sample_filters(self, count: int) -> np.ndarray:
        smooth, per_band = self._rng.standard_normal((2, count, 1, 1, BAND_COUNT), np.float32)
        smooth = gaussian_filter1d(smooth, 8, mode="wrap") * 5.3  # back to unit variance
        return np.asarray(np.exp(SMOOTH_FILTER_STD * smooth + BAND_FILTER_STD * per_band))


class _FrameStore:
    """The concatenated mel power of many sounds, and the frame indices to sample from in each."""

    def __init__(self, log_mels: Sequence[np.ndarray], frame_indices: Sequence[np.ndarray]) -> None:
        self._power = np.concatenate(log_mels, dtype=np.float32)
        np.exp(self._power, out=self._power)
        offsets = np.cumsum([0, *map(len, log_mels)])[:-1]
        self._rows = np.concatenate(
            [offset + indices for offset, indices in zip(offsets, frame_indices, strict=True)]
        )
        self._lengths = np.array([len(indices) for indices in frame_indices])
        self._starts = np.cumsum(self._lengths) - self._lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def sample_frames(
        self, sound_indices: np.ndarray, frame_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample frames across a random span of each sound in `sound_indices`.

        The result is `[sounds, frame_count, CONTEXT_FRAMES, BAND_COUNT]`.
        """
        lengths = self._lengths[sound_indices, None]
        spans = np.minimum(lengths, rng.integers(*SPAN_FRAMES, lengths.shape))
        jitter = rng.random((len(sound_indices), frame_count))
        positions = (np.arange(frame_count) + jitter) / frame_count
        offsets = rng.random(lengths.shape) * (lengths - spans) + positions * spans
        rows = self._rows[self._starts[sound_indices, None] + offsets.astype(int)]
        return np.asarray(self._power[rows[..., None] + np.arange(CONTEXT_FRAMES)])
