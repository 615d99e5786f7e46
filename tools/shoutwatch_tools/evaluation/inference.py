"""Runs the sensor's detector on labelled recordings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress
from multiprocessing import parent_process
from pathlib import Path
from typing import NamedTuple, Self

from tqdm import tqdm

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.files import read_blocks
from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY, Bundle, load_bundle
from shoutwatch.detection.detector import Detector, Output
from shoutwatch.detection.events import Score
from shoutwatch.errors import ShoutwatchError
from shoutwatch.scanning import map_files
from shoutwatch.terminal import escape_text
from shoutwatch_tools.corpus.clip import ALERT_LABELS, Clip, group_indices_by_file
from shoutwatch_tools.corpus.fingerprints import Fingerprinter, unpack_fingerprints
from shoutwatch_tools.evaluation.trials import (
    GRACE_PERIOD_S,
    DetectionTrial,
    TrialOutcome,
    build_trials,
    compute_outcomes,
)

TrialResults = Sequence[tuple[DetectionTrial, TrialOutcome]]
OutcomesByLabel = dict[str, list[TrialOutcome]]  # the alert labels have the same outcomes


class _FileEvaluation(NamedTuple):
    trials: list[DetectionTrial]
    outcomes_by_label: list[OutcomesByLabel]  # for each model
    fingerprint: bytes | None


@dataclass(frozen=True)
class Evaluation:
    """The outcome of every trial for every label of one or more bundles."""

    bundles: list[Bundle]
    trials: list[DetectionTrial]
    outcomes_by_label: list[OutcomesByLabel]  # for each bundle
    errors: list[str]  # one for each file that could not be read to its end, and was excluded
    fingerprints: dict[Path, bytes | None]

    @property
    def outcomes(self) -> list[list[TrialOutcome]]:
        """The outcomes for the alert labels, as `[bundles][trials]`."""
        return [outcomes[ALERT_LABELS[0]] for outcomes in self.outcomes_by_label]

    def get_results(self, bundle_index: int, label: str = ALERT_LABELS[0]) -> TrialResults:
        """Return each trial with its outcome for `label`, by default for the alert labels."""
        return list(zip(self.trials, self.outcomes_by_label[bundle_index][label], strict=True))

    def find_training_paths(self, bundle: Bundle) -> set[Path] | None:
        """Return the evaluated files that `bundle` was trained on; None without fingerprints."""
        digests = unpack_fingerprints(bundle.manifest.get("trained_on", {}).get("fingerprints"))
        if not digests:
            return None
        return {path for path, digest in self.fingerprints.items() if digest in digests}

    def drop_paths(self, paths: set[Path]) -> Self:
        """Return a copy without the trials of the files in `paths`."""
        is_included = [trial.clip.path not in paths for trial in self.trials]
        outcomes_by_label = [
            {label: list(compress(outcomes, is_included)) for label, outcomes in by_label.items()}
            for by_label in self.outcomes_by_label
        ]
        trials = list(compress(self.trials, is_included))
        return replace(self, trials=trials, outcomes_by_label=outcomes_by_label)


@dataclass(frozen=True)
class _DetectorSettings:
    models: tuple[str, ...]
    runtime: str | None
    loudness: bool
    sensitivity: int


def evaluate_models(
    clips: Sequence[Clip],
    models: Sequence[str],
    runtime: str | None = None,
    loudness: bool = True,
    sensitivity: int = DEFAULT_SENSITIVITY,
) -> Evaluation:
    """Score the files of `clips` with every label of `models`, which are names or bundle paths.

    `runtime`, `loudness` and `sensitivity` are passed to `Detector`; the last changes scores only
    through a bundle's marks. Each file is decoded once for all models, and files run in parallel.
    """
    _load_detectors.cache_clear()  # a bundle may have been rewritten since the last call
    settings = _DetectorSettings(tuple(models), runtime, loudness, sensitivity)
    bundles = [detector.bundle for detector in _load_detectors(settings)]
    indices_by_path = group_indices_by_file(clips)
    clips_by_file = [[clips[index] for index in indices] for indices in indices_by_path.values()]
    evaluate_file = partial(_evaluate_file, settings)
    file_results = map_files(evaluate_file, clips_by_file, indices_by_path)
    evaluation = Evaluation(bundles, [], [{x: [] for x in b.labels} for b in bundles], [], {})
    sizes_bytes = {path: path.stat().st_size for path in indices_by_path}
    total_bytes = sum(sizes_bytes.values())
    with tqdm(desc="scoring", total=total_bytes, unit="B", unit_scale=True, disable=None) as bar:
        for path, file_result in zip(indices_by_path, file_results, strict=True):
            bar.update(sizes_bytes[path])
            if isinstance(file_result, str):
                evaluation.errors.append(file_result)
                continue
            evaluation.trials.extend(file_result.trials)
            evaluation.fingerprints[path] = file_result.fingerprint
            for index, outcomes_by_label in enumerate(file_result.outcomes_by_label):
                for label, outcomes in outcomes_by_label.items():
                    evaluation.outcomes_by_label[index][label] += outcomes
    return evaluation


@cache
def _load_detectors(settings: _DetectorSettings) -> list[Detector]:
    """Return a detector for each model, cached so that each process loads it once."""
    return [
        Detector(bundle, settings.runtime, settings.sensitivity, settings.loudness, bundle.labels)
        for bundle in map(load_bundle, settings.models)
    ]


def _evaluate_file(settings: _DetectorSettings, clips: list[Clip]) -> _FileEvaluation | str:
    """Evaluate the `clips` of one file, or return an error message."""
    detectors = _load_detectors(settings)
    fingerprinter = Fingerprinter()
    try:
        scores_by_model = _score_file(detectors, fingerprinter, clips[0].path)
    except ShoutwatchError as error:
        return str(error)
    duration_s = detectors[0].time_s
    if any((clip.start_s or 0) >= duration_s for clip in clips):
        return f"{clips[0].path}: the audio ends at {duration_s:g} s, before its last label"
    trials = build_trials(clips, duration_s)
    outcomes = [
        _compute_outcomes_by_label(detector.bundle, trials, scores)
        for detector, scores in zip(detectors, scores_by_model, strict=True)
    ]
    return _FileEvaluation(trials, outcomes, fingerprinter.compute_digest())


def _compute_outcomes_by_label(
    bundle: Bundle, trials: list[DetectionTrial], scores: list[Score]
) -> OutcomesByLabel:
    alert_outcomes = compute_outcomes(trials, scores, bundle.thresholds, bundle.alert_labels)
    outcomes = dict.fromkeys(bundle.alert_labels, alert_outcomes)
    shift_s = bundle.framing.shift_frames * bundle.framing.hop_samples / RATE_HZ
    for label, sound in bundle.sounds.items():
        # A sound's score is a mean over several blocks, so it lags by that much more.
        grace_period_s = GRACE_PERIOD_S + (sound.window_blocks - 1) * shift_s
        outcomes[label] = compute_outcomes(
            trials, scores, sound.thresholds, [label], sound.rules, grace_period_s
        )
    return outcomes


def _score_file(
    detectors: list[Detector], fingerprinter: Fingerprinter, path: Path
) -> list[list[Score]]:
    """Return each detector's scores for the file at `path`, and feed it to `fingerprinter`."""
    outputs: list[list[Output]] = [[] for _ in detectors]
    for detector in detectors:
        detector.reset()
    disable_progress = True if parent_process() else None  # workers would overwrite each other
    name = escape_text(path.name)
    with tqdm(desc=name, unit=" s", delay=2, leave=False, disable=disable_progress) as bar:
        for block in read_blocks(path):
            fingerprinter.add(block)
            for detector, detector_outputs in zip(detectors, outputs, strict=True):
                detector_outputs += detector.feed(block)
            bar.update(round(detectors[0].time_s) - bar.n)
    return [
        [output for output in detector_outputs + detector.finish() if isinstance(output, Score)]
        for detector, detector_outputs in zip(detectors, outputs, strict=True)
    ]
