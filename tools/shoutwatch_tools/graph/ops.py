"""Operations named as in numpy and torch.

Each records a node when it is given a `Tensor` and computes at once when it is given arrays.
One function written with them therefore describes a graph and also gives training its features.
"""

import builtins
from collections.abc import Sequence

import numpy as np

from shoutwatch_tools.graph.builder import Tensor, Value, apply_op
from shoutwatch_tools.graph.kernels import Pair


def minimum(a: Value, b: Value) -> Value:
    return apply_op("minimum", a, b)


def maximum(a: Value, b: Value) -> Value:
    return apply_op("maximum", a, b)


def clip(x: Value, low: float | None, high: float | None) -> Value:
    low = -np.inf if low is None else low
    high = np.inf if high is None else high
    return apply_op("clip", x, low=float(low), high=float(high))


def relu(x: Value) -> Value:
    return clip(x, 0.0, None)


def abs(x: Value) -> Value:
    return apply_op("abs", x)


def square(x: Value) -> Value:
    return x * x


def sqrt(x: Value) -> Value:
    return apply_op("sqrt", x)


def log(x: Value) -> Value:
    return apply_op("log", x)


def exp(x: Value) -> Value:
    return apply_op("exp", x)


def _reduce_axis(op: str, x: Value, axis: int, keepdims: bool) -> Value:
    axis %= x.ndim
    reduced = apply_op(op, x, axis=axis)
    return reduced if keepdims else reduced.reshape(x.shape[:axis] + x.shape[axis + 1 :])


def sum(x: Value, axis: int, keepdims: bool = False) -> Value:
    return _reduce_axis("sum", x, axis, keepdims)


def mean(x: Value, axis: int, keepdims: bool = False) -> Value:
    return _reduce_axis("mean", x, axis, keepdims)


def amax(x: Value, axis: int, keepdims: bool = False) -> Value:
    return _reduce_axis("max", x, axis, keepdims)


def amin(x: Value, axis: int, keepdims: bool = False) -> Value:
    return -amax(-x, axis, keepdims)


def logsumexp(x: Value, axis: int, keepdims: bool = False) -> Value:
    return _reduce_axis("logsumexp", x, axis, keepdims)


def concatenate(parts: Sequence[Value], axis: int = 0) -> Value:
    return parts[0] if len(parts) == 1 else apply_op("concat", *parts, axis=axis % parts[0].ndim)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    """Stack `parts` along a new `axis`, by a transpose: LiteRT is slow to join an inner axis."""
    concatenated = concatenate([part[None] for part in parts])
    order = list(range(1, concatenated.ndim))
    order.insert(axis % concatenated.ndim, 0)
    return concatenated.transpose(order) if order[0] else concatenated


def take(x: Value, indices: np.ndarray, axis: int) -> Value:
    """Gather at constant indices. XNNPACK has no gather, so slices are faster in TFLite."""
    return apply_op("take", x, indices=np.asarray(indices) % x.shape[axis], axis=axis % x.ndim)


def pad(x: Value, widths: Sequence[Pair]) -> Value:
    """Pad `x` with zeros. `widths` has (before, after) for each axis."""
    return apply_op("pad", x, widths=tuple(widths)) if np.any(widths) else x


def frame(signal: Value, length: int, hop: int) -> Value:
    """Split `signal` `[samples]` into complete frames, `hop` apart, as `[frames, length]`."""
    if not isinstance(signal, Tensor):
        return np.lib.stride_tricks.sliding_window_view(signal, length)[::hop]
    frame_count = (len(signal) - length) // hop + 1
    starts = range(0, length, hop)
    required_samples = (frame_count + len(starts) - 1) * hop
    padding = builtins.max(0, required_samples - len(signal))
    rows = pad(signal[:required_samples], [(0, padding)]).reshape(-1, hop)
    parts = [rows[row : row + frame_count, : length - start] for row, start in enumerate(starts)]
    return concatenate(parts, 1)


def matmul(a: Value, b: Value) -> Value:
    return a @ b


def _resolve_bias(bias: np.ndarray | None, width: int) -> np.ndarray:
    return np.zeros(width, np.float32) if bias is None else np.asarray(bias)


def dense(x: Value, weights: np.ndarray, bias: np.ndarray | None = None) -> Value:
    """Return `x @ weights + bias`, with constant `weights` `[in, out]`."""
    return apply_op("dense", x, weights=weights, bias=_resolve_bias(bias, weights.shape[1]))


def conv2d(
    x: Value,
    weights: np.ndarray,
    bias: np.ndarray | None = None,
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
) -> Value:
    """Correlate `x` `[N, H, W, in]` with constant `weights` `[out, kh, kw, in]`, unpadded."""
    bias = _resolve_bias(bias, len(weights))
    return apply_op("conv2d", x, weights=weights, bias=bias, stride=stride, dilation=dilation)


def power_spectrum(frames: Value, n: int) -> Value:
    """Return |DFT|² as `[frames, n/2 + 1]`. `frames` are zero-padded to `n`, a power of two."""
    return apply_op("power_spectrum", frames, n=n)


def log_mel(frames: Value, window: np.ndarray, filters: np.ndarray, eps: float) -> Value:
    """Return `log(power_spectrum(frames * window) @ filters + eps)` as `[frames, bands]`.

    `filters` is `[n/2 + 1, bands]`. Unlike its parts, this operation has an integer form, which
    requires samples between -1 and 1.
    """
    return apply_op("log_mel", frames, window=window, filters=filters, eps=eps)


def integer_from(x: Value) -> Value:
    """Mark where the integer graph converts from float. Without a mark, all of it is integer."""
    return apply_op("integer_from", x)
