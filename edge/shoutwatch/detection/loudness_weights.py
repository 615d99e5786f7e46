"""The weights of the loudness evidence, as a bundle's manifest stores them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from shoutwatch.errors import check_format

FORMAT = 2


class EvidenceInputs(NamedTuple):
    """What is known of a block beyond its sound. Each value is bounded and scaled to about 1."""

    over_speech: float  # its peak level against the room's speech
    over_noise_floor: float
    over_median_peak: float  # against the last 30 s
    over_max_peak: float
    over_program: float  # by more than a TV program's shouts exceed its dialogue
    previous_score: float  # of the sound alone
    second_previous_score: float
    earlier_scores: float  # the mean of the four before those
    label_difference: float  # the first alerting label's score minus the second's
    crest: float  # its peak level against its mean level
    speech_confidence: float


LEVEL_INPUT_COUNT = 5  # the first inputs, whose weights are not negative
# Format 1 stored no names. Its last two inputs, 0 in a calm room with a plain microphone, are gone.
_FORMAT_1_INPUTS = (*EvidenceInputs._fields, "agc_dip", "raised_voice_fraction")


def list_input_names(
    classes: Sequence[str], inputs: Sequence[str] = EvidenceInputs._fields
) -> list[str]:
    """Return the name of each column of `LoudnessWeights.rows`, for these non-alerting classes."""
    return [*inputs, *(f"fraction:{name}" for name in classes), "bias"]


@dataclass(frozen=True, eq=False)
class LoudnessWeights:
    classes: tuple[str, ...]  # those that do not alert, as trained
    full_scale_db: float  # the graph's log energy at 0 dBFS
    rows: np.ndarray  # [classes + 1, inputs]; the last row is for "a loudspeaker played it"
    loudspeaker_slope: float  # how much of a sound's score speaks against its being played back

    def __post_init__(self) -> None:
        expected_shape = (len(self.classes) + 1, len(list_input_names(self.classes)))
        if self.rows.shape != expected_shape:
            raise ValueError(f"loudness.rows has the shape {self.rows.shape}, not {expected_shape}")
        if not np.isfinite([self.full_scale_db, self.loudspeaker_slope, *self.rows.flat]).all():
            raise ValueError("a loudness weight is not finite")

    @classmethod
    def create_neutral(cls, classes: Sequence[str], full_scale_db: float) -> Self:
        """Return weights that give no evidence."""
        rows = np.zeros((len(classes) + 1, len(list_input_names(classes))))
        return cls(tuple(classes), full_scale_db, rows, 1.0)

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> Self | None:
        """Read the `loudness` key of a bundle's manifest, of format 1 or 2, if it has one."""
        if not (fields := manifest.get("loudness")):
            return None
        check_format(f"the loudness of {manifest['name']}", fields["format"], FORMAT)
        classes = tuple(fields["classes"])
        if unknown := set(classes) - set(manifest["classes"]):
            raise ValueError(f"loudness.classes names {min(unknown)}, which the graph lacks")
        is_format_1 = fields["format"] == 1
        names = list_input_names(classes, _FORMAT_1_INPUTS) if is_format_1 else fields["inputs"]
        columns = dict(zip(names, np.array(fields["rows"], float).T, strict=True))
        rows = np.stack([columns[name] for name in list_input_names(classes)], axis=1)
        slope = float(fields["loudspeaker_slope"])
        return cls(classes, float(fields["full_scale_db"]), rows, slope)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "classes": list(self.classes),
            "inputs": list_input_names(self.classes),
            "full_scale_db": self.full_scale_db,
            "rows": self.rows.tolist(),
            "loudspeaker_slope": self.loudspeaker_slope,
        }

    def add_evidence(self, margins: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Return `[..., classes + 1]` margins with their evidence, the loudspeaker's last.

        `margins` are `[..., classes]`, of the sound alone, and `inputs` are `[..., inputs]`.
        """
        adjusted = inputs @ self.rows.T
        adjusted[..., :-1] += margins
        adjusted[..., -1] += self.loudspeaker_slope * margins.min(axis=-1)
        return adjusted
