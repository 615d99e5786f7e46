"""Aggregates trial outcomes into the metrics that `evaluate --json` prints. Rates are fractions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from shoutwatch.detection.bundle import SENSITIVITIES
from shoutwatch_tools.corpus.clip import ALERT_LABELS, list_labels
from shoutwatch_tools.corpus.labels import UNLABELED
from shoutwatch_tools.evaluation.inference import Evaluation, TrialResults
from shoutwatch_tools.evaluation.metrics import (
    compute_equal_error_rate,
    compute_miss_rate_at,
    compute_poisson_interval,
)
from shoutwatch_tools.evaluation.trials import get_label_group

FORMAT = 1
MISS_RATE_AT_1_PERCENT_KEY = "miss_rate_at_1_percent_false"
Metrics = dict[str, Any]


def summarize_evaluation(
    evaluation: Evaluation, model_names: Sequence[str], sensitivity: int
) -> Metrics:
    """Return the metrics of each model at `sensitivity`. docs/evaluate.md lists the keys."""
    summary = {"format": FORMAT, **_compare_models(evaluation, model_names, sensitivity)}
    training_paths = list(map(evaluation.find_training_paths, evaluation.bundles))
    for model, paths in zip(summary["models"], training_paths, strict=True):
        model["learned_recordings"] = None if paths is None else len(paths)
    unseen = evaluation.drop_paths(set().union(*filter(None, training_paths)))
    if 0 < len(unseen.trials) < len(evaluation.trials):
        summary["unseen"] = _compare_models(unseen, model_names, sensitivity)
    return {**summary, "recordings": len(evaluation.fingerprints), "unreadable": evaluation.errors}


def select_scores(results: TrialResults, label: str) -> tuple[list[float], list[float]]:
    """Return the scores of the trials of `label`, and those of its non-target trials."""
    return _get_scores(_select_label(results, label)), _get_scores(
        _select_nontargets(results, label)
    )


def find_changed_trials(evaluation: Evaluation, sensitivity: int) -> dict[str, list[int]]:
    """Return the indices of the trials in which only the first or only the last model alerts."""
    keys = ("misses_fixed", "misses_added", "false_alerts_fixed", "false_alerts_added")
    changes: dict[str, list[int]] = {key: [] for key in keys}
    old_outcomes = evaluation.outcomes[0]
    for index, (trial, new_outcome) in enumerate(evaluation.get_results(-1)):
        has_alert = bool(new_outcome.alerts[sensitivity])
        if has_alert == bool(old_outcomes[index].alerts[sensitivity]):
            continue
        if trial.is_target():
            changes["misses_fixed" if has_alert else "misses_added"].append(index)
        elif trial.is_nontarget():
            changes["false_alerts_added" if has_alert else "false_alerts_fixed"].append(index)
    return changes


def _compare_models(
    evaluation: Evaluation, model_names: Sequence[str], sensitivity: int
) -> Metrics:
    """Return each model's metrics and, for two models, how many trials changed between them."""
    models = [
        {"model": name, **_compute_model_metrics(evaluation, index, sensitivity)}
        for index, name in enumerate(model_names)
    ]
    summary: Metrics = {"sensitivity": sensitivity, "models": models}
    if len(models) == 2:
        has_targets = any(trial.is_target() for trial in evaluation.trials)
        has_nontargets = any(trial.is_nontarget() for trial in evaluation.trials)
        summary["changes"] = {}
        for key, indices in find_changed_trials(evaluation, sensitivity).items():
            is_measured = has_targets if key.startswith("misses") else has_nontargets
            summary["changes"][key] = len(indices) if is_measured else None
    return summary


def _compute_model_metrics(evaluation: Evaluation, bundle_index: int, sensitivity: int) -> Metrics:
    bundle = evaluation.bundles[bundle_index]
    results = evaluation.get_results(bundle_index)

    def compute_totals(level: int) -> Metrics:
        sounds = {
            label: {
                "threshold": sound.thresholds[level],
                **_compute_sound_metrics(evaluation.get_results(bundle_index, label), label, level),
            }
            for label, sound in bundle.sounds.items()
        }
        return {
            "threshold": bundle.thresholds[level],
            **{
                label: _compute_miss_metrics(_select_label(results, label), level)
                for label in bundle.alert_labels
            },
            "false_alerts": _compute_alert_metrics(_select_nontargets(results), level),
            "unlabelled": _compute_alert_metrics(_select_label(results, UNLABELED), level),
            "sounds": sounds,
        }

    metrics: Metrics = {
        "version": bundle.version,
        **compute_totals(sensitivity),
        "kinds": _compute_metrics_by_kind(results, sensitivity),
        "sensitivities": [{"sensitivity": x, **compute_totals(x)} for x in SENSITIVITIES],
    }
    for label in bundle.labels:
        label_metrics = metrics["sounds"][label] if label in bundle.sounds else metrics[label]
        scores = select_scores(evaluation.get_results(bundle_index, label), label)
        label_metrics |= _compute_ranking_metrics(*scores)
    return metrics


def _select_label(results: TrialResults, label: str) -> TrialResults:
    return [(trial, outcome) for trial, outcome in results if trial.clip.label == label]


def _select_nontargets(results: TrialResults, label: str = ALERT_LABELS[0]) -> TrialResults:
    """Return the `results` whose trials should raise no event of `label`."""
    labels = get_label_group(label)
    return [(trial, outcome) for trial, outcome in results if trial.is_nontarget(labels)]


def _get_scores(results: TrialResults) -> list[float]:
    return [outcome.score for _, outcome in results]


def _compute_sound_metrics(results: TrialResults, label: str, sensitivity: int) -> Metrics:
    return {
        **_compute_miss_metrics(_select_label(results, label), sensitivity),
        "false_alerts": _compute_alert_metrics(_select_nontargets(results, label), sensitivity),
    }


def _compute_miss_metrics(results: TrialResults, sensitivity: int) -> Metrics:
    miss_count = sum(not outcome.alerts[sensitivity] for _, outcome in results)
    return {
        "trials": len(results),
        "missed": miss_count,
        "miss_rate": miss_count / len(results) if results else None,
        "right_label": sum(
            outcome.alerts[sensitivity] == (trial.clip.label,) for trial, outcome in results
        ),
    }


def _compute_alert_metrics(results: TrialResults, sensitivity: int) -> Metrics:
    alert_count = sum(len(outcome.alerts[sensitivity]) for _, outcome in results)
    hours = sum(trial.duration_s for trial, _ in results) / 3600
    count_bounds = compute_poisson_interval(alert_count)
    return {
        "trials": len(results),
        "hours": hours,
        "alerts": alert_count,
        "highest_score": max(_get_scores(results), default=None),
        "per_hour": alert_count / hours if hours else None,
        "per_hour_95": [bound / hours for bound in count_bounds] if hours else None,
    }


def _compute_ranking_metrics(target_scores: list[float], nontarget_scores: list[float]) -> Metrics:
    if not target_scores or not nontarget_scores:
        return {"eer": None, MISS_RATE_AT_1_PERCENT_KEY: None}
    return {
        "eer": compute_equal_error_rate(target_scores, nontarget_scores),
        MISS_RATE_AT_1_PERCENT_KEY: compute_miss_rate_at(target_scores, nontarget_scores, 0.01),
    }


def _compute_metrics_by_kind(results: TrialResults, sensitivity: int) -> list[Metrics]:
    """Return the alert metrics of each label and kind.

    The EER of a target kind is against all non-targets, and that of any other against all targets.
    """
    labels = list_labels([trial.clip for trial, _ in results])
    results_by_kind = defaultdict(list)
    for trial, outcome in results:
        if trial.clip.label != UNLABELED:
            results_by_kind[trial.clip.label, trial.clip.kind].append((trial, outcome))
    target_scores = [outcome.score for trial, outcome in results if trial.is_target()]
    nontarget_scores = _get_scores(_select_nontargets(results))
    rows = []
    for label, kind in sorted(results_by_kind, key=lambda key: (labels.index(key[0]), key)):
        kind_results = results_by_kind[label, kind]
        if label in ALERT_LABELS:
            metrics = _compute_miss_metrics(kind_results, sensitivity)
            ranking = _compute_ranking_metrics(_get_scores(kind_results), nontarget_scores)
        else:
            metrics = _compute_alert_metrics(kind_results, sensitivity)
            ranking = _compute_ranking_metrics(target_scores, _get_scores(kind_results))
        rows.append({"label": label, "kind": kind, **metrics, "eer": ranking["eer"]})
    return rows
