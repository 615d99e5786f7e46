"""Random changes to the spectrum of mel power: other microphones, walls and vocal tracts."""

import math

import numpy as np
import torch
from torch import Tensor

from shoutwatch.audio import RATE_HZ

EQUALIZER_STD_DB = 5.0  # standard deviation of the equalizer's widest ripple
ENVELOPE_BLUR_BANDS = 2.5  # the spectral envelope is the log spectrum, blurred by this much


def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def sample_bernoulli(probability: float, *shape: int) -> Tensor:
    return torch.rand(shape) < probability


def to_power_ratio(db: Tensor) -> Tensor:
    return torch.exp(db * (math.log(10) / 10))


class TimbreAugmenter:
    """`mel_filters` are `[bins, bands]`. All gains are power ratios, `[*shape, bands]`."""

    def __init__(self, mel_filters: np.ndarray) -> None:
        filters = torch.tensor(mel_filters)
        bin_frequencies_hz = torch.linspace(0, RATE_HZ / 2, len(filters))
        self.band_widths = filters.sum(0)  # in bins
        self.center_frequencies_hz = bin_frequencies_hz @ filters / self.band_widths
        orders = torch.arange(1, 9)[:, None]
        mel = torch.log1p(self.center_frequencies_hz / 500) / math.log1p(RATE_HZ / 1000)
        self._equalizer_basis = torch.cos(torch.pi * orders * mel) / orders**0.7
        bands = torch.arange(filters.shape[1])
        blur = (-(((bands[:, None] - bands) / ENVELOPE_BLUR_BANDS) ** 2) / 2).softmax(0)
        self._envelope_slope = torch.gradient(blur, dim=1)[0]

    def sample_equalizer_gains(self, *shape: int) -> Tensor:
        """Return smooth random frequency responses."""
        coefficients_db = EQUALIZER_STD_DB * torch.randn(*shape, len(self._equalizer_basis))
        return to_power_ratio(coefficients_db @ self._equalizer_basis)

    def sample_band_limit_gains(self, probability: float, *shape: int) -> Tensor:
        """Return band-pass responses. Some corpora stop at 4 kHz, which must not give a label."""
        frequencies_hz = self.center_frequencies_hz
        high_hz = sample_uniform(2800, 7800, *shape, 1).clamp(3700)
        high_hz.masked_fill_(~sample_bernoulli(probability, *shape, 1), 2e4)
        low_hz = sample_uniform(60, 400, *shape, 1) * sample_bernoulli(probability, *shape, 1)
        gain = torch.sigmoid((high_hz - frequencies_hz) / 90) / (1 + (low_hz / frequencies_hz) ** 2)
        return gain**2 + 1e-7

    def sample_wall_gains(self, probability: float, *shape: int) -> Tensor:
        """Return the first-order low-pass response of a wall or a door, with `probability`."""
        corner_hz = 500 * 6 ** sample_uniform(0, 1, *shape, 1)
        order = sample_bernoulli(probability, *shape, 1).float()
        return (1 + (self.center_frequencies_hz / corner_hz) ** 2) ** -order

    def shift_formants(self, power: Tensor, shift_bands: Tensor) -> Tensor:
        """Move the spectral envelope of `power` by `shift_bands`, and keep its pitch."""
        return power * torch.exp(torch.log(power + 1e-7) @ self._envelope_slope * shift_bands)
