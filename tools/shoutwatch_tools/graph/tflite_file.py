"""The TFLite flatbuffer: tensors, buffers and operators, without TensorFlow."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

BUFFER_ALIGNMENT = 16  # as the schema requires for Buffer.data


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.data is not None:
            builder.Prep(BUFFER_ALIGNMENT, len(self.data))
        return super().Pack(builder)


class TfliteFile:
    """One subgraph under construction. Tensors are referred to by index."""

    def __init__(self) -> None:
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._codes: list[int] = []
        self._buffers: dict[bytes, int] = {b"": 0}

    def add_tensor(
        self,
        shape: Sequence[int],
        dtype: Any,
        scale: Any = None,
        name: str = "",
        zero_point: int = 0,
    ) -> int:
        """Add a tensor and return its index. `scale` is one step, or one step for each row."""
        tensor = schema.TensorT()
        tensor.shape = list(shape)
        tensor.name = name
        tensor.hasRank = True
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.ravel(scale).astype(np.float32)
            tensor.quantization.zeroPoint = np.full(np.size(scale), zero_point, np.int64)
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def add_constant(self, value: Any, dtype: Any, scale: Any = None) -> int:
        """Add a constant tensor and return its index. Equal data is stored once."""
        index = self.add_tensor(np.shape(value), dtype, scale)
        data = np.asarray(value, dtype).tobytes()
        self._tensors[index].buffer = self._buffers.setdefault(data, len(self._buffers))
        return index

    def add_operator(
        self, name: str, inputs: Sequence[int], output: int, options: str = "", **fields: Any
    ) -> None:
        """Add a builtin operator; `options` names its options table and `fields` fill that."""
        code = getattr(schema.BuiltinOperator, name)
        if code not in self._codes:
            self._codes.append(code)
        operator = schema.OperatorT()
        operator.opcodeIndex = self._codes.index(code)
        operator.inputs = list(inputs)
        operator.outputs = [output]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
            vars(operator.builtinOptions).update(fields)
        self._operators.append(operator)

    def serialize(self, inputs: Sequence[int], outputs: Sequence[int]) -> bytes:
        """Return the flatbuffer, given the indices of the graph's `inputs` and `outputs`."""
        subgraph = schema.SubGraphT()
        subgraph.tensors = self._tensors
        subgraph.operators = self._operators
        subgraph.inputs = list(inputs)
        subgraph.outputs = list(outputs)
        model = schema.ModelT()
        model.version = 3
        model.subgraphs = [subgraph]
        model.operatorCodes = [_make_operator_code(code) for code in self._codes]
        model.buffers = [_make_buffer(data) for data in self._buffers]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def _make_operator_code(code: int) -> Any:
    entry = schema.OperatorCodeT()
    entry.builtinCode = code
    entry.deprecatedBuiltinCode = min(code, 127)
    return entry


def _make_buffer(data: bytes) -> _AlignedBuffer:
    buffer = _AlignedBuffer()
    buffer.data = np.frombuffer(data, np.uint8) if data else None
    return buffer
