"""A static-shape graph, recorded by numpy-like arithmetic on `Tensor` objects."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shoutwatch_tools.graph.kernels import KERNELS

FULL_SCALE = 32768
Shape = tuple[int, ...]
Value = Any  # a Tensor while a graph is described, an array when the same code runs on data


@dataclass(eq=False, repr=False)
class Tensor:
    """The result of `op` on `inputs`. The leaves have the op `input` or `constant`."""

    op: str
    shape: Shape
    inputs: tuple[Tensor, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    # The stored type: float32, plain int32, or a narrower integer whose step is `scale`.
    dtype: str = "float32"
    scale: float | None = None

    __array_ufunc__ = None  # makes numpy defer `array * tensor` to `__rmul__`

    def __repr__(self) -> str:
        return f"Tensor({self.op}, {self.shape})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __add__(self, other: Value) -> Tensor:
        return apply_op("add", self, other)

    def __sub__(self, other: Value) -> Tensor:
        return apply_op("sub", self, other)

    def __rsub__(self, other: Value) -> Tensor:
        return apply_op("sub", other, self)

    def __mul__(self, other: Value) -> Tensor:
        return apply_op("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Value) -> Tensor:
        if isinstance(other, Tensor):
            return apply_op("div", self, other)
        return self * (1.0 / np.asarray(other))

    def __rtruediv__(self, other: Value) -> Tensor:
        return apply_op("div", other, self)

    def __neg__(self) -> Tensor:
        return self * -1.0

    def __matmul__(self, other: Value) -> Tensor:
        if isinstance(other, Tensor) or np.ndim(other) > 2:
            if min(self.ndim, other.ndim) < 2:
                raise ValueError(
                    f"matmul needs two or more axes, not shapes {self.shape} and {other.shape}"
                )
            return apply_op("matmul", self, other)
        if np.ndim(other) == 1:
            return (self @ np.asarray(other)[:, None]).reshape(self.shape[:-1])
        return apply_op("dense", self, weights=np.asarray(other), bias=np.zeros(other.shape[1]))

    def __rmatmul__(self, other: np.ndarray) -> Tensor:
        return apply_op("matmul", other, self)

    def reshape(self, *shape: Any) -> Tensor:
        target = np.empty(self.shape, bool).reshape(*shape).shape
        source = self.inputs[0] if self.op == "reshape" else self
        return source if target == source.shape else apply_op("reshape", source, shape=target)

    def transpose(self, *axes: Any) -> Tensor:
        order = tuple(int(axis) % self.ndim for axis in np.ravel(axes))
        return apply_op("transpose", self, axes=order or tuple(reversed(range(self.ndim))))

    def __getitem__(self, index: Any) -> Tensor:
        """Integers, slices, `None` and `...`, as in numpy."""
        shape = np.empty(self.shape, bool)[index].shape
        if 0 in shape:
            raise IndexError(f"{index} selects nothing from shape {self.shape}")
        result = self
        begin = []
        size = []
        for axis, selected in enumerate(_resolve_index(index, self.shape)):
            if selected.step != 1 and len(selected) > 1:
                result = apply_op("take", result, indices=np.array(selected), axis=axis)
                selected = range(len(selected))
            begin.append(selected[0])
            size.append(len(selected))
        if tuple(size) != result.shape:
            result = apply_op("slice", result, begin=tuple(begin), size=tuple(size))
        return result.reshape(shape)


def _resolve_index(index: Any, shape: Shape) -> list[range]:
    """Return the indices that a basic `index` selects along each axis of `shape`."""
    items = [i for i in (index if isinstance(index, tuple) else (index,)) if i is not None]
    if Ellipsis not in items:
        items.append(Ellipsis)
    ellipsis_index = items.index(Ellipsis)
    items[ellipsis_index : ellipsis_index + 1] = [slice(None)] * (len(shape) - len(items) + 1)
    selections = [range(length)[item] for length, item in zip(shape, items, strict=True)]
    return [range(item, item + 1) if isinstance(item, int) else item for item in selections]


def set_int16_range(tensor: Tensor, limit: float) -> Tensor:
    """Set the int16 range of `tensor` to ±`limit`, so that it needs no calibration."""
    tensor.scale = limit / FULL_SCALE
    return tensor


def to_constant(value: Value) -> Tensor:
    """Wrap an array or a number as a constant tensor. A `Tensor` is returned unchanged."""
    if isinstance(value, Tensor):
        return value
    return Tensor("constant", np.shape(value), attrs={"value": np.asarray(value, np.float64)})


def apply_op(op: str, *inputs: Value, **attrs: Any) -> Value:
    """Record the primitive `op` if any of `inputs` is a `Tensor`; otherwise compute it now."""
    if not any(isinstance(x, Tensor) for x in inputs):
        return KERNELS[op](*inputs, **attrs)
    tensors = tuple(to_constant(x) for x in inputs)
    with np.errstate(all="ignore"):
        shape = np.shape(KERNELS[op](*(np.ones(t.shape) for t in tensors), **attrs))
    return Tensor(op, shape, tensors, attrs)


def sort_topologically(results: Iterable[Tensor]) -> list[Tensor]:
    """Return every tensor that `results` depend on, each after its inputs."""
    visited: dict[Tensor, None] = {}
    stack = list(results)[::-1]
    while stack:
        missing = [x for x in stack[-1].inputs if x not in visited]
        if missing:
            stack += missing[::-1]
        else:
            visited[stack.pop()] = None
    return list(visited)


def find_reachable(
    roots: Iterable[Tensor], adjacency: Mapping[Tensor, list[Tensor]]
) -> set[Tensor]:
    """Return `roots` and every tensor that can be reached from them through `adjacency`."""
    visited = set()
    pending = list(roots)
    while pending:
        if (tensor := pending.pop()) not in visited:
            visited.add(tensor)
            pending += adjacency[tensor]
    return visited


def find_connected_components(
    tensors: Iterable[Tensor], edges: Iterable[tuple[Tensor, Tensor]]
) -> Iterator[set[Tensor]]:
    """Yield each connected component of the undirected `edges` that contains one of `tensors`."""
    adjacency = defaultdict(list)
    for a, b in edges:
        adjacency[a].append(b)
        adjacency[b].append(a)
    pending = set(tensors)
    while pending:
        component = find_reachable([pending.pop()], adjacency)
        pending -= component
        yield component


class Graph:
    """Named inputs ands. State X is `state_X`, at first zero, and `next_X`."""

    def __init__(self) -> None:
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}

    def input(self, name: str, shape: Sequence[int]) -> Tensor:
        """Add an input of `shape`, and return its tensor."""
        if name in self.inputs:
            raise ValueError(f"the graph already has an input named {name}")
        self.inputs[name] = Tensor("input", tuple(shape), attrs={"name": name})
        return self.inputs[name]

    def output(self, name: str, tensor: Tensor) -> None:
        """Make `tensor` the output called `name`."""
        # A file stores one name for each tensor, so a tensor that already has a name is copied.
        if tensor.op == "input" or tensor in self.outputs.values():
            tensor = replace(tensor, op="reshape", inputs=(tensor,), attrs={"shape": tensor.shape})
        self.outputs[name] = tensor

    def state(self, name: str, shape: Sequence[int]) -> Tensor:
        """Add a state input, whose value is what the previous call passed to `next_state`."""
        return self.input(f"state_{name}", shape)

    def next_state(self, name: str, tensor: Tensor) -> None:
        """Make `tensor` the value of the state `name` in the next call."""
        if tensor.shape != self.inputs[f"state_{name}"].shape:
            raise ValueError(f"state {name} cannot change its shape to {tensor.shape}")
        self.output(f"next_{name}", tensor)

    def with_history(self, name: str, x: Tensor, count: int, axis: int = 0) -> Tensor:
        """Return `x` preceded along `axis` by the last `count` entries of earlier calls."""
        if count == 0:
            return x
        axis %= x.ndim
        history = self.state(name, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        concatenated = apply_op("concat", history, x, axis=axis)
        self.next_state(name, concatenated[(slice(None),) * axis + (slice(-count, None),)])
        return concatenated

    def list_tensors(self) -> list[Tensor]:
        """Return all tensors in topological order."""
        return sort_topologically([*self.inputs.values(), *self.outputs.values()])

    def list_states(self) -> list[tuple[Tensor, Tensor]]:
        """Return (input tensor, output tensor) for each state."""
        names = [name.removeprefix("state_") for name in self.inputs if name.startswith("state_")]
        return [(self.inputs[f"state_{name}"], self.outputs[f"next_{name}"]) for name in names]

    def get_tensor_names(self) -> dict[Tensor, str]:
        """Return the name that each tensor has in a graph file."""
        io_names = {tensor: name for name, tensor in (self.inputs | self.outputs).items()}
        names = {tensor: f"{tensor.op}_{index}" for index, tensor in enumerate(self.list_tensors())}
        return names | io_names

    def get_io_scales(self) -> dict[str, float]:
        """Return the quantization step of each quantized input and output, by name."""
        return {name: t.scale for name, t in (self.inputs | self.outputs).items() if t.scale}
