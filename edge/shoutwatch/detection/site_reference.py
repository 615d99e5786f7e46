"""What a bundle carries for the site model: features of real shouts and screams, never audio."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from shoutwatch.detection.bundle import Bundle
from shoutwatch.detection.events import BlockFeatures
from shoutwatch.errors import ShoutwatchError

REFERENCE_FILENAME = "site_reference.npz"


@dataclass(frozen=True, eq=False)
class HeldOutScenes:
    """The highest-scoring blocks of one alert label's held-out scenes."""

    vectors: np.ndarray  # [scenes, blocks, features]
    scores: np.ndarray  # [scenes, blocks], of the sound alone
    max_recall_loss: float  # the fraction of these scenes that the site model may cost


@dataclass(frozen=True, eq=False)
class SiteReference:
    mean: np.ndarray  # [features], of the shouts and screams that the network was trained on
    covariance: np.ndarray  # [features, features], of the same
    held_out: dict[str, HeldOutScenes]  # by alert label
    thresholds: dict[int, float]  # by sensitivity
    marks: dict[str, BlockFeatures]  # by verdict, "false" or "real": what `adapt` has learned

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the content of REFERENCE_FILENAME. The thresholds are in the manifest."""
        arrays = {"mean": self.mean, "covariance": self.covariance}
        for label, scenes in self.held_out.items():
            arrays[f"{label}.vectors"] = scenes.vectors.astype(np.float16)
            arrays[f"{label}.scores"] = scenes.scores.astype(np.float32)
            arrays[f"{label}.max_recall_loss"] = np.array(scenes.max_recall_loss)
        return arrays | marks_to_arrays(self.marks)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], bundle: Bundle) -> Self:
        held_out = {
            label: HeldOutScenes(
                arrays[f"{label}.vectors"],
                arrays[f"{label}.scores"],
                float(arrays[f"{label}.max_recall_loss"]),
            )
            for label in bundle.alert_labels
            if f"{label}.vectors" in arrays
        }
        marks = marks_from_arrays(arrays)
        return cls(arrays["mean"], arrays["covariance"], held_out, bundle.thresholds, marks)


def marks_to_arrays(marks: Mapping[str, BlockFeatures]) -> dict[str, np.ndarray]:
    """Return the blocks of each verdict by name, as `numpy.savez` takes them."""
    return {
        f"marks.{verdict}.{name}": array
        for verdict, blocks in marks.items()
        for name, array in vars(blocks).items()
    }


def marks_from_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, BlockFeatures]:
    """Read what `marks_to_arrays` returned, among other `arrays`."""
    return {
        verdict: BlockFeatures(
            arrays[f"marks.{verdict}.vectors"], arrays[f"marks.{verdict}.margins"]
        )
        for verdict in ("false", "real")
        if f"marks.{verdict}.vectors" in arrays
    }


def load_site_reference(bundle: Bundle) -> SiteReference:
    """Read the reference of `bundle`, which must have a `network_id`."""
    path = bundle.directory / REFERENCE_FILENAME
    try:
        with np.load(path) as arrays:
            return SiteReference.from_arrays(dict(arrays), bundle)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise ShoutwatchError(f"{path}: cannot be read ({error}); copy the bundle again") from error
