"""Every setting of a training run of the learned detector. It needs no torch."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class TrainingRecipe:
    """The defaults suit a CPU; `adjust_for_device` adjusts them for a GPU."""

    seed: int = 0
    device: str = "cpu"  # as torch names it
    validation_fraction: float = 0.15

    # Optimization.
    step_count: int = 32_000
    stream_count: int = 12  # in a batch; a stream is 19.2 s, with about 5 scenes
    learning_rate: float = 5e-3
    weight_decay: float = 0.08
    dropout: float = 0.1
    checkpoint_steps: int = 250  # from one checkpoint to the next
    excerpt_count: int = 20_000  # in memory at once, at 19 KB each
    epoch_steps: int = 5_000  # on one set of excerpts

    # How often a clip is drawn, by its manifest's `labelled_by`, against a clip labelled otherwise.
    acoustics_label_weight: float = 0.6  # about half of these screams are none
    effort_label_weight: float = 0.3  # many of these shouts are mild

    # Augmentation of an excerpt.
    max_log_speed: float = 0.23  # the largest change of speed, as a natural logarithm
    reverb_probability: float = 0.6
    truncation_probability: float = 0.2
    repeat_probability: float = 0.1
    clipping_probability: float = 0.12  # once before the room, and once after it

    # Augmentation of a scene.
    snr_range_db: tuple[float, float] = (-4.0, 28.0)
    formant_shift_bands: float = 1.5  # standard deviation
    distractor_probability: float = 0.25
    near_field_probability: float = 0.15
    wall_probability: float = 0.1
    static_probability: float = 0.06
    band_limit_probability: float = 0.25
    band_mask_probability: float = 0.67

    # Augmentation of a stream.
    no_background_probability: float = 0.06
    compression_probability: float = 0.22
    noise_gate_probability: float = 0.08
    noise_suppression_probability: float = 0.08

    # Fine-tuning of the network.
    frozen_conv_count: int = 2  # the first layers, whose gradients are a quarter of a step's time
    # Of sources that the base lacks. They are few, and often hold the hardest sounds.
    new_source_validation_fraction: float = 0.25

    # Fine-tuning of the GMMs alone.
    fine_tuning_scene_count: int = 3_000  # clips are repeated until there are this many scenes
    replay_weight: float = 0.1  # of the squared change in the scores of the base's stored scenes
    anchor_weight: float = 0.01  # of the squared change in the GMMs, and so in all other scores

    # The simulated homes that loudness weights and thresholds are fitted on.
    home_duration_s: float = 3_000.0
    max_home_count: int = 96

    def adjust_for_warm_start(self) -> Self:
        """Return this recipe for a short run that starts from a trained network."""
        return replace(self, learning_rate=1.2e-3, epoch_steps=1_500)

    def adjust_for_device(self, device: str) -> Self:
        """Return this recipe for `device`. A GPU gets large batches and one set of excerpts."""
        if device == "cpu":
            return replace(self, device=device)
        return replace(
            self,
            device=device,
            stream_count=128,
            excerpt_count=160_000,
            epoch_steps=10**9,
            checkpoint_steps=1_000,
        )
