import shutil

import numpy as np

from rigs.voices import load_held_out_actors, run_enroll
from shoutwatch.speakers.matcher import SpeakerMatcher
from shoutwatch_tools.cli import main


def test_shipped_model_meets_identification_rates(tmp_path, corpus):
    actors = load_held_out_actors(corpus)
    full_directory = tmp_path / "everyone"
    for name, actor in actors.items():
        assert run_enroll(full_directory, name, *actor.enrollment_paths) == 0
    false_accepts = []
    true_accepts = []
    for removed_speaker in actors:
        reduced_directory = shutil.copytree(full_directory, tmp_path / removed_speaker)
        assert main(["speakers", "remove", removed_speaker, f"--speakers={reduced_directory}"]) == 0
        matcher = SpeakerMatcher(reduced_directory)
        for name, actor in actors.items():
            predictions = [matcher.match(shout, "shout").speaker for shout in actor.test_shouts]
            if name == removed_speaker:
                false_accepts += [prediction is not None for prediction in predictions]
            else:
                true_accepts += [prediction == name for prediction in predictions]
    assert np.mean(false_accepts) <= 0.05
    assert np.mean(true_accepts) > 0.3
