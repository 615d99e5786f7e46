"""The four measures of Hansen, Nandwana and Shokouhi 2017, section IV, on 16 kHz mono audio."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import parselmouth

from shoutwatch.audio import RATE_HZ
from shoutwatch_tools.corpus.histogram import Histogram, build_histogram, merge_histograms

F0_FLOOR_HZ = 50.0
F0_CEILING_HZ = 2500.0  # the paper stops at 600, which halves or quarters most real screams
# This ceiling also finds a pitch in fricatives. A frame whose F0 is this many times the median is
# kept only if its level is within this range of the peak, as in a scream.
MAX_F0_JUMP_RATIO = 2.5
F0_JUMP_LEVEL_RANGE_DB = 6.0
MIN_AUDIO_DURATION_S = 0.1  # the pitch window is three periods of the floor
HOP_S = 0.01
FRAME_SAMPLES = 512  # 31.25 Hz bins, like the paper's 256 points at 8 kHz
FREQUENCIES_HZ = np.fft.rfftfreq(FRAME_SAMPLES, 1 / RATE_HZ)
SLOPE_BAND_HZ = (300, 4000)

MIN_PAUSE_FRAMES = 20  # the shortest segment that counts as silence
MIN_PAUSE_DEPTH_DB = 15.0  # below the loudest segment of that length
MAX_PAUSE_STD_DB = 2.5  # a level that varies more belongs to a decaying sound
# In real silence, at most this fraction of frames is this far below the silence level.
MAX_BELOW_FLOOR_FRACTION = 0.1
BELOW_FLOOR_MARGIN_DB = 8.0
MIN_ABOVE_SILENCE_DB = 10.0  # frames that are measured lie this far above the silence
MAX_BELOW_PEAK_DB = 40.0  # and no further than this under the loudest frame
DIGITAL_ZERO_DB = -100.0  # less than the rounding noise of 16 bits
MAX_FORMANT_BANDWIDTH_HZ = 700.0  # a broader pole shapes the slope and is no resonance

_HOP_SAMPLES = round(HOP_S * RATE_HZ)
_BATCH_FRAMES = 4096
# Praat's default: a frame below this fraction of the peak amplitude is unvoiced.
_PRAAT_SILENCE_THRESHOLD = 0.03


@dataclass(frozen=True)
class AcousticMeasures:
    """Histograms over frames, so that the measures of chunks and recordings can be merged."""

    f0_hz: Histogram  # of the voiced frames
    energy_db: Histogram  # of the active frames, above the silence; empty where there is none
    formants_hz: list[Histogram]  # F1 to F3, of the voiced frames that have all three
    vowels_hz: Histogram  # of the same frames: F1 + j F2
    power: np.ndarray  # [bins], summed over the active frames


def compute_measures(
    audio: np.ndarray, silence_db: float | None, ceiling_hz: float, peak_db: float = -np.inf
) -> AcousticMeasures:
    """Measure the pitch up to `ceiling_hz`, energy, formants and spectrum of `audio`.

    `silence_db` is `estimate_silence_level_db` of the recording that `audio` comes from. For a
    chunk of a longer clip, `peak_db` is the level of that clip's loudest frame.
    """
    levels_db = compute_frame_levels_db(audio)
    peak_db = max(peak_db, levels_db.max())
    min_level_db = max(peak_db - MAX_BELOW_PEAK_DB, DIGITAL_ZERO_DB)
    if silence_db is not None:
        min_level_db = max(min_level_db, silence_db + MIN_ABOVE_SILENCE_DB)
    active_indices = np.flatnonzero(levels_db > min_level_db)
    times_s, f0_hz = _estimate_pitch(audio, levels_db, ceiling_hz, peak_db)
    formants_hz = _estimate_formants(audio, times_s)
    energy_db = np.zeros(0) if silence_db is None else levels_db[active_indices] - silence_db
    return AcousticMeasures(
        f0_hz=build_histogram(f0_hz, 0.25),
        energy_db=build_histogram(energy_db, 0.05),
        formants_hz=[build_histogram(column, 1) for column in formants_hz.T],
        vowels_hz=build_histogram(formants_hz[:, 0] + 1j * formants_hz[:, 1], 10),
        power=_compute_total_power(_split_into_frames(audio), active_indices),
    )


def merge_measures(
    measures: Sequence[AcousticMeasures], weights: Sequence[float] | None = None
) -> AcousticMeasures:
    """Pool the frames of `measures`. Each power spectrum is multiplied by its one of `weights`."""
    histograms_by_formant = zip(*(item.formants_hz for item in measures), strict=True)
    powers = np.array([item.power for item in measures])
    return AcousticMeasures(
        f0_hz=merge_histograms([item.f0_hz for item in measures]),
        energy_db=merge_histograms([item.energy_db for item in measures]),
        formants_hz=[merge_histograms(histograms) for histograms in histograms_by_formant],
        vowels_hz=merge_histograms([item.vowels_hz for item in measures]),
        power=np.array(weights or [1] * len(measures)) @ powers,
    )


def iter_frame_levels_db(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield `compute_frame_levels_db` of a recording that arrives as consecutive `blocks`."""
    audio = np.zeros(0, np.float32)
    for block in blocks:
        if len(audio := np.concatenate([audio, block])) >= FRAME_SAMPLES:
            yield (levels_db := compute_frame_levels_db(audio))
            audio = audio[len(levels_db) * _HOP_SAMPLES :]


def compute_frame_levels_db(audio: np.ndarray) -> np.ndarray:
    """Return the level of each frame of `audio` in dBFS, without DC offset, as `[frames]`."""
    frames = _split_into_frames(audio)
    starts = range(0, len(frames), _BATCH_FRAMES)
    power = np.concatenate(
        [frames[offset : offset + _BATCH_FRAMES].var(axis=1) for offset in starts]
    )
    return 10 * np.log10(power + 1e-20)


def estimate_silence_level_db(levels_db: np.ndarray) -> float | None:
    """Return the level of the pauses among the frame `levels_db`; None if there are none.

    Digital silence does not count as a pause.
    """
    if len(levels_db) < MIN_PAUSE_FRAMES:
        return None
    windows = np.lib.stride_tricks.sliding_window_view(levels_db, MIN_PAUSE_FRAMES)
    batches = np.array_split(windows, len(windows) // _BATCH_FRAMES + 1)
    is_stationary = np.concatenate([batch.std(axis=1) < MAX_PAUSE_STD_DB for batch in batches])
    is_stationary &= windows.min(axis=1) > DIGITAL_ZERO_DB
    mean_db = windows.mean(axis=1)
    pauses_db = mean_db[is_stationary & (mean_db < mean_db.max() - MIN_PAUSE_DEPTH_DB)]
    if not len(pauses_db):
        return None
    lowest_pauses_db = pauses_db[pauses_db < pauses_db.min() + MIN_ABOVE_SILENCE_DB]
    floor_db = float(np.median(lowest_pauses_db))
    is_below_floor = (levels_db > DIGITAL_ZERO_DB) & (levels_db < floor_db - BELOW_FLOOR_MARGIN_DB)
    # In a trimmed clip the "pause" is a breath, and the real floor shows between sounds.
    is_breath = is_below_floor.sum() > MAX_BELOW_FLOOR_FRACTION * len(lowest_pauses_db)
    return None if is_breath else floor_db


def measure_voiced_duration_s(audio: np.ndarray) -> float:
    """Return the total duration of the frames of `audio` that have a pitch."""
    levels_db = compute_frame_levels_db(audio)
    times_s, _ = _estimate_pitch(audio, levels_db, F0_CEILING_HZ, levels_db.max())
    return len(times_s) * HOP_S


def compute_spectral_slope(power: np.ndarray) -> float | None:
    """Return the slope of `power` `[bins]` in dB per octave; None if it has an empty bin."""
    band = slice(*np.searchsorted(FREQUENCIES_HZ, SLOPE_BAND_HZ))
    if not power[band].all():
        return None
    return float(np.polyfit(np.log2(FREQUENCIES_HZ[band]), 10 * np.log10(power[band]), 1)[0])


def _split_into_frames(audio: np.ndarray) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(audio, FRAME_SAMPLES)[::_HOP_SAMPLES]


def _compute_total_power(frames: np.ndarray, frame_indices: np.ndarray) -> np.ndarray:
    total = np.zeros(len(FREQUENCIES_HZ))
    window = np.hanning(FRAME_SAMPLES)
    for offset in range(0, len(frame_indices), _BATCH_FRAMES):
        batch = frame_indices[offset : offset + _BATCH_FRAMES]
        windowed = frames[batch] * window
        spectra = np.fft.rfft(windowed)
        total += (np.abs(spectra) ** 2).sum(axis=0)
    return total


def _estimate_pitch(
    audio: np.ndarray, levels_db: np.ndarray, ceiling_hz: float, peak_db: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return (times_s, f0_hz) of the voiced frames, by autocorrelation (Boersma 1993)."""
    silence_threshold = _PRAAT_SILENCE_THRESHOLD * 10 ** ((peak_db - levels_db.max()) / 20)
    if silence_threshold > 1:
        return np.zeros(0), np.zeros(0)
    pitch = parselmouth.Sound(audio, RATE_HZ).to_pitch_ac(
        HOP_S, F0_FLOOR_HZ, silence_threshold=silence_threshold, pitch_ceiling=ceiling_hz
    )
    times_s = pitch.xs()
    f0_hz = pitch.selected_array["frequency"]
    is_voiced = f0_hz > 0
    if is_voiced.any():
        frame_centers_s = np.arange(len(levels_db)) * HOP_S + FRAME_SAMPLES / 2 / RATE_HZ
        pitch_levels_db = np.interp(times_s, frame_centers_s, levels_db)
        is_near_peak = pitch_levels_db > levels_db.max() - F0_JUMP_LEVEL_RANGE_DB
        is_voiced &= is_near_peak | (f0_hz < MAX_F0_JUMP_RATIO * np.median(f0_hz[is_voiced]))
    return times_s[is_voiced], f0_hz[is_voiced]


def _estimate_formants(audio: np.ndarray, times_s: np.ndarray) -> np.ndarray:
    """Return F1 to F3 in Hz as `[frames, 3]`, by 10th-order linear prediction at 8 kHz."""
    if not len(times_s):
        return np.zeros((0, 3))
    # Praat would take as long to resample as to predict, and would predict unvoiced frames too.
    hops = np.pad(audio, (0, -len(audio) % _HOP_SAMPLES)).reshape(-1, _HOP_SAMPLES)
    low_spectrum = np.fft.rfft(hops.ravel())[: hops.size // 4 + 1]
    downsampled = np.fft.irfft(low_spectrum).reshape(len(hops), -1)
    voiced_indices = (times_s / HOP_S).astype(int)
    hop_mask = np.convolve(np.bincount(voiced_indices, minlength=len(hops)), np.ones(9), "same") > 0
    sound = parselmouth.Sound(downsampled[hop_mask].ravel(), RATE_HZ / 2)
    track = sound.to_formant_burg(HOP_S, max_number_of_formants=5, maximum_formant=4000)
    formants_hz = []
    for time_s in times_s - np.cumsum(~hop_mask)[voiced_indices] * HOP_S:
        peaks_hz = [
            track.get_value_at_time(formant_number, time_s)
            for formant_number in range(1, 6)
            if track.get_bandwidth_at_time(formant_number, time_s) < MAX_FORMANT_BANDWIDTH_HZ
        ]
        if len(peaks_hz) >= 3:
            formants_hz.append(peaks_hz[:3])
    return np.reshape(formants_hz, (-1, 3))
