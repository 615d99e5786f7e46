"""The front ends of Hansen, Nandwana and Shokouhi 2017, section V.A: MFCC and PMVDR at 8 kHz."""

from functools import cache

import numpy as np
import soxr

from shoutwatch.audio import RATE_HZ
from shoutwatch_tools.models.mel import (
    DELTA_HALF_WIDTH,
    build_dct_matrix,
    build_mel_filters,
    compute_deltas,
)

FRONT_ENDS = ("MFCC", "PMVDR")

PAPER_RATE_HZ = 8000
FRAME_SAMPLES, HOP_SAMPLES, FFT_SIZE = 200, 80, 256
PRE_EMPHASIS = 0.97
COEFFICIENT_COUNT = 12
# The paper gives none of the following.
MEL_BANDS = 24
WARP_FACTOR = 0.31  # the all-pass constant that follows the mel scale at 8 kHz
MVDR_ORDER = 24
LOUD_RANGE_DB, SOFT_RANGE_DB = 25.0, 35.0  # under the loudest frame
MAX_ZERO_CROSSING_RATE = 0.3  # per sample; noise and weak fricatives exceed it


def compute_features(audio: np.ndarray, front_end: str) -> np.ndarray:
    """Return normalized cepstra, deltas and double deltas of the active frames, `[frames, 36]`."""
    signal = soxr.resample(audio, RATE_HZ, PAPER_RATE_HZ)
    signal = np.pad(signal, (0, max(0, FRAME_SAMPLES - len(signal))))
    emphasized = np.append(signal[0], signal[1:] - PRE_EMPHASIS * signal[:-1])
    spectra = np.fft.rfft(_split_frames(emphasized) * np.hamming(FRAME_SAMPLES), FFT_SIZE)
    power = np.abs(spectra) ** 2
    power += 1e-10 * power.max() + 1e-30
    static = {"MFCC": compute_mfcc, "PMVDR": compute_pmvdr}[front_end](power)
    first_deltas = _compute_padded_deltas(static)
    features = np.hstack([static, first_deltas, _compute_padded_deltas(first_deltas)])
    active = features[detect_active_frames(signal)]
    return ((active - active.mean(axis=0)) / (active.std(axis=0) + 1e-6)).astype(np.float32)


def detect_active_frames(signal: np.ndarray) -> np.ndarray:
    """Return a mask of the loud frames, and of softer ones with a low zero-crossing rate."""
    frames = _split_frames(signal)
    frames = frames - frames.mean(axis=1, keepdims=True)
    level_db = 10 * np.log10((frames**2).mean(axis=1) + 1e-20)
    below_peak_db = level_db.max() - level_db
    zero_crossing_rate = np.diff(np.signbit(frames), axis=1).mean(axis=1)
    return (below_peak_db < LOUD_RANGE_DB) | (
        (below_peak_db < SOFT_RANGE_DB) & (zero_crossing_rate < MAX_ZERO_CROSSING_RATE)
    )


def compute_mfcc(power: np.ndarray) -> np.ndarray:
    """Return `[frames, COEFFICIENT_COUNT]` for a power spectrum `[frames, bins]`."""
    # Twice the size at 16 kHz has the same bins.
    filters = build_mel_filters(MEL_BANDS, 2 * FFT_SIZE, 0, PAPER_RATE_HZ / 2)[: power.shape[1]]
    return np.log(power @ filters) @ build_dct_matrix(MEL_BANDS, COEFFICIENT_COUNT)


def compute_pmvdr(power: np.ndarray) -> np.ndarray:
    """Yapanel and Hansen 2008: the cepstrum of the MVDR envelope of the warped spectrum."""
    autocorrelation = np.fft.irfft(power @ _build_warping_matrix())[:, : MVDR_ORDER + 1]
    cepstra = np.fft.irfft(np.log(compute_mvdr_spectrum(autocorrelation)))
    return cepstra[:, 1 : COEFFICIENT_COUNT + 1]


def compute_mvdr_spectrum(autocorrelation: np.ndarray) -> np.ndarray:
    """Capon's spectrum of `[frames, order + 1]`, from the linear predictor (Musicus 1985)."""
    predictor, error = _run_levinson_durbin(autocorrelation)
    size = predictor.shape[1]
    predictor_spectrum = np.fft.rfft(predictor, FFT_SIZE)
    weighted_spectrum = np.fft.rfft(predictor * (size - 2 * np.arange(size)), FFT_SIZE)
    return error[:, None] / (weighted_spectrum * predictor_spectrum.conj()).real


def _run_levinson_durbin(autocorrelation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    predictor = np.zeros_like(autocorrelation)
    predictor[:, 0], error = 1, autocorrelation[:, 0].copy()
    for order in range(1, predictor.shape[1]):
        reflection = -(predictor[:, :order] * autocorrelation[:, order:0:-1]).sum(axis=1) / error
        predictor[:, 1 : order + 1] += reflection[:, None] * predictor[:, order - 1 :: -1]
        error *= 1 - reflection**2
    return predictor, error


@cache
def _build_warping_matrix() -> np.ndarray:
    """Interpolates a spectrum at equal steps of a first-order all-pass's phase, `[bins, bins]`."""
    warped_radians = np.linspace(0, np.pi, FFT_SIZE // 2 + 1)
    linear_radians = warped_radians - 2 * np.arctan2(
        WARP_FACTOR * np.sin(warped_radians), 1 + WARP_FACTOR * np.cos(warped_radians)
    )
    return np.stack(
        [np.interp(linear_radians, warped_radians, row) for row in np.eye(len(warped_radians))]
    )


def _split_frames(signal: np.ndarray) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(signal, FRAME_SAMPLES)[::HOP_SAMPLES]


def _compute_padded_deltas(static: np.ndarray) -> np.ndarray:
    return np.asarray(
        compute_deltas(np.pad(static, ((DELTA_HALF_WIDTH, DELTA_HALF_WIDTH), (0, 0)), "edge"))
    )
