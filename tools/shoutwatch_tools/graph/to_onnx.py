"""Writes a graph as ONNX. A quantized tensor is a QuantizeLinear and DequantizeLinear pair."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from shoutwatch_tools.graph.builder import Graph, Tensor
from shoutwatch_tools.graph.expand import expand_graph
from shoutwatch_tools.graph.quantise import quantize_constant, quantize_layer_parameters

OPSET = 21  # the first with 16-bit QuantizeLinear
IR_VERSION = 10
SIMPLE_OPERATORS = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "int_div": "Div",
    "quantise": "Identity",
    "requantise": "Identity",
    "lookup": "Gather",
    "minimum": "Min",
    "maximum": "Max",
    "abs": "Abs",
    "log": "Log",
    "exp": "Exp",
    "sqrt": "Sqrt",
    "matmul": "MatMul",
}
REDUCE_OPERATORS = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax"}


class _OnnxFile:
    """Nodes and constants under construction. Tensors are referred to by name."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add_constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_node(self, op: str, inputs: Sequence[str], name: str = "", **attrs: Any) -> str:
        name = name or f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attrs))
        return name

    def add_quantize(self, x: str, tensor: Tensor) -> str:
        """Convert the operand `x` to the stored type of `tensor`, and return the result's name."""
        if tensor.scale is None:
            return x
        return self.add_node(
            "QuantizeLinear",
            [x, self.add_constant(tensor.scale), self.add_constant(0, tensor.dtype)],
        )

    def add_parameter(self, value: np.ndarray, scale: Any) -> str:
        if value.dtype != np.int8:
            return self.add_dequantize(self.add_constant(value, value.dtype), scale)
        # Without VNNI, onnxruntime's x86 products of unsigned and signed bytes saturate.
        unsigned = self.add_constant(value.astype(int) + 128, np.uint8)
        zero_points = self.add_constant(np.full(len(value), 128), np.uint8)
        return self.add_node(
            "DequantizeLinear", [unsigned, self.add_constant(scale.ravel()), zero_points], axis=0
        )

    def add_dequantize(self, x: str, scale: Any) -> str:
        """Return the name of the float value of the tensor named `x`, whose step is `scale`."""
        if scale is None:
            return x
        return self.add_node("DequantizeLinear", [x, self.add_constant(np.squeeze(scale))], axis=0)


def to_onnx(graph: Graph) -> bytes:
    """Return the bytes of an ONNX file for `graph`."""
    graph = expand_graph(graph)
    file = _OnnxFile()
    stored_names: dict[Tensor, str] = {}  # in the stored type
    operand_names: dict[Tensor, str] = {}  # dequantized, for operators
    for tensor in graph.list_tensors():
        if tensor.op == "input":
            stored_names[tensor] = tensor.attrs["name"]
        elif tensor.op == "constant":
            value = quantize_constant(tensor.attrs["value"], tensor)
            stored_names[tensor] = file.add_constant(value, tensor.dtype)
        elif tensor.op in ("to_counts", "from_counts"):
            onnx_type = getattr(TensorProto, tensor.dtype.upper())
            source_name = stored_names[tensor.inputs[0]]
            stored_names[tensor] = file.add_node("Cast", [source_name], to=onnx_type)
        else:
            result = _write_operator(file, tensor, [operand_names[x] for x in tensor.inputs])
            stored_names[tensor] = file.add_quantize(result, tensor)
        operand_names[tensor] = file.add_dequantize(stored_names[tensor], tensor.scale)
    for name, tensor in graph.outputs.items():
        file.add_node("Identity", [stored_names[tensor]], name)
    declarations = _make_value_infos(graph.inputs), _make_value_infos(graph.outputs)
    model = helper.make_model(
        helper.make_graph(file.nodes, "shoutwatch", *declarations, file.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    helper.set_model_props(model, {"scales": json.dumps(graph.get_io_scales())})
    return model.SerializeToString()


def _make_value_infos(tensors: dict[str, Tensor]) -> list[Any]:
    return [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype)), tensor.shape
        )
        for name, tensor in tensors.items()
    ]


def _write_operator(file: _OnnxFile, tensor: Tensor, inputs: list[str]) -> str:
    def append_int_inputs(*values: Any) -> list[str]:
        return inputs + [file.add_constant(value, np.int64) for value in values]

    op = tensor.op
    attrs = tensor.attrs
    if op in SIMPLE_OPERATORS:
        return file.add_node(SIMPLE_OPERATORS[op], inputs)
    if op in REDUCE_OPERATORS:
        return file.add_node(REDUCE_OPERATORS[op], append_int_inputs([attrs["axis"]]))
    if op == "reshape":
        return file.add_node("Reshape", append_int_inputs(tensor.shape))
    if op == "transpose":
        return file.add_node("Transpose", inputs, perm=attrs["axes"])
    if op == "slice":
        return file.add_node(
            "Slice", append_int_inputs(attrs["begin"], np.add(attrs["begin"], attrs["size"]))
        )
    if op == "pad":
        return file.add_node("Pad", append_int_inputs(np.transpose(attrs["widths"]).ravel()))
    if op == "take":
        return file.add_node("Gather", append_int_inputs(attrs["indices"]), axis=attrs["axis"])
    if op == "concat":
        return file.add_node("Concat", inputs, axis=attrs["axis"])
    if op == "clip":
        return file.add_node(
            "Clip", inputs + [file.add_constant(attrs[bound]) for bound in ("low", "high")]
        )
    return _write_layer(file, tensor, inputs[0])


def _write_layer(file: _OnnxFile, tensor: Tensor, x: str) -> str:
    attrs = tensor.attrs
    weights, bias = (
        file.add_parameter(*parameter) for parameter in quantize_layer_parameters(tensor)
    )
    if tensor.op == "dense":
        weights = file.add_node("Transpose", [weights], perm=(1, 0))
        return file.add_node("Add", [file.add_node("MatMul", [x, weights]), bias])
    inputs = [file.add_node("Transpose", [t], perm=(0, 3, 1, 2)) for t in (x, weights)]
    result = file.add_node(
        "Conv", [*inputs, bias], strides=attrs["stride"], dilations=attrs["dilation"]
    )
    return file.add_node("Transpose", [result], perm=(0, 2, 3, 1))
