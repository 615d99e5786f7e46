"""The learned front end as a streaming graph. It needs no torch."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from shoutwatch_tools.graph import ops
from shoutwatch_tools.graph.builder import Graph, Value
from shoutwatch_tools.models.learned import layout as sizes
from shoutwatch_tools.models.learned.layout import NetworkLayout


@dataclass(frozen=True, eq=False)
class LearnedFrontEnd:
    layout: NetworkLayout
    arrays: Mapping[str, np.ndarray]  # from Network.to_arrays

    def compute_id(self) -> str:
        """Return a hash of the weights. Features are comparable only between equal ids."""
        digest = hashlib.sha256()
        for name in sorted(self.arrays):
            digest.update(np.asarray(self.arrays[name], "<f4").tobytes())
        return digest.hexdigest()[:16]

    def describe(self) -> tuple[Graph, Value]:
        """Return a graph that outputs `log_energy`, and its features, `[frames, features]`."""
        graph = Graph()
        layout = self.layout
        x, energy = self._build_input_features(graph)
        for index, conv in enumerate(layout.convs):
            x = self._apply_conv(graph, f"convs.{index}", x, conv.stride)
        x = self._apply_conv(graph, f"convs.{len(layout.convs)}", x)
        for index, dilation in enumerate(layout.dilations):
            x = x + self._apply_conv(graph, f"context.{index}", x, dilation=dilation)
        frame_count = x.shape[1]
        # State starts at zero, so the delayed energy is stored relative to silence.
        relative_energy = ops.mean(energy.reshape(frame_count, -1), 1) - sizes.SILENCE_LOG_ENERGY
        delayed_energy = graph.with_history("energy", relative_energy, layout.lag_frames)
        graph.output("log_energy", delayed_energy[:frame_count] + sizes.SILENCE_LOG_ENERGY)
        weights, bias = self._get_layer_parameters("bottleneck")
        return graph, ops.dense(x.reshape(frame_count, -1), weights, bias)

    def build_features_graph(self) -> Graph:
        """Return a graph that outputs `features` and `log_energy`, without the GMMs."""
        graph, features = self.describe()
        graph.output("features", features)
        return graph

    def _build_input_features(self, graph: Graph) -> tuple[Value, Value]:
        """Return the network's input, `[1, frames, bands, 2]`, and each frame's log energy."""
        hop = self.layout.spectrum_hop
        audio = graph.input("audio", (sizes.CALL_SAMPLES,))
        signal = graph.with_history("audio", audio, sizes.WINDOW_SAMPLES - hop)
        frames = ops.frame(signal, sizes.WINDOW_SAMPLES, hop)
        log_mel = ops.log_mel(frames, sizes.WINDOW, self.layout.build_filterbank(), sizes.MEL_EPS)
        mean = ops.mean(log_mel, 0, keepdims=True)
        # State starts at zero, so it holds the floor's distance from where that starts.
        raised_floor = graph.state("floor", mean.shape) + (
            sizes.INITIAL_NOISE_FLOOR + sizes.NOISE_FLOOR_RISE_PER_CALL
        )
        floor = mean + ops.clip(raised_floor - mean, -sizes.MAX_NOISE_FLOOR_DEPTH, 0)
        graph.next_state("floor", floor - sizes.INITIAL_NOISE_FLOOR)
        energy = ops.logsumexp(log_mel, 1, keepdims=True)
        level_over_floor = ops.clip(log_mel - floor, *sizes.LEVEL_OVER_FLOOR_RANGE)
        spectral_shape = (
            ops.clip(log_mel - energy, *sizes.SPECTRAL_SHAPE_RANGE) - sizes.SPECTRAL_SHAPE_CENTER
        )
        return ops.stack([level_over_floor, spectral_shape], 2)[None], energy

    def _apply_conv(
        self, graph: Graph, name: str, x: Value, stride: tuple[int, int] = (1, 1), dilation: int = 1
    ) -> Value:
        weights, bias = self._get_layer_parameters(name)
        history_frames = (weights.shape[1] - 1) * dilation + 1 - stride[0]
        x = graph.with_history(name.replace(".", "_"), x, history_frames, axis=1)
        return ops.relu(ops.conv2d(x, weights, bias, stride, (dilation, 1)))

    def _get_layer_parameters(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self.arrays[f"{name}.weights"], self.arrays[f"{name}.bias"]
