"""`shoutwatch-tools enroll`: enrol a person's voice, or add recordings to their enrolment."""

import argparse
import logging
from pathlib import Path

from tqdm import tqdm

from shoutwatch.speakers.background import BackgroundModel, find_background_model
from shoutwatch.speakers.voices import KINDS, EnrolledVoice, SpeakerEmbedding
from shoutwatch.terminal import escape_text
from shoutwatch_tools.enrolment import registry
from shoutwatch_tools.enrolment.segmentation import VoiceSegmenter, hash_audio, read_recording

log = logging.getLogger(__name__)

MIN_RELIABLE_DURATION_S = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the name to show in alerts")
    parser.add_argument(
        "files", metavar="FILE", nargs="+", type=Path, help="recordings of this person alone"
    )
    add_voice_arguments(parser)


def add_voice_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `enroll` and `verify` have in common."""
    parser.add_argument(
        "--speakers",
        metavar="DIR",
        type=Path,
        required=True,
        help="the directory of enrolled voices",
    )
    parser.add_argument(
        "--kind",
        choices=KINDS,
        help="the kind of voice in the files (default: the detector decides)",
    )
    parser.add_argument(
        "--model", metavar="M", default="default", help="the detector model that decides the kind"
    )


def run(args: argparse.Namespace) -> int:
    name = registry.sanitize_name(args.name)
    segmenter = VoiceSegmenter(args.model, args.kind)
    background = BackgroundModel(find_background_model(args.speakers))
    recordings = {}
    for path in tqdm(args.files, "enrolling", unit="file", disable=None, delay=1):
        audio = read_recording(path)
        embeddings = [
            SpeakerEmbedding(segment.kind, embedding.seconds, embedding.voice)
            for segment in segmenter.find_segments(audio)
            if (embedding := background.compute_embedding(segment.samples))
        ]
        if embeddings:
            recordings[hash_audio(audio)] = embeddings
        else:
            log.warning("%s: no voice was detected, so the file is skipped", path)
    voice = registry.add_speaker(args.speakers, name, recordings, background)
    print(escape_text(voice.format_summary()))
    _warn_if_unreliable(voice)
    return 0 if recordings else 1


def _warn_if_unreliable(voice: EnrolledVoice) -> None:
    profiles = voice.compute_profiles()
    raised_voice_s = sum(profile.seconds for profile in profiles if profile.kind != "speech")
    total_s = sum(profile.seconds for profile in profiles)
    if total_s < MIN_RELIABLE_DURATION_S:
        log.warning(
            "too little audio to be reliable: %.1f s of voice; add recordings to reach %g s",
            total_s,
            MIN_RELIABLE_DURATION_S,
        )
    if not raised_voice_s:
        log.warning(
            "no raised voice was detected. Shouts and screams match speech poorly, so %s will "
            "rarely be named; add recordings of them shouting",
            voice.name,
        )
    elif raised_voice_s < MIN_RELIABLE_DURATION_S <= total_s:
        log.warning(
            "only %.1f s of raised voice; add shouts or screams to reach %g s",
            raised_voice_s,
            MIN_RELIABLE_DURATION_S,
        )
