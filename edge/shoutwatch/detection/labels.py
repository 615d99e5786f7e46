"""How a bundle declares a label: its thresholds, its event rules and, for a sound, its score."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

# The name of a sound is used unescaped in CSV headers, payloads and entity ids.
LABEL_PATTERN = re.compile(r"[a-z][a-z0-9_]{1,31}")
MAX_WINDOW_BLOCKS = 100


@dataclass(frozen=True)
class EventRules:
    """When an event starts and ends. The defaults are those of a sound's bout."""

    hold_s: float = 30.0  # it ends after this long under the threshold
    max_duration_s: float = 1800.0  # and after this long in any case; a new one may then start
    min_block_count: int = 1  # it starts once this many blocks have reached the threshold

    def __post_init__(self) -> None:
        if not (self.hold_s > 0 and self.max_duration_s > 0):
            raise ValueError(f"{self}: hold_s and max_duration_s must be positive")
        if not isinstance(self.min_block_count, int) or self.min_block_count < 1:
            raise ValueError(f"{self}: min_block_count must be a positive integer")


# An alert is short, so that one that stays above the threshold cannot hide a real scream.
ALERT_RULES = EventRules(hold_s=2.0, max_duration_s=30.0)
BOUT_RULES = EventRules()


@dataclass(frozen=True, eq=False)
class SoundHead:
    """A classifier with one hidden ReLU layer, on the mean of a block's features."""

    hidden_weights: np.ndarray  # [features, units]
    hidden_bias: np.ndarray  # [units]
    output_weights: np.ndarray  # [units]
    output_bias: np.ndarray  # a scalar

    def __post_init__(self) -> None:
        _, unit_count = self.hidden_weights.shape
        shapes = (self.hidden_bias.shape, self.output_weights.shape, self.output_bias.shape)
        if shapes != ((unit_count,), (unit_count,), ()):
            raise ValueError(f"a head of {unit_count} units has arrays of the shapes {shapes}")
        if not all(np.isfinite(array).all() for array in vars(self).values()):
            raise ValueError("a weight of a head is not finite")

    def compute_log_odds(self, features: np.ndarray) -> np.ndarray:
        """Return the log odds `[...]` of the sound, for `features` of shape `[..., features]`."""
        hidden = np.maximum(features @ self.hidden_weights + self.hidden_bias, 0)
        return hidden @ self.output_weights + self.output_bias


@dataclass(frozen=True)
class SoundLabel:
    """A sound that is reported on request. Either a class of the graph or a head scores it."""

    thresholds: Mapping[int, float]  # by sensitivity
    class_name: str | None = None
    window_blocks: int = 1  # its score is the mean over this many blocks
    rules: EventRules = BOUT_RULES
    head: SoundHead | None = None

    def __post_init__(self) -> None:
        if (self.class_name is None) == (self.head is None):
            raise ValueError("a sound needs either a class or a head")
        if self.window_blocks not in range(1, MAX_WINDOW_BLOCKS + 1):
            raise ValueError(f"window_blocks={self.window_blocks} must be 1 to {MAX_WINDOW_BLOCKS}")

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Read one entry of a manifest's `sounds`."""
        head_arrays = {name: np.array(x, float) for name, x in fields.get("head", {}).items()}
        return cls(
            parse_thresholds(fields["thresholds"]),
            fields.get("class"),
            int(fields["window_blocks"]),
            EventRules(**fields["events"]),
            SoundHead(**head_arrays) if head_arrays else None,
        )

    def to_json(self) -> dict[str, Any]:
        fields = {
            "thresholds": serialize_thresholds(self.thresholds),
            "window_blocks": self.window_blocks,
            "events": asdict(self.rules),
        }
        if self.head:
            return fields | {"head": {name: x.tolist() for name, x in vars(self.head).items()}}
        return fields | {"class": self.class_name}


def parse_sounds(manifest: Mapping[str, Any]) -> dict[str, SoundLabel]:
    """Return the sounds that `manifest` declares, by label."""
    return {label: SoundLabel.from_json(x) for label, x in manifest.get("sounds", {}).items()}


def parse_thresholds(fields: Mapping[str, Any]) -> dict[int, float]:
    """Return a manifest's thresholds by sensitivity."""
    return {int(sensitivity): float(value) for sensitivity, value in fields.items()}


def serialize_thresholds(thresholds: Mapping[int, float]) -> dict[str, float]:
    """Return `thresholds` with the string keys that a manifest has."""
    return {str(sensitivity): float(value) for sensitivity, value in thresholds.items()}
