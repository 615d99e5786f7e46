"""A false alarm for a model to unlearn, whatever its weights are."""

import functools
import itertools

import numpy as np
import soxr

from rigs.microphone import mix_with_room_noise
from rigs.real_audio import collect_scores
from shoutwatch.audio import synthesis
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.site_model import CLEAR_MARGIN

# It must alert reliably, and yet not be so clear that no mark can suppress it. That range is too
# narrow for the evidence of loudness, so a sensor under test needs `loudness = false`.
MIN_MARGIN, MAX_MARGIN = 0.5, CLEAR_MARGIN - 0.3
SPEEDS = sorted(np.geomspace(0.6, 2, 60), key=lambda speed: abs(speed - 1))


def synthesize_false_alarm(seed=0):
    """Return a synthetic voice, at a speed at which it alerts by a small margin."""
    synthesize, speed = _find_voice_and_speed()
    return soxr.resample(synthesize(seed=seed), speed, 1)


@functools.cache
def _find_voice_and_speed():
    detector = Detector(load_bundle("default"), loudness=False)

    def iter_margins(synthesize, speed):
        """Yield the margin at each of six block alignments, for the seeds that tests play."""
        for seed, step in itertools.product((0, 9), range(6)):
            scene = mix_with_room_noise(soxr.resample(synthesize(seed=seed), speed, 1), gap_s=1)
            detector.reset()
            detector.feed(synthesis.synthesize_room_noise(1 + step / 25))
            yield collect_scores(detector, [scene]).max() - detector.threshold

    voices = synthesis.synthesize_shout, synthesis.synthesize_scream
    return next(
        candidate
        for candidate in itertools.product(voices, SPEEDS)
        if all(MIN_MARGIN < margin < MAX_MARGIN for margin in iter_margins(*candidate))
    )
