"""Draws the README's picture from openly licensed clips: `readme_figure.py MANIFEST OUT.png`."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Score, Started
from shoutwatch.scanning import run_detector
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.evaluation.html_page import COLORS

CAPTION_BY_KIND = {
    "read-speech": "speech",
    "angry-speech": "shout",
    "baby": "baby",
    "dog": "dog",
}


def main(manifest, output_path):
    clips = [clip for clip in read_manifest(Path(manifest)) if clip.terms == "open"]
    segments = [np.zeros(2 * RATE_HZ)]
    captions = []
    for kind, caption in CAPTION_BY_KIND.items():
        sound = next(clip for clip in clips if clip.kind == kind).read()[: 3 * RATE_HZ]
        captions.append(((sum(map(len, segments)) + len(sound) / 2) / RATE_HZ, caption))
        segments += [0.05 * sound / sound.std(), np.zeros(2 * RATE_HZ)]
    audio = np.concatenate(segments)
    audio += 3 * synthesis.synthesize_room_noise(30)[: len(audio)]
    detector = Detector(load_bundle("default"), loudness=False)
    outputs = list(run_detector(detector, [audio]))
    scores = [output for output in outputs if isinstance(output, Score)]

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    spectrogram_axes, score_axes = figure.subplots(2, sharex=True)
    spectrogram_axes.specgram(
        audio,
        NFFT=512,
        Fs=RATE_HZ / 1000,
        xextent=(0, len(audio) / RATE_HZ),
        cmap="Greys",
        vmin=-62,
    )
    spectrogram_axes.set(ylim=(0, 5), ylabel="kHz")
    for time_s, caption in captions:
        spectrogram_axes.text(time_s, 5.15, caption, ha="center")
    times_s = [score.time_s for score in scores]
    score_axes.plot(times_s, [score.shout for score in scores], color=COLORS[0], label="shout")
    score_axes.plot(times_s, [score.scream for score in scores], color=COLORS[1], label="scream")
    score_axes.axhline(
        detector.threshold, color="grey", linestyle="--", linewidth=1, label="threshold"
    )
    for event in (output.event for output in outputs if isinstance(output, Started)):
        score_axes.plot(event.alert_s, event.score, "ko")
        score_axes.annotate(
            f"alert: {event.label}  ", (event.alert_s, event.score + 0.6), ha="right"
        )
    score_axes.set(xlabel="seconds", ylabel="score", ylim=(-16, 18))
    score_axes.legend(loc="upper right", ncols=3, frameon=False, fontsize="small")
    figure.savefig(output_path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
