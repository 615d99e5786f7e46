"""Runs a graph on arrays with numpy, in double precision."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from shoutwatch.audio.chunks import split_into_chunks
from shoutwatch_tools.graph.builder import Graph, Tensor
from shoutwatch_tools.graph.kernels import KERNELS

TensorValues = dict[Tensor, np.ndarray]
GraphInputs = np.ndarray | Sequence[Mapping[str, np.ndarray]]  # audio, or the inputs of each call


def _evaluate_tensors(order: list[Tensor], feeds: Mapping[str, np.ndarray]) -> TensorValues:
    values: TensorValues = {}
    for tensor in order:
        if tensor.op == "input":
            values[tensor] = np.asarray(feeds[tensor.attrs["name"]], np.float64)
        elif tensor.op == "constant":
            values[tensor] = tensor.attrs["value"]
        else:
            values[tensor] = KERNELS[tensor.op](*(values[x] for x in tensor.inputs), **tensor.attrs)
    return values


def iter_tensor_values(graph: Graph, source: GraphInputs) -> Iterator[TensorValues]:
    """Yield the value of every tensor for each call, carrying the state between calls."""
    if isinstance(source, np.ndarray):
        chunks = split_into_chunks(source, len(graph.inputs["audio"]))
        source = [{"audio": chunk} for chunk in chunks]
    order = graph.list_tensors()
    states = graph.list_states()
    state_values = {state.attrs["name"]: np.zeros(state.shape) for state, _ in states}
    for feeds in source:
        values = _evaluate_tensors(order, {**state_values, **feeds})
        yield values
        state_values = {state.attrs["name"]: values[next_state] for state, next_state in states}


def stream_graph(graph: Graph, audio: np.ndarray) -> dict[str, np.ndarray]:
    """Run every complete call of `audio`; return each non-state output, joined along axis 0."""
    outputs = {name: t for name, t in graph.outputs.items() if not name.startswith("next_")}
    chunks: dict[str, list[np.ndarray]] = {name: [] for name in outputs}
    for values in iter_tensor_values(graph, audio):
        for name, tensor in outputs.items():
            chunks[name].append(values[tensor])
    return {name: np.concatenate(arrays) for name, arrays in chunks.items()}
