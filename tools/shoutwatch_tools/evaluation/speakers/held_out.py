"""Scores a finished background model on speakers that it was not trained on."""

from collections.abc import Collection, Sequence
from itertools import cycle, islice

import numpy as np

from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.augment.impulse_responses import synthesize_impulse_response
from shoutwatch_tools.augment.sites import make_sites, read_noises
from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.evaluation.speakers import trials
from shoutwatch_tools.evaluation.speakers.scoring import ScoredRound, score_rounds
from shoutwatch_tools.models.speaker import SpeakerModel

SITE_COUNT = 12
MAX_CLIPS_PER_SPEAKER = 18  # of one label, so that a few speakers do not dominate the trials


def make_held_out_rounds(
    clips: Sequence[Clip], sources: Collection[str] | None = None
) -> list[trials.TrialRound]:
    """Make rounds in one fold, in which speakers are enrolled and tested on the same kind of voice.

    If `sources` is given, only the clips of those sources are used.
    """
    if unknown_sources := set(sources or ()) - {clip.source for clip in clips}:
        raise ShoutwatchError(f"no clip has the source {', '.join(sorted(unknown_sources))}")
    selected_clips: list[Clip] = []
    for speaker_clips in trials.group_clips(clips).values():
        if not sources or speaker_clips[0].source in sources:
            count = min(len(speaker_clips), MAX_CLIPS_PER_SPEAKER)
            selected_clips += [speaker_clips[i * len(speaker_clips) // count] for i in range(count)]
    folds = {clip.speaker: 0 for clip in selected_clips}
    rounds = [
        trial_round
        for trial_round in trials.make_rounds(selected_clips, folds)
        if trial_round.enrollment_kind == trial_round.test_kind
        and len(trial_round.enrollments) >= trials.MIN_SPEAKERS
    ]
    trials.require_rounds(rounds)
    return rounds


def select_identification_rounds(
    rounds: Sequence[trials.TrialRound], enrolled_count: int
) -> list[trials.TrialRound]:
    """Select the rounds of shouts and screams with more than `enrolled_count` speakers."""
    selected_rounds = [
        trial_round
        for trial_round in rounds
        if trial_round.test_kind != "speech" and len(trial_round.enrollments) > enrolled_count
    ]
    if not selected_rounds:
        raise ShoutwatchError(
            f"{enrolled_count} enrolled speakers and a stranger need shouts or screams of "
            f"{enrolled_count + 1} speakers from one source; add speakers, or enrol fewer"
        )
    return selected_rounds


def score_held_out_rounds(
    model: SpeakerModel,
    rounds: Sequence[trials.TrialRound],
    noise_clips: Sequence[Clip],
    room_responses: Sequence[np.ndarray],
) -> list[ScoredRound]:
    """Score `rounds` as recorded and at SITE_COUNT sites.

    The sites cycle through `room_responses`, or have synthetic rooms if there are none. Their
    noises are selected from `noise_clips`.
    """
    rng = np.random.default_rng(0)
    responses = room_responses or [synthesize_impulse_response(rng) for _ in range(SITE_COUNT)]
    sites = make_sites(list(islice(cycle(responses), SITE_COUNT)), read_noises(noise_clips), rng)
    return score_rounds(rounds, [model], sites)
