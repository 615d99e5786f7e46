"""Checks a model's recall and false alerts before it is deployed to sensors.

Only real voices count. Synthetic ones would pass `paper`, which misses most real shouts.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY, Bundle
from shoutwatch.errors import raise_if_problems
from shoutwatch.model_regression import is_regression, list_bundle_regressions, raise_if_unfit
from shoutwatch_tools.corpus.clip import ALERT_LABELS, LABELS, Clip
from shoutwatch_tools.evaluation.inference import evaluate_models
from shoutwatch_tools.models.families import load_model
from shoutwatch_tools.models.learned.model import LearnedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecallRequirement:
    description: str
    min_trial_count: int  # with fewer trials, the requirement is not applied
    min_recall: float


RECORDINGS_REQUIREMENT = RecallRequirement("in your recordings", 10, 0.5)
# Each held-out clip is in several scenes, many of them distant or noisy.
HELD_OUT_REQUIREMENT = RecallRequirement("in its held-out scenes", 100, 0.25)
# The rate that `train` calibrates for the highest sensitivity, four times that of the default one.
MAX_HELD_OUT_FALSE_ALERT_RATE = 0.032


@dataclass
class _TrialResults:
    """Results at the default sensitivity."""

    detections_by_label: dict[str, list[bool]] = field(default_factory=dict)
    false_alert_count: int = 0
    baseline_false_alert_count: int = 0  # a clearly higher false_alert_count is refused


def check_model(bundle: Bundle, clips: Sequence[Clip] = ()) -> None:
    """Raise unless `bundle` has enough recall and few enough false alerts to be deployed.

    The evidence is the bundle's own record and held-out scenes, and the labelled `clips`.
    """
    held_out = _evaluate_held_out_scenes(bundle)
    recordings = _evaluate_recordings(bundle, clips)
    problems = list_bundle_regressions(bundle)
    for label in ALERT_LABELS:
        detections_by_requirement = {
            HELD_OUT_REQUIREMENT: held_out.detections_by_label.get(label, []),
            RECORDINGS_REQUIREMENT: recordings.detections_by_label.get(label, []),
        }
        problems += _list_recall_problems(bundle, label, detections_by_requirement)
    problems += _list_false_alert_problems(held_out, recordings)
    raise_if_unfit(bundle, problems)


def _list_recall_problems(
    bundle: Bundle, label: str, detections_by_requirement: dict[RecallRequirement, list[bool]]
) -> list[str]:
    """At least one requirement must have enough trials, and each that has must be met."""
    applicable_detections = {
        requirement: detections
        for requirement, detections in detections_by_requirement.items()
        if len(detections) >= requirement.min_trial_count
    }
    if not applicable_detections:
        return [
            f"nothing shows that it finds {label}s: give --check with "
            f"{RECORDINGS_REQUIREMENT.min_trial_count} or more that it was not trained on"
        ]
    problems = []
    for requirement, detections in applicable_detections.items():
        summary = f"finds {sum(detections)} of {len(detections)} {label}s {requirement.description}"
        if sum(detections) < requirement.min_recall * len(detections):
            problems.append(f"it {summary}, under {requirement.min_recall:.0%}")
        else:
            log.info("%s %s", bundle.name, summary)
    return problems


def _list_false_alert_problems(held_out: _TrialResults, recordings: _TrialResults) -> list[str]:
    problems = []
    if is_regression(held_out.baseline_false_alert_count, held_out.false_alert_count):
        problems.append(
            f"it alerts on {held_out.false_alert_count} other sounds in its held-out scenes, "
            f"where at most {held_out.baseline_false_alert_count} are expected"
        )
    if is_regression(recordings.baseline_false_alert_count, recordings.false_alert_count):
        problems.append(
            f"it raises {recordings.false_alert_count} false alerts in your recordings, "
            f"where `default` raises {recordings.baseline_false_alert_count}"
        )
    return problems


def _evaluate_held_out_scenes(bundle: Bundle) -> _TrialResults:
    """Score the scenes that are stored in the bundle. A `paper` model has none."""
    model = load_model(bundle) if bundle.manifest.get("family") == "learned" else None
    if not isinstance(model, LearnedModel):
        return _TrialResults()
    threshold = bundle.thresholds[DEFAULT_SENSITIVITY]
    negative_scores = model.held_out.negatives.score_scenes(model.mixtures)
    max_expected_count = round(MAX_HELD_OUT_FALSE_ALERT_RATE * model.held_out.negative_scene_count)
    return _TrialResults(
        detections_by_label={
            label: (peaks.score_scenes(model.mixtures) >= threshold).tolist()
            for label, peaks in model.held_out.targets.items()
        },
        false_alert_count=int((negative_scores >= threshold).sum()),
        # Only the highest-scoring scenes are stored, and the limit must be reachable with those.
        baseline_false_alert_count=min(max_expected_count, len(negative_scores) // 2),
    )


def _evaluate_recordings(bundle: Bundle, clips: Sequence[Clip]) -> _TrialResults:
    results = _TrialResults()
    if not clips:
        return results
    evaluation = evaluate_models(clips, [str(bundle.directory.absolute()), "default"])
    raise_if_problems("--check", evaluation.errors)
    for trial, outcome, baseline in zip(evaluation.trials, *evaluation.outcomes, strict=True):
        label = trial.clip.label
        alerts = outcome.alerts[DEFAULT_SENSITIVITY]
        if label in ALERT_LABELS:
            results.detections_by_label.setdefault(label, []).append(bool(alerts))
        elif label in LABELS:
            results.false_alert_count += len(alerts)
            results.baseline_false_alert_count += len(baseline.alerts[DEFAULT_SENSITIVITY])
    return results
