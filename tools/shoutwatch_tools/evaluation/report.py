"""Writes an evaluation as one HTML file, with tables, DET curves and the worst clips."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shoutwatch_tools.corpus.clip import ALERT_LABELS, Clip, read_clips
from shoutwatch_tools.corpus.labels import UNLABELED
from shoutwatch_tools.evaluation.html_page import encode_audio_url, write_page
from shoutwatch_tools.evaluation.inference import Evaluation
from shoutwatch_tools.evaluation.plots import plot_det_curves, plot_scores
from shoutwatch_tools.evaluation.summary import Metrics, find_changed_trials
from shoutwatch_tools.evaluation.tables import TableCell, build_tables, describe_summary
from shoutwatch_tools.evaluation.trials import DetectionTrial, TrialOutcome, get_label_group

TITLE = "shoutwatch evaluation"
_BEFORE_PEAK_S = 4.0
_AFTER_PEAK_S = 1.0


class _Ranking(NamedTuple):
    title: str
    label: str  # whose scores are ranked
    trial_indices: list[int]  # the worst first


class _PlaylistRow(NamedTuple):
    excerpt: Clip
    display_path: Path
    scores: list[TableCell]  # for each model


def write_report(
    path: Path, data: Path, evaluation: Evaluation, summary: Metrics, max_clip_count: int
) -> None:
    """Write the report on the labelled `data` to `path`.

    Each list of worst trials plays up to `max_clip_count` clips. With 0 the file has no audio.
    """
    model_names = [model["model"] for model in summary["models"]]
    sensitivity = summary["sensitivity"]
    base_directory = data if data.is_dir() else data.parent
    playlists = {
        ranking.title: [
            _build_playlist_row(evaluation, index, ranking.label, sensitivity, base_directory)
            for index in ranking.trial_indices[:max_clip_count]
        ]
        for ranking in _rank_trials(evaluation, sensitivity)
    }
    excerpts = list(dict.fromkeys(row.excerpt for rows in playlists.values() for row in rows))
    write_page(
        path,
        TITLE,
        "evaluation/templates/report.html",
        data=data,
        summary=summary,
        sentences=describe_summary(summary),
        tables=build_tables(summary),
        det_figure=plot_det_curves(evaluation, model_names, sensitivity),
        score_figure=plot_scores(evaluation, model_names, sensitivity),
        playlists=playlists,
        audio_urls=dict(zip(excerpts, map(encode_audio_url, read_clips(excerpts)), strict=True)),
    )


def _rank_trials(evaluation: Evaluation, sensitivity: int) -> Iterator[_Ranking]:
    """Yield each list of worst trials, according to the last model."""
    trials = evaluation.trials
    outcomes_by_label = evaluation.outcomes_by_label[-1]

    def build_ranking(title: str, label: str, indices: list[int], is_miss: bool) -> _Ranking:
        ascending = sorted(indices, key=lambda index: outcomes_by_label[label][index].score)
        return _Ranking(title, label, ascending if is_miss else ascending[::-1])

    def rank_label(label: str, low_title: str, high_title: str) -> Iterator[_Ranking]:
        labels = get_label_group(label)
        targets = [index for index, trial in enumerate(trials) if trial.is_target(labels)]
        nontargets = [index for index, trial in enumerate(trials) if trial.is_nontarget(labels)]
        yield build_ranking(low_title, label, targets, is_miss=True)
        yield build_ranking(high_title, label, nontargets, is_miss=False)

    label = ALERT_LABELS[0]
    changes = find_changed_trials(evaluation, sensitivity)
    yield build_ranking("Missed by the new model only", label, changes["misses_added"], True)
    title = "False alerts of the new model only"
    yield build_ranking(title, label, changes["false_alerts_added"], is_miss=False)
    yield from rank_label(
        label, "Lowest-scoring shouts and screams", "Highest-scoring speech and other sound"
    )
    unlabeled_alerts = [
        index
        for index, (trial, outcome) in enumerate(evaluation.get_results(-1))
        if trial.clip.label == UNLABELED and outcome.alerts[sensitivity]
    ]
    yield build_ranking("Alerts in unlabelled time", label, unlabeled_alerts, is_miss=False)
    for label in evaluation.bundles[-1].sounds:
        if any(trial.is_target([label]) for trial in trials):
            yield from rank_label(label, f"Lowest-scoring {label}", f"Most similar to {label}")


def _build_playlist_row(
    evaluation: Evaluation, trial_index: int, label: str, sensitivity: int, base_directory: Path
) -> _PlaylistRow:
    trial = evaluation.trials[trial_index]
    labels = get_label_group(label)
    scores = []
    for bundle, outcomes in zip(evaluation.bundles, evaluation.outcomes_by_label, strict=True):
        if label not in outcomes:
            scores.append(TableCell("-"))
            continue
        outcome = outcomes[label][trial_index]
        if trial.is_target(labels):
            is_error = not outcome.alerts[sensitivity]
            status = "missed" if is_error else "detected"
        else:
            is_above = outcome.score >= bundle.get_thresholds(label)[sensitivity]
            is_error = is_above and trial.is_nontarget(labels)
            status = "over threshold" if is_above else "under threshold"
        css_class = "worse" if is_error else ""
        scores.append(TableCell(f"{outcome.score:.1f} {status}", css_class=css_class))
    path = trial.clip.path
    display_path = path.relative_to(base_directory) if path.is_relative_to(base_directory) else path
    excerpt = _select_excerpt(trial, evaluation.outcomes_by_label[-1][label][trial_index])
    return _PlaylistRow(excerpt, display_path, scores)


def _select_excerpt(trial: DetectionTrial, outcome: TrialOutcome) -> Clip:
    """Return the span of `trial` that led to its highest score."""
    duration_s = _BEFORE_PEAK_S + _AFTER_PEAK_S
    # The first scores of a segment come from the audio just before it.
    min_start_s = min(trial.start_s, max(outcome.peak_s - _BEFORE_PEAK_S, trial.clip.start_s or 0))
    end_s = min(max(outcome.peak_s + _AFTER_PEAK_S, min_start_s + duration_s), trial.end_s)
    return replace(trial.clip, start_s=max(end_s - duration_s, min_start_s), end_s=end_s)
