"""Mel filter banks, the DCT and deltas, for all mel front ends."""

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch_tools.graph.builder import Value

DELTA_HALF_WIDTH = 2  # frames on each side of a delta's regression, as in HTK


def build_mel_filters(
    band_count: int, fft_size: int, low_hz: float = 0.0, high_hz: float = RATE_HZ / 2
) -> np.ndarray:
    """Build triangular filters of height 1, evenly spaced on HTK's mel scale.

    They span `low_hz` to `high_hz`. The result is `[fft_size / 2 + 1, band_count]`.
    """
    edges_hz = np.geomspace(700 + low_hz, 700 + high_hz, band_count + 2) - 700
    bins_hz = np.fft.rfftfreq(fft_size, 1 / RATE_HZ)
    triangles = [
        np.interp(bins_hz, edges_hz[band : band + 3], [0, 1, 0]) for band in range(band_count)
    ]
    return np.stack(triangles, axis=1, dtype=np.float32)


def build_dct_matrix(band_count: int, coefficient_count: int) -> np.ndarray:
    """Build the orthonormal DCT-II without C0, `[band_count, coefficient_count]`."""
    band_centers = np.arange(band_count) + 0.5
    angles = np.pi / band_count * np.outer(band_centers, np.arange(1, coefficient_count + 1))
    return (np.sqrt(2 / band_count) * np.cos(angles)).astype(np.float32)


def compute_deltas(features: Value) -> Value:
    """Compute the regression slope over time of `features` `[frames, dimensions]`.

    The result omits DELTA_HALF_WIDTH frames at each end.
    """
    return 0.1 * (features[3:-1] - features[1:-3]) + 0.2 * (features[4:] - features[:-4])
