"""`shoutwatch meter`: show the level and scores live, to explain why an alert fires or not."""

import argparse
import contextlib
import logging
import math

from shoutwatch.commands import options
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Score, SoundStarted, Started
from shoutwatch.sensor.live import create_configured_detector
from shoutwatch.sources.foreground import ForegroundCapture
from shoutwatch.sources.pcm import AudioBlock

BAR_WIDTH = 16
BAR_MIN_DBFS = -80  # an empty level bar

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_arguments(parser, *options.MICROPHONE_FLAGS, *options.DETECTOR_FLAGS, "id")
    parser.add_argument(
        "--seconds", type=options.parse_seconds, default=math.inf, help="default: until Ctrl-C"
    )


def run(args: argparse.Namespace) -> int:
    settings = options.read_settings(args)
    detector = create_configured_detector(settings)
    bundle = detector.bundle
    max_score = -math.inf
    with (
        ForegroundCapture(settings) as capture,
        contextlib.suppress(KeyboardInterrupt),
    ):
        log.info("%s, model %s. Nothing is published.", capture.source, bundle.version)
        print(f"sensitivity {detector.sensitivity}: the threshold | is {detector.threshold:.1f}")
        if detector.room:
            log.info("Level is ignored for 10 to 30 s, until the room's levels are learned.")
        room_columns = f" {'over talk':>9} {'quiet':>5}" if detector.room else ""
        label_columns = "".join(f" {label:>7}" for label in detector.labels)
        print(f"{'time':>6} {'level, dBFS':{BAR_WIDTH + 5}}{room_columns}{label_columns}")
        for block in capture.iter_blocks(args.seconds):
            outputs = detector.feed(block.samples)
            scores = [output for output in outputs if isinstance(output, Score)]
            notes = [
                f"{'ALERT' if isinstance(output, Started) else 'SOUND'} {output.event.label}"
                for output in outputs
                if isinstance(output, Started | SoundStarted)
            ]
            if scores:
                score = max(scores, key=lambda score: score.best)
                max_score = max(max_score, score.best)
                print(_format_line(score, detector), *notes, *_list_warnings(block), flush=True)
    print(_format_summary(max_score, bundle.thresholds))
    return 0


def _format_bar(fraction: float) -> str:
    return ("#" * round(BAR_WIDTH * min(max(fraction, 0), 1))).ljust(BAR_WIDTH, ".")


def _format_line(score: Score, detector: Detector) -> str:
    thresholds = detector.bundle.thresholds.values()
    score_range = 4 * max(max(thresholds) - min(thresholds), 1)
    bar = _format_bar(0.75 + (score.best - detector.threshold) / score_range)
    threshold_index = BAR_WIDTH * 3 // 4
    columns = [
        f"{score.time_s:6.1f}",
        _format_bar(1 - score.level_dbfs / BAR_MIN_DBFS),
        f"{score.level_dbfs:4.0f}",
    ]
    if detector.room:
        columns.append(f"{_format_relative_level(score.over_talk_db):>9}")
        columns.append(f"{_format_relative_level(score.over_quiet_db):>5}")
    columns += [f"{score[label]:{max(len(label), 7)}.1f}" for label in detector.labels]
    columns.append(f"{bar[:threshold_index]}|{bar[threshold_index:]}")
    return " ".join(columns)


def _format_relative_level(level_db: float | None) -> str:
    return "" if level_db is None else f"{level_db:+.0f}"


def _list_warnings(block: AudioBlock) -> list[str]:
    return ["no signal"] * block.flat + ["clipping"] * (block.clipped_fraction > 0)


def _format_summary(max_score: float, thresholds: dict[int, float]) -> str:
    sensitivities = [
        sensitivity for sensitivity, threshold in thresholds.items() if max_score >= threshold
    ]
    sensitivity_text = (
        f"from sensitivity {min(sensitivities)} up" if sensitivities else "at no sensitivity"
    )
    return f"the highest score, {max_score:.1f}, raises an alert {sensitivity_text}"
