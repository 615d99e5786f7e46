"""Formats an evaluation summary as tables and sentences, for the terminal and the HTML report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from shoutwatch.detection.bundle import SHIPPED_MODELS
from shoutwatch_tools.corpus.clip import ALERT_LABELS, LABELS
from shoutwatch_tools.evaluation.summary import MISS_RATE_AT_1_PERCENT_KEY, Metrics


@dataclass(frozen=True)
class TableCell:
    text: str
    cost: float | None = None  # for comparing two models; lower is better
    css_class: str = ""  # "better" or "worse"

    def __str__(self) -> str:
        return self.text


TableRow = list[str | TableCell]
CellFormatter = Callable[[Metrics], TableCell]


@dataclass(frozen=True)
class SummaryTable:
    title: str
    header: list[str]
    rows: list[TableRow]
    text_columns: int = 1  # the later columns are numbers


def build_tables(summary: Metrics) -> list[SummaryTable]:
    """Return the tables of `summary` that have rows, with the overall table first."""
    models = summary["models"]
    tables = [_build_overall_table(f"At sensitivity {summary['sensitivity']}", models)]
    if "unseen" in summary:
        title = "Without the recordings that a model learned from"
        tables.append(_build_overall_table(title, summary["unseen"]["models"]))
    tables += [_build_miss_table(models), _build_false_alert_table(models)]
    tables.append(_build_sensitivity_table(models))
    tables += [_build_sound_table(models, label) for label in _list_measured_sounds(models)]
    return [table for table in tables if table.rows]


def describe_summary(summary: Metrics) -> list[str]:
    """Return sentences on how the second model differs from the first, and on what is missing."""
    models = summary["models"]
    first_model = models[0]
    lines = []
    if "changes" in summary:
        lines.append(
            f"From {first_model['model']} to {models[1]['model']}: {_describe_changes(summary)}."
        )
    for model in models:
        name = model["model"]
        if training_count := model["learned_recordings"]:
            lines.append(
                f"{name} learned from {training_count} of these {summary['recordings']} "
                "recordings, so its figures on them are optimistic."
            )
        elif training_count is None and name not in SHIPPED_MODELS:
            lines.append(f"{name} does not say which recordings it learned from.")
    if "changes" in summary.get("unseen", {}):
        lines.append(f"On the other recordings: {_describe_changes(summary['unseen'])}.")
    if not any(first_model[label]["trials"] for label in ALERT_LABELS):
        lines.append("Missed alerts were not measured: add recordings of shouts or screams.")
    if not first_model["false_alerts"]["trials"]:
        lines.append("False alerts were not measured: add recordings of speech or other sound.")
    return lines + _describe_sounds(models)


def _describe_changes(summary: Metrics) -> str:
    counts = summary["changes"]
    parts = []
    for key, name in (("misses", "misses"), ("false_alerts", "trials with a false alert")):
        fixed_count = counts[f"{key}_fixed"]
        change = f"{fixed_count} fixed, {counts[f'{key}_added']} added"
        parts.append(f"{name} {'not measured' if fixed_count is None else change}")
    return "; ".join(parts)


def _describe_sounds(models: Sequence[Metrics]) -> list[str]:
    lines = []
    data_labels = dict.fromkeys(kind["label"] for kind in models[0]["kinds"])
    for model in models:
        if missing := [x for x in data_labels if x not in LABELS and x not in model["sounds"]]:
            lines.append(f"{model['model']} has no label {' or '.join(missing)}.")
    if unlabeled := [label for label in _list_sounds(models) if label not in data_labels]:
        lines.append(
            f"No clip is labelled {' or '.join(unlabeled)}, so every such event counts as false. "
            f"To relabel a kind, add --map other:KIND={unlabeled[0]}"
        )
    return lines


def _list_sounds(models: Sequence[Metrics]) -> list[str]:
    return list(dict.fromkeys(label for model in models for label in model["sounds"]))


def _list_measured_sounds(models: Sequence[Metrics]) -> list[str]:
    data_labels = {kind["label"] for kind in models[0]["kinds"]}
    return [label for label in _list_sounds(models) if label in data_labels]


def _format_percent(rate: float | None) -> TableCell:
    return TableCell("-" if rate is None else f"{100 * rate:.1f}%", rate)


def _format_duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:.1f} h"
    return f"{hours * 60:.1f} min" if hours >= 1 / 60 else f"{hours * 3600:.0f} s"


def _format_rate(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def _format_misses(metrics: Metrics) -> TableCell:
    text = f"{metrics['missed']} ({_format_percent(metrics['miss_rate'])})"
    return TableCell(text, metrics["missed"])


def _format_eer(metrics: Metrics) -> TableCell:
    return _format_percent(metrics["eer"])


def _format_alerts(metrics: Metrics) -> TableCell:
    text = f"{metrics['alerts']} ({_format_rate(metrics['per_hour'])}/h)"
    return TableCell(text, metrics["alerts"])


def _format_false_alerts(metrics: Metrics) -> TableCell:
    return _format_alerts(metrics["false_alerts"])


def _format_interval(model: Metrics) -> TableCell:
    """Return a cell with the 95% confidence interval of false alerts per hour."""
    return TableCell(" to ".join(map(_format_rate, model["false_alerts"]["per_hour_95"])))


def _format_margin(model: Metrics) -> TableCell:
    """Return a cell with the highest score of a non-target, minus the threshold."""
    margin = model["false_alerts"]["highest_score"] - model["threshold"]
    return TableCell(f"{margin:+.1f}", margin)


def _format_cells(groups: Sequence[Metrics | None], format_cell: CellFormatter) -> list[TableCell]:
    """Format one metric of each model, and mark whether the second is better than the first."""
    cells = [format_cell(group) if group else TableCell("-") for group in groups]
    old, new = cells[0], cells[-1]
    if old.text != new.text and old.cost is not None and new.cost is not None:
        cells[-1] = replace(new, css_class="better" if new.cost < old.cost else "worse")
    return cells


def _build_overall_table(title: str, models: Sequence[Metrics]) -> SummaryTable:
    rows: list[TableRow] = []

    def add_row(name: str, groups: Sequence[Metrics | None], format_cell: CellFormatter) -> None:
        rows.append([name, *_format_cells(groups, format_cell)])

    def add_ranking_rows(label: str, noun: str, groups: Sequence[Metrics | None]) -> None:
        if any(group and group["eer"] is not None for group in groups):
            add_row(f"{label} EER", groups, _format_eer)
            key = MISS_RATE_AT_1_PERCENT_KEY
            add_row(f"{noun} missed at 1% false", groups, lambda x: _format_percent(x[key]))

    for label in ALERT_LABELS:
        alerts = [model[label] for model in models]
        if trial_count := alerts[0]["trials"]:
            add_row(f"{label}s missed, of {trial_count}", alerts, _format_misses)
            name = f"{label}s alerted as {label}"
            add_row(name, alerts, lambda group: TableCell(str(group["right_label"])))
        add_ranking_rows(label, f"{label}s", alerts)
    if hours := models[0]["false_alerts"]["hours"]:
        add_row(f"false alerts in {_format_duration(hours)}", models, _format_false_alerts)
        add_row("false alerts per hour, 95% interval", models, _format_interval)
        add_row("highest false score, from the threshold", models, _format_margin)
    if hours := models[0]["unlabelled"]["hours"]:
        name = f"alerts in {_format_duration(hours)} unlabelled"
        add_row(name, models, lambda model: TableCell(str(model["unlabelled"]["alerts"])))
    for label in _list_sounds(models):
        sounds = [model["sounds"].get(label) for model in models]
        sound = next(filter(None, sounds))
        if sound["trials"]:
            add_row(f"{label} missed, of {sound['trials']}", sounds, _format_misses)
        add_ranking_rows(label, label, sounds)
        if hours := sound["false_alerts"]["hours"]:
            name = f"false {label} events in {_format_duration(hours)}"
            add_row(name, sounds, _format_false_alerts)
    return SummaryTable(title, ["", *(model["model"] for model in models)], rows)


def _build_column_names(models: Sequence[Metrics], *names: str) -> list[str]:
    suffixes = [""] if len(models) == 1 else [", old", ", new"]
    return [name + suffix for name in names for suffix in suffixes]


def _select_kinds(models: Sequence[Metrics], is_target: bool) -> list[tuple[Metrics, ...]]:
    """Return the metrics of every model for each target kind, or for each non-target kind."""
    kinds = zip(*(model["kinds"] for model in models), strict=True)
    return [kind for kind in kinds if (kind[0]["label"] in ALERT_LABELS) == is_target]


def _build_kind_row(kind: Sequence[Metrics], amount: str, format_cell: CellFormatter) -> TableRow:
    """Return the row of one kind of sound. `kind` holds its metrics for each model."""
    names = [kind[0]["label"], kind[0]["kind"] or "-"]
    return [*names, amount, *_format_cells(kind, format_cell), *_format_cells(kind, _format_eer)]


def _build_miss_table(models: Sequence[Metrics]) -> SummaryTable:
    kinds = _select_kinds(models, is_target=True)
    rows = [_build_kind_row(kind, str(kind[0]["trials"]), _format_misses) for kind in kinds]
    header = ["label", "kind", "clips", *_build_column_names(models, "missed", "EER")]
    return SummaryTable("Misses by kind", header, rows, text_columns=2)


def _build_false_alert_table(models: Sequence[Metrics]) -> SummaryTable:
    kinds = sorted(_select_kinds(models, is_target=False), key=lambda kind: -kind[-1]["per_hour"])
    rows = [
        _build_kind_row(kind, _format_duration(kind[0]["hours"]), _format_alerts) for kind in kinds
    ]
    header = ["label", "kind", "audio", *_build_column_names(models, "alerts", "EER")]
    return SummaryTable("False alerts by kind", header, rows, text_columns=2)


def _build_sensitivity_table(models: Sequence[Metrics]) -> SummaryTable:
    keys = [key for key in (*ALERT_LABELS, "false_alerts") if models[0][key]["trials"]]
    rows = []
    for levels in zip(*(model["sensitivities"] for model in models), strict=True):
        row: TableRow = [str(levels[0]["sensitivity"])]
        for key in keys:
            format_cell = _format_misses if key in ALERT_LABELS else _format_alerts
            row += _format_cells([level[key] for level in levels], format_cell)
        rows.append(row)
    names = [f"{key}s missed" if key in ALERT_LABELS else "false alerts" for key in keys]
    return SummaryTable(
        "By sensitivity", ["sensitivity", *_build_column_names(models, *names)], rows
    )


def _build_sound_table(models: Sequence[Metrics], label: str) -> SummaryTable:
    formatters: dict[str, CellFormatter] = {"missed": _format_misses}
    if any(kind["label"] != label for kind in models[0]["kinds"]):
        formatters["false events"] = _format_false_alerts
    rows = []
    for levels in zip(*(model["sensitivities"] for model in models), strict=True):
        row: TableRow = [str(levels[0]["sensitivity"])]
        for format_cell in formatters.values():
            row += _format_cells([level["sounds"].get(label) for level in levels], format_cell)
        rows.append(row)
    header = ["sensitivity", *_build_column_names(models, *formatters)]
    return SummaryTable(f"{label} by sensitivity", header, rows)
