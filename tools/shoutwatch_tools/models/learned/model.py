"""A trained detector with a learned front end, as `export` and `adapt` take it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from shoutwatch.detection.bundle import Bundle, parse_bundle
from shoutwatch.detection.events import BlockFeatures
from shoutwatch.detection.labels import (
    SoundLabel,
    parse_sounds,
    parse_thresholds,
    serialize_thresholds,
)
from shoutwatch.detection.loudness_weights import LoudnessWeights
from shoutwatch.detection.site_reference import marks_from_arrays, marks_to_arrays
from shoutwatch_tools.graph.builder import Graph
from shoutwatch_tools.graph.evaluate import stream_graph
from shoutwatch_tools.models.gmm import Gmm, compute_log_likelihoods, score_mixtures
from shoutwatch_tools.models.learned.front_end import LearnedFrontEnd
from shoutwatch_tools.models.learned.held_out import HeldOutFeatures
from shoutwatch_tools.models.learned.layout import NetworkLayout

NETWORK_KEY_PREFIX = "network."


@dataclass(frozen=True, eq=False)
class LearnedModel:
    """Implements `families.Model`."""

    family: ClassVar[str] = "learned"

    front_end: LearnedFrontEnd
    mixtures: dict[str, Gmm]  # by class, in the order of the graph's columns
    thresholds: dict[int, float]  # of the alert labels, by sensitivity
    held_out: HeldOutFeatures
    name: str
    trained_on: dict[str, Any]
    loudness: LoudnessWeights | None = None
    sounds: dict[str, SoundLabel] = field(default_factory=dict)  # by label
    marks: dict[str, BlockFeatures] = field(default_factory=dict)  # by verdict, from `adapt`

    @property
    def supports_site_model(self) -> bool:
        """Whether it has the scenes that a site model is fitted with and bounded by."""
        return bool(self.held_out.targets and len(self.held_out.examples))

    def describe(self) -> Graph:
        graph, features = self.front_end.describe()
        graph.output("scores", score_mixtures(features, list(self.mixtures.values())))
        graph.output("features", features)
        return graph

    def reference(self, audio: np.ndarray) -> np.ndarray:
        """Compute the features in double precision. Training has checked them against torch's."""
        features = stream_graph(self.front_end.build_features_graph(), audio)["features"]
        return compute_log_likelihoods(self.mixtures.values(), features)

    def manifest(self) -> dict[str, Any]:
        layout = self.front_end.layout
        manifest = {
            "name": self.name,
            "classes": list(self.mixtures),
            "framing": asdict(layout.framing),
            "thresholds": serialize_thresholds(self.thresholds),
            "select_above": min(self.thresholds.values()),
            "sounds": {label: sound.to_json() for label, sound in self.sounds.items()},
            "feature_count": layout.features,
            "front_end": asdict(layout),
            "trained_on": self.trained_on,
        }
        if self.supports_site_model:
            manifest["network_id"] = self.front_end.compute_id()
        if self.marks:
            manifest["has_marks"] = True
        if self.loudness:
            manifest["loudness"] = self.loudness.to_json()
        return manifest

    def to_bundle(self, graphs: dict[str, Path]) -> Bundle:
        """Return a bundle that runs the files `graphs`, by runtime, without writing or checks."""
        return parse_bundle(Path(), self.manifest() | {"graphs": graphs, "files": graphs.values()})

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {NETWORK_KEY_PREFIX + name: array for name, array in self.front_end.arrays.items()}
        for class_name, gmm in self.mixtures.items():
            arrays |= gmm.to_arrays(f"{class_name}.")
        return arrays | self.held_out.to_arrays() | marks_to_arrays(self.marks)

    @classmethod
    def from_saved(cls, manifest: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        network_arrays = {
            name.removeprefix(NETWORK_KEY_PREFIX): array
            for name, array in arrays.items()
            if name.startswith(NETWORK_KEY_PREFIX)
        }
        return cls(
            LearnedFrontEnd(NetworkLayout.from_json(manifest["front_end"]), network_arrays),
            {name: Gmm.from_arrays(arrays, f"{name}.") for name in manifest["classes"]},
            parse_thresholds(manifest["thresholds"]),
            HeldOutFeatures.from_arrays(arrays, manifest["classes"]),
            manifest["name"],
            manifest["trained_on"],
            LoudnessWeights.from_manifest(manifest),
            parse_sounds(manifest),
            marks_from_arrays(arrays),
        )
