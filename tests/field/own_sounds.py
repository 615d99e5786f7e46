"""Measures how well `adapt` learns a sound of the user's own from 20 and from 100 examples.

Usage: own_sounds.py CORPUS MODEL KIND...

The examples and 100 other clips come from train.csv. The test scenes come from dev.csv: up to 60
clips of each KIND and 300 others, each once, at another speed and in a synthetic room and noise.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY, load_bundle
from shoutwatch_tools.adaptation.own_sounds import add_sounds, compute_peak_score
from shoutwatch_tools.augment.short_scenes import SceneAugmenter
from shoutwatch_tools.corpus.clip import read_clips
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.evaluation.metrics import compute_equal_error_rate
from shoutwatch_tools.models.families import load_model
from shoutwatch_tools.models.learned.extractor import FeatureExtractor

AMBIGUOUS_KINDS = ("animal", "wild-other")  # these hold some clips of other kinds
RNG = np.random.default_rng(0)


def sample_clips(clips, kinds, counts):
    """Return `counts[0]` clips of each of `kinds`, labelled as that, and `counts[1]` others."""
    clips = [clips[index] for index in RNG.permutation(len(clips))]
    sampled = [clip for clip in clips if clip.kind not in (*kinds, *AMBIGUOUS_KINDS)][: counts[1]]
    for kind in kinds:
        sampled += [replace(clip, label=kind) for clip in clips if clip.kind == kind][: counts[0]]
    return sampled


def main(corpus, model_name, *kinds):
    model = load_model(load_bundle(model_name))
    extractor = FeatureExtractor(model.front_end, model.mixtures, 0)
    augmenter = SceneAugmenter(RNG)
    test_clips = sample_clips(read_manifest(Path(corpus) / "dev.csv"), kinds, (60, 300))
    scenes = []
    for audio in read_clips(test_clips):
        features, _ = extractor.compute_frames(augmenter.augment(audio[: 5 * RATE_HZ]))
        indices = model.front_end.layout.framing.compute_block_indices(len(features))
        scenes.append(features[indices].mean(axis=1))
    training_clips = read_manifest(Path(corpus) / "train.csv")
    print("| kind | examples | test scenes | EER | found | other scenes reported |")
    for count in (20, 100):
        sounds = add_sounds(model, sample_clips(training_clips, kinds, (count, 100))).sounds
        for kind in kinds:
            scores = np.array([compute_peak_score(sounds[kind].head, scene) for scene in scenes])
            is_target = np.array([clip.label == kind for clip in test_clips])
            is_found = scores >= sounds[kind].thresholds[DEFAULT_SENSITIVITY]
            eer = compute_equal_error_rate(scores[is_target], scores[~is_target])
            rates = (eer, is_found[is_target].mean(), is_found[~is_target].mean())
            cells = [kind, count, is_target.sum(), *(f"{rate:.1%}" for rate in rates)]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
