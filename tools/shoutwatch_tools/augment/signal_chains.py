"""What real microphones and cameras do to audio: gain control, clipping, gates and band limits."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import soxr
from scipy.signal import ShortTimeFFT, lfilter
from scipy.signal.windows import hann

from shoutwatch.audio import RATE_HZ
from shoutwatch_tools.augment.effects import LEVEL_FRAME_SAMPLES, Rng, sample_log_uniform

FRAME_S = LEVEL_FRAME_SAMPLES / RATE_HZ
DYNAMICS_PROBABILITIES = {
    "plain": 0.58,
    "boosting": 0.16,  # AGC that only amplifies faint sound
    "levelling": 0.08,
    "compressor": 0.08,
    "limiter": 0.05,
    "clipping": 0.05,  # far too much gain
}
GATE_PROBABILITY = SUPPRESSION_PROBABILITY = GAIN_STEP_PROBABILITY = 0.08
NARROWBAND_PROBABILITY = 0.15
SUPPRESSION_CHUNK_SAMPLES = 60 * RATE_HZ


@dataclass(frozen=True)
class Compressor:
    """Pulls every level toward `target_dbfs`; with a large `ratio` it is an AGC or a limiter."""

    target_dbfs: float
    ratio: float
    min_gain_db: float
    max_gain_db: float
    attack_s: float  # time constant
    release_db_per_s: float

    def apply(self, audio: np.ndarray) -> np.ndarray:
        """`audio` must be a multiple of LEVEL_FRAME_SAMPLES long."""
        targets_db = (self.target_dbfs - _compute_levels_db(audio)) * (1 - 1 / self.ratio)
        attack, release_db = 1 - math.exp(-FRAME_S / self.attack_s), self.release_db_per_s * FRAME_S
        gain_db, gains_db = 0.0, []
        for target_db in targets_db.clip(self.min_gain_db, self.max_gain_db).tolist():
            difference_db = target_db - gain_db
            gain_db += (
                attack * difference_db if difference_db < 0 else min(difference_db, release_db)
            )
            gains_db.append(gain_db)
        return _apply_frame_gains(audio, 10 ** (np.array(gains_db) / 20))


@dataclass(frozen=True)
class SignalChain:
    """One microphone's processing. `apply` draws its parameters."""

    dynamics: str = "plain"  # a key of DYNAMICS_PROBABILITIES
    has_gate: bool = False
    has_noise_suppression: bool = False
    is_narrowband: bool = False  # 8 kHz
    has_gain_step: bool = False  # someone changes the gain during the recording

    @classmethod
    def sample(cls, rng: Rng) -> Self:
        return cls(
            str(rng.choice(list(DYNAMICS_PROBABILITIES), p=list(DYNAMICS_PROBABILITIES.values()))),
            has_gate=rng.random() < GATE_PROBABILITY,
            has_noise_suppression=rng.random() < SUPPRESSION_PROBABILITY,
            is_narrowband=rng.random() < NARROWBAND_PROBABILITY,
            has_gain_step=rng.random() < GAIN_STEP_PROBABILITY,
        )

    def apply(self, audio: np.ndarray, rng: Rng) -> np.ndarray:
        """Return `audio`, a multiple of LEVEL_FRAME_SAMPLES long, as this chain would record it."""
        if self.dynamics == "clipping":
            audio = audio * np.float32(10 ** (rng.uniform(20, 40) / 20))
        audio = audio.clip(-1, 1)
        if self.has_noise_suppression:
            audio = _suppress_noise(audio, rng.uniform(8, 25))
        if self.has_gate:
            audio = _apply_gate(audio, rng)
        if compressor := _sample_compressor(self.dynamics, rng):
            audio = compressor.apply(audio)
        if self.has_gain_step:
            start = int(rng.uniform(0.2, 0.8) * len(audio))
            audio[start:] *= np.float32(10 ** (rng.choice([-1, 1]) * rng.uniform(10, 25) / 20))
        if self.is_narrowband:
            audio = soxr.resample(soxr.resample(audio, 2, 1), 1, 2)
        return np.rint(audio.clip(-1, 1) * 32767) / np.float32(32767)


def _sample_compressor(dynamics: str, rng: Rng) -> Compressor | None:
    attack_s = sample_log_uniform(0.002, 1.5, rng)
    target_dbfs, release_db_per_s = rng.uniform(-28, -12), sample_log_uniform(2, 40, rng)
    if dynamics == "boosting":
        return Compressor(target_dbfs, 100, 0, rng.uniform(12, 30), attack_s / 5, release_db_per_s)
    if dynamics == "limiter":
        return Compressor(rng.uniform(-42, -15), 20, -60, 0, attack_s / 20, 3 * release_db_per_s)
    if dynamics in ("levelling", "compressor"):
        ratio = 100 if dynamics == "levelling" else rng.uniform(2, 6)
        return Compressor(target_dbfs, ratio, -30, rng.uniform(20, 45), attack_s, release_db_per_s)
    return None


def _apply_gate(audio: np.ndarray, rng: Rng) -> np.ndarray:
    levels_db = _compute_levels_db(audio)
    is_above = levels_db > np.quantile(levels_db, 0.15) + rng.uniform(4, 12)
    is_open = np.convolve(is_above, np.ones(rng.integers(2, 16)))[: len(is_above)] > 0
    return _apply_frame_gains(audio, is_open)


def _suppress_noise(audio: np.ndarray, max_attenuation_db: float) -> np.ndarray:
    """Spectral subtraction, with the noise estimated once a minute."""
    transform, chunks = ShortTimeFFT(np.sqrt(hann(512, sym=False)), 256, RATE_HZ), []
    for chunk in np.array_split(audio, len(audio) // SUPPRESSION_CHUNK_SAMPLES + 1):
        spectra = transform.stft(chunk)
        power = lfilter([0.5], [1, -0.5], np.abs(spectra) ** 2) + 1e-20
        noise = 4 * np.quantile(power[:, ::8], 0.15, axis=1, keepdims=True)
        gain = np.sqrt((1 - noise / power).clip(10 ** (-max_attenuation_db / 10)))
        chunks.append(transform.istft(spectra * gain, k1=len(chunk)))
    return np.concatenate(chunks, dtype=np.float32)


def _compute_levels_db(audio: np.ndarray) -> np.ndarray:
    frames = audio.reshape(-1, LEVEL_FRAME_SAMPLES)
    return 10 * np.log10(np.einsum("ij,ij->i", frames, frames) / LEVEL_FRAME_SAMPLES + 1e-12)


def _apply_frame_gains(audio: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Interpolate `gains`, one for the start of each frame, over the samples."""
    gains = gains.astype(np.float32)[:, None]
    ramp = np.arange(LEVEL_FRAME_SAMPLES, dtype=np.float32) / LEVEL_FRAME_SAMPLES
    return audio * (gains + np.diff(gains, axis=0, append=gains[-1:]) * ramp).ravel()
