"""`shoutwatch demo`: the real detector on a synthetic scene."""

import argparse
import io
import re
import wave
from pathlib import Path

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.synthesis import synthesize_demo_scene
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Ended, Started
from shoutwatch.outputs import check_output
from shoutwatch.scanning import run_detector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="default", help="default, open, paper or a bundle")
    parser.add_argument("--save", type=Path, metavar="WAV", help="also write the scene to a file")


def run(args: argparse.Namespace) -> int:
    detector = Detector(load_bundle(args.model))
    audio, timeline = synthesize_demo_scene()
    if args.save:
        _save_wav(args.save, audio)
    print(f"This scene is synthetic: {len(timeline)} equally loud sounds in a quiet room.")
    print(
        f"The detector is the real one (model {detector.bundle.name}, "
        f"threshold {detector.threshold:.1f}).\n"
    )
    lines = [(start_s, f"playing: {name}") for start_s, name in timeline]
    for output in run_detector(detector, [audio]):
        match output:
            case Started(event):
                lines.append((event.alert_s, f"  ALERT {event.label}, score {event.score:.1f}"))
            case Ended(event):
                duration_s = event.end_s - event.start_s
                text = f"  ended after {duration_s:.1f} s, peak score {event.peak_score:.1f}"
                lines.append((max(event.end_s, event.alert_s), text))
    for time_s, text in sorted(lines, key=lambda line: line[0]):
        print(f"{time_s:5.1f} s  {text}")
    print("\nNext: `shoutwatch scan FILE` for a recording, `shoutwatch run` for a microphone.")
    return 0


def _save_wav(path: Path, audio: np.ndarray) -> None:
    wav_buffer = io.BytesIO()
    with wave.open(wav_buffer, "wb") as writer:
        writer.setparams((1, 2, RATE_HZ, 0, "NONE", ""))
        writer.writeframes(np.floor(audio * 32768).clip(-32768, 32767).astype("<i2").tobytes())
    check_output(path, re.escape(wav_buffer.getvalue()[:200]))  # the header and the first samples
    path.write_bytes(wav_buffer.getvalue())
