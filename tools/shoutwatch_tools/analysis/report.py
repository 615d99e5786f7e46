"""Writes the analysis as one HTML page with plots."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from shoutwatch.terminal import escape_text
from shoutwatch_tools.analysis import measurement
from shoutwatch_tools.corpus.acoustic_measures import (
    F0_FLOOR_HZ,
    FREQUENCIES_HZ,
    SLOPE_BAND_HZ,
    AcousticMeasures,
    compute_spectral_slope,
)
from shoutwatch_tools.corpus.clip import list_labels
from shoutwatch_tools.corpus.histogram import Histogram
from shoutwatch_tools.evaluation.html_page import COLORS, write_page

TITLE = "Pitch, energy, formants and spectral slope"
MAX_PLOTTED_SPEAKERS = 40
PAPER_CEILING_HZ = 600
HEADINGS = {
    "recordings": "recordings",
    "without_silence": "without silence",
    "f0_median_hz": "F0 median, Hz",
    "f0_rsd_percent": "F0 RSD, %",
    "energy_mean_db": "energy, dB",
    "energy_sd_db": "energy SD, dB",
    "f1_hz": "F1, Hz",
    "f2_hz": "F2, Hz",
    "f3_hz": "F3, Hz",
    "slope_db_per_octave": "slope, dB/octave",
}
_PLOTTED_COLUMNS = ("f0_median_hz", "energy_mean_db", "f1_hz", "slope_db_per_octave")


def write_report(
    path: Path, recordings: Sequence[measurement.MeasuredRecording], ceiling_hz: float
) -> None:
    """Write the page for `recordings` to `path`. The pitch axis ends at `ceiling_hz`."""
    recordings_by_label = measurement.group_recordings(recordings, lambda clip: clip.label)
    label_rows = [
        {"label": label} | measurement.summarize_recordings(group)
        for label, group in recordings_by_label.items()
    ]
    measures_by_label = {
        label: measurement.merge_recording_measures(group)
        for label, group in recordings_by_label.items()
    }
    colors = dict(zip(list_labels([item.clip for item in recordings]), cycle(COLORS), strict=False))
    speaker_rows = [row for row in measurement.build_group_rows(recordings) if row["speaker"]]
    write_page(
        path,
        TITLE,
        "analysis/templates/report.html",
        headings=list(HEADINGS.values()),
        label_rows=_select_cells(label_rows, "label"),
        label_figure=_plot_distributions(measures_by_label, ceiling_hz, colors),
        speaker_rows=_select_cells(speaker_rows, "speaker", "label"),
        speaker_figure=_plot_speakers(speaker_rows, colors) if speaker_rows else None,
        recording_count=len(recordings),
        no_silence_count=sum(recording.silence_dbfs is None for recording in recordings),
        max_formant_f0_hz=measurement.MAX_FORMANT_F0_HZ,
    )


def _select_cells(
    rows: Sequence[measurement.StatisticsRow], *key_columns: str
) -> list[list[object]]:
    return [[row.get(column, "") for column in (*key_columns, *HEADINGS)] for row in rows]


def _plot_distributions(
    measures_by_label: Mapping[str, AcousticMeasures], ceiling_hz: float, colors: Mapping[str, str]
) -> Figure:
    figure = Figure((10.5, 7), layout="constrained")
    (pitch_axes, energy_axes), (formant_axes, spectrum_axes) = figure.subplots(2, 2)
    for label, measures in measures_by_label.items():
        color = colors[label]
        _plot_histogram(
            pitch_axes, measures.f0_hz, np.geomspace(F0_FLOOR_HZ, ceiling_hz, 60), color
        )
        _plot_histogram(energy_axes, measures.energy_db, np.arange(0, 101, 2), color)
        fractions = np.random.default_rng(0).random(min(measures.vowels_hz.total_count, 1500))
        vowel_samples_hz = measures.vowels_hz.compute_quantiles(fractions)
        formant_axes.scatter(
            vowel_samples_hz.real, vowel_samples_hz.imag, 5, color, alpha=0.3, linewidths=0
        )
        _plot_spectrum(spectrum_axes, measures.power, color)
        pitch_axes.plot([], color=color, label=label or "unlabelled")
    pitch_axes.axvline(PAPER_CEILING_HZ, color="grey", linestyle=":", label="the paper's ceiling")
    pitch_axes.set(title="Pitch", xlabel="F0, Hz", ylabel="% of voiced frames")
    energy_axes.set(title="Frame energy", xlabel="dB above silence", ylabel="% of active frames")
    formant_axes.set(title="Formants of voiced frames", xlabel="F1, Hz", ylabel="F2, Hz")
    spectrum_axes.set(title="Mean spectrum and its slope", xlabel="Hz", ylabel="dB of total power")
    _set_octave_ticks(pitch_axes, [50, 100, 200, 400, 800, 1600])
    _set_octave_ticks(spectrum_axes, [125, 250, 500, 1000, 2000, 4000])
    figure.legend(loc="outside upper center", ncols=len(measures_by_label) + 1, frameon=False)
    return figure


def _plot_histogram(axes: Axes, histogram: Histogram, edges: np.ndarray, color: str) -> None:
    if histogram.total_count:
        weights = 100 * histogram.counts / histogram.total_count
        percentages, _ = np.histogram(histogram.values, edges, weights=weights)
        axes.stairs(percentages, edges, color=color, linewidth=1.6)


def _plot_spectrum(axes: Axes, power: np.ndarray, color: str) -> None:
    if (slope := compute_spectral_slope(power)) is None:
        return
    plotted_bins = slice(3, -16)  # 94 Hz to 7.5 kHz
    frequencies_hz = FREQUENCIES_HZ[plotted_bins]
    level_db = 10 * np.log10(power[plotted_bins] / power.sum() + 1e-12)
    band = slice(*np.searchsorted(frequencies_hz, SLOPE_BAND_HZ))
    octaves = np.log2(frequencies_hz[band]) - np.log2(frequencies_hz[band]).mean()
    axes.plot(frequencies_hz, level_db, color=color)
    axes.plot(frequencies_hz[band], level_db[band].mean() + slope * octaves, "--", color=color)


def _set_octave_ticks(axes: Axes, ticks_hz: list[int]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks_hz, [str(tick) for tick in ticks_hz])
    axes.xaxis.set_minor_formatter(NullFormatter())


def _plot_speakers(rows: Sequence[measurement.StatisticsRow], colors: Mapping[str, str]) -> Figure:
    all_speakers = list(dict.fromkeys(str(row["speaker"]) for row in rows))
    names = all_speakers[:MAX_PLOTTED_SPEAKERS]
    figure = Figure((10.5, 1.3 + 0.22 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(_PLOTTED_COLUMNS), sharey=True)
    for label, color in colors.items():
        label_rows = [row for row in rows if row["label"] == label and row["speaker"] in names]
        speaker_indices = [names.index(str(row["speaker"])) for row in label_rows]
        for axes, column in zip(panels, _PLOTTED_COLUMNS, strict=True):
            legend = label if label_rows and axes is panels[0] else ""
            values = [row.get(column, np.nan) for row in label_rows]
            axes.plot(values, speaker_indices, "o", c=color, label=legend)
            axes.set_xlabel(HEADINGS[column])
            axes.grid(True, axis="y", color="#e5e5e5")
    tick_labels = [escape_text(name)[:24] for name in names]
    panels[0].set_yticks(range(len(names)), tick_labels, parse_math=False)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    if any(row["label"] for row in rows):
        figure.legend(loc="outside upper center", ncols=len(colors), frameon=False)
    if len(all_speakers) > len(names):
        figure.supxlabel(
            f"The first {len(names)} of {len(all_speakers)} speakers", fontsize="medium"
        )
    return figure
