"""A trained detector with the paper's front end, in the form that `export` takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import numpy as np

from shoutwatch.detection.bundle import DetectorFraming
from shoutwatch_tools.graph.builder import Graph
from shoutwatch_tools.models.gmm import Gmm, compute_log_likelihoods, score_mixtures
from shoutwatch_tools.models.paper.blocks import BLOCK_FRAMES, SHIFT_FRAMES
from shoutwatch_tools.models.paper.front_end import HOP_SAMPLES, PaperFrontEnd

CALL_SAMPLES = SHIFT_FRAMES * HOP_SAMPLES  # one call per score: minimal cost, no added latency


@dataclass(frozen=True, eq=False)
class PaperModel:
    family: ClassVar[str] = "paper"

    front_end: PaperFrontEnd
    mixtures: dict[str, Gmm]  # by label, in the order of the graph's columns
    thresholds: dict[int, float]  # by sensitivity
    name: str = "paper"
    trained_on: dict[str, Any] = field(default_factory=dict)

    def describe(self) -> Graph:
        graph = Graph()
        audio = graph.input("audio", (CALL_SAMPLES,))
        signal = graph.with_history("audio", audio, self.front_end.history_samples)
        features, log_energy = self.front_end.describe(signal)
        graph.output("scores", score_mixtures(features, list(self.mixtures.values())))
        graph.output("log_energy", log_energy)
        return graph

    def reference(self, audio: np.ndarray) -> np.ndarray:
        """Log-likelihoods `[frames, classes]` as training computes them."""
        features, _ = self.front_end.compute_features(audio)
        return compute_log_likelihoods(self.mixtures.values(), features)

    def manifest(self) -> dict[str, Any]:
        framing = DetectorFraming(
            CALL_SAMPLES, HOP_SAMPLES, BLOCK_FRAMES, SHIFT_FRAMES, self.front_end.lookahead_samples
        )
        return {
            "name": self.name,
            "classes": list(self.mixtures),
            "framing": asdict(framing),
            "thresholds": {
                str(sensitivity): value for sensitivity, value in self.thresholds.items()
            },
            "front_end": asdict(self.front_end),
            "trained_on": self.trained_on,
        }

    def to_arrays(self) -> dict[str, np.ndarray]:
        parts = [gmm.to_arrays(f"{label}_") for label, gmm in self.mixtures.items()]
        return {name: array for part in parts for name, array in part.items()}

    @classmethod
    def from_saved(cls, manifest: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> PaperModel:
        return cls(
            PaperFrontEnd(**manifest["front_end"]),
            {label: Gmm.from_arrays(arrays, f"{label}_") for label in manifest["classes"]},
            {int(sensitivity): value for sensitivity, value in manifest["thresholds"].items()},
            manifest["name"],
            manifest["trained_on"],
        )
