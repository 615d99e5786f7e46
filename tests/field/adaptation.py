"""Measures the false alerts that `adapt` removes, and the recall that it loses.

Usage: adaptation.py MANIFEST ROOMS MODEL KIND...

The model is adapted on half of the recordings of a kind, and tested on the other half in rooms and
noise. A scene counts as a false alert of that kind only if its background alone raises no alert.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.signal import oaconvolve

from shoutwatch.audio import RATE_HZ
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Score
from shoutwatch.scanning import run_detector
from shoutwatch_tools.adaptation.adapt import adapt_model
from shoutwatch_tools.augment.impulse_responses import read_impulse_responses
from shoutwatch_tools.corpus.clip import ALERT_LABELS, read_clips
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.corpus.split import split_by_group
from shoutwatch_tools.export.bundle import write_derived_bundle
from shoutwatch_tools.models.families import load_model

# The threshold is lowered until the original model raises this many false alerts.
MIN_FALSE_ALERT_COUNT = 30


def generate_scenes(clips, impulse_responses, backgrounds, repeat_count, gain=1):
    rng = np.random.default_rng(0)
    for clip in read_clips(clips):
        for snr_db in (20, 10, 0) * repeat_count:
            foreground = clip
            if rng.random() < 0.5:
                impulse_response = impulse_responses[rng.integers(len(impulse_responses))]
                foreground = oaconvolve(clip, impulse_response)
            foreground = np.pad(foreground / foreground.std(), (2 * RATE_HZ, RATE_HZ // 2))
            noise = backgrounds[rng.integers(len(backgrounds))]
            noise = np.resize(np.roll(noise, rng.integers(len(noise))), len(foreground))
            yield 0.04 * (gain * foreground + noise / noise.std() * 10 ** (-snr_db / 20))


def compute_margins(model, scene_audio):
    """Return the highest score of each scene, minus the threshold of `model`."""
    detector = Detector(load_bundle(model), loudness=False)
    peaks = [
        max(output.best for output in run_detector(detector, [audio]) if isinstance(output, Score))
        for audio in scene_audio
    ]
    return np.array(peaks) - detector.threshold


def is_caused_by_sound(margins_with_sound, background_margins, threshold):
    return (margins_with_sound >= threshold) & (background_margins < threshold)


def main(manifest, rooms_directory, model, *kinds):
    clips = read_manifest(Path(manifest))
    scene_inputs = (
        read_impulse_responses(Path(rooms_directory)),
        read_clips([c for c in clips if c.kind == "background"]),
    )
    target_scenes = [
        list(generate_scenes([c for c in clips if c.label == label], *scene_inputs, 1))
        for label in ALERT_LABELS
    ]
    target_margins_before = [compute_margins(model, scene_audio) for scene_audio in target_scenes]
    for kind in kinds:
        adaptation_clips, test_clips = split_by_group(
            [clip for clip in clips if clip.kind == kind], 0.5
        )
        with tempfile.TemporaryDirectory() as directory:
            start_cpu_s = time.process_time()
            bundle_directory = Path(directory) / kind
            base = load_bundle(model)
            adapted_model, _ = adapt_model(load_model(base), adaptation_clips, kind)
            write_derived_bundle(adapted_model, base, bundle_directory)
            cpu_s = time.process_time() - start_cpu_s
            scene_audio = list(generate_scenes(test_clips, *scene_inputs, 3))
            margins_before = compute_margins(model, scene_audio)
            margins_after = compute_margins(bundle_directory, scene_audio)
            target_margins_after = [
                compute_margins(bundle_directory, scene_audio) for scene_audio in target_scenes
            ]
        background_margins = compute_margins(
            model, generate_scenes(test_clips, *scene_inputs, 3, gain=0)
        )
        candidates = np.append(0, -np.sort(-margins_before[margins_before < 0]))
        threshold = max(
            candidates,
            key=lambda candidate: min(
                is_caused_by_sound(margins_before, background_margins, candidate).sum(),
                MIN_FALSE_ALERT_COUNT,
            ),
        )
        false_alert_mask = is_caused_by_sound(margins_before, background_margins, threshold)
        recall_losses = [
            " / ".join(
                f"{100 * ((a >= candidate).mean() - (b >= candidate).mean()):.1f}"
                for a, b in zip(target_margins_before, target_margins_after, strict=True)
            )
            for candidate in (0, threshold)
        ]
        counts = [
            f"{mask.sum()} to {(margins_after[mask] >= threshold).sum()}"
            for mask in (false_alert_mask, margins_before >= threshold)
        ]
        row = [
            kind,
            len(adaptation_clips),
            f"{abs(threshold):.1f}",
            *counts,
            *recall_losses,
            f"{cpu_s:.0f} s",
        ]
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
