"""Rewrites composite operations as the primitives that the file formats have."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from shoutwatch_tools.graph import ops, spectrum
from shoutwatch_tools.graph.builder import Graph, Tensor

RewriteRules = Mapping[str, Callable[..., Tensor]]


def _expand_logsumexp(x: Tensor, axis: int) -> Tensor:
    peak = ops.amax(x, axis, keepdims=True)
    return peak + ops.log(ops.sum(ops.exp(x - peak), axis, keepdims=True))


FLOAT_RULES: RewriteRules = {
    "integer_from": lambda x: x,
    "power_spectrum": spectrum.expand_power_spectrum,
    "log_mel": spectrum.expand_log_mel,
    "logsumexp": _expand_logsumexp,
}


def expand_graph(
    graph: Graph, select_rules: Callable[[Tensor], RewriteRules] = lambda _: FLOAT_RULES
) -> Graph:
    """Return a copy of `graph`, rewriting each tensor by the rules that `select_rules` gives it."""
    replacements: dict[Tensor, Tensor] = {}
    for tensor in graph.list_tensors():
        inputs = tuple(replacements[x] for x in tensor.inputs)
        rule = select_rules(tensor).get(tensor.op)
        replacements[tensor] = (
            rule(*inputs, **tensor.attrs) if rule else replace(tensor, inputs=inputs)
        )
    expanded = Graph()
    expanded.inputs = {name: replacements[tensor] for name, tensor in graph.inputs.items()}
    for name, tensor in graph.outputs.items():
        expanded.output(name, replacements[tensor])
    return expanded


def pack_states(graph: Graph, dtype: str = "float32") -> Graph:
    """Return a copy of `graph` with all states of `dtype` packed into one vector.

    Each separate state costs the sensor two Python calls for each call of the graph.
    """
    states = [state for state, _ in graph.list_states() if state.dtype == dtype]
    if len(states) < 2:
        return graph
    ends = np.cumsum([np.prod(state.shape) for state in states]).tolist()
    vector = Tensor("input", (ends[-1],), (), {"name": "state_all"}, dtype, states[0].scale)
    parts = {
        state.attrs["name"]: vector[start:end].reshape(state.shape)
        for state, start, end in zip(states, [0, *ends], ends, strict=False)
    }
    rules = {"input": lambda name: parts.get(name, graph.inputs[name])}
    copy = expand_graph(graph, lambda _: rules)
    packed = Graph()
    packed.inputs = {name: tensor for name, tensor in copy.inputs.items() if name not in parts}
    packed.inputs["state_all"] = vector
    next_states = [copy.outputs.pop(name.replace("state_", "next_", 1)) for name in parts]
    packed.outputs = copy.outputs
    packed.next_state("all", ops.concatenate([tensor.reshape(-1) for tensor in next_states]))
    return packed
