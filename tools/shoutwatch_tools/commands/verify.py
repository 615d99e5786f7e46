"""`shoutwatch-tools verify`: match recordings against the enrolled voices."""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path

from shoutwatch.detection.runtime import RUNTIMES
from shoutwatch.errors import ShoutwatchError
from shoutwatch.speakers.matcher import Match, SpeakerMatcher
from shoutwatch.terminal import escape_text
from shoutwatch_tools.commands.enroll import add_voice_arguments
from shoutwatch_tools.enrolment.segmentation import VoiceSegmenter, read_recording

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="recordings, each of one person")
    add_voice_arguments(parser)
    parser.add_argument("--json", action="store_true", help="one line of JSON for each file")
    parser.add_argument(
        "--runtime", choices=RUNTIMES, default=RUNTIMES[0], help="the runtime of the speaker model"
    )


def run(args: argparse.Namespace) -> int:
    matcher = SpeakerMatcher(args.speakers, args.runtime)
    if not matcher:
        raise ShoutwatchError(f"{args.speakers}: nobody is enrolled there; use `enroll` first")
    segmenter = VoiceSegmenter(args.model, args.kind)
    has_errors = False
    for file in args.files:
        try:
            kind, match = verify_recording(Path(file), matcher, segmenter)
        except ShoutwatchError as error:
            log.error("%s", error)
            has_errors = True
            continue
        format_result = _format_json if args.json else _format_text
        print(format_result(file, kind, match), flush=True)
    return int(has_errors)


def verify_recording(
    path: Path, matcher: SpeakerMatcher, segmenter: VoiceSegmenter
) -> tuple[str | None, Match]:
    """Match the loudest voice segment of the file at `path`, and return its kind and the match.

    If the file has no voice, the kind and the speaker are None.
    """
    audio = read_recording(path)
    segments = segmenter.find_segments(audio)
    if not segments:
        return None, replace(matcher.match(audio, "speech"), speaker=None, threshold=None)
    loudest = max(segments, key=lambda segment: segment.samples.var() * len(segment.samples))
    return loudest.kind, matcher.match(loudest.samples, loudest.kind)


def _format_json(file: str, kind: str | None, match: Match) -> str:
    scores = {name: round(score, 4) for name, score in match.scores.items()}
    threshold = match.threshold and round(match.threshold, 4)
    fields = {"speaker": match.speaker, "scores": scores, "kind": kind, "threshold": threshold}
    return json.dumps({"file": file} | fields)


def _format_text(file: str, kind: str | None, match: Match) -> str:
    if kind is None or match.score is None:
        return escape_text(f"{file}: no voice")
    scores = f"{kind}, best score {match.score:.2f}, threshold {match.threshold:.2f}"
    return escape_text(f"{file}: {match.speaker or 'unknown'} ({scores})")
