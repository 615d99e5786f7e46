"""Compares each graph of a bundle, as the sensor runs it, with the trained model."""

from dataclasses import dataclass

import numpy as np

from shoutwatch.detection.bundle import Bundle
from shoutwatch.detection.runtime import GraphRunner
from shoutwatch.detection.scorer import compute_block_scores

# Errors of a frame's log-likelihood, over 1 + its distance from the frame's best class.
FLOAT_TOLERANCE = 0.02  # rms; float32 linear prediction is the least exact part
INTEGER_TOLERANCE = 0.5  # rms
ENERGY_TOLERANCE = 0.1  # rms, against the float graph
FEATURE_TOLERANCE = 0.5  # rms, against the float graph, as a fraction of the features' rms
# Any rounding can move a score across a threshold, so decisions within this margin are exempt.
THRESHOLD_MARGIN = 0.25
MAX_INTEGER_MISMATCH_FRACTION = 0.005  # of the decisions of an integer graph


@dataclass(frozen=True)
class GraphComparison:
    """How one graph file compares with the model."""

    runtime: str
    size_bytes: int
    frame_error: float  # see FLOAT_TOLERANCE
    energy_error: float
    feature_error: float  # see FEATURE_TOLERANCE; 0 for a graph without that output
    block_error: float  # rms of the scores that events are decided from
    decision_count: int  # blocks x labels x sensitivities
    mismatch_count: int

    @property
    def fault(self) -> str | None:
        """Why the graph must not be used, or None."""
        is_integer = self.runtime.endswith("-int")
        tolerance = INTEGER_TOLERANCE if is_integer else FLOAT_TOLERANCE
        max_mismatch_fraction = MAX_INTEGER_MISMATCH_FRACTION if is_integer else 0
        if self.mismatch_count > max_mismatch_fraction * self.decision_count:
            return f"takes {self.mismatch_count} of {self.decision_count} decisions differently"
        if not self.frame_error <= tolerance:
            return f"gives frame scores that are off by {self.frame_error:.2g}"
        if not self.energy_error <= ENERGY_TOLERANCE:
            return f"gives a log energy that is off by {self.energy_error:.2g}"
        if not self.feature_error <= FEATURE_TOLERANCE:
            return f"gives features that are off by {self.feature_error:.0%}"
        return None


def compare_graphs(
    bundle: Bundle, chunks: np.ndarray, expected: np.ndarray
) -> list[GraphComparison]:
    """Run each graph of `bundle` on `chunks`, `[calls, samples]`, and compare it with `expected`.

    `expected` holds the trained model's log-likelihoods for that audio, `[frames, classes]`.
    """
    results = {runtime: GraphRunner(path).run(chunks) for runtime, path in bundle.graphs.items()}
    energy = results["tflite"]["log_energy"]
    expected_scores = _score_blocks(bundle, expected, energy)
    thresholds = np.array(list(bundle.thresholds.values()))[:, None, None]
    is_decisive = np.abs(expected_scores - thresholds) > THRESHOLD_MARGIN
    comparisons = []
    for runtime, result in results.items():
        actual_scores = _score_blocks(bundle, result["scores"], energy)
        is_different = (actual_scores >= thresholds) != (expected_scores >= thresholds)
        feature_error = 0.0
        if bundle.feature_count:
            features = results["tflite"]["features"]
            feature_error = _compute_rms(result["features"] - features) / _compute_rms(features)
        comparisons.append(
            GraphComparison(
                runtime=runtime,
                size_bytes=bundle.graphs[runtime].stat().st_size,
                frame_error=_compute_frame_error(result["scores"], expected),
                energy_error=_compute_rms(result["log_energy"] - energy),
                feature_error=feature_error,
                block_error=_compute_rms(actual_scores - expected_scores),
                decision_count=is_decisive.size,
                mismatch_count=int((is_decisive & is_different).sum()),
            )
        )
    return comparisons


def _compute_frame_error(scores: np.ndarray, expected: np.ndarray) -> float:
    """Return the rms error of `scores`, relative to each class's distance from the best one."""
    distance = expected.max(axis=1, keepdims=True) - expected
    return _compute_rms((scores - expected) / (1 + distance + np.abs(expected) / 100))


def _score_blocks(bundle: Bundle, scores: np.ndarray, energy: np.ndarray) -> np.ndarray:
    frame_indices = bundle.framing.compute_block_indices(len(scores))
    return compute_block_scores(scores[frame_indices], energy[frame_indices], bundle.classes)[0]


def _compute_rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))
