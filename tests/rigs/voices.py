"""Synthetic speakers, each a sound at its own speed, and the corpus's held-out actors."""

import json
import shutil
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import soundfile
import soxr

from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.audio.files import read_audio
from shoutwatch.package_data import get_data_directory
from shoutwatch_tools.cli import main
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.evaluation.speakers.trials import parse_sentence_id

SPEEDS = {"ana": 1.0, "ben": 0.62, "stranger": 1.55}
FORMAT_1_THRESHOLDS = [0.355, 0.403, 0.458, 0.496, 0.532, 0.575, 0.605]  # as released, for screams


def synthesize_voice(name, seed=0, generate_sound=synthesis.synthesize_scream):
    return soxr.resample(generate_sound(seed=seed), RATE_HZ * SPEEDS.get(name, 1.0), RATE_HZ)


def save_wav(path, audio):
    soundfile.write(path, audio, RATE_HZ)
    return path


def run_enroll(directory, name, *files, flags=()):
    return main(["enroll", name, *map(str, files), f"--speakers={directory}", *flags])


def enroll_screams(directory, name, seeds=range(1, 6)):
    directory.parent.mkdir(parents=True, exist_ok=True)
    audio = np.concatenate([synthesize_voice(name, seed) for seed in seeds])
    path = save_wav(directory.parent / "take.wav", audio)
    assert run_enroll(directory, name, path, flags=["--kind=scream"]) == 0


@dataclass
class ActorShouts:
    enrollment_paths: list = field(default_factory=list)  # the first sentence
    test_shouts: list = field(default_factory=list)  # audio of the second sentence


def load_held_out_actors(corpus):
    """Return the shouts of each actor in the dev split, by name."""
    names = {clip.speaker for clip in read_manifest(corpus / "dev.csv")}
    actors = defaultdict(ActorShouts)
    for clip in read_manifest(corpus / "paper" / "voices.csv"):
        if clip.speaker in names and clip.label == "shout":
            if parse_sentence_id(clip) == "01":
                actors[clip.speaker].enrollment_paths.append(clip.path)
            else:
                actors[clip.speaker].test_shouts.append(read_audio(clip.path))
    return dict(actors)


def write_speaker_manifest(manifest, speaker_indices, label="shout"):
    lines = ["path,label,speaker,source"]
    for speaker_index in speaker_indices:
        for kind, synthesize in (
            ("speech", synthesis.synthesize_speech),
            (label, synthesis.synthesize_shout),
        ):
            for seed in range(3):
                audio = soxr.resample(
                    synthesize(seed=seed), RATE_HZ * (0.7 + 0.06 * speaker_index), RATE_HZ
                )
                path = save_wav(manifest.with_name(f"{speaker_index}{kind}{seed}.wav"), audio)
                lines.append(f"{path.name},{kind},p{speaker_index},made")
    manifest.write_text("\n".join(lines))
    return manifest


def copy_format_1_background(speakers_directory):
    """Install the shipped model in `speakers_directory`, with a manifest of format 1."""
    directory = speakers_directory / "background"
    shutil.copytree(get_data_directory("models") / "voices", directory)
    manifest = json.loads((directory / "background.json").read_text())
    manifest["format"] = 1
    manifest["thresholds"]["scream"] = FORMAT_1_THRESHOLDS
    (directory / "background.json").write_text(json.dumps(manifest))
    return directory
