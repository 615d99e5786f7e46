"""Writes a graph as TFLite."""

from typing import Any

import numpy as np

from shoutwatch_tools.graph.builder import Graph, Tensor
from shoutwatch_tools.graph.expand import expand_graph
from shoutwatch_tools.graph.quantise import quantize_constant, quantize_layer_parameters
from shoutwatch_tools.graph.tflite_file import TfliteFile

VALID_PADDING = 1  # from the schema
# Operations that need nothing but their inputs: the operator, and its options table.
SIMPLE_OPERATORS = {
    "quantise": ("QUANTIZE", ""),
    "requantise": ("QUANTIZE", ""),
    "lookup": ("GATHER", "Gather"),
    "to_counts": ("CAST", ""),
    "from_counts": ("CAST", ""),
    "int_div": ("DIV", "Div"),
    "mul": ("MUL", "Mul"),
    "div": ("DIV", "Div"),
    "minimum": ("MINIMUM", ""),
    "maximum": ("MAXIMUM", ""),
    "abs": ("ABS", ""),
    "log": ("LOG", ""),
    "exp": ("EXP", ""),
    "sqrt": ("SQRT", ""),
    "matmul": ("BATCH_MATMUL", "BatchMatMul"),
}
REDUCE_OPERATORS = {"sum": "SUM", "mean": "MEAN", "max": "REDUCE_MAX"}


def to_tflite(graph: Graph) -> bytes:
    """Return the bytes of a TFLite file for `graph`."""
    graph = expand_graph(graph)
    file = TfliteFile()
    indices = {}
    indices_by_name = {}
    for tensor, name in graph.get_tensor_names().items():
        if tensor.op == "constant":
            indices[tensor] = _add_constant(file, tensor.attrs["value"], tensor)
            continue
        is_graph_io = name in graph.inputs or name in graph.outputs
        if is_graph_io or tensor.dtype != "uint8":
            indices[tensor] = indices_by_name[name] = file.add_tensor(
                tensor.shape, tensor.dtype, tensor.scale, name
            )
        if tensor.dtype == "uint8":
            # Weights with a scale for each channel need int8. State stays uint8, to start at zero.
            signed_name = f"signed_{name}" if is_graph_io else name
            indices[tensor] = file.add_tensor(
                tensor.shape, np.int8, tensor.scale, signed_name, zero_point=-128
            )
        if tensor.op != "input":
            _write_operator(file, tensor, [indices[x] for x in tensor.inputs], indices[tensor])
        if is_graph_io and tensor.dtype == "uint8":
            if tensor.op == "input":
                file.add_operator("QUANTIZE", [indices_by_name[name]], indices[tensor])
            else:
                file.add_operator("QUANTIZE", [indices[tensor]], indices_by_name[name])
    input_indices = [indices_by_name[name] for name in graph.inputs]
    output_indices = [indices_by_name[name] for name in graph.outputs]
    return file.serialize(input_indices, output_indices)


def _add_constant(file: TfliteFile, value: Any, tensor: Tensor) -> int:
    return file.add_constant(quantize_constant(value, tensor), tensor.dtype, tensor.scale)


def _write_operator(file: TfliteFile, tensor: Tensor, inputs: list[int], output_index: int) -> None:
    def append_int_inputs(*values: Any) -> list[int]:
        return inputs + [file.add_constant(value, np.int32) for value in values]

    op = tensor.op
    attrs = tensor.attrs
    if op in SIMPLE_OPERATORS:
        operator, options = SIMPLE_OPERATORS[op]
        file.add_operator(operator, inputs, output_index, options)
    elif op in ("add", "sub"):
        file.add_operator(op.upper(), inputs, output_index, op.title(), potScaleInt16=False)
    elif op in REDUCE_OPERATORS:
        inputs = append_int_inputs([attrs["axis"]])
        file.add_operator(REDUCE_OPERATORS[op], inputs, output_index, "Reducer", keepDims=True)
    elif op == "reshape":
        file.add_operator("RESHAPE", append_int_inputs(tensor.shape), output_index)
    elif op == "transpose":
        file.add_operator("TRANSPOSE", append_int_inputs(attrs["axes"]), output_index)
    elif op == "slice":
        file.add_operator("SLICE", append_int_inputs(attrs["begin"], attrs["size"]), output_index)
    elif op == "pad":
        file.add_operator("PAD", append_int_inputs(attrs["widths"]), output_index)
    elif op == "take":
        inputs = append_int_inputs(attrs["indices"])
        file.add_operator("GATHER", inputs, output_index, "Gather", axis=attrs["axis"])
    elif op == "concat":
        file.add_operator(
            "CONCATENATION", inputs, output_index, "Concatenation", axis=attrs["axis"]
        )
    elif op == "clip":
        _write_clip(file, tensor, inputs[0], output_index)
    else:
        _write_layer(file, tensor, inputs[0], output_index)


def _write_clip(file: TfliteFile, tensor: Tensor, x: int, output_index: int) -> None:
    low = tensor.attrs["low"]
    high = tensor.attrs["high"]
    if (low, high, tensor.dtype) == (0, np.inf, "float32"):
        file.add_operator("RELU", [x], output_index)
    elif high == np.inf:
        file.add_operator("MAXIMUM", [x, _add_constant(file, low, tensor)], output_index)
    else:
        clipped_below = file.add_tensor(tensor.shape, tensor.dtype, tensor.scale)
        file.add_operator("MAXIMUM", [x, _add_constant(file, low, tensor)], clipped_below)
        file.add_operator(
            "MINIMUM", [clipped_below, _add_constant(file, high, tensor)], output_index
        )


def _write_layer(file: TfliteFile, tensor: Tensor, x: int, output_index: int) -> None:
    attrs = tensor.attrs
    (weights, scales), (bias, bias_scales) = quantize_layer_parameters(tensor)
    bias_type = np.int64 if tensor.dtype == "int16" else bias.dtype  # as LiteRT requires
    inputs = [
        x,
        file.add_constant(weights, weights.dtype, scales),
        file.add_constant(bias, bias_type, bias_scales),
    ]
    if tensor.op == "dense":
        file.add_operator(
            "FULLY_CONNECTED", inputs, output_index, "FullyConnected", keepNumDims=True
        )
        return
    fields = {"padding": VALID_PADDING}
    fields["strideH"], fields["strideW"] = attrs["stride"]
    fields["dilationHFactor"], fields["dilationWFactor"] = attrs["dilation"]
    file.add_operator("CONV_2D", inputs, output_index, "Conv2D", **fields)
