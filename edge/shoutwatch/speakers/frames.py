"""Framing, voice activity detection and pooling for speaker embeddings."""

from dataclasses import dataclass

import numpy as np

from shoutwatch.audio import RATE_HZ

MAX_DURATION_S = 8  # longer audio adds little accuracy, and costs CPU time on a sensor

# Limits on a voice frame's log energy, in nats of power (1 nat is 4.3 dB).
MAX_NATS_BELOW_PEAK = 5.75
MIN_NATS_ABOVE_FLOOR = 0.9
# Frames this near the peak are always voice, because a sustained scream has no noise floor.
PEAK_MARGIN_NATS = 2.3

NOISE_FRACTION = 0.15  # this fraction of the frames, the quietest, represents the background
MIN_NOISE_FRAMES = 3


@dataclass(frozen=True, eq=False)
class PooledEmbedding:
    """The mean frame embeddings of one sound, each `[dimensions]` and of unit length."""

    voice: np.ndarray  # over the voice frames
    noise: np.ndarray  # over the background frames
    seconds: float  # total duration of the voice frames


@dataclass(frozen=True)
class SpeakerFraming:
    """The input size of the embedding graph. The field names are keys of the manifest."""

    hop_samples: int
    call_frames: int
    overlap_samples: int  # context that one graph call needs in addition to its hops

    @property
    def call_samples(self) -> int:
        return self.call_frames * self.hop_samples + self.overlap_samples

    def aggregate_frames(self, embeddings: np.ndarray, log_energy: np.ndarray) -> PooledEmbedding:
        """Average `embeddings` `[frames, dimensions]` over the voice and the background frames.

        `log_energy` `[frames]`, in nats, selects both sets of frames.
        """
        voice_mask = compute_voice_mask(log_energy)
        noise_mask = log_energy <= np.sort(log_energy)[int(NOISE_FRACTION * len(voice_mask))]
        # A sound without pauses may be mostly noise, so its quietest voice frames are then kept.
        if (noise_mask & ~voice_mask).sum() >= MIN_NOISE_FRAMES:
            noise_mask &= ~voice_mask
        return PooledEmbedding(
            voice=normalize_length(embeddings[voice_mask].sum(axis=0)),
            noise=normalize_length(embeddings[noise_mask].sum(axis=0)),
            seconds=int(voice_mask.sum()) * self.hop_samples / RATE_HZ,
        )

    def pad_context(self, samples: np.ndarray) -> np.ndarray:
        """Pad `samples` with zeros on both sides, so that each hop yields one frame."""
        left_padding = self.overlap_samples // 2
        return np.pad(samples, (left_padding, self.overlap_samples - left_padding))

    def split_into_chunks(self, samples: np.ndarray) -> np.ndarray:
        """Split `samples` into overlapping graph inputs, `[calls, call_samples]`."""
        step_samples = self.call_frames * self.hop_samples
        padded_samples = self.pad_context(np.pad(samples, (0, -len(samples) % step_samples)))
        windows = np.lib.stride_tricks.sliding_window_view(padded_samples, self.call_samples)
        return windows[::step_samples]


def normalize_length(vector: np.ndarray) -> np.ndarray:
    """Scale `vector` to unit length. A zero vector stays zero."""
    return vector / (np.linalg.norm(vector) or 1)


def select_loudest_segment(samples: np.ndarray) -> np.ndarray:
    """Return the MAX_DURATION_S seconds of `samples` with the highest energy, or all if fewer."""
    step_samples = RATE_HZ // 4
    step_count = 4 * MAX_DURATION_S
    if len(samples) <= step_samples * step_count:
        return samples
    usable_count = len(samples) // step_samples * step_samples
    energy = samples[:usable_count].reshape(-1, step_samples).var(axis=1)
    first_step = int(np.convolve(energy, np.ones(step_count), "valid").argmax())
    return samples[first_step * step_samples : (first_step + step_count) * step_samples]


def normalize_peak(samples: np.ndarray) -> np.ndarray:
    """Remove the DC offset of `samples` and scale their peak to 1, so that gain has no effect."""
    centered = samples - samples.mean()
    return (centered / (np.abs(centered).max() + 1e-12)).astype(np.float32)


def compute_voice_mask(log_energy: np.ndarray) -> np.ndarray:
    """Return which frames are voice, `[frames]`, from their `log_energy` in nats."""
    sorted_energy = np.sort(log_energy)
    # The fourth highest value, so that a click or a slammed door does not set the peak.
    peak = sorted_energy[-min(4, len(sorted_energy))]
    floor = sorted_energy[len(sorted_energy) // 10]
    floor_threshold = min(floor + MIN_NATS_ABOVE_FLOOR, peak - PEAK_MARGIN_NATS)
    return np.asarray(log_energy >= max(peak - MAX_NATS_BELOW_PEAK, floor_threshold))
