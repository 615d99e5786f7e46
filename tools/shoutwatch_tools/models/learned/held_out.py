"""Features, never audio, of some scenes. A bundle carries them for `adapt` and the site model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from shoutwatch.detection.bundle import TARGETS, DetectorFraming
from shoutwatch.detection.hmm import select_frames
from shoutwatch.detection.scorer import compute_block_scores
from shoutwatch_tools.models.gmm import Gmm, compute_log_likelihoods

SITE_CLASS_PREFIX = "site"  # of the classes that `adapt` added in earlier releases
FEATURE_STEP = 1 / 12  # features are stored in 8 bits; the GMMs' standard deviation is 1


@dataclass(frozen=True, eq=False)
class PeakBlocks:
    """The highest-scoring blocks of each of some scenes, highest first."""

    features: np.ndarray  # [scenes, blocks, frames, features]
    log_energy: np.ndarray  # [scenes, blocks, frames]
    evidence: np.ndarray  # [scenes], what loudness adds to the margin over each trained class

    @classmethod
    def from_scene(
        cls,
        features: np.ndarray,
        log_energy: np.ndarray,
        framing: DetectorFraming,
        mixtures: Mapping[str, Gmm],
        block_count: int,
    ) -> Self:
        """Select `block_count` blocks of a scene, given as `[frames, features]` and `[frames]`."""
        indices = framing.compute_block_indices(len(features))
        blocks = cls(features[None, indices], log_energy[None, indices], np.zeros(1))
        peaks = np.argsort(-blocks.score_blocks(mixtures)[0])[:block_count]
        return cls(blocks.features[:, peaks], blocks.log_energy[:, peaks], blocks.evidence)

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, scenes: np.ndarray | slice) -> Self:
        return type(self)(self.features[scenes], self.log_energy[scenes], self.evidence[scenes])

    def replace_evidence(self, evidence: float) -> Self:
        """Return a copy in which every scene has this `evidence`."""
        return replace(self, evidence=np.full(len(self), evidence))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Return the scenes of all `parts`, which have the same number of blocks in a scene."""
        return cls(
            np.concatenate([part.features for part in parts]),
            np.concatenate([part.log_energy for part in parts]),
            np.concatenate([part.evidence for part in parts]),
        )

    def compute_frame_weights(self) -> np.ndarray:
        """Return the weight of each frame in its block's score, `[scenes, blocks, frames]`."""
        energy = self.log_energy
        selected = select_frames(energy.reshape(-1, energy.shape[2])).reshape(energy.shape)
        return (selected / selected.sum(axis=2, keepdims=True)).astype(np.float32)

    def compute_means(self) -> np.ndarray:
        """Return the mean features of the selected frames, `[scenes, blocks, features]`."""
        return np.einsum("sbf,sbfd->sbd", self.compute_frame_weights(), self.features)

    def score_blocks(self, mixtures: Mapping[str, Gmm]) -> np.ndarray:
        """Return each block's highest score of an alert label, `[scenes, blocks]`."""
        scene_count, block_count, frame_count, feature_count = self.features.shape
        frames = self.features.reshape(-1, feature_count)
        likelihoods = compute_log_likelihoods(mixtures.values(), frames)
        likelihoods = likelihoods.reshape(scene_count, block_count * frame_count, len(mixtures))
        gets_evidence = [
            name not in TARGETS and not name.startswith(SITE_CLASS_PREFIX) for name in mixtures
        ]
        likelihoods -= self.evidence[:, None, None] * gets_evidence
        scores, _ = compute_block_scores(
            likelihoods.reshape(-1, frame_count, len(mixtures)),
            self.log_energy.reshape(-1, frame_count),
            list(mixtures),
        )
        return scores.max(axis=1).reshape(scene_count, block_count)

    def score_scenes(self, mixtures: Mapping[str, Gmm]) -> np.ndarray:
        """Return each scene's highest score of an alert label, `[scenes]`."""
        return self.score_blocks(mixtures).max(axis=1)

    def to_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        quantized = np.rint(self.features / FEATURE_STEP).clip(-127, 127).astype(np.int8)
        return {
            f"{prefix}.features": quantized,
            f"{prefix}.energy": self.log_energy.astype(np.float16),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], prefix: str) -> Self:
        features = arrays[f"{prefix}.features"] * np.float32(FEATURE_STEP)
        return cls(features, arrays[f"{prefix}.energy"].astype(np.float32), np.zeros(len(features)))


@dataclass(frozen=True, eq=False)
class HeldOutFeatures:
    targets: dict[str, PeakBlocks]  # by alert label; only ever used to measure recall
    negatives: PeakBlocks  # the highest-scoring of the scenes that must not alert
    negative_scene_count: int  # how many scenes those were chosen from
    examples: PeakBlocks  # shouts and screams of the training part, which may be fitted to

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"held_out.other_scenes": np.array(self.negative_scene_count)}
        peaks_by_name = self.targets | {"others": self.negatives, "examples": self.examples}
        for name, peaks in peaks_by_name.items():
            arrays |= peaks.to_arrays(f"held_out.{name}")
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], labels: list[str]) -> Self:
        names = [name for name in (*labels, "examples") if f"held_out.{name}.features" in arrays]
        targets = {name: PeakBlocks.from_arrays(arrays, f"held_out.{name}") for name in names}
        negatives = PeakBlocks.from_arrays(arrays, "held_out.others")
        examples = targets.pop("examples", negatives[:0])
        return cls(targets, negatives, int(arrays["held_out.other_scenes"]), examples)
