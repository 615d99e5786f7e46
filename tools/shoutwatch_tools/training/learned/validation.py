"""Runs short scenes of sounds through the finished graph, as audio, and keeps their peak blocks."""

from collections.abc import Mapping, Sequence

import numpy as np
from tqdm import tqdm

from shoutwatch.audio.synthesis import synthesize_room_noise
from shoutwatch_tools.augment.effects import Rng
from shoutwatch_tools.augment.short_scenes import SceneAugmenter, mix_short_scene
from shoutwatch_tools.models.gmm import Gmm
from shoutwatch_tools.models.learned.extractor import SEGMENT_SAMPLES, FeatureExtractor
from shoutwatch_tools.models.learned.front_end import LearnedFrontEnd
from shoutwatch_tools.models.learned.held_out import PeakBlocks
from shoutwatch_tools.training.learned.dataset import TrainingSound, sample_systematically
from shoutwatch_tools.training.parallel import run_jobs

SCENES_PER_CHUNK, BLOCKS_PER_SCENE = 6, 3
SNR_DB = (0, 20)
MAX_EXAMPLES, BLOCKS_PER_EXAMPLE, MAX_EXAMPLES_PER_SOUND = 2000, 2, 8
NOISE_ONLY_PROBABILITY = 0.25  # of the backgrounds


def extract_scene_peaks(
    foregrounds: Sequence[TrainingSound],
    backgrounds: Sequence[TrainingSound],
    impulse_responses: np.ndarray,
    extractor: FeatureExtractor,
    rng: Rng,
    scenes_per_chunk: int = SCENES_PER_CHUNK,
) -> tuple[PeakBlocks, np.ndarray]:
    """Return scenes of each 5 s of `foregrounds` in random order, and each one's sound index."""
    noise = synthesize_room_noise(30)
    weights = np.array([sound.background_weight for sound in backgrounds])
    chunks = [(i, chunk) for i, sound in enumerate(foregrounds) for chunk in _split_sound(sound)]
    order = rng.permutation(len(chunks) * scenes_per_chunk) % len(chunks)

    def extract_scene(index: int, scene_rng: Rng) -> PeakBlocks:
        background = backgrounds[scene_rng.choice(len(weights), p=weights / weights.sum())].audio
        if scene_rng.random() < NOISE_ONLY_PROBABILITY:
            background = noise
        snr_db, (_, audio) = scene_rng.uniform(*SNR_DB), chunks[order[index]]
        scene = mix_short_scene(audio, impulse_responses, background, snr_db, scene_rng)
        return extractor.extract_peak_blocks(scene)

    scenes = run_jobs(extract_scene, len(order), rng, "scenes")
    return PeakBlocks.join(scenes), np.array([chunks[index][0] for index in order])


def extract_example_peaks(
    sounds: Sequence[TrainingSound],
    front_end: LearnedFrontEnd,
    mixtures: Mapping[str, Gmm],
    rng: Rng,
) -> PeakBlocks:
    """Return scenes of the shouts and screams in `sounds`, each as often as it is trained on."""
    targets = [sound for sound in sounds if sound.is_target]
    count = min(MAX_EXAMPLES, MAX_EXAMPLES_PER_SOUND * len(targets))
    indices = sample_systematically([sound.foreground_weight for sound in targets], count, rng)
    extractor = FeatureExtractor(front_end, mixtures, BLOCKS_PER_EXAMPLE)
    augmenter = SceneAugmenter(rng)
    scenes = (augmenter.augment(_split_sound(targets[index])[0]) for index in indices)
    progress = tqdm(scenes, "examples", count, leave=False, disable=None)
    return PeakBlocks.join(list(map(extractor.extract_peak_blocks, progress)))


def _split_sound(sound: TrainingSound) -> list[np.ndarray]:
    """Return chunks of about 5 s. Of a shout or scream, only the loudest is sure to be one."""
    if sound.is_target:
        return [sound.audio[max(sound.peak_index - SEGMENT_SAMPLES // 2, 0) :][:SEGMENT_SAMPLES]]
    return np.array_split(sound.audio, max(round(len(sound.audio) / SEGMENT_SAMPLES), 1))
