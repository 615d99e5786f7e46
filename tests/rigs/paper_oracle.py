"""The paper's front ends, one frame at a time in double precision, sharing no product code."""

import numpy as np
from scipy import fft, linalg, signal


def build_mel_bank():
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 8000 / 700), 42) / 2595) - 1)
    hz = np.arange(257) * 16000 / 512
    rising = (hz - edges[:-2, None]) / np.diff(edges)[:-1, None]
    falling = (edges[2:, None] - hz) / np.diff(edges)[1:, None]
    return np.minimum(rising, falling).clip(0)


def compute_lp(frame):
    r = np.correlate(frame, frame, "full")[399:420]
    return linalg.solve_toeplitz(np.r_[r[0] * (1 + 1e-4) + 1e-8, r[1:20]], r[1:])


def compute_wlp(frame):
    delayed = linalg.convolution_matrix(frame, 21)
    current = delayed[:, 0]
    history = delayed[:, 1:]
    weights = signal.lfilter(np.r_[0, np.ones(20)], 1, current**2)
    matrix = (history.T * weights) @ history
    matrix += np.eye(20) * (1e-4 * matrix[0, 0] + 1e-16)
    return np.linalg.solve(matrix, history.T @ (weights * current))


def compute_magnitude(frame, spectrum):
    measured = np.sqrt(np.abs(fft.rfft(frame, 512)) ** 2 + 1e-8)
    if spectrum == "fft":
        return measured
    predictor = compute_wlp(frame) if spectrum.startswith("w") else compute_lp(frame)
    envelope = np.abs(signal.freqz(1, np.r_[1, -predictor], 257, include_nyquist=True)[1])
    if not spectrum.endswith("ex"):
        return envelope
    cepstrum = fft.irfft(np.log(measured))
    lags = np.minimum(np.arange(512), 512 - np.arange(512))
    cepstrum[lags < 16000 / 500 + 1] = 0
    return envelope * np.exp(fft.rfft(cepstrum).real)


def compute_mfccs(audio, spectrum, coefficient_count):
    """Return the MFCCs and log energy of the frame ending at each hop. Initial history is zeros."""
    emphasized = np.r_[np.zeros(240), signal.lfilter([1, -0.97], 1, audio.astype(float))]
    window = signal.windows.hamming(400)
    frames = np.array(
        [emphasized[start : start + 400] * window for start in range(0, len(audio), 160)]
    )
    energy = (frames**2).sum(axis=1) + 1e-12
    power = np.array(
        [compute_magnitude(f, spectrum) ** 2 for f in frames / np.sqrt(energy[:, None])]
    )
    cepstra = fft.dct(np.log(power @ build_mel_bank().T), norm="ortho")
    return cepstra[:, 1 : coefficient_count + 1], np.log(energy)


def append_deltas(features):
    """Append deltas and double deltas. The four frames at each end are not valid."""
    slopes = signal.savgol_filter(features, 5, 1, deriv=1, axis=0)
    return np.hstack([features, slopes, signal.savgol_filter(slopes, 5, 1, deriv=1, axis=0)])
