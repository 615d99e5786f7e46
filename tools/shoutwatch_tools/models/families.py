"""The interface of a trained detector of any family, and how one is read from its bundle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from shoutwatch.detection.bundle import Bundle, load_bundle
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch_tools.graph.builder import Graph
from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.models.paper.model import PaperModel

PARAMETERS_FILENAME = "parameters.npz"
FAMILIES: dict[object, type["Model"]] = {"paper": PaperModel, "learned": LearnedModel}


class Model(Protocol):
    @property
    def family(self) -> str:
        """A key of FAMILIES."""

    def describe(self) -> Graph:
        """Return the graph, which takes `audio` and outputs at least `scores` and `log_energy`."""

    def reference(self, audio: np.ndarray) -> np.ndarray:
        """Return training's log-likelihoods, `[frames, classes]`, for whole calls of `audio`."""

    def manifest(self) -> dict[str, Any]:
        """Return its part of the manifest: at least name, classes, framing and thresholds."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the content of PARAMETERS_FILENAME."""

    @classmethod
    def from_saved(cls, manifest: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Self: ...


def load_model(bundle: Bundle) -> Model:
    """Return the trained model that `bundle` was written from."""
    family = bundle.manifest.get("family")
    if family not in FAMILIES or PARAMETERS_FILENAME not in bundle.manifest["files"]:
        raise ShoutwatchError(
            f"{bundle.directory}: has no parameters that this release can read (family {family!r})"
        )
    with np.load(bundle.directory / PARAMETERS_FILENAME) as arrays:
        saved = dict(arrays)
    return FAMILIES[family].from_saved(bundle.manifest, saved)


def load_learned_model(name: str, output_directory: Path) -> LearnedModel:
    """Load the model `name`, from which a new bundle at `output_directory` is to be made."""
    bundle = load_bundle(name)
    if output_directory.resolve() == bundle.directory.resolve():
        raise UsageError(
            f"{output_directory}: that would replace the original; choose another --out"
        )
    model = load_model(bundle)
    if not isinstance(model, LearnedModel):
        raise ShoutwatchError(f"{name}: the paper's detector cannot be adapted; retrain it")
    return model
