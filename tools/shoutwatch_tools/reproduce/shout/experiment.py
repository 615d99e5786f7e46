"""The paper's experiment (section 3): clean training, noisy tests, one speaker left out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from shoutwatch.audio import RATE_HZ
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus.clip import Clip, read_clips
from shoutwatch_tools.evaluation.metrics import compute_equal_error_rate
from shoutwatch_tools.graph import ops
from shoutwatch_tools.models import gmm
from shoutwatch_tools.models.paper.blocks import score_blocks, select_loud_frames
from shoutwatch_tools.models.paper.front_end import (
    FRAME_SAMPLES,
    HOP_SAMPLES,
    PaperFrontEnd,
    compute_all_cepstra,
)
from shoutwatch_tools.models.paper.spectra import ESTIMATORS

SNRS_DB = (20, 10, 0, -10, -20, -30)
_LP_VARIANTS = (("-ex", 8), ("-ex", 12), ("", 12), ("-ex", 20), ("-ex", 30))
FRONT_ENDS = (
    *(PaperFrontEnd("fft", count) for count in (8, 12, 20, 30)),
    *(PaperFrontEnd(lp + ex, count) for lp in ("lp", "wlp") for ex, count in _LP_VARIANTS),
)
VOICE_LABELS = ("shout", "speech")
CLIP_RMS = 0.05
LEVEL_FLOOR = 1e-10  # -100 dBFS, so that a digitally silent frame has a level
MIN_NOISE_S = 4  # a block to train on and a block to test on

Voices = Mapping[str, Mapping[str, np.ndarray]]  # audio by speaker, then by label
Mixtures = dict[PaperFrontEnd, gmm.Gmm]


@dataclass(frozen=True, eq=False)
class _LabelledScores:
    label: str
    scores: np.ndarray  # [FRONT_ENDS, SNRS_DB, blocks]


class _RecordingFeatures:
    """One recording's MFCCs. Each estimator runs once, and each front end takes a slice."""

    def __init__(self, audio: np.ndarray) -> None:
        cepstra, self.log_energy = compute_all_cepstra(audio, list(ESTIMATORS))
        self._cepstra = dict(zip(ESTIMATORS, cepstra, strict=True))

    def get_features(self, front_end: PaperFrontEnd) -> np.ndarray:
        return self._cepstra[front_end.spectrum][:, : front_end.mfccs]

    def select_training_frames(self) -> dict[PaperFrontEnd, np.ndarray]:
        loud_indices = select_loud_frames(self.log_energy)
        return {front_end: self.get_features(front_end)[loud_indices] for front_end in FRONT_ENDS}

    def compute_scores(self, models: Mapping[str, Mixtures]) -> np.ndarray:
        """Score the recording with each label's `models`, as `[FRONT_ENDS, blocks]`."""
        mixtures = [
            {label: by_front_end[front_end] for label, by_front_end in models.items()}
            for front_end in FRONT_ENDS
        ]
        return np.array(
            [
                score_blocks(by_label, self.get_features(front_end), self.log_energy)
                for front_end, by_label in zip(FRONT_ENDS, mixtures, strict=True)
            ]
        )


def join_voices(clips: Sequence[Clip]) -> Voices:
    """Normalise `clips` to CLIP_RMS, and concatenate them by speaker and label."""
    audio_by_speaker: dict[str, dict[str, list[np.ndarray]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for clip, audio in zip(clips, read_clips(clips), strict=True):
        if clip.label not in VOICE_LABELS or not clip.speaker:
            raise ShoutwatchError(f"{clip.path}: needs a speaker, and the label shout or speech")
        if len(audio) < FRAME_SAMPLES or not audio.std():
            raise ShoutwatchError(
                f"{clip.path}: is silent or under 25 ms; remove it from the manifest"
            )
        audio_by_speaker[clip.speaker][clip.label].append(audio * (CLIP_RMS / audio.std()))
    for label in VOICE_LABELS:
        if sum(label in labels for labels in audio_by_speaker.values()) < 2:
            raise ShoutwatchError(f"leaving one speaker out needs {label} from at least two")
    return {
        speaker: {label: np.concatenate(segments) for label, segments in labels.items()}
        for speaker, labels in audio_by_speaker.items()
    }


def mix_at_snr(voice: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    """Add `noise` to `voice` of equal length at `snr_db`, the paper's frame-averaged SNR."""
    gain_db = _compute_level_db(voice) - _compute_level_db(noise) - snr_db
    return voice + noise * 10 ** (gain_db / 20)


def run_experiment(
    voices: Voices, noises: Mapping[str, np.ndarray], seed: int = 0
) -> dict[str, np.ndarray]:
    """Return the equal error rates `[FRONT_ENDS, SNRS_DB]`, from 0 to 1, for each of `noises`.

    Rates are over the blocks of all speakers. The first half of a noise trains its mixture. Tests
    loop its second half, from random offsets that `seed` determines.
    """
    halves = {name: _split_noise(name, noise) for name, noise in noises.items()}
    noise_mixtures = {
        name: _fit_mixtures([_RecordingFeatures(training_noise).select_training_frames()])
        for name, (training_noise, _) in halves.items()
    }
    clean_frames = {
        (speaker, label): _RecordingFeatures(audio).select_training_frames()
        for speaker, labels in tqdm(voices.items(), "clean", unit="speaker", disable=None)
        for label, audio in labels.items()
    }
    rng = np.random.default_rng(seed)
    results_by_noise: dict[str, list[_LabelledScores]] = defaultdict(list)
    for speaker in tqdm(voices, "in noise", unit="speaker", disable=None):
        models = {
            model_label: _fit_mixtures(
                [
                    frames
                    for (other_speaker, label), frames in clean_frames.items()
                    if other_speaker != speaker and label == model_label
                ]
            )
            for model_label in VOICE_LABELS
        }
        for name, (_, test_noise) in halves.items():
            results_by_noise[name] += _score_speaker(
                voices[speaker], test_noise, models | {"other": noise_mixtures[name]}, rng
            )
    return {name: _compute_error_rates(results) for name, results in results_by_noise.items()}


def _split_noise(name: str, noise: np.ndarray) -> list[np.ndarray]:
    """Return the two halves of `noise`, or raise ShoutwatchError if it is too short or silent."""
    halves = np.array_split(noise, 2)
    if len(noise) < MIN_NOISE_S * RATE_HZ or not all(half.std() for half in halves):
        raise ShoutwatchError(f"the noise {name} needs at least {MIN_NOISE_S} s of sound")
    return halves


def _fit_mixtures(recordings: Sequence[Mapping[PaperFrontEnd, np.ndarray]]) -> Mixtures:
    return {
        front_end: gmm.fit_gmm(np.concatenate([frames[front_end] for frames in recordings]))
        for front_end in FRONT_ENDS
    }


def _score_speaker(
    voice: Mapping[str, np.ndarray],
    noise: np.ndarray,
    models: Mapping[str, Mixtures],
    rng: np.random.Generator,
) -> list[_LabelledScores]:
    """Score each label's audio in `noise`, and an equal duration of noise alone."""

    def sample_noise(sample_count: int) -> np.ndarray:
        return np.resize(np.roll(noise, rng.integers(len(noise))), sample_count)

    results = []
    for label, audio in voice.items():
        background = sample_noise(len(audio))
        by_snr = [
            _RecordingFeatures(mix_at_snr(audio, background, snr_db)).compute_scores(models)
            for snr_db in SNRS_DB
        ]
        results.append(_LabelledScores(label, np.stack(by_snr, axis=1)))
    # Features do not depend on level, so the noise alone has the same scores at every SNR.
    noise_only = sample_noise(sum(map(len, voice.values())))
    noise_scores = _RecordingFeatures(noise_only).compute_scores(models)
    return [*results, _LabelledScores("other", np.stack([noise_scores] * len(SNRS_DB), axis=1))]


def _compute_error_rates(results: Sequence[_LabelledScores]) -> np.ndarray:
    shout_scores = [result.scores for result in results if result.label == "shout"]
    other_scores = [result.scores for result in results if result.label != "shout"]
    compute_rates = np.vectorize(compute_equal_error_rate, signature="(n),(m)->()")
    return compute_rates(np.concatenate(shout_scores, axis=2), np.concatenate(other_scores, axis=2))


def _compute_level_db(audio: np.ndarray) -> float:
    power = np.square(ops.frame(audio, FRAME_SAMPLES, HOP_SAMPLES)).mean(axis=1)
    return float(10 * np.log10(power + LEVEL_FLOOR).mean())
