"""The real DFT as two stages of small matrix products (Cooley and Tukey, 1965).

With n = rows * columns, sample `columns * a + b` and bin `r + rows * q`, the first stage is a DFT
over `a` for each residue `r`, and the second sums over `b` with the twiddles folded in.
"""

import numpy as np

from shoutwatch_tools.graph import ops
from shoutwatch_tools.graph.builder import Value

BAND_GROUPS = 4  # mel filters are mostly zeros, so each group is applied only to its own bins


def build_dft_stages(n: int, mirrored: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weights of both stages of a DFT of `n` points, and the bin of each output.

    The shapes are `[rows, 2 * residues]`, `[residues, 2 * columns, 2 * q]` and `[residues, q]`.
    With `mirrored`, half of the residues are computed, and the other bins are taken from above n/2.
    That is cheaper, but leaves the bins only roughly in order.
    """
    rows = 2 ** (n.bit_length() // 2)
    columns = n // rows
    residues = np.arange(rows // 2 + 1 if mirrored else rows)
    bins = residues[:, None] + rows * np.arange(columns if mirrored else columns // 2 + 1)
    bins = bins[:, np.argsort(np.minimum(bins, n - bins).min(axis=0))] if mirrored else bins
    inner = np.exp(-2j * np.pi * np.outer(np.arange(rows), residues) / rows)
    outer = np.exp(-2j * np.pi * np.arange(columns)[:, None] * bins[:, None, :] / n)
    first_weights = np.stack([inner.real, inner.imag], -1).reshape(rows, -1)
    from_real = np.concatenate([outer.real, outer.imag], -1)
    from_imaginary = np.concatenate([-outer.imag, outer.real], -1)
    second_weights = np.stack([from_real, from_imaginary], 2)
    second_weights = second_weights.reshape(len(residues), 2 * columns, -1)
    return first_weights, second_weights, np.minimum(bins, n - bins)


def apply_first_stage(frames: Value, n: int, weights: np.ndarray) -> Value:
    """Transform `frames` `[frames, samples]` to `[residues, frames, 2 * columns]`."""
    frame_count = len(frames)
    residue_count = weights.shape[1] // 2
    padded = ops.pad(frames, [(0, 0), (0, n - frames.shape[1])])
    grid = padded.reshape(frame_count, len(weights), -1)
    inner = (grid.transpose(0, 2, 1) @ weights).reshape(-1, residue_count, 2)
    return inner.transpose(1, 0, 2).reshape(residue_count, frame_count, -1)


def compute_power(spectrum: Value) -> Value:
    """Return the power of `spectrum`, whose last axis has the real and then the imaginary parts."""
    squares = ops.square(spectrum)
    half = squares.shape[-1] // 2
    return squares[..., :half] + squares[..., half:]


def expand_power_spectrum(frames: Value, n: int) -> Value:
    """Express `ops.power_spectrum` in primitive operations."""
    first_weights, second_weights, _ = build_dft_stages(n, mirrored=False)
    power = compute_power(apply_first_stage(frames, n, first_weights) @ second_weights)
    return power.transpose(1, 2, 0).reshape(len(frames), -1)[:, : n // 2 + 1]


def expand_log_mel(frames: Value, window: np.ndarray, filters: np.ndarray, eps: float) -> Value:
    """Express `ops.log_mel` in primitive operations."""
    n = 2 * (len(filters) - 1)
    first_weights, second_weights, bins = build_dft_stages(n, mirrored=True)
    power = compute_power(apply_first_stage(frames * window, n, first_weights) @ second_weights)
    power = power.transpose(1, 2, 0).reshape(len(frames), -1)
    # Some bins are computed twice, so their weights are halved.
    normalized_filters = filters / np.bincount(bins.ravel())[:, None]
    bands = []
    for weights in np.array_split(normalized_filters[bins.T.ravel()], BAND_GROUPS, axis=1):
        rows = np.flatnonzero(weights.any(axis=1))
        bin_slice = slice(int(rows[0]), int(rows[-1]) + 1)
        bias = np.full(weights.shape[1], eps)
        bands.append(ops.dense(power[:, bin_slice], weights[bin_slice], bias))
    return ops.log(ops.concatenate(bands, 1))
