"""The product's speaker model, described once for training and for its graphs."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shoutwatch.speakers.frames import (
    PooledEmbedding,
    SpeakerFraming,
    normalize_peak,
    select_loudest_segment,
)
from shoutwatch_tools.graph import ops
from shoutwatch_tools.graph.builder import Graph, Value
from shoutwatch_tools.models.mel import build_mel_filters

FRAME_SAMPLES = 512
HOP_SAMPLES = 320
BAND_COUNT = 80
CONTEXT_FRAMES = 3  # consecutive frames in one network input
CALL_FRAMES = 25
FRAMING = SpeakerFraming(
    HOP_SAMPLES, CALL_FRAMES, FRAME_SAMPLES + (CONTEXT_FRAMES - 2) * HOP_SAMPLES
)
VOICES_PER_CALL = 64
WINDOW = np.hanning(FRAME_SAMPLES).astype(np.float32)
FILTERS = build_mel_filters(BAND_COUNT, FRAME_SAMPLES, 60, 7600)
EPSILON = 1e-5
LOG_DYNAMIC_RANGE = 14.0  # bands are clipped this many nats (61 dB) below the frame's energy
COHORT_INVERSE_TEMPERATURE = 12.0  # of the soft maximum over the cohort


@dataclass(frozen=True, eq=False)
class DenseLayer:
    weights: np.ndarray  # [inputs, outputs]
    bias: np.ndarray  # [outputs]


def normalize_level(context: Value) -> tuple[Value, Value]:
    """Subtract the middle frame's log energy from the log-mel bands in `context`.

    `context` is `[frames, CONTEXT_FRAMES * BAND_COUNT]`. Returns the normalised bands in that
    shape, and the log energy `[frames]`.
    """
    energy = ops.logsumexp(context[:, BAND_COUNT : 2 * BAND_COUNT], 1, keepdims=True)
    return ops.clip(context - energy, -LOG_DYNAMIC_RANGE, 4.0), energy.reshape(-1)


def apply_layers(layers: Sequence[DenseLayer], x: Value) -> Value:
    """Apply each of `layers`, followed by a ReLU, to `x` `[frames, inputs]`."""
    for layer in layers:
        x = ops.relu(ops.dense(x, layer.weights, layer.bias))
    return x


def compute_log_mel(audio: Value) -> Value:
    """Compute the log-mel spectrogram `[frames, BAND_COUNT]` of 16 kHz `audio`."""
    return ops.log_mel(ops.frame(audio, FRAME_SAMPLES, HOP_SAMPLES), WINDOW, FILTERS, EPSILON)


@dataclass(frozen=True, eq=False)
class SpeakerModel:
    """A frame-level network whose mean output is the embedding, and a cohort for normalisation."""

    layers: list[DenseLayer]  # the last is linear
    cohort: np.ndarray  # [impostors, dimensions], each of unit length

    def compute_frame_embeddings(self, log_mel: Value) -> tuple[Value, Value]:
        """Return embeddings `[frames - 2, dimensions]` and log energy `[frames - 2]`.

        `log_mel` is `[frames, BAND_COUNT]`.
        """
        x, energy = normalize_level(ops.concatenate([log_mel[:-2], log_mel[1:-1], log_mel[2:]], 1))
        *hidden_layers, output_layer = self.layers
        hidden = apply_layers(hidden_layers, x)
        return ops.dense(hidden, output_layer.weights, output_layer.bias), energy

    def compute_embedding(self, audio: np.ndarray) -> PooledEmbedding:
        """Embed 16 kHz `audio` in numpy, as `BackgroundModel` does with the graph."""
        samples = FRAMING.pad_context(normalize_peak(select_loudest_segment(audio)))
        embeddings, log_energy = self.compute_frame_embeddings(compute_log_mel(samples))
        return FRAMING.aggregate_frames(embeddings, log_energy)

    def score(self, test_embeddings: Value, enrolled_embeddings: Value) -> Value:
        """Score `[tests, dimensions]` against `[profiles, dimensions]`, as `[tests, profiles]`.

        A score is the cosine minus the mean of both sides' similarity to the cohort, as in S-norm.
        """
        return test_embeddings @ enrolled_embeddings.transpose(1, 0) - (
            self._compute_cohort_similarity(test_embeddings)[:, None]
            + self._compute_cohort_similarity(enrolled_embeddings)[None]
        )

    def _compute_cohort_similarity(self, embeddings: Value) -> Value:
        """Return half of the soft maximum of each embedding's cosines with the cohort."""
        log_weights = np.full(len(self.cohort), -np.log(len(self.cohort)), np.float32)
        logits = ops.dense(embeddings, COHORT_INVERSE_TEMPERATURE * self.cohort.T, log_weights)
        return ops.logsumexp(logits, 1) * (0.5 / COHORT_INVERSE_TEMPERATURE)

    def build_embedding_graph(self) -> Graph:
        """Build the graph from one chunk of audio to its frames' embeddings and log energy."""
        graph = Graph()
        frames, energy = self.compute_frame_embeddings(
            compute_log_mel(graph.input("audio", (FRAMING.call_samples,)))
        )
        graph.output("embeddings", frames)
        graph.output("log_energy", energy)
        return graph

    def build_scoring_graph(self) -> Graph:
        """Build the graph that scores one embedding against VOICES_PER_CALL profiles."""
        graph = Graph()
        dimension_count = self.cohort.shape[1]
        # The input names are part of the stored format.
        test_embeddings = graph.input("heard", (1, dimension_count))
        enrolled_embeddings = graph.input("voices", (VOICES_PER_CALL, dimension_count))
        graph.output("scores", self.score(test_embeddings, enrolled_embeddings))
        return graph

    def to_bytes(self) -> bytes:
        """Serialize the layers and the cohort as an .npz file."""
        arrays: dict[str, Any] = {"cohort": self.cohort}
        for index, layer in enumerate(self.layers):
            arrays[f"weights{index}"] = layer.weights
            arrays[f"bias{index}"] = layer.bias
        file = io.BytesIO()
        np.savez(file, **arrays)
        return file.getvalue()

    @classmethod
    def load(cls, file: Path | io.BytesIO) -> "SpeakerModel":
        """Load a model that `to_bytes` serialized."""
        with np.load(file) as saved:
            layers = [
                DenseLayer(saved[f"weights{index}"], saved[f"bias{index}"])
                for index in range(len(saved) // 2)
            ]
            return cls(layers, saved["cohort"])
