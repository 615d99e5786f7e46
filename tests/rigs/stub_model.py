"""A small detector with random weights, built from the same operations as the learned one."""

from dataclasses import dataclass

import numpy as np

from shoutwatch_tools.graph import ops
from shoutwatch_tools.graph.builder import Graph
from shoutwatch_tools.graph.evaluate import stream_graph
from shoutwatch_tools.models.gmm import Gmm, score_mixtures
from shoutwatch_tools.models.mel import build_mel_filters

WINDOW, MEL_FILTERS, EPS = np.hanning(513)[:-1], build_mel_filters(64, 512, 60, 7600), 1e-8


def build_log_mel(graph):
    signal = graph.with_history("audio", graph.input("audio", (3840,)), 192)
    return ops.log_mel(ops.frame(signal, 512, 320), WINDOW, MEL_FILTERS, EPS)


@dataclass
class StubModel:
    family = "stand-in"
    threshold: float = 0.0

    def describe(self):
        rng = np.random.default_rng(0)

        def sample_weights(*shape):
            return rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))

        graph = Graph()
        bands = build_log_mel(graph)
        noise_floor = ops.minimum(graph.state("floor", (64,)) + 0.1, ops.mean(bands, 0))
        graph.next_state("floor", noise_floor)
        energy = ops.logsumexp(bands, 1, keepdims=True)
        x = ops.stack(
            [ops.clip(bands - noise_floor, -3, 9), ops.clip(bands - energy, -15, 0) + 6], 2
        )
        x = graph.with_history("input", x[None], 2, axis=1)
        x = ops.relu(ops.conv2d(x, sample_weights(8, 3, 4, 2), sample_weights(8), stride=(1, 4)))
        x = ops.relu(ops.conv2d(x, sample_weights(48, 1, 16, 8), sample_weights(48)))
        x = x + ops.relu(
            ops.conv2d(
                graph.with_history("context", x, 4, axis=1),
                sample_weights(48, 3, 1, 48),
                dilation=(2, 1),
            )
        )
        features = ops.dense(x[0, :, 0], sample_weights(8, 48).T / 4)
        mixtures = [
            Gmm(np.full(4, 0.25), sample_weights(4, 8) * 2, np.ones((4, 8))) for _ in range(3)
        ]
        graph.output("scores", score_mixtures(features, mixtures))
        graph.output("log_energy", energy[:, 0])
        return graph

    def reference(self, audio):
        return stream_graph(StubModel().describe(), audio)["scores"]

    def manifest(self):
        return {
            "name": "stand-in",
            "classes": ["shout", "scream", "other"],
            "framing": {
                "call_samples": 3840,
                "hop_samples": 320,
                "block_frames": 48,
                "shift_frames": 12,
            },
            "thresholds": {
                str(sensitivity): self.threshold + (3 - sensitivity) / 2
                for sensitivity in range(1, 6)
            },
        }

    def to_arrays(self):
        return {"threshold": np.array(self.threshold)}
