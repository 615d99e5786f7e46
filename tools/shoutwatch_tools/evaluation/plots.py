"""The plots of the evaluation report."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from shoutwatch.detection.scorer import NO_SCORE
from shoutwatch.terminal import escape_text
from shoutwatch_tools.corpus.clip import list_labels
from shoutwatch_tools.corpus.labels import UNLABELED
from shoutwatch_tools.evaluation.html_page import COLORS
from shoutwatch_tools.evaluation.inference import Evaluation
from shoutwatch_tools.evaluation.metrics import compute_det_curve, compute_equal_error_rate
from shoutwatch_tools.evaluation.summary import select_scores

_TICKS = (0.001, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99)
# Rates of 0 and 1 are at infinity on a DET plot, so they are clipped to these.
_RATE_LIMITS = (0.0005, 0.995)


def plot_det_curves(
    evaluation: Evaluation, model_names: Sequence[str], sensitivity: int
) -> Figure | None:
    """Plot a panel for each label with target and non-target trials; None if no label has both.

    The axes are normal deviates (Martin et al. 1997). A dot marks the threshold at `sensitivity`.
    """
    scores_by_label: dict[str, dict[int, tuple[list[float], list[float]]]] = {}
    for index, bundle in enumerate(evaluation.bundles):
        for label in bundle.labels:
            if all(scores := select_scores(evaluation.get_results(index, label), label)):
                scores_by_label.setdefault(label, {})[index] = scores
    if not scores_by_label:
        return None
    column_count = min(len(scores_by_label), 2)
    row_count = (len(scores_by_label) + 1) // 2
    figure = Figure((4.8 * column_count, 4.6 * row_count), layout="constrained")
    for panel_number, (label, scores_by_model) in enumerate(scores_by_label.items(), 1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        for index, scores in scores_by_model.items():
            false_rates, miss_rates, thresholds = compute_det_curve(*scores)
            x, y = (ndtri(rates.clip(*_RATE_LIMITS)) for rates in (false_rates, miss_rates))
            name = _format_legend_name(model_names[index])
            legend = f"{name}, EER {compute_equal_error_rate(*scores):.1%}"
            axes.plot(x, y, color=COLORS[index], label=legend)
            threshold = evaluation.bundles[index].get_thresholds(label)[sensitivity]
            point = np.searchsorted(thresholds, threshold)
            axes.plot(x[point], y[point], "o", color=COLORS[index], markeredgecolor="white", ms=8)
        _configure_det_axes(axes, label)
    return figure


def plot_scores(evaluation: Evaluation, model_names: Sequence[str], sensitivity: int) -> Figure:
    """Plot the highest alert score of each trial by label. This needs no target trials."""
    labels = list_labels([x.clip for x in evaluation.trials if x.clip.label != UNLABELED])
    height = max(2.8, 1 + 0.4 * len(labels))
    figure = Figure((4.8 * len(model_names), height), layout="constrained")
    for index, name in enumerate(model_names):
        axes = figure.add_subplot(1, len(model_names), index + 1)
        for row_index, label in enumerate(labels):
            label_scores, _ = select_scores(evaluation.get_results(index), label)
            scores = [score for score in label_scores if score > NO_SCORE]
            y = row_index + np.random.default_rng(0).uniform(-0.3, 0.3, len(scores))
            opacity = float(np.clip(8 / np.sqrt(len(scores) + 1), 0.15, 0.9))
            axes.plot(scores, y, ".", color=COLORS[index], alpha=opacity, markeredgewidth=0, ms=7)
        threshold = evaluation.bundles[index].thresholds[sensitivity]
        axes.axvline(threshold, color="black", linewidth=1, linestyle="--")
        axes.set_yticks(range(len(labels)), labels)
        axes.set(title=_format_legend_name(name), xlabel="highest alert score")
        axes.set_ylim(len(labels) - 0.5, -0.5)
    return figure


def _configure_det_axes(axes: Axes, label: str) -> None:
    limits = ndtri(_RATE_LIMITS) + np.array([-0.15, 0.15])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ndtri(_TICKS), [f"{100 * tick:g}" for tick in _TICKS])
    axes.plot(limits, limits, color="0.75", linewidth=0.8, zorder=0)
    axes.set(title=label, xlim=limits, ylim=limits)
    axes.set(xlabel="other sound over the threshold (%)", ylabel="missed (%)")
    axes.grid(color="0.92")
    axes.legend(loc="upper right")


def _format_legend_name(name: str) -> str:
    """Shorten `name`, and stop matplotlib from parsing `$` as math or hiding a leading `_`."""
    truncated = name if len(name) <= 28 else f"…{name[-27:]}"
    return " " + escape_text(truncated).replace("$", r"\$")
