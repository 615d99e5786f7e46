"""Runs the paper's experiment on a corpus, with the paper's system and with the product's."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.augment.impulse_responses import read_impulse_responses
from shoutwatch_tools.augment.sites import make_sites, read_noises
from shoutwatch_tools.corpus.clip import Clip, iter_clip_audio
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.evaluation.speakers import scoring, trials
from shoutwatch_tools.reproduce.speakers import recipe
from shoutwatch_tools.training.cepstra import compute_features
from shoutwatch_tools.training.speakers.calibration import calibrate_thresholds
from shoutwatch_tools.training.speakers.trainer import SpeakerTrainer

ACTOR_SOURCE = "ravdess"
SOURCES = ("librispeech", "emogator", "super-dialogue")  # in addition to the actors in paper/
SITES_PER_ROOM = 2
# The size of the divergence matrix and of its models, from section VII.
COMPARED_SPEAKER_COUNT = 6
COMPARED_COMPONENT_COUNT = 32


@dataclass(frozen=True)
class SpeakerCorpus:
    directory: Path
    train: list[Clip]
    dev: list[Clip]
    folds: dict[str, int]
    rounds: list[trials.TrialRound]


@dataclass(frozen=True, eq=False)
class DivergenceMatrix:
    names: list[str]  # the speaker and label of each model
    divergences: np.ndarray  # [models, models], symmetric, in nats


def read_corpus(directory: Path) -> SpeakerCorpus:
    """Read the manifests in `directory`, and make the folds and the trial rounds."""
    required_files = ("train.csv", "dev.csv", "paper/voices.csv")
    if missing := [name for name in required_files if not (directory / name).is_file()]:
        raise ShoutwatchError(f"{directory}: needs {', '.join(missing)}")
    train, dev, actors = (read_manifest(directory / name) for name in required_files)
    voices = [replace(clip, source=ACTOR_SOURCE) for clip in actors]
    voices += [clip for clip in train + dev if clip.source in SOURCES]
    training_speakers = {clip.speaker for clip in train}
    unseen_clips = [clip for clip in voices if clip.speaker not in training_speakers]
    folds = trials.assign_folds(train) | trials.assign_folds(unseen_clips, max_unsplit_speakers=0)
    rounds = trials.make_rounds(voices, folds)
    # The paper has one kind of raised voice, so shouts are dropped from a source with screams.
    scream_sources = {
        trial_round.source for trial_round in rounds if trial_round.test_kind == "scream"
    }
    rounds = [
        trial_round
        for trial_round in rounds
        if trial_round.source not in scream_sources
        or "shout" not in (trial_round.enrollment_kind, trial_round.test_kind)
    ]
    trials.require_rounds(rounds)
    return SpeakerCorpus(directory, train, dev, folds, rounds)


def run_paper_system(
    corpus: SpeakerCorpus, front_end: str, component_count: int
) -> list[scoring.ScoredRound]:
    """Score the rounds with a GMM-UBM of `component_count` Gaussians on `front_end` features.

    Each fold's UBM is trained on speech alone, without that fold's speakers.
    """
    speech = [clip for clip in corpus.train if clip.label == "speech"]
    frames = _compute_clip_features(
        list(dict.fromkeys(speech + scoring.list_clips(corpus.rounds))), front_end
    )
    results: list[scoring.ScoredRound] = []
    for fold in tqdm(range(trials.FOLD_COUNT), "scoring", unit="fold", disable=None):
        ubm_frames = [frames[clip] for clip in speech if corpus.folds.get(clip.speaker) != fold]
        ubm = recipe.fit_mixture(np.concatenate(ubm_frames), component_count)
        rounds = [trial_round for trial_round in corpus.rounds if trial_round.fold == fold]
        results += recipe.score_rounds(rounds, ubm, frames)
    return results


def run_product_system(
    corpus: SpeakerCorpus, steps: int, seed: int, cache_directory: Path | None
) -> tuple[list[scoring.ScoredRound], list[dict[str, list[float]]]]:
    """Scores, and each fold's thresholds, which are set on the training speakers of the others."""
    training_responses, test_responses = (
        read_impulse_responses(corpus.directory / "rooms" / name) for name in ("train", "dev")
    )
    trainer = SpeakerTrainer(corpus.train, training_responses, steps, seed, cache_directory)
    noises = read_noises(corpus.dev)
    sites = make_sites(test_responses * SITES_PER_ROOM, noises, np.random.default_rng(seed))
    calibration = trainer.compute_calibration_scores()
    thresholds = [
        calibrate_thresholds([result for result in calibration if result.round.fold != fold])
        for fold in range(trials.FOLD_COUNT)
    ]
    return scoring.score_rounds(corpus.rounds, trainer.fold_models, sites), thresholds


def compute_divergence_matrix(corpus: SpeakerCorpus, source: str) -> DivergenceMatrix:
    """Compute symmetric KL divergences between the speech and raised voices of `source`.

    It takes COMPARED_SPEAKER_COUNT speakers: men first, and of those the ones with most clips.
    """
    source_rounds = [trial_round for trial_round in corpus.rounds if trial_round.source == source]
    clips_by_speaker: dict[str, list[Clip]] = defaultdict(list)
    for clip in scoring.list_clips(source_rounds):
        clips_by_speaker[clip.speaker].append(clip)
    ranked = sorted(
        clips_by_speaker.values(),
        key=lambda clips: (clips[0].sex != "m", -len(clips), clips[0].speaker),
    )
    compared_clips = [clip for clips in ranked[:COMPARED_SPEAKER_COUNT] for clip in clips]
    features_by_model: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    for clip, features in _compute_clip_features(compared_clips, "PMVDR").items():
        features_by_model[clip.label, clip.speaker].append(features)
    keys = sorted(features_by_model, key=lambda key: (key[0] != "speech", key))
    # A model of fewer frames has smaller variances and larger divergences, so all get as many.
    samples = recipe.sample_equal_lengths([np.concatenate(features_by_model[key]) for key in keys])
    models = [recipe.fit_mixture(sample, COMPARED_COMPONENT_COUNT) for sample in samples]
    matrix = np.array([[recipe.estimate_kl_divergence(f, g) for g in models] for f in models])
    names = [f"{speaker} {label}" for label, speaker in keys]
    return DivergenceMatrix(names, (matrix + matrix.T) / 2)


def _compute_clip_features(clips: Sequence[Clip], front_end: str) -> dict[Clip, np.ndarray]:
    audio = tqdm(iter_clip_audio(clips), front_end, len(clips), unit="clip", disable=None, delay=1)
    return {clips[index]: compute_features(samples, front_end) for index, samples in audio}
