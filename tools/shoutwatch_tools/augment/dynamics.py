"""What microphones, their cables and their processing do to mel power over time.

Power is `[streams, spectra, bands]`, over a background of unit power, at 50 spectra a second.
"""

import torch
from torch import Tensor
from torch.nn import functional

from shoutwatch_tools.augment.timbre import sample_bernoulli, sample_uniform, to_power_ratio


def sample_static_bursts(probability: float, scene_indices: Tensor, scene_count: int) -> Tensor:
    """Return the power of periodic crackle, relative to each scene's foreground."""
    period = sample_uniform(15, 90, scene_count)[scene_indices]
    length = sample_uniform(1, 9, scene_count)[scene_indices]
    level = to_power_ratio(sample_uniform(-8, 12, scene_count))
    level *= sample_bernoulli(probability, scene_count)
    is_burst = torch.arange(scene_indices.shape[1]) % period < length
    return (is_burst * level[scene_indices])[..., None]


def sample_compression(probability: float, power: Tensor) -> Tensor:
    """Return the gain of a compressor or AGC, which falls at once over a knee and climbs back."""
    stream_count, spectrum_count, _ = power.shape
    excess_db = 10 * torch.log10(power.sum(2) + 1e-9) - sample_uniform(0, 32, stream_count, 1)
    slope = sample_uniform(0.5, 1.5, stream_count, 1).clamp(max=1)  # from 2:1 to levelling
    release_db = torch.arange(spectrum_count) * sample_uniform(-3, 0.3, stream_count, 1).exp()
    gain_db = (-slope * excess_db.clamp(0, 40) - release_db).cummin(1).values + release_db
    return to_power_ratio(gain_db * sample_bernoulli(probability, stream_count, 1))[..., None]


def sample_noise_suppression(probability: float, power: Tensor, noise: Tensor) -> Tensor:
    """Return the gain of spectral subtraction of the mean of `noise`, by up to 8 to 25 dB."""
    shape = (len(power), 1, 1)
    estimate = noise.mean(1, keepdim=True) * sample_uniform(1, 4, *shape)
    estimate *= sample_bernoulli(probability, *shape)
    return (1 - estimate / (power + 1e-12)).maximum(to_power_ratio(sample_uniform(-25, -8, *shape)))


def sample_noise_gate(probability: float, power: Tensor, snr: Tensor) -> Tensor:
    """Return 0 where a gate mutes the background. It opens for each foreground, of power `snr`."""
    shape = (len(power), 1, 1)
    threshold = torch.minimum(to_power_ratio(sample_uniform(3, 14, *shape)), 0.6 * (1 + snr))
    is_above = (power.sum(2, keepdim=True) >= threshold).mT.float()
    hold_spectra = int(torch.randint(1, 12, (), device="cpu"))
    is_open = functional.max_pool1d(
        functional.pad(is_above, (hold_spectra - 1, 0)), hold_spectra, 1
    )
    return is_open.mT.masked_fill(~sample_bernoulli(probability, *shape), 1)
