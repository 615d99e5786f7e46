"""Matches a sound against the enrolled speakers."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from shoutwatch.errors import ShoutwatchError
from shoutwatch.speakers.background import (
    CALIBRATED_SPEAKER_COUNTS,
    BackgroundModel,
    find_background_model,
    interpolate_threshold,
)
from shoutwatch.speakers.decision import EpisodeEvidence, select_candidates
from shoutwatch.speakers.voices import EnrolledVoice, list_voice_files, read_voice

MAX_SPEAKERS = CALIBRATED_SPEAKER_COUNTS[-1]
MIN_VOICE_DURATION_S = 0.25  # the thresholds were not calibrated on shorter voices


@dataclass(frozen=True)
class Match:
    """The result for one sound. All fields are empty if it is silent or nobody is enrolled."""

    speaker: str | None  # None unless the best speaker is accepted
    score: float | None  # the best speaker's, for this sound alone
    scores: dict[str, float] = field(default_factory=dict)  # by name
    threshold: float | None = None  # what `score` had to reach, after all adjustments


def check_model_compatibility(
    voice: EnrolledVoice, background: BackgroundModel, path: Path
) -> None:
    """Raise ShoutwatchError unless `voice`, read from `path`, was enrolled with `background`."""
    dimensions = {len(profile.vector) for profile in voice.compute_profiles()}
    if voice.background != background.hash or dimensions != {background.dimensions}:
        raise ShoutwatchError(
            f"{path}: enrolled with another background model; "
            "remove this person with `shoutwatch-tools speakers remove`, and enrol them again"
        )


class SpeakerMatcher:
    """Matches against the speakers in `directory`. Falsy if it is missing or has no speakers."""

    def __init__(self, directory: Path, runtime: str = "tflite") -> None:
        self._directory = directory
        self._runtime = runtime
        self._file_signatures: list[tuple[Path, int, int, int]] | None = None
        self._profiles: dict[str, list[np.ndarray]] = {}
        self.refresh()

    def __len__(self) -> int:
        return len(self._profiles)

    def refresh(self) -> None:
        """Reload the directory if a voice file has changed. An error leaves nobody enrolled."""
        previous_signatures = self._file_signatures
        previous_profiles = self._profiles
        self._file_signatures = None
        self._profiles = {}
        stats = {path: path.stat() for path in list_voice_files(self._directory)}
        signatures = [
            (path, stat.st_ino, stat.st_mtime_ns, stat.st_size) for path, stat in stats.items()
        ]
        is_unchanged = signatures == previous_signatures
        self._profiles = previous_profiles if is_unchanged else self._load_profiles(list(stats))
        self._file_signatures = signatures

    def match(
        self, samples: np.ndarray, kind: str, evidence: EpisodeEvidence | None = None
    ) -> Match:
        """Match `samples`: 16 kHz mono audio of an event, with EVENT_CONTEXT_S on each side.

        `kind` is "speech", "shout" or "scream". `evidence` holds the earlier events of the episode,
        and this event is added to it. Without it, the event is judged alone.
        """
        embedding = self._background.compute_embedding(samples) if self else None
        if embedding is None:
            return Match(None, None)
        scores = self._score_speakers(embedding.voice)
        noise_scores = self._score_speakers(embedding.noise)
        candidates = select_candidates(
            scores[None], noise_scores[None], self._background.normalize_by_household
        )
        scores_by_name = dict(zip(self._profiles, scores.tolist(), strict=True))
        name = list(self._profiles)[candidates.indices[0]]
        score = scores_by_name[name]
        combined_score = float(candidates.normalized_scores[0])
        is_long_enough = embedding.seconds >= MIN_VOICE_DURATION_S
        if evidence is not None and is_long_enough:
            combined_score = evidence.add_event(name, combined_score)
        threshold = interpolate_threshold(self._background.thresholds[kind], len(self))
        is_accepted = is_long_enough and candidates.has_margin[0] and combined_score >= threshold
        return Match(
            speaker=name if is_accepted else None,
            score=round(score, 4),
            scores=scores_by_name,
            threshold=threshold + score - combined_score,
        )

    def _score_speakers(self, vector: np.ndarray) -> np.ndarray:
        """Score `vector` against each speaker's nearest profile, `[speakers]`."""
        enrolled_vectors = np.concatenate(list(self._profiles.values()))
        offsets = np.cumsum([0, *map(len, self._profiles.values())])[:-1]
        return np.maximum.reduceat(self._background.score(vector, enrolled_vectors), offsets)

    def _load_profiles(self, paths: list[Path]) -> dict[str, list[np.ndarray]]:
        if len(paths) > MAX_SPEAKERS:
            raise ShoutwatchError(
                f"{self._directory}: {len(paths)} voice files, but the limit is {MAX_SPEAKERS}; "
                "remove some with `shoutwatch-tools speakers remove`"
            )
        if paths:
            self._background = BackgroundModel(
                find_background_model(self._directory), self._runtime
            )
        profiles: dict[str, list[np.ndarray]] = {}
        for path in paths:
            voice = read_voice(path)
            check_model_compatibility(voice, self._background, path)
            profiles.setdefault(voice.name, []).extend(
                profile.vector for profile in voice.compute_profiles()
            )
        return profiles
