"""Scores trial rounds with the product's model, as recorded and at simulated sites."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from shoutwatch.speakers.frames import PooledEmbedding
from shoutwatch.speakers.voices import SpeakerEmbedding, merge_embeddings
from shoutwatch_tools.augment.sites import SimulatedSite, pad_with_silence
from shoutwatch_tools.corpus.clip import Clip, read_clips
from shoutwatch_tools.evaluation.speakers.trials import TrialRound
from shoutwatch_tools.models.speaker import SpeakerModel

AS_RECORDED = "as recorded"
OTHER_ROOM = "other room"  # enrolled as recorded, and tested at a site
SAME_ROOM = "same room"  # enrolled and tested at one site, which raises impostors' scores too
CONDITIONS = (AS_RECORDED, OTHER_ROOM, SAME_ROOM)


@dataclass(frozen=True, eq=False)
class ScoredRound:
    round: TrialRound
    condition: str
    scores: np.ndarray  # [tests, enrolled]
    noise_scores: np.ndarray  # [tests, enrolled], of the pauses in each test clip

    @property
    def is_target(self) -> np.ndarray:
        """Whether each test's speaker is each enrolled speaker, `[tests, enrolled]`."""
        speakers = [clip.speaker for clip in self.round.tests]
        return np.asarray(np.array(speakers)[:, None] == np.array(list(self.round.enrollments)))


def list_clips(rounds: Sequence[TrialRound]) -> list[Clip]:
    """List the enrolment and test clips of `rounds`, each once."""
    clip_lists = (
        clip_list
        for trial_round in rounds
        for clip_list in (trial_round.tests, *trial_round.enrollments.values())
    )
    return list(dict.fromkeys(clip for clip_list in clip_lists for clip in clip_list))


def score_rounds(
    rounds: Sequence[TrialRound], models: Sequence[SpeakerModel], sites: Sequence[SimulatedSite]
) -> list[ScoredRound]:
    """Score `rounds` as recorded, and in both room conditions at each of `sites`.

    `models` has one model for each fold, which must not have been trained on that fold's speakers.
    """
    scored_rounds: list[ScoredRound] = []
    rng = np.random.default_rng(0)
    for fold, model in enumerate(models):
        fold_rounds = [trial_round for trial_round in rounds if trial_round.fold == fold]
        clips = list_clips(fold_rounds)
        audio = dict(zip(clips, read_clips(clips), strict=True))
        clean_embeddings = {
            clip: model.compute_embedding(pad_with_silence(samples))
            for clip, samples in audio.items()
        }
        scored_rounds += _score_condition(
            model, fold_rounds, AS_RECORDED, clean_embeddings, clean_embeddings
        )
        for site in tqdm(sites, "scoring", unit="site", disable=None, delay=1):
            site_embeddings = {
                clip: model.compute_embedding(site.simulate_recording(samples, rng))
                for clip, samples in audio.items()
            }
            scored_rounds += _score_condition(
                model, fold_rounds, OTHER_ROOM, clean_embeddings, site_embeddings
            )
            scored_rounds += _score_condition(
                model, fold_rounds, SAME_ROOM, site_embeddings, site_embeddings
            )
    return scored_rounds


def _score_condition(
    model: SpeakerModel,
    rounds: Sequence[TrialRound],
    condition: str,
    enrollment_embeddings: Mapping[Clip, PooledEmbedding],
    test_embeddings: Mapping[Clip, PooledEmbedding],
) -> Iterator[ScoredRound]:
    """Yield the scores of each of `rounds`, on embeddings of the acoustic `condition`."""
    speaker_embeddings = {
        clip: SpeakerEmbedding(clip.label, embedding.seconds, embedding.voice)
        for clip, embedding in enrollment_embeddings.items()
    }
    for trial_round in rounds:
        speaker_profiles = [
            merge_embeddings(speaker_embeddings[clip] for clip in speaker_clips)
            for speaker_clips in trial_round.enrollments.values()
        ]
        tests = [test_embeddings[clip] for clip in trial_round.tests]
        yield ScoredRound(
            trial_round,
            condition,
            scores=_score_speakers(model, [test.voice for test in tests], speaker_profiles),
            noise_scores=_score_speakers(model, [test.noise for test in tests], speaker_profiles),
        )


def _score_speakers(
    model: SpeakerModel,
    test_vectors: Sequence[np.ndarray],
    speaker_profiles: Sequence[list[SpeakerEmbedding]],
) -> np.ndarray:
    """Score each test against each speaker's nearest profile, `[tests, speakers]`."""
    enrolled_vectors = [profile.vector for profiles in speaker_profiles for profile in profiles]
    scores = model.score(np.array(test_vectors), np.array(enrolled_vectors))
    return np.asarray(scores.reshape(len(test_vectors), len(speaker_profiles), -1).max(axis=2))
