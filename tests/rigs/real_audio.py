"""Real recordings of the dev split, laid out in a quiet room at chosen levels."""

import csv
from functools import cache

import numpy as np
import soundfile

from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.detection.events import Score, Started
from shoutwatch_tools.augment.effects import compute_active_rms

SPEECH_DBFS, NOISE_FLOOR_DBFS = -42, -68


@cache
def load_recordings(corpus, count, **filters):
    """Return `count` clips, evenly spread over the rows whose columns match `filters`."""
    with (corpus / "dev.csv").open() as file:
        rows = [
            r for r in csv.DictReader(file) if all(r[k] in v.split() for k, v in filters.items())
        ]
    indices = np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)
    return [
        soundfile.read(corpus / rows[n]["path"], dtype="float32")[0][: 5 * RATE_HZ] for n in indices
    ]


def make_segments(sounds, over_speech_db=0, pause_s=0.5):
    """Return each of `sounds`, followed by `pause_s` of silence, mixed with room noise."""
    gain, pause = 10 ** ((SPEECH_DBFS + over_speech_db) / 20), (0, round(pause_s * RATE_HZ))
    return [
        add_noise(np.pad(sound * (gain / compute_active_rms(sound)), pause)) for sound in sounds
    ]


def add_noise(audio):
    return (audio + np.resize(_generate_noise(), len(audio))).astype(np.float32)


def detect_alerts(detector, segments):
    """Feed `segments` in order, and return a mask of those during which an alert starts."""
    return np.array(
        [any(isinstance(output, Started) for output in detector.feed(p)) for p in segments]
    )


def collect_scores(detector, segments):
    """Return the shout and the scream score of each block, `[blocks, 2]`."""
    outputs = (output for segment in segments for output in detector.feed(segment))
    return np.array([(x.shout, x.scream) for x in outputs if isinstance(x, Score)])


@cache
def _generate_noise():
    return synthesis.synthesize_room_noise(20) * np.float32(10 ** ((NOISE_FLOOR_DBFS + 56) / 20))
