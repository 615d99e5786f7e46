"""Formats and plots the equal error rates of the shout detection experiment."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from shoutwatch_tools.models.paper.spectra import ESTIMATORS
from shoutwatch_tools.reproduce.shout.experiment import FRONT_ENDS, SNRS_DB


def format_table(noise_name: str, error_rates: np.ndarray) -> str:
    """Format `error_rates` `[FRONT_ENDS, SNRS_DB]` as a titled table of percentages."""
    lines = [
        f"Shout detection EER (%) in {noise_name}",
        "spectrum   MFCCs" + "".join(f"{snr_db:5} dB" for snr_db in SNRS_DB),
    ]
    for front_end, by_snr in zip(FRONT_ENDS, error_rates, strict=True):
        cells = "".join(f"{100 * rate:8.1f}" for rate in by_snr)
        lines.append(f"{ESTIMATORS[front_end.spectrum]:11}{front_end.mfccs:5}{cells}")
    return "\n".join(lines)


def plot_tables(tables: Mapping[str, np.ndarray], path: Path) -> None:
    """Write a PNG to `path`: a panel for each noise, with each estimator's largest MFCC count."""
    from matplotlib.figure import Figure

    index_by_spectrum = {front_end.spectrum: index for index, front_end in enumerate(FRONT_ENDS)}
    figure = Figure((1 + 4 * len(tables), 3.8), layout="constrained")
    panels = figure.subplots(1, len(tables), sharey=True, squeeze=False)[0]
    for panel, (noise_name, error_rates) in zip(panels, tables.items(), strict=True):
        for spectrum, index in index_by_spectrum.items():
            label = f"{ESTIMATORS[spectrum]}, {FRONT_ENDS[index].mfccs} MFCCs"
            panel.plot(SNRS_DB, 100 * error_rates[index], marker=".", label=label)
        panel.set(xlabel="SNR (dB)", xticks=SNRS_DB, ylim=(0, 55))
        panel.set_title(noise_name, parse_math=False)
        panel.invert_xaxis()
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("equal error rate (%)")
    panels[0].legend()
    figure.savefig(path, format="png")
