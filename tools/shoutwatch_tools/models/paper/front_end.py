"""The paper's MFCC front end (section 2.1), for both graphs and training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shoutwatch.errors import UsageError
from shoutwatch_tools.graph import ops
from shoutwatch_tools.graph.builder import Value
from shoutwatch_tools.models.mel import (
    DELTA_HALF_WIDTH,
    build_dct_matrix,
    build_mel_filters,
    compute_deltas,
)
from shoutwatch_tools.models.paper.spectra import ESTIMATORS, FFT_SIZE, SpectrumEstimator

FRAME_SAMPLES = 400  # 25 ms
HOP_SAMPLES = 160  # 10 ms
PRE_EMPHASIS = 0.97
BAND_COUNT = 40
ENERGY_FLOOR = 1e-12  # 40 dB under a frame of 16-bit rounding noise

_WINDOW = np.hamming(FRAME_SAMPLES).astype(np.float32)
_FILTERS = build_mel_filters(BAND_COUNT, FFT_SIZE)
_BATCH_FRAMES = 256  # frames per numpy batch; larger batches exceed the CPU cache


@dataclass(frozen=True)
class PaperFrontEnd:
    """The front end's settings. The defaults gave the paper's best results."""

    spectrum: str = "lp-ex"  # one of ESTIMATORS
    mfccs: int = 30
    deltas: bool = False  # append deltas and double deltas

    def __post_init__(self) -> None:
        if self.spectrum not in ESTIMATORS:
            raise UsageError(
                f"unknown spectrum {self.spectrum!r}; choose from {', '.join(ESTIMATORS)}"
            )
        if not 1 <= self.mfccs < BAND_COUNT:
            raise UsageError(
                f"{BAND_COUNT} mel filters give 1 to {BAND_COUNT - 1} MFCCs, not {self.mfccs}"
            )

    @property
    def lookahead_samples(self) -> int:
        return 2 * DELTA_HALF_WIDTH * HOP_SAMPLES if self.deltas else 0

    @property
    def history_samples(self) -> int:
        """The number of samples that `describe` needs before the first hop."""
        return FRAME_SAMPLES - HOP_SAMPLES + 1 + 2 * self.lookahead_samples

    def describe(self, signal: Value) -> tuple[Value, Value]:
        """Return features `[hops, dimensions]` and log energy `[hops]`.

        `signal` is `history_samples` followed by complete hops, as an array or a graph tensor.
        """
        (static,), log_energy = _compute_cepstra(signal, [self.spectrum], self.mfccs)
        if not self.deltas:
            return static, log_energy
        slopes = compute_deltas(static)
        delta_trim = slice(DELTA_HALF_WIDTH, -DELTA_HALF_WIDTH)
        double_delta_trim = slice(2 * DELTA_HALF_WIDTH, -2 * DELTA_HALF_WIDTH)
        features = ops.concatenate(
            [static[double_delta_trim], slopes[delta_trim], compute_deltas(slopes)], axis=1
        )
        return features, log_energy[double_delta_trim]

    def compute_features(self, audio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply `describe` to a 16 kHz recording. An incomplete last hop is padded with zeros."""
        features, log_energy = zip(
            *map(self.describe, _split_into_batches(audio, self)), strict=True
        )
        return np.concatenate(features), np.concatenate(log_energy)


def compute_all_cepstra(audio: np.ndarray, spectra: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Compute all MFCCs of `audio` with each estimator in `spectra`.

    Returns the MFCCs `[spectra, hops, BAND_COUNT - 1]` and the log energy `[hops]`.
    """
    batches = [
        _compute_cepstra(signal, spectra, BAND_COUNT - 1)
        for signal in _split_into_batches(audio, PaperFrontEnd())
    ]
    cepstra, log_energy = zip(*batches, strict=True)
    return np.concatenate(cepstra, axis=1), np.concatenate(log_energy)


def _split_into_batches(audio: np.ndarray, front_end: PaperFrontEnd) -> list[np.ndarray]:
    """Split `audio` into runs of complete hops, each preceded by its history (initially zeros)."""
    history = front_end.history_samples
    step = _BATCH_FRAMES * HOP_SAMPLES
    signal = np.pad(audio, (history, -len(audio) % HOP_SAMPLES))
    return [signal[start : start + history + step] for start in range(0, len(audio), step)]


def _compute_cepstra(
    signal: Value, estimators: Sequence[str], coefficient_count: int
) -> tuple[list[Value], Value]:
    emphasized = signal[1:] - PRE_EMPHASIS * signal[:-1]
    frames = ops.frame(emphasized, FRAME_SAMPLES, HOP_SAMPLES) * _WINDOW
    energy = ops.sum(frames * frames, axis=1, keepdims=True) + ENERGY_FLOOR
    spectra = SpectrumEstimator(frames * (1.0 / ops.sqrt(energy)))
    dct = build_dct_matrix(BAND_COUNT, coefficient_count)
    log_mels = [ops.log(spectra.estimate_power(estimator) @ _FILTERS) for estimator in estimators]
    return [ops.integer_from(log_mel) @ dct for log_mel in log_mels], ops.log(energy)[:, 0]
