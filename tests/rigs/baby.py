"""Real recordings of the dev split for the False alarm button: a baby's cry and a scream."""

import csv
import functools

import numpy as np

import shoutwatch
from rigs.microphone import mix_with_room_noise
from shoutwatch.audio import synthesis
from shoutwatch.audio.files import read_audio

# For the sensor under test. Loudness is off, so that a scene scores the same at each repetition.
SENSOR_CONFIG = "sensitivity = 5\nloudness = false"
MIN_MARGIN = 1.0
MAX_CRY_MARGIN = 4.0  # no mark suppresses a sound that is as clear as a scream


@functools.cache
def make_baby_scene(corpus):
    """Return a scene with the first cry that alerts reliably, and that a mark can suppress."""
    return _find_alerting_scene(corpus, "kind", "baby", MAX_CRY_MARGIN)


@functools.cache
def make_real_scream_scene(corpus):
    """Return a scene with the first scream that alerts reliably."""
    return _find_alerting_scene(corpus, "label", "scream")


def _find_alerting_scene(corpus, column, value, max_margin=np.inf):
    """A live sensor's blocks fall anywhere, so the scene must alert at each of six offsets."""
    with (corpus / "dev.csv").open() as file:
        paths = [row["path"] for row in csv.DictReader(file) if row[column] == value]
    detector = shoutwatch.detector(sensitivity=5, loudness=False)

    def compute_margin(scene, offset_s):
        detector.reset()
        detector.feed(synthesis.synthesize_room_noise(4 + offset_s))
        peak_score = max(getattr(output, "best", -np.inf) for output in detector.feed(scene))
        return peak_score - detector.threshold

    scenes = (mix_with_room_noise(0.3 * read_audio(corpus / path)) for path in paths)
    return next(
        scene
        for scene in scenes
        if all(MIN_MARGIN <= compute_margin(scene, step / 25) <= max_margin for step in range(6))
    )
