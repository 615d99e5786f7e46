"""Simulated recording sites: a room, a microphone response and background noise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.signal import fftconvolve

from shoutwatch.audio import RATE_HZ
from shoutwatch.speakers import EVENT_CONTEXT_S
from shoutwatch_tools.augment.effects import apply_impulse_response, sample_looped_segment
from shoutwatch_tools.corpus.clip import Clip, iter_clip_audio

NOISE_KINDS = ("ambience", "machine", "household", "music")
SNR_DB = (8.0, 30.0)
RESPONSE_STD_DB = 3.5  # standard deviation of a microphone's response
LOW_CUT_HZ = (50.0, 250.0)
_TAP_COUNT = 512
_TAIL_SAMPLES = RATE_HZ // 5


@dataclass(frozen=True, eq=False)
class SimulatedSite:
    impulse_response: np.ndarray  # of the room and the microphone together
    noise: np.ndarray  # of unit power
    snr_db: float

    def apply_impulse_response(self, audio: np.ndarray) -> np.ndarray:
        """Filter 16 kHz `audio` with the room and the microphone, without adding noise."""
        convolved = apply_impulse_response(audio, self.impulse_response)
        return np.asarray(convolved[_TAP_COUNT // 2 :][: len(audio) + _TAIL_SAMPLES])

    def simulate_recording(self, audio: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Filter `audio` and add noise at `snr_db`, with EVENT_CONTEXT_S of noise on each side."""
        reverberant = self.apply_impulse_response(audio)
        padded = pad_with_silence(reverberant)
        noise = sample_looped_segment(self.noise, len(padded), rng)
        return np.asarray(
            padded + noise * (reverberant.std() * 10 ** (-self.snr_db / 20)), np.float32
        )


def pad_with_silence(audio: np.ndarray) -> np.ndarray:
    """Add EVENT_CONTEXT_S of zeros on each side of `audio`.

    Without pauses, the noise penalty is computed from the voice itself. Thresholds that were
    calibrated on trimmed clips would therefore be too low.
    """
    return np.pad(audio, round(EVENT_CONTEXT_S * RATE_HZ))


def select_noise_clips(clips: Sequence[Clip], max_count: int = 400) -> list[Clip]:
    """Select at most `max_count` of `clips` whose labels indicate noise without a voice."""
    candidates = [clip for clip in clips if clip.label == "other" and not clip.speaker]
    selected = [clip for clip in candidates if clip.kind in NOISE_KINDS] or candidates
    return selected[:: len(selected) // max_count + 1]


def read_noises(clips: Sequence[Clip]) -> list[np.ndarray]:
    """Read the first 10 s of each noise clip in `clips`, and add white noise, all at unit power."""
    segments = [
        audio[: 10 * RATE_HZ].copy() for _, audio in iter_clip_audio(select_noise_clips(clips))
    ]
    segments.append(np.random.default_rng(0).standard_normal(2 * RATE_HZ, np.float32))
    return [
        segment / segment.std()
        for segment in segments
        if len(segment) > RATE_HZ // 2 and segment.std()
    ]


def make_sites(
    room_responses: Sequence[np.ndarray], noises: Sequence[np.ndarray], rng: np.random.Generator
) -> list[SimulatedSite]:
    """Make a site for each of `room_responses`, with a random microphone, noise and SNR."""
    return [
        SimulatedSite(
            fftconvolve(room_response[: RATE_HZ * 3 // 4], _sample_microphone_response(rng)),
            noises[int(rng.integers(len(noises)))],
            rng.uniform(*SNR_DB),
        )
        for room_response in room_responses
    ]


def _sample_microphone_response(rng: np.random.Generator) -> np.ndarray:
    frequencies_hz = np.fft.rfftfreq(_TAP_COUNT, 1 / RATE_HZ)
    mel = np.log1p(frequencies_hz / 700)
    gain_db = np.interp(mel, np.linspace(0, mel[-1], 8), rng.normal(0, RESPONSE_STD_DB, 8))
    low_cut_hz = rng.uniform(*LOW_CUT_HZ)
    gain = 10 ** (gain_db / 20) / np.sqrt(1 + (low_cut_hz / (frequencies_hz + 1)) ** 4)
    return np.fft.fftshift(np.fft.irfft(gain)).astype(np.float32)
