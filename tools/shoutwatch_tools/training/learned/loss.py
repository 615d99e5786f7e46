"""What training minimizes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shoutwatch_tools.corpus.clip import ALERT_LABELS
from shoutwatch_tools.models.learned.layout import NetworkLayout
from shoutwatch_tools.models.learned.network import NetworkOutputs
from shoutwatch_tools.training.learned.dataset import TrainingSound
from shoutwatch_tools.training.learned.scenes import Batch

EVERYDAY_COST = 3.0  # of a false alert on an everyday sound, against one on a rare sound
COMPACTNESS_WEIGHT = 0.064  # keeps the features near their GMM, which suits the integer graph
PEAK_OFFSET = 2.0  # about how far a soft maximum over a scene's blocks lies above the true one


class TrainingLoss:
    """`classes` has the alerting ones first. A batch's `sound_indices` index `sounds`."""

    def __init__(
        self,
        sounds: Sequence[TrainingSound],
        classes: list[str],
        layout: NetworkLayout,
        device: str,
    ) -> None:
        kinds = sorted({sound.kind for sound in sounds})
        names = [s.class_name if s.class_name in classes else "other" for s in sounds]
        self.class_count, self.kind_count, self._layout = len(classes), len(kinds), layout
        self._target_count = len(set(classes) & set(ALERT_LABELS))
        with torch.device(device):
            self._class_indices = torch.tensor(list(map(classes.index, names)))
            self._kind_indices = torch.tensor([kinds.index(sound.kind) for sound in sounds])
            self._costs = torch.tensor([EVERYDAY_COST if s.is_everyday else 1.0 for s in sounds])

    def __call__(self, outputs: NetworkOutputs, batch: Batch) -> Tensor:
        peaks = self.compute_scene_peaks(outputs, batch)
        is_target = self._class_indices[batch.sound_indices] < self._target_count
        scene_losses = functional.binary_cross_entropy_with_logits(
            peaks, is_target.float(), self._costs[batch.sound_indices], reduction="none"
        )
        scene_losses = scene_losses + self._compute_frame_loss(outputs.scores, batch)
        scene_losses = scene_losses + self._compute_kind_loss(outputs.kinds, batch)
        loss = _average_scored_scenes(scene_losses, batch)
        return loss + COMPACTNESS_WEIGHT * outputs.dispersion

    def compute_scene_peaks(self, outputs: NetworkOutputs, batch: Batch) -> Tensor:
        """Return each scene's highest block logit, `[scenes]`: a user judges a scene by that."""
        logits = self._compute_alert_logits(outputs.scores)
        blocks = self._compute_block_means(logits, outputs.log_energy)
        blocks = blocks.masked_fill(
            self._get_target_mask(batch) & ~self._get_recent_mask(batch), -50
        )
        return (_sum_by_scene(blocks.clamp(-50, 50).exp(), batch) + 1e-20).log() - PEAK_OFFSET

    def _compute_frame_loss(self, scores: Tensor, batch: Batch) -> Tensor:
        """Frames must give the scene's class early, and no alert before or after the sound."""
        loud_mask, lag_frames = batch.loud_mask, self._layout.lag_frames
        class_indices = self._class_indices[batch.sound_indices][batch.scene_indices, None]
        log_probabilities = scores.log_softmax(2).take_along_dim(class_indices, 2)[..., 0]
        loud_counts = _sum_by_scene(loud_mask, batch)
        earlier_counts = (loud_counts.cumsum(0) - loud_counts)[batch.scene_indices]
        position = loud_mask.flatten().cumsum(0).view_as(loud_mask) - earlier_counts
        # Little can be known of a sound's first 0.16 s.
        class_mask = functional.pad(loud_mask & (position > 2), (lag_frames - 2, 2 - lag_frames))
        negative_mask = ~_dilate_mask(loud_mask & self._get_target_mask(batch), 4, lag_frames + 9)
        alert_losses = functional.softplus(self._compute_alert_logits(scores))
        class_loss = _average_by_scene(-log_probabilities, class_mask, batch)
        return class_loss + _average_by_scene(alert_losses, negative_mask, batch)

    def _compute_kind_loss(self, kind_logits: Tensor, batch: Batch) -> Tensor:
        """The finer kinds keep in the features what a site model needs to tell sounds apart."""
        logits = _average_by_scene(kind_logits, self._get_recent_mask(batch)[..., None], batch)
        kind_indices = self._kind_indices[batch.sound_indices]
        return functional.cross_entropy(
            logits, kind_indices, label_smoothing=0.05, reduction="none"
        )

    def _compute_alert_logits(self, scores: Tensor) -> Tensor:
        count = self._target_count
        return scores[..., :count].logsumexp(2) - scores[..., count:].logsumexp(2)

    def _get_target_mask(self, batch: Batch) -> Tensor:
        return (self._class_indices[batch.sound_indices] < self._target_count)[batch.scene_indices]

    def _get_recent_mask(self, batch: Batch) -> Tensor:
        return _dilate_mask(batch.loud_mask, 0, self._layout.lag_frames + 2)

    def _compute_block_means(self, logits: Tensor, log_energy: Tensor) -> Tensor:
        """Average over the louder frames of the block that ends at each frame, as the HMM would."""
        size = self._layout.block_frames
        padded = functional.pad(torch.stack([logits, log_energy]), (size - 1, 0), "replicate")
        values, energy = padded.unfold(2, size, 1)
        selected = energy >= (energy.amax(2, keepdim=True) + energy.amin(2, keepdim=True)) / 2
        return (values * selected).sum(2) / selected.sum(2)


def get_scored_mask(batch: Batch) -> Tensor:
    """Return which of the batch's scenes count, `[scenes]`: those that are complete and audible."""
    return batch.is_complete & (_sum_by_scene(batch.loud_mask, batch) > 0)


def _average_scored_scenes(losses: Tensor, batch: Batch) -> Tensor:
    mask = get_scored_mask(batch)
    return (losses * mask).sum() / mask.sum().clamp(1)


def _sum_by_scene(values: Tensor, batch: Batch) -> Tensor:
    """From `[streams, frames, ...]` to `[scenes, ...]`."""
    zeros = torch.zeros(len(batch.sound_indices), *values.shape[2:], device=values.device)
    return zeros.index_add(0, batch.scene_indices.flatten(), values.flatten(0, 1).float())


def _average_by_scene(values: Tensor, mask: Tensor, batch: Batch) -> Tensor:
    return _sum_by_scene(values * mask, batch) / _sum_by_scene(mask, batch).clamp(1)


def _dilate_mask(mask: Tensor, frames_before: int, frames_after: int) -> Tensor:
    """Return `[streams, frames]`, true also that many frames around where `mask` is."""
    padded = functional.pad(mask.float(), (frames_after, frames_before))
    return functional.max_pool1d(padded, frames_before + frames_after + 1, 1) > 0
