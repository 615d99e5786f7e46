"""Plots the divergences between speaker models."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from shoutwatch_tools.reproduce.speakers.experiment import DivergenceMatrix


def plot_divergences(matrices: Sequence[DivergenceMatrix], path: Path) -> None:
    """Write a PNG to `path` with a heat map of each of `matrices`, as in the paper's Figure 8."""
    figure = Figure((6.4 * len(matrices), 5.8), layout="constrained")
    figure.suptitle("Approximate KL divergence between 32-component PMVDR models")
    panels = figure.subplots(1, len(matrices), squeeze=False)[0]
    for axes, matrix in zip(panels, matrices, strict=True):
        names = matrix.names
        off_diagonal = matrix.divergences[~np.eye(len(names), dtype=bool)]
        image = axes.imshow(matrix.divergences, vmin=0.9 * off_diagonal.min())
        figure.colorbar(image, label="nats; the diagonal is 0", shrink=0.8, extend="min")
        axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
    figure.savefig(path, dpi=90)
