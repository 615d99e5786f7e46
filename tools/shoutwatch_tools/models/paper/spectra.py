"""The paper's five estimates of a frame's power spectrum (sections 2.1 and 2.2).

They accept both arrays and graph tensors. They omit the gain, which would affect only C0.
"""

from functools import cached_property

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch_tools.graph import ops
from shoutwatch_tools.graph.builder import Value

ESTIMATORS = {
    "fft": "FFT",
    "lp": "LP",
    "wlp": "WLP",
    "lp-ex": "LP + ex.",
    "wlp-ex": "WLP + ex.",
}
FFT_SIZE = 512
LP_ORDER = 20
LIFTER_CUTOFF_LAG = RATE_HZ // 500 + 1  # the lifter keeps pitch up to 500 Hz

# The paper needs neither of these. They keep silence, tones and band-limited audio well defined
# in float32, where the normal equations would otherwise be singular.
POWER_FLOOR = 1e-8  # 80 dB under the frame's mean power
# Added to the diagonal of the normal equations, 40 dB under the mean power, as in ITU-T G.729.
WHITE_NOISE_CORRECTION = 1e-4

_BINS = np.arange(FFT_SIZE // 2 + 1)
_ANGLES = 2 * np.pi / FFT_SIZE * np.outer(np.arange(LIFTER_CUTOFF_LAG), _BINS)
_COSINES = np.cos(_ANGLES).astype(np.float32)
_SINES = np.sin(_ANGLES).astype(np.float32)
# The inverse DFT of an even spectrum, and the DFT of an even sequence, for the low lags alone.
_TO_LAGS = (_COSINES * np.where(_BINS % _BINS[-1], 2, 1) / FFT_SIZE).T.astype(np.float32)
_FROM_LAGS = np.vstack([_COSINES[:1], 2 * _COSINES[1:]])


class SpectrumEstimator:
    """Estimates spectra of windowed unit-energy `frames` `[frames, samples]`, with caching."""

    def __init__(self, frames: Value) -> None:
        self._frames = frames

    def estimate_power(self, estimator: str) -> Value:
        """Return the power spectrum `[frames, FFT_SIZE / 2 + 1]` by one of ESTIMATORS."""
        if estimator == "fft":
            return self._fft
        envelope, _, with_excitation = estimator.partition("-")
        inverse_filter = self._lp if envelope == "lp" else self._wlp
        return (self._excitation if with_excitation else 1.0) / inverse_filter

    @cached_property
    def _fft(self) -> Value:
        return ops.power_spectrum(self._frames, FFT_SIZE) + POWER_FLOOR

    @cached_property
    def _excitation(self) -> Value:
        log_power = ops.log(self._fft)
        return ops.exp(log_power - log_power @ _TO_LAGS @ _FROM_LAGS)

    @cached_property
    def _lp(self) -> Value:
        lags = _TO_LAGS[:, : LP_ORDER + 1].copy()
        lags[:, 0] *= 1 + WHITE_NOISE_CORRECTION
        return _compute_power_response(compute_lp_filter(self._fft @ lags))

    @cached_property
    def _wlp(self) -> Value:
        return _compute_power_response(compute_wlp_filter(self._frames))


def compute_lp_filter(autocorrelation: Value) -> Value:
    """Compute the inverse filter `[1, -a_1, ...]` from `autocorrelation` at lags 0 to p.

    Both are `[frames, p + 1]`. This is Schur's recursion. Each column holds a prediction error
    filter above its correlation with the signal, so that one lattice step updates both.
    """
    frame_count, size = autocorrelation.shape
    impulse = np.eye(size, 1, dtype=np.float32).repeat(frame_count, axis=1)
    forward = backward = ops.concatenate([impulse, autocorrelation.transpose(1, 0)])
    for row in range(size + 1, 2 * size):
        backward = ops.pad(backward[:-1], [(1, 0), (0, 0)])
        reflection = forward[row : row + 1] / backward[row : row + 1]
        forward, backward = forward - reflection * backward, backward - reflection * forward
    return forward[:size].transpose(1, 0)


def compute_wlp_filter(frames: Value) -> Value:
    """Compute the weighted LP inverse filter `[frames, LP_ORDER + 1]` of `[frames, samples]`.

    Each prediction error is weighted by the energy of the preceding LP_ORDER samples.
    """
    frame_count, length = frames.shape
    padded = ops.pad(frames, [(0, 0), (LP_ORDER, LP_ORDER)])
    starts = range(LP_ORDER, -1, -1)
    delayed = ops.stack([padded[:, start : start + length + LP_ORDER] for start in starts], axis=1)
    history = delayed[:, 1:]
    weighted = history * ops.sum(history * history, axis=1, keepdims=True)
    equations = (weighted @ delayed.transpose(0, 2, 1)).transpose(1, 2, 0)  # [lag, 1 + lag, frames]
    diagonal = np.eye(LP_ORDER, LP_ORDER + 1, 1, dtype=np.float32)[..., None]
    equations = equations + diagonal * (
        WHITE_NOISE_CORRECTION * equations[:1, 1:2] + POWER_FLOOR**2
    )
    ones = np.ones((1, frame_count), np.float32)
    return ops.concatenate([ones, -_solve_equations(equations)]).transpose(1, 0)


def _solve_equations(equations: Value) -> Value:
    """Solve `[n, 1 + n, frames]` by Gauss-Jordan elimination.

    Column 0 is the right-hand side, and the other columns are a positive definite matrix.
    """
    size = len(equations)
    for pivot in reversed(range(size)):
        column = equations[:, -1:]
        remaining_columns = equations[:, :-1]
        row = remaining_columns[pivot : pivot + 1] / column[pivot : pivot + 1]
        pivot_mask = np.eye(size, 1, -pivot, dtype=np.float32)[..., None]
        equations = (remaining_columns - column * row) * (1 - pivot_mask) + pivot_mask * row
    return equations[:, 0]


def _compute_power_response(filters: Value) -> Value:
    """Compute |A|² at each FFT bin for `filters` `[frames, LP_ORDER + 1]`."""
    real = filters @ _COSINES[: LP_ORDER + 1]
    imaginary = filters @ _SINES[: LP_ORDER + 1]
    return real * real + imaginary * imaginary + POWER_FLOOR
