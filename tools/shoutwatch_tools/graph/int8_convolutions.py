"""Convolutions in 8 bits, which is the only integer form of them that XNNPACK accelerates.

The output of a convolution and its ReLU is uint8, and stays so through history and residual sums.
A file has one scale for each tensor. The step of each channel is therefore folded into the weights
before and after it (Nagel et al. 2019, section 4.1), and the tensor's scale is 1.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from shoutwatch_tools.graph.builder import (
    Graph,
    Tensor,
    apply_op,
    find_connected_components,
    set_int16_range,
)
from shoutwatch_tools.graph.evaluate import GraphInputs, TensorValues, iter_tensor_values
from shoutwatch_tools.graph.kernels import extract_patches

INT8_MAX = 127
UINT8_MAX = 255
# A channel that was quiet in calibration may respond strongly to real sounds, so its range is at
# least a multiple of a quantile of all channels' ranges. Both constants are (multiple, quantile).
MIN_RANGE = (1.2, 0.5)
MIN_RANGE_ALL_BANDS = (1.7, 0.9)  # a channel that spans all bands is the most selective
DAMPING = 0.03  # of the mean variance; with more, rounding is fitted less to the calibration
BATCH_CALLS = 32


class _ConvInputStatistics:
    """Accumulates the mean and covariance of a convolution's input patches."""

    def __init__(self, conv: Tensor) -> None:
        size = conv.attrs["weights"][0].size
        self._conv = conv
        self._count = 0
        self._sums = np.zeros(size)
        self._products = np.zeros((size, size))

    def add(self, x: np.ndarray) -> None:
        attrs = self._conv.attrs
        windows = extract_patches(
            x, attrs["weights"].shape[1:3], attrs["stride"], attrs["dilation"]
        )
        rows = windows.transpose(0, 1, 2, 4, 5, 3).reshape(-1, len(self._sums))
        self._count += len(rows)
        self._sums += rows.sum(axis=0)
        self._products += rows.T @ rows

    def compute_moments(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (mean, covariance), with each input in units of its one of `steps`."""
        mean = self._sums / self._count / steps
        return mean, self._products / self._count / np.outer(steps, steps) - np.outer(mean, mean)


def quantize_convolutions(graph: Graph, calibration: GraphInputs) -> Graph:
    """Return a copy of `graph` with 8-bit convolutions, with ranges fitted to `calibration`."""
    convs = {t: t.inputs[0] for t in graph.list_tensors() if _is_relu_of_conv(t)}
    if not convs:
        return graph
    uint8_tensors = _find_uint8_tensors(graph, set(convs))
    input_statistics = {conv: _ConvInputStatistics(conv) for conv in convs.values()}
    measured_tensors = [*uint8_tensors, *(conv.inputs[0] for conv in input_statistics)]
    peaks = {tensor: np.zeros(tensor.shape[-1]) for tensor in measured_tensors}
    for values in _iter_value_batches(graph, calibration, list(peaks)):
        for tensor, value in values.items():
            peaks[tensor] = np.abs(value).reshape(-1, tensor.shape[-1]).max(0).clip(peaks[tensor])
        for conv, statistics in input_statistics.items():
            statistics.add(values[conv.inputs[0]])
    steps = {t: np.full(len(peak), (peak.max() or 1) / INT8_MAX) for t, peak in peaks.items()}
    edges = [(t, x) for t in uint8_tensors - convs.keys() for x in t.inputs] + graph.list_states()
    for group in find_connected_components(uint8_tensors, edges):
        ranges = np.max([peaks[t] for t in group], axis=0)
        spans_all_bands = all(t.shape[2] == 1 for t in group)
        multiple, quantile = MIN_RANGE_ALL_BANDS if spans_all_bands else MIN_RANGE
        min_range = multiple * np.quantile(ranges, quantile) or 1
        steps |= dict.fromkeys(group, ranges.clip(min_range) / UINT8_MAX)

    replacements: dict[Tensor, Tensor] = {}

    def convert_to_int16(x: Tensor) -> Tensor:
        if x not in uint8_tensors:
            return replacements[x]
        return set_int16_range(_convert_dtype(replacements[x], "int16"), UINT8_MAX + 1) * steps[x]

    for tensor in graph.list_tensors():
        if tensor in convs:
            conv = convs[tensor]
            x = conv.inputs[0]
            source = replacements[x]
            if x not in uint8_tensors:
                source = _convert_dtype(source, "int8", steps[x][0])
            attrs = _quantize_layer(conv, input_statistics[conv], steps[x], steps[tensor])
            attrs["weights"] /= source.scale
            replacements[tensor] = Tensor("conv2d", conv.shape, (source,), attrs, "uint8", 1.0)
        elif tensor in uint8_tensors:
            sources = tuple(replacements[x] for x in tensor.inputs)
            replacements[tensor] = replace(tensor, inputs=sources, dtype="uint8", scale=1.0)
        else:
            replacements[tensor] = replace(
                tensor, inputs=tuple(map(convert_to_int16, tensor.inputs))
            )
    result = Graph()
    result.inputs = {name: replacements[tensor] for name, tensor in graph.inputs.items()}
    for name, tensor in graph.outputs.items():
        is_state = name.startswith("next_")
        result.output(name, replacements[tensor] if is_state else convert_to_int16(tensor))
    return result


def _is_relu_of_conv(tensor: Tensor) -> bool:
    return tensor.attrs.get("low") == 0 and (
        tensor.attrs["high"] == np.inf and tensor.inputs[0].op == "conv2d"
    )


def _find_uint8_tensors(graph: Graph, relus: set[Tensor]) -> set[Tensor]:
    """Return `relus`, and the tensors computed from them alone without mixing channels."""
    sources = {state: [next_state] for state, next_state in graph.list_states()}
    for tensor in graph.list_tensors():
        same_channels = all(x.shape[-1:] == tensor.shape[-1:] for x in tensor.inputs)
        if tensor.op in ("concat", "slice", "add") and same_channels:
            sources[tensor] = list(tensor.inputs)
    candidates = relus | sources.keys()
    while rejected := {t for t in candidates - relus if not candidates.issuperset(sources[t])}:
        candidates -= rejected
    return candidates


def _iter_value_batches(
    graph: Graph, calibration: GraphInputs, tensors: list[Tensor]
) -> Iterator[TensorValues]:
    """Yield the values of `tensors` for BATCH_CALLS calls at a time, joined along axis 0."""
    calls = ([values[t] for t in tensors] for values in iter_tensor_values(graph, calibration))
    while batch := list(islice(calls, BATCH_CALLS)):
        yield {t: np.concatenate([call[i] for call in batch]) for i, t in enumerate(tensors)}


def _convert_dtype(x: Tensor, dtype: str, scale: float | None = None) -> Tensor:
    result = apply_op("requantise", x)
    result.dtype = dtype
    result.scale = scale and float(np.float32(scale))
    return result


def _quantize_layer(
    conv: Tensor, statistics: _ConvInputStatistics, input_steps: np.ndarray, steps: np.ndarray
) -> dict:
    """Return the attributes of `conv` for inputs in `input_steps` and outputs in `steps`."""
    weights = conv.attrs["weights"].astype(np.float64)
    input_steps = np.broadcast_to(input_steps, weights.shape[1:]).ravel()
    matrix = weights.reshape(len(weights), -1) * input_steps / steps[:, None]
    mean, covariance = statistics.compute_moments(input_steps)
    scales = np.abs(matrix).max(axis=1, keepdims=True).clip(1e-12) / INT8_MAX
    rounded = round_weights(matrix / scales, covariance) * scales
    bias = conv.attrs["bias"] / steps + (matrix - rounded) @ mean
    return conv.attrs | {"weights": rounded.reshape(weights.shape), "bias": bias, "relu": True}


def round_weights(matrix: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Round `matrix` `[outputs, inputs]` to integers, given the `covariance` of its inputs.

    Later weights compensate for the rounding error of each weight, as far as their inputs are
    correlated with its input (Frantar et al. 2023, algorithm 1).
    """
    damping = DAMPING * covariance.diagonal().mean() + 1e-6
    factor = np.linalg.cholesky(np.linalg.inv(covariance + damping * np.eye(len(covariance)))).T
    # A row's largest weight stays as it is, because the row's scale in a file derives from it.
    peak_columns = np.abs(matrix).argmax(axis=1)
    rounded = np.round(matrix)
    errors = 0 * matrix
    for column in range(len(factor)):
        compensated = matrix[:, column] - errors[:, :column] @ factor[:column, column]
        is_adjustable = peak_columns != column
        integers = np.round(compensated).clip(-INT8_MAX, INT8_MAX)
        rounded[is_adjustable, column] = integers[is_adjustable]
        errors[:, column] = (compensated - rounded[:, column]) / factor[column, column]
    return rounded
