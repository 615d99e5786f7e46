"""A bundle: a directory with a manifest, graphs and parameters, verified when it is loaded."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from shoutwatch.detection.labels import (
    LABEL_PATTERN,
    SoundLabel,
    parse_sounds,
    parse_thresholds,
)
from shoutwatch.detection.loudness_weights import LoudnessWeights
from shoutwatch.errors import ShoutwatchError, check_format
from shoutwatch.package_data import get_data_directory

# Format 2 adds `has_marks`, which a release that reads only format 1 would silently ignore.
FORMAT = 2
MANIFEST_FILENAME = "bundle.json"
SHIPPED_MODELS = ("default", "open", "paper")
# The alert labels. They share one scale, one set of thresholds and one event tracker.
# They rise in severity, and the dashboard stores their indices.
ALERT_LABEL_DESCRIPTIONS = {"shout": "a raised voice", "scream": "a shrill cry"}
TARGETS = tuple(ALERT_LABEL_DESCRIPTIONS)
SENSITIVITIES = range(1, 6)
DEFAULT_SENSITIVITY = 3


@dataclass(frozen=True)
class DetectorFraming:
    call_samples: int  # the size of the graph's `audio` input
    hop_samples: int  # from one frame to the next
    block_frames: int  # the frames that one score is computed from
    shift_frames: int  # from one score to the next
    lookahead_samples: int = 0  # by how much a frame lags the audio that it describes

    def __post_init__(self) -> None:
        for name in ("call_samples", "hop_samples", "block_frames", "shift_frames"):
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ValueError(f"framing.{name}={size!r} must be a positive integer")
        if self.call_samples % self.hop_samples:
            raise ValueError(
                f"call_samples={self.call_samples} must be a multiple of "
                f"hop_samples={self.hop_samples}"
            )
        if self.shift_frames > self.block_frames:
            raise ValueError(
                f"shift_frames={self.shift_frames} must not exceed block_frames={self.block_frames}"
            )

    @property
    def call_frames(self) -> int:
        return self.call_samples // self.hop_samples

    def compute_block_indices(self, frame_count: int) -> np.ndarray:
        """Return the frame indices, `[blocks, frames]`, of the whole blocks in `frame_count`."""
        starts = np.arange(0, frame_count - self.block_frames + 1, self.shift_frames)
        return np.add.outer(starts, np.arange(self.block_frames))


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: dict[str, Any]
    name: str
    framing: DetectorFraming
    classes: tuple[str, ...]  # the columns of the graph's `scores`
    thresholds: dict[int, float]  # of the alert labels, by sensitivity
    graphs: dict[str, Path]  # by runtime
    select_above: float  # a block that cannot reach this score is averaged without the HMM
    loudness: LoudnessWeights | None = None
    sounds: dict[str, SoundLabel] = field(default_factory=dict)  # by label
    feature_count: int = 0  # the columns of the graph's `features`, or 0 without that output
    # A hash of the weights that compute `features`. A bundle without it cannot have a site model.
    network_id: str | None = None
    has_marks: bool = False  # whether `adapt` has stored marks for the site model in it

    @property
    def version(self) -> str:
        """The name, and enough of a hash to distinguish two bundles of that name."""
        digest = hashlib.sha256(json.dumps(self.manifest, sort_keys=True).encode())
        return f"{self.name}@{digest.hexdigest()[:8]}"

    @property
    def alert_labels(self) -> tuple[str, ...]:
        return TARGETS

    @property
    def labels(self) -> tuple[str, ...]:
        """The alert labels, and then the sounds."""
        return (*TARGETS, *self.sounds)

    @property
    def non_alerting_classes(self) -> list[str]:
        return [name for name in self.classes if name not in TARGETS]

    def get_thresholds(self, label: str) -> Mapping[int, float]:
        """Return the thresholds of `label` by sensitivity."""
        return self.thresholds if label in TARGETS else self.sounds[label].thresholds


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_bundle(model: str | Path) -> Bundle:
    """Load and verify `model`, a shipped name or a directory.

    A directory that has a shipped model's name is written `./default`.
    """
    directory = get_data_directory("models") / model if model in SHIPPED_MODELS else Path(model)
    if not (directory / MANIFEST_FILENAME).is_file():
        raise ShoutwatchError(
            f"{model}: not a model; give one of {', '.join(SHIPPED_MODELS)}, "
            f"or a directory that contains {MANIFEST_FILENAME}"
        )
    with open_verified_manifest(directory / MANIFEST_FILENAME, FORMAT, "bundle") as manifest:
        return parse_bundle(directory, manifest)


@contextmanager
def open_verified_manifest(
    path: Path, max_format: int, bundle_kind: str
) -> Iterator[dict[str, Any]]:
    """Yield the manifest at `path`, once the files that it lists match their checksums.

    A missing or ill-typed field that the caller reads is also reported as a damaged `bundle_kind`.
    """
    directory = path.parent
    try:
        manifest = json.loads(path.read_bytes())
        check_format(directory, manifest["format"], max_format)
        for name, digest in manifest["files"].items():
            if Path(name).name != name or compute_sha256(directory / name) != digest:
                raise ValueError(f"{name} does not match its checksum")
        yield manifest
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"{path.name} lacks {error}" if isinstance(error, KeyError) else error
        raise ShoutwatchError(
            f"{directory}: damaged {bundle_kind} ({cause}); copy it again"
        ) from error


def parse_bundle(directory: Path, manifest: dict[str, Any]) -> Bundle:
    """Return the bundle that `manifest` describes. Raise ValueError or KeyError if invalid."""
    bundle = Bundle(
        directory=directory,
        manifest=manifest,
        name=str(manifest["name"]),
        framing=DetectorFraming(**manifest["framing"]),
        classes=tuple(manifest["classes"]),
        thresholds=parse_thresholds(manifest["thresholds"]),
        graphs={runtime: directory / name for runtime, name in manifest["graphs"].items()},
        select_above=float(manifest.get("select_above", -math.inf)),
        loudness=LoudnessWeights.from_manifest(manifest),
        sounds=parse_sounds(manifest),
        feature_count=int(manifest.get("feature_count", 0)),
        network_id=manifest.get("network_id"),
        has_marks=bool(manifest.get("has_marks")),
    )
    if not 0 < len(bundle.non_alerting_classes) < len(bundle.classes):
        raise ValueError(f"classes={bundle.classes} needs a class to alert on, and one not to")
    if not set(manifest["graphs"].values()) <= set(manifest["files"]):
        raise ValueError("a graph has no checksum")
    if bundle.loudness and not set(bundle.loudness.classes).isdisjoint(TARGETS):
        raise ValueError("loudness.classes names an alert label")
    _check_labels(bundle)
    return bundle


def _check_labels(bundle: Bundle) -> None:
    for label, sound in bundle.sounds.items():
        if label in TARGETS or not LABEL_PATTERN.fullmatch(label):
            raise ValueError(f"{label!r} is not a valid name for a sound")
        if sound.class_name and sound.class_name not in bundle.classes:
            raise ValueError(f"sounds.{label} needs the missing class {sound.class_name!r}")
        if sound.head and len(sound.head.hidden_weights) != bundle.feature_count:
            raise ValueError(f"sounds.{label}.head does not take {bundle.feature_count} features")
    for label in bundle.labels:
        thresholds = bundle.get_thresholds(label)
        for sensitivity in SENSITIVITIES:
            if not math.isfinite(thresholds.get(sensitivity, math.nan)):
                raise ValueError(f"{label} has no finite threshold for sensitivity {sensitivity}")
