"""Simulated homes: one long recording of everyday life, with every sound at its natural level.

Levels are dB SPL. Those of speech and shouts follow published vocal-effort tables; the others are
estimates, and are drawn widely so that little depends on them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.signal import butter, lfilter, oaconvolve

from shoutwatch.audio import RATE_HZ
from shoutwatch_tools.augment.effects import (
    LEVEL_FRAME_SAMPLES,
    Rng,
    change_speed,
    compute_active_rms,
    sample_log_uniform,
    sample_looped_segment,
)
from shoutwatch_tools.corpus.clip import ALERT_LABELS

FALLBACK_KIND = "other"  # stands for every kind that is not named here
SPL_AT_1M = {  # mean and standard deviation
    "shout": (84, 5), "scream": (94, 7), "speech": (62, 6), "murmur": (58, 6), "laugh": (72, 6),
    "cough": (72, 6), "singing": (73, 6), "instrument": (74, 6), "music": (68, 7), "crowd": (70, 5),
    "baby": (84, 6), "dog": (87, 7), "cat": (70, 7), "animal": (72, 8), "household": (63, 9),
    "machine": (63, 8), "tool": (80, 6), "alarm": (80, 7), "bang": (82, 7), "siren": (60, 7),
    "horn": (60, 7), "ambience": (48, 7), FALLBACK_KIND: (64, 9),
}  # fmt: skip


class HomeActivity(NamedTuple):
    hours_per_day: float
    mean_pause_s: float  # between sounds
    kind_weights: dict[str, float]
    loudspeaker_spl: tuple[int, int] | None = None  # the range of its level at the sensor


ACTIVITIES = {
    "talk": HomeActivity(3, 0.8, {"speech": 80, "laugh": 10, "cough": 3, "murmur": 4, "crowd": 1}),
    "tv": HomeActivity(3, 0.4, {
        "speech": 70, "music": 8, "laugh": 3, "singing": 3, FALLBACK_KIND: 4, "siren": 1, "bang": 2,
        "animal": 2, "crowd": 1, "shout": 4, "scream": 2,
    }, (50, 68)),
    "music": HomeActivity(1, 0.05, {"music": 75, "singing": 15, "instrument": 10}, (54, 77)),
    "chores": HomeActivity(2, 2, {
        "household": 45, "machine": 20, "tool": 8, "alarm": 4, "singing": 5, "bang": 4,
        "instrument": 2, FALLBACK_KIND: 12,
    }),
    "pets": HomeActivity(0.5, 4, {"dog": 30, "cat": 25, "baby": 30, "animal": 15}),
    "quiet": HomeActivity(4, 18, {
        "murmur": 25, "cough": 15, "household": 25, "siren": 8, "horn": 8, "ambience": 8,
        FALLBACK_KIND: 11,
    }),
    "fight": HomeActivity(0, 1.5, {"speech": 45, "shout": 40, "scream": 10, "bang": 5}),
}  # fmt: skip
PET_ACTIVITY = "pets"
INITIAL_ACTIVITIES = ("talk", "chores")
SEGMENT_DURATION_S = (40, 220)  # of one activity; a fight lasts a third of that
MEAN_EVENT_INTERVAL_S, MAX_EVENT_DURATION_S, MAX_SOUND_DURATION_S = 40, 6, 20
IN_ROOM_LOSS_DB, NEXT_ROOM_LOSS_DB = (-2, 11), (13, 30)
TV_TARGET_GAIN_DB = (2, 11)  # of a program's shouts and screams, over its dialogue
LOUD_TALKER_GAIN_DB = (8, 20)  # of speech near the microphone
BACKGROUND_SPL, SELF_NOISE_SPL, FULL_SCALE_SPL = (26, 48), (18, 32), (98, 124)
NEXT_ROOM_PROBABILITY = 0.35
SOUNDTRACK_PROBABILITY = 0.4
LOUD_TALKER_PROBABILITY = 0.15  # of a segment of talk


class TargetEvent(NamedTuple):
    """A shout or a scream, or a sound of a baby or a pet."""

    label: str  # or the kind
    location: str  # "room", "next" room, or the activity that it is part of
    start_s: float
    end_s: float

    def overlaps(self, other: "TargetEvent", gap_s: float = 2.0) -> bool:
        return other.start_s < self.end_s + gap_s and self.start_s < other.end_s + gap_s


class Segment(NamedTuple):
    """One period of one activity."""

    end_s: float
    activity: str
    speech_gain_db: float


class SimulatedHome(NamedTuple):
    audio: np.ndarray  # before any signal chain, so it may exceed full scale
    target_events: list[TargetEvent]
    pet_events: list[TargetEvent]
    segments: list[Segment]


class HomeMixer:
    """`sounds` are by kind and must include `speech`. `backgrounds` are stationary noises."""

    def __init__(
        self,
        sounds: Mapping[str, Sequence[np.ndarray]],
        backgrounds: Sequence[np.ndarray],
        impulse_responses: np.ndarray,
        rng: Rng,
    ) -> None:
        self._sounds, self._backgrounds, self._rng = sounds, backgrounds, rng
        self._impulse_responses = impulse_responses
        self._remaining_indices: dict[str, list[int]] = {kind: [] for kind in sounds}
        self._target_labels = [label for label in ALERT_LABELS if label in sounds]

    def mix(self, min_duration_s: float) -> SimulatedHome:
        """Return one home, with its own room, background and gain, of at least that duration."""
        rng = self._rng
        response = self._impulse_responses[rng.integers(len(self._impulse_responses))]
        background = self._backgrounds[int(rng.integers(len(self._backgrounds)))]
        gain = _to_amplitude(rng.uniform(*BACKGROUND_SPL)) / (float(background.std()) + 1e-9)
        self_noise = rng.standard_normal(60 * RATE_HZ, "f")
        noises = background * gain, self_noise * _to_amplitude(rng.uniform(*SELF_NOISE_SPL))
        activities, chunks, events, segments = list(INITIAL_ACTIVITIES), [], [], []
        start_s = 0.0
        while start_s < min_duration_s:
            activities = activities or rng.permutation(list(ACTIVITIES)).tolist()
            activity = activities.pop(0)
            is_loud = activity == "talk" and rng.random() < LOUD_TALKER_PROBABILITY
            speech_gain_db = rng.uniform(*LOUD_TALKER_GAIN_DB) if is_loud else 0.0
            duration_s = int(rng.uniform(*SEGMENT_DURATION_S) / (3 if activity == "fight" else 1))
            dry = np.zeros(duration_s * RATE_HZ, "f")
            events += [
                event._replace(start_s=start_s + event.start_s, end_s=start_s + event.end_s)
                for event in self._add_activity(dry, activity, speech_gain_db)
                + self._add_events(dry)
            ]
            chunks.append(oaconvolve(dry, response)[: len(dry)].astype(np.float32))
            for noise in noises:
                chunks[-1] += sample_looped_segment(noise, len(dry), rng)
            start_s += duration_s
            segments.append(Segment(start_s, activity, speech_gain_db))
        audio = np.concatenate(chunks) / _to_amplitude(rng.uniform(*FULL_SCALE_SPL))
        target_events = [event for event in events if event.label in ALERT_LABELS]
        pet_events = [event for event in events if event.location == PET_ACTIVITY]
        return SimulatedHome(audio, target_events, pet_events, segments)

    def _add_activity(self, mix: np.ndarray, name: str, speech_gain_db: float) -> list[TargetEvent]:
        """Add the sounds of the activity `name` to `mix`, and return them."""
        rng, activity = self._rng, ACTIVITIES[name]
        kinds = [kind for kind in activity.kind_weights if kind in self._sounds] or ["speech"]
        weights = np.array([activity.kind_weights.get(kind, 1) for kind in kinds])
        volume_spl = rng.uniform(*activity.loudspeaker_spl) if activity.loudspeaker_spl else None
        events, start_s = [], 0.0
        while start_s < len(mix) / RATE_HZ - MAX_EVENT_DURATION_S:
            kind = str(rng.choice(kinds, p=weights / weights.sum()))
            if volume_spl is None:
                spl = rng.normal(*SPL_AT_1M[kind]) - rng.uniform(*IN_ROOM_LOSS_DB)
                spl += speech_gain_db * (kind == "speech")
            elif kind in ALERT_LABELS:
                spl = volume_spl + rng.uniform(*TV_TARGET_GAIN_DB)
            else:
                spl = rng.normal(volume_spl, 3)
            end_s = _add_sound(mix, self._sample_clip(kind), start_s, spl)
            events.append(TargetEvent(kind, name, start_s, end_s))
            start_s = end_s + rng.exponential(activity.mean_pause_s)
        has_soundtrack = name == "tv" and rng.random() < SOUNDTRACK_PROBABILITY
        if has_soundtrack and volume_spl and "music" in self._sounds:
            music = sample_looped_segment(self._sample_clip("music"), len(mix), rng)
            _add_sound(mix, music, 0, volume_spl - rng.uniform(8, 20))
        return events

    def _add_events(self, mix: np.ndarray) -> list[TargetEvent]:
        """Add shouts and screams from this room and the next to `mix`, and return them."""
        rng, events, end_s = self._rng, [], 0.0
        last_start_s = len(mix) / RATE_HZ - MAX_EVENT_DURATION_S
        while (start_s := end_s + 4 + rng.exponential(MEAN_EVENT_INTERVAL_S)) < last_start_s:
            label = str(rng.choice(self._target_labels))
            audio, location, loss_db = self._sample_clip(label), "room", IN_ROOM_LOSS_DB
            if rng.random() < NEXT_ROOM_PROBABILITY:
                wall_filter = butter(1, sample_log_uniform(700, 3000, rng), fs=RATE_HZ)
                audio, location, loss_db = lfilter(*wall_filter, audio), "next", NEXT_ROOM_LOSS_DB
            spl = rng.normal(*SPL_AT_1M[label]) - rng.uniform(*loss_db)
            end_s = _add_sound(mix, audio, start_s, spl)
            events.append(TargetEvent(label, location, start_s, end_s))
        return events

    def _sample_clip(self, kind: str) -> np.ndarray:
        """Sample clips of `kind` without replacement, with a random speed change."""
        rng, remaining = self._rng, self._remaining_indices[kind]
        if not remaining:
            remaining += rng.permutation(len(self._sounds[kind])).tolist()
        audio = self._sounds[kind][remaining.pop()]
        max_duration_s = MAX_EVENT_DURATION_S if kind in ALERT_LABELS else MAX_SOUND_DURATION_S
        sample_count = max_duration_s * RATE_HZ
        audio = audio[rng.integers(max(len(audio) - sample_count, 0) + 1) :][:sample_count]
        return np.pad(change_speed(audio, np.exp(rng.uniform(-0.1, 0.1))), (0, LEVEL_FRAME_SAMPLES))


def _add_sound(mix: np.ndarray, audio: np.ndarray, start_s: float, spl: float) -> float:
    """Add `audio` to `mix` at the level `spl`, and return the time at which it ends."""
    span = mix[round(start_s * RATE_HZ) :][: len(audio)]
    span += audio[: len(span)] * np.float32(_to_amplitude(spl) / compute_active_rms(audio))
    return start_s + len(span) / RATE_HZ


def _to_amplitude(db: float) -> float:
    return float(10 ** (db / 20))
