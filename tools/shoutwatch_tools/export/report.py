"""Range, saturation and error of every quantised tensor, as LiteRT computes it."""

from dataclasses import dataclass

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from shoutwatch_tools.graph.builder import Graph, Shape, Tensor
from shoutwatch_tools.graph.evaluate import iter_tensor_values
from shoutwatch_tools.graph.quantise import find_consumed_only_by, quantize_constant
from shoutwatch_tools.graph.to_tflite import to_tflite

DATA_MOVEMENT_OPS = {"constant", "reshape", "transpose", "slice", "take", "pad"}
# These ignore the magnitude of large inputs, so a saturated input loses no information.
SATURATION_TOLERANT_OPS = {"clip", "exp"}


@dataclass
class TensorReport:
    name: str
    shape: Shape
    dtype: str
    limit: float  # the largest magnitude that `dtype` can represent at the tensor's scale
    is_saturation_allowed: bool  # whether saturation is by design
    min_value: float = np.inf
    max_value: float = -np.inf
    value_count: int = 0
    saturated_count: int = 0
    squared_error: float = 0.0  # against float clipped to `limit`; includes upstream errors

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        """Accumulate one call's float values, `expected`, and LiteRT's values, `actual`."""
        self.min_value = min(self.min_value, expected.min())
        self.max_value = max(self.max_value, expected.max())
        self.value_count += expected.size
        self.saturated_count += int((np.abs(expected) > self.limit).sum())
        errors = actual - expected.clip(-self.limit, self.limit)
        self.squared_error += float(np.square(errors).sum())

    @property
    def rms_error(self) -> float:
        return (self.squared_error / self.value_count) ** 0.5


def build_tensor_reports(integer_graph: Graph, audio: np.ndarray) -> list[TensorReport]:
    """Run `integer_graph` on `audio` in LiteRT, and compare it with unrounded numpy activations."""
    interpreter = Interpreter(
        model_content=to_tflite(integer_graph),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    names = integer_graph.get_tensor_names()
    details = {detail["name"]: detail for detail in interpreter.get_tensor_details()}
    indices = {t: details[name]["index"] for t, name in names.items() if t.op != "constant"}
    reports = _create_empty_reports(integer_graph)
    audio_input = integer_graph.inputs["audio"]
    for state, _ in integer_graph.list_states():
        interpreter.set_tensor(indices[state], np.zeros(state.shape, state.dtype))
    for expected in iter_tensor_values(integer_graph, audio):
        interpreter.set_tensor(
            indices[audio_input], quantize_constant(expected[audio_input], audio_input)
        )
        interpreter.invoke()
        for tensor, report in reports.items():
            scale, zero_point = details[report.name]["quantization"]
            actual = (interpreter.get_tensor(indices[tensor]) - float(zero_point)) * scale
            report.add(expected[tensor], actual)
        for state, next_state in integer_graph.list_states():
            interpreter.set_tensor(indices[state], interpreter.get_tensor(indices[next_state]))
    return list(reports.values())


def _create_empty_reports(graph: Graph) -> dict[Tensor, TensorReport]:
    saturation_allowed = find_consumed_only_by(graph, SATURATION_TOLERANT_OPS)
    return {
        tensor: TensorReport(
            name,
            tensor.shape,
            tensor.dtype,
            tensor.scale * (np.iinfo(tensor.dtype).max + 1),
            is_saturation_allowed=tensor in saturation_allowed,
        )
        for tensor, name in graph.get_tensor_names().items()
        if tensor.scale and (tensor.op not in DATA_MOVEMENT_OPS or name in graph.outputs)
        if not name.startswith(("state_", "next_"))
    }
