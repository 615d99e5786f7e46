"""The integer variant of a graph: 8-bit convolutions, int16 elsewhere, and no zero points."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from shoutwatch_tools.graph.builder import (
    FULL_SCALE,
    Graph,
    Tensor,
    find_connected_components,
    find_reachable,
    set_int16_range,
)
from shoutwatch_tools.graph.evaluate import GraphInputs, iter_tensor_values
from shoutwatch_tools.graph.expand import FLOAT_RULES, expand_graph, pack_states
from shoutwatch_tools.graph.fixed_point import INTEGER_RULES
from shoutwatch_tools.graph.int8_convolutions import quantize_convolutions

HEADROOM = 2.0  # a factor over the calibration audio's range; costs one of the sixteen bits
# Real sounds give a network activations twice as large as synthetic ones do. After 8-bit layers,
# the extra bit costs no accuracy.
NETWORK_HEADROOM = 4.0
# TFLite does not rescale in these, so their inputs and output share one scale.
SCALE_PRESERVING_OPS = {"reshape", "transpose", "slice", "take", "pad", "concat"}
SCALE_PRESERVING_OPS |= {"minimum", "maximum", "max", "clip"}
FLOAT_ONLY_OPS = {"div", "sqrt", "power_spectrum", "conv2d"}  # except conv2d with a ReLU


def quantise(graph: Graph, calibration: GraphInputs, typical: GraphInputs | None = None) -> Graph:
    """Return an integer copy of `graph`, with scales from the ranges measured on `calibration`.

    Convolutions have no spare bit, so they are fitted to the longer `typical` input if it is given.
    """
    graph = quantize_convolutions(graph, calibration if typical is None else typical)
    graph = pack_states(graph, "uint8")
    integer_markers = [tensor for tensor in graph.list_tensors() if tensor.op == "integer_from"]
    integer_tensors = _find_downstream(graph, integer_markers or graph.inputs.values())
    graph = expand_graph(
        graph, lambda tensor: INTEGER_RULES if tensor in integer_tensors else FLOAT_RULES
    )
    if not integer_markers and "audio" in graph.inputs:
        set_int16_range(graph.inputs["audio"], 1)
    integer_markers = [tensor for tensor in graph.list_tensors() if tensor.op == "quantise"]
    _set_types(graph, _find_downstream(graph, integer_markers or graph.inputs.values()))
    _set_scales(graph, _measure_ranges(graph, calibration))
    return graph


def _find_downstream(graph: Graph, roots: Iterable[Tensor]) -> set[Tensor]:
    """Return `roots` and every tensor that depends on them, in the same call or a later one."""
    consumers = _map_consumers(graph)
    for state, next_state in graph.list_states():
        consumers[next_state].append(state)
    return find_reachable(roots, consumers)


def _map_consumers(graph: Graph) -> dict[Tensor, list[Tensor]]:
    result = defaultdict(list)
    for tensor in graph.list_tensors():
        for x in tensor.inputs:
            result[x].append(tensor)
    return result


def _set_types(graph: Graph, integer_tensors: set[Tensor]) -> None:
    for tensor in graph.list_tensors():
        if tensor not in integer_tensors or tensor.dtype != "float32":
            continue
        types = {x.dtype for x in tensor.inputs if x.op != "constant"} or {"int16"}
        if "float32" in types:
            raise ValueError(f"{tensor} mixes float and integer; mark both with integer_from")
        if tensor.op in FLOAT_ONLY_OPS:
            raise ValueError(f"{tensor} has no integer form; put integer_from after it")
        tensor.dtype = types.pop()
        if tensor.dtype == "uint8":
            tensor.scale = 1.0
        for x in tensor.inputs:
            x.dtype = tensor.dtype


def _measure_ranges(graph: Graph, calibration: GraphInputs) -> dict[Tensor, float]:
    """Return the peak magnitude of each int16 tensor; 0 if only `clip` consumes it."""
    ranges = {tensor: 0.0 for tensor in graph.list_tensors() if tensor.dtype == "int16"}
    for values in iter_tensor_values(graph, calibration):
        for tensor in ranges:
            ranges[tensor] = max(ranges[tensor], float(np.abs(values[tensor]).max()))
    return ranges | dict.fromkeys(find_consumed_only_by(graph, {"clip"}) & ranges.keys(), 0.0)


def find_consumed_only_by(graph: Graph, ops: set[str]) -> set[Tensor]:
    """Return the tensors that only `ops` consume, directly or through a reshape."""
    consumers = _map_consumers(graph)
    outputs = set(graph.outputs.values())
    matches = set()
    for tensor in reversed(graph.list_tensors()):
        if tensor not in outputs and all(
            consumer.op in ops or (consumer.op == "reshape" and consumer in matches)
            for consumer in consumers[tensor]
        ):
            matches.add(tensor)
    return matches


def _set_scales(graph: Graph, ranges: dict[Tensor, float]) -> None:
    edges = [(t, x) for t in ranges if t.op in SCALE_PRESERVING_OPS for x in t.inputs]
    edges += graph.list_states()
    network_tensors = _find_downstream(graph, (t for t in graph.list_tensors() if t.op == "conv2d"))
    network_tensors -= set(graph.outputs.values())
    for group in find_connected_components(ranges, edges):
        headroom = NETWORK_HEADROOM if group <= network_tensors else HEADROOM
        headroom = 1.001 if all(tensor.op == "constant" for tensor in group) else headroom
        calibrated_scale = headroom * (max(ranges[tensor] for tensor in group) or 1.0) / FULL_SCALE
        scale = max((tensor.scale for tensor in group if tensor.scale), default=calibrated_scale)
        for tensor in group:
            tensor.scale = float(np.float32(scale))


def quantize_constant(value: Any, tensor: Tensor) -> np.ndarray:
    """Convert `value` to the dtype and scale of `tensor`."""
    if tensor.dtype == "float32":
        return np.asarray(value, np.float32)
    return _round_to_dtype(np.asarray(value) / (tensor.scale or 1), tensor.dtype)


def _round_to_dtype(value: np.ndarray, dtype: Any) -> np.ndarray:
    return np.clip(np.round(value), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def quantize_layer_parameters(layer: Tensor) -> list[tuple[np.ndarray, Any]]:
    """Return [(weights, scales), (bias, scales)] of `layer`, in TFLite's layout.

    The scales are None for a float layer.
    """
    weights = layer.attrs["weights"]
    bias = layer.attrs["bias"]
    weights = weights.T if layer.op == "dense" else weights
    input_scale = layer.inputs[0].scale
    if input_scale is None:
        return [(np.asarray(weights, np.float32), None), (np.asarray(bias, np.float32), None)]
    weight_dtype = np.int16 if layer.op == "dense" else np.int8
    peaks = np.abs(weights).max(tuple(range(1, weights.ndim)), keepdims=True)
    scales = peaks / np.iinfo(weight_dtype).max
    # A channel whose weights are near zero still has a bias, which must fit the accumulator.
    min_scales = np.maximum(np.abs(bias) / input_scale / 2**30, 1e-12).reshape(scales.shape)
    scales = np.maximum(scales, min_scales).astype(np.float32)
    bias_scales = input_scale * scales.ravel()
    return [
        (_round_to_dtype(weights / scales, weight_dtype), scales),
        (_round_to_dtype(bias / bias_scales, np.int32), bias_scales),
    ]
