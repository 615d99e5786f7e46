"""Writes a sample of 24 hours in each of home.py's homes, for `--day` of the speed benchmarks.

Each activity gets time in proportion to its hours, and a background alone fills the other hours.
"""

import argparse
import json
from pathlib import Path

import home
import numpy as np
import soundfile

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.files import read_audio

SAMPLES_PER_HOUR = 18 * RATE_HZ
SEGMENT_SAMPLES = home.SEGMENT_S * RATE_HZ


def sample_activities(path, plan, rng):
    excerpts = []
    for activity, hours in home.HOURS_PER_DAY.items():
        indices = np.flatnonzero(np.array(plan) == activity)
        index = rng.choice(indices[indices >= len(home.WARM_UP_ACTIVITIES)])
        sample_count = round(hours * SAMPLES_PER_HOUR)
        start = index * SEGMENT_SAMPLES + rng.integers(SEGMENT_SAMPLES - sample_count)
        excerpts.append(soundfile.read(path, sample_count, start, dtype="float32")[0])
    return np.concatenate(excerpts)


def mix_background(recording, has_agc, rng):
    sample_count = round((24 - sum(home.HOURS_PER_DAY.values())) * SAMPLES_PER_HOUR)
    audio = np.resize(recording / recording.std(), sample_count)
    audio *= 10 ** (rng.uniform(*home.BACKGROUND_SPL) / 20)
    audio += rng.standard_normal(sample_count, "f") * 10 ** (home.SELF_NOISE_SPL / 20)
    audio /= 10 ** (rng.uniform(*home.FULL_SCALE_SPL) / 20)
    return home.apply_automatic_gain(audio) if has_agc else audio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("homes", type=Path, help="the directory that tests/field/home.py prints")
    parser.add_argument("manifest", type=Path, help="the manifest that the homes were mixed from")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    background_paths = home.ClipSampler(args.manifest, rng).paths["background"]
    homes = json.loads((args.homes / "truth.json").read_text())
    for index, (name, truth) in enumerate(homes.items()):
        activities = sample_activities(args.homes / f"{name}.wav", truth["plan"], rng)
        soundfile.write(args.out / f"{name}-activities.wav", activities, RATE_HZ)
        recording = read_audio(background_paths[index % len(background_paths)])
        background = mix_background(recording, truth["agc"], rng)
        soundfile.write(args.out / f"{name}-background.wav", background, RATE_HZ)


if __name__ == "__main__":
    main()
