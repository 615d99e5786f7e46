"""The reference implementation of each operation, in numpy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Pair = tuple[int, int]


def extract_patches(
    x: np.ndarray, size: tuple[int, ...], stride: Pair, dilation: Pair
) -> np.ndarray:
    """Return a view `[N, H', W', C, kh, kw]` of the patches of `size` in `x` `[N, H, W, C]`."""
    span = tuple((k - 1) * d + 1 for k, d in zip(size, dilation, strict=True))
    view = sliding_window_view(x, span, axis=(1, 2))
    return view[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]


def _compute_conv2d(
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    stride: Pair,
    dilation: Pair,
    relu: bool = False,
) -> np.ndarray:
    windows = extract_patches(x, weights.shape[1:3], stride, dilation)
    result = np.tensordot(windows, weights, axes=((4, 5, 3), (1, 2, 3))) + bias
    return result.clip(0) if relu else result


def _extract_slice(x: np.ndarray, begin: tuple[int, ...], size: tuple[int, ...]) -> np.ndarray:
    return x[tuple(slice(b, b + n) for b, n in zip(begin, size, strict=True))]


def _compute_power_spectrum(x: np.ndarray, n: int) -> np.ndarray:
    spectrum = np.fft.rfft(x, n)
    return spectrum.real**2 + spectrum.imag**2


def _compute_log_mel(
    x: np.ndarray, window: np.ndarray, filters: np.ndarray, eps: float
) -> np.ndarray:
    return np.log(_compute_power_spectrum(x * window, 2 * (len(filters) - 1)) @ filters + eps)


def _compute_logsumexp(x: np.ndarray, axis: int) -> np.ndarray:
    peak = x.max(axis, keepdims=True)
    return peak + np.log(np.exp(x - peak).sum(axis, keepdims=True))


KERNELS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "abs": np.abs,
    "log": np.log,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "clip": lambda x, low, high: np.clip(x, low, high),
    "reshape": lambda x, shape: np.reshape(x, shape),
    "transpose": lambda x, axes: np.transpose(x, axes),
    "slice": _extract_slice,
    "take": lambda x, indices, axis: np.take(x, indices, axis),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "pad": lambda x, widths: np.pad(x, widths),
    "sum": lambda x, axis: x.sum(axis, keepdims=True),
    "mean": lambda x, axis: x.mean(axis, keepdims=True),
    "max": lambda x, axis: x.max(axis, keepdims=True),
    "matmul": np.matmul,
    "dense": lambda x, weights, bias: x @ weights + bias,
    "conv2d": _compute_conv2d,
    # Changes of representation. A quantized tensor's value is its integers times its scale.
    "quantise": lambda x: x,
    "requantise": lambda x: x,
    "to_counts": lambda x, scale: x / scale,
    "from_counts": lambda x, scale: x * scale,
    "int_div": lambda a, b: np.trunc(a / b),
    "lookup": lambda table, indices: table[indices.astype(int)],
    # Composite operations, which `expand.py` rewrites as the primitives above for the writers.
    "integer_from": lambda x: x,
    "power_spectrum": _compute_power_spectrum,
    "log_mel": _compute_log_mel,
    "logsumexp": _compute_logsumexp,
}
