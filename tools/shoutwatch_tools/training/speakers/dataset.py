"""Training examples: each clip with speed changes, reverberation and simulated shouting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import uniform_filter1d
from tqdm import tqdm

from shoutwatch.audio import RATE_HZ
from shoutwatch.speakers.frames import compute_voice_mask, normalize_peak
from shoutwatch_tools.augment.effects import change_speed
from shoutwatch_tools.augment.sites import SimulatedSite
from shoutwatch_tools.corpus.clip import Clip, iter_clip_audio
from shoutwatch_tools.graph import ops
from shoutwatch_tools.models import speaker as front_end

SPEEDS = (1.0, 0.88, 1.13)  # each speed of a voice is a separate class
SEGMENT_SAMPLES = 3 * RATE_HZ
MIN_CLIP_SAMPLES = RATE_HZ // 4
PITCH_RATIO = (1.3, 2.2)  # range of a shout's pitch relative to speech
_FREQUENCIES_HZ = np.fft.rfftfreq(front_end.FRAME_SAMPLES, 1 / RATE_HZ)


@dataclass(frozen=True, eq=False)
class SpeakerExample:
    clip: Clip
    speed: float
    log_mel: np.ndarray  # [frames, bands], float16
    voice_frame_indices: np.ndarray  # indices into log_mel[1:-1]

    @property
    def speaker_id(self) -> str:
        return f"{self.clip.group} at {self.speed}"


def select_voice_clips(clips: Sequence[Clip]) -> list[Clip]:
    """Select speech, shouts and screams, and any other clip that has a speaker, such as a laugh."""
    return [clip for clip in clips if clip.label != "other" or clip.speaker]


def make_examples(
    clips: Sequence[Clip], sites: Sequence[SimulatedSite], seed: int
) -> list[SpeakerExample]:
    """Make augmented examples of the voice clips. A clip without a speaker is its own class."""
    voices = select_voice_clips(clips)
    rng = np.random.default_rng(seed)
    examples: list[SpeakerExample] = []
    for index, audio in tqdm(
        iter_clip_audio(voices), "preparing", len(voices), unit="clip", disable=None
    ):
        if len(audio) >= MIN_CLIP_SAMPLES and audio.any():
            examples += _augment_clip(voices[index], audio, sites, rng)
    return examples


def _augment_clip(
    clip: Clip, audio: np.ndarray, sites: Sequence[SimulatedSite], rng: np.random.Generator
) -> Iterator[SpeakerExample]:
    variants = [(False, False), (True, False)]  # (has_reverb, is_shouted)
    if clip.label in ("shout", "scream") or len(audio) > 2 * SEGMENT_SAMPLES:
        variants += [(True, False)] * (2 if clip.speaker else 0)
    if clip.label == "speech" and clip.speaker:
        variants += [(False, True), (True, True)]
    for speed in SPEEDS if clip.speaker else SPEEDS[:1]:
        for has_reverb, is_shouted in variants:
            segment = change_speed(_sample_segment(audio, rng), speed)
            if has_reverb:
                segment = sites[int(rng.integers(len(sites)))].apply_impulse_response(segment)
            log_mel = _compute_log_mel(segment, rng if is_shouted else None)
            voice_frame_indices = np.flatnonzero(
                compute_voice_mask(ops.logsumexp(log_mel[1:-1], 1))
            )
            yield SpeakerExample(clip, speed, log_mel.astype(np.float16), voice_frame_indices)


def _sample_segment(audio: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the louder of two random segments, since a clip may have silence around the voice."""
    starts = rng.integers(max(len(audio) - SEGMENT_SAMPLES, 0) + 1, size=2)
    return max((audio[start : start + SEGMENT_SAMPLES] for start in starts), key=np.var)


def _compute_log_mel(audio: np.ndarray, shout_rng: np.random.Generator | None) -> np.ndarray:
    audio = front_end.FRAMING.pad_context(normalize_peak(audio))
    if shout_rng is None:
        return np.asarray(front_end.compute_log_mel(audio))
    frames = ops.frame(audio, front_end.FRAME_SAMPLES, front_end.HOP_SAMPLES) * front_end.WINDOW
    power = simulate_shout(ops.power_spectrum(frames, front_end.FRAME_SAMPLES), shout_rng)
    return np.asarray(np.log(power @ front_end.FILTERS + front_end.EPSILON))


def simulate_shout(power: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Change the speech spectra `power` `[frames, bins]` as a shout does.

    Following Hansen, Nandwana and Shokouhi 2017, section IV, the pitch and the first formant rise
    and the spectral slope flattens. The higher formants do not change, so the network learns to
    rely on them.
    """
    pitch_ratio = rng.uniform(*PITCH_RATIO)
    smooth = uniform_filter1d(uniform_filter1d(power, 7, axis=1), 7, axis=1)
    envelope = np.log(smooth.clip(0) + 1e-7)
    harmonics = np.log(power + 1e-7) - envelope
    formant_shift = (pitch_ratio - 1) * rng.uniform(0.1, 0.35)
    knots_hz = np.array([0, 450, 1500, 3000, 8000])
    source_hz = np.interp(
        _FREQUENCIES_HZ, knots_hz * (1 + formant_shift * np.array([0, 1, 0.25, 0, 0])), knots_hz
    )
    tilt = np.interp(_FREQUENCIES_HZ, [0, 300, 1200, 3000, 8000], [-0.5, 0, 1, 1.1, 0.6])
    tilt = (tilt * (pitch_ratio - 1) * rng.uniform(1, 3.5)).astype(np.float32)
    return np.asarray(
        np.exp(
            _interpolate_spectra(envelope, source_hz)
            + 1.2 * _interpolate_spectra(harmonics, _FREQUENCIES_HZ / pitch_ratio)
            + tilt
        )
    )


def _interpolate_spectra(spectra: np.ndarray, frequencies_hz: np.ndarray) -> np.ndarray:
    bins = frequencies_hz // _FREQUENCIES_HZ[1]
    lower_bins = np.minimum(bins, len(_FREQUENCIES_HZ) - 2).astype(int)
    fraction = (frequencies_hz / _FREQUENCIES_HZ[1] - lower_bins).astype(np.float32)
    return np.asarray(
        spectra[:, lower_bins] * (1 - fraction) + spectra[:, lower_bins + 1] * fraction
    )
