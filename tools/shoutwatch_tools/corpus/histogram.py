"""A sparse histogram, whose size does not grow with the duration of the recording."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Histogram(NamedTuple):
    values: np.ndarray  # ascending and distinct; complex for pairs
    counts: np.ndarray

    @property
    def total_count(self) -> int:
        return int(self.counts.sum())

    def compute_mean(self) -> float:
        return float(np.average(self.values, weights=self.counts))

    def compute_std(self) -> float:
        deviations = self.values - self.compute_mean()
        return float(np.average(deviations**2, weights=self.counts) ** 0.5)

    def compute_quantiles(self, fractions: np.ndarray | float) -> np.ndarray:
        """Return the value at each of `fractions`, from 0 to 1; 0.5 gives the median."""
        return self.values[np.searchsorted(self.counts.cumsum(), fractions * self.total_count)]


def build_histogram(values: np.ndarray, bin_width: float) -> Histogram:
    """Count `values` after rounding them to multiples of `bin_width`."""
    dtype = np.complex64 if np.iscomplexobj(values) else np.float32
    unique_values, counts = np.unique(np.round(values / bin_width) * bin_width, return_counts=True)
    return Histogram(unique_values.astype(dtype), counts.astype(np.int32))


def merge_histograms(histograms: Sequence[Histogram]) -> Histogram:
    """Return the sum of `histograms`, which must have the same bin width."""
    all_values = np.concatenate([histogram.values for histogram in histograms])
    all_counts = np.concatenate([histogram.counts for histogram in histograms])
    values, bin_indices = np.unique(all_values, return_inverse=True)
    counts = np.bincount(bin_indices, all_counts, len(values))
    return Histogram(values, counts.astype(np.int32))
