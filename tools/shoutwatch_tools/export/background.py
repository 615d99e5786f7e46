"""Writes a background model's graphs and manifest, and verifies them in the sensor's runtimes."""

import io
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.audio import synthesis
from shoutwatch.detection.runtime import RUNTIMES
from shoutwatch.errors import ShoutwatchError
from shoutwatch.speakers.background import (
    BACKGROUND_DIRECTORY_NAME,
    FORMAT,
    MANIFEST,
    PARAMETERS,
    BackgroundModel,
)
from shoutwatch.speakers.voices import list_voice_files
from shoutwatch_tools.export import writer
from shoutwatch_tools.export.signals import generate_calibration_audio
from shoutwatch_tools.graph.quantise import quantise
from shoutwatch_tools.graph.to_onnx import to_onnx
from shoutwatch_tools.graph.to_tflite import to_tflite
from shoutwatch_tools.models.speaker import FRAMING, VOICES_PER_CALL, SpeakerModel

BUNDLE_KIND = writer.BundleKind("background model", MANIFEST, FORMAT)
# Maximum score errors. Thresholds are about 0.5.
FLOAT_TOLERANCE = 0.002
INTEGER_TOLERANCE = 0.02


def check_destination(output_directory: Path) -> None:
    """Reject an `output_directory` that is unwritable or that enrolled voices depend on."""
    writer.check_destination(output_directory, BUNDLE_KIND)
    speakers_directory = output_directory.parent
    if output_directory.name == BACKGROUND_DIRECTORY_NAME and list_voice_files(speakers_directory):
        raise ShoutwatchError(
            f"{output_directory}: a new model would invalidate the voices enrolled in "
            f"{speakers_directory}; use a new speakers directory"
        )


def write_background(
    parameters: bytes, metadata: Mapping[str, Any], output_directory: Path
) -> dict[str, float]:
    """Write a background model to `output_directory`. Returns the maximum score error by runtime.

    `metadata` is added to the manifest and includes the thresholds. `parameters` is the content of
    the .npz file, and is written unchanged: voices are tied to its hash, and Python versions write
    different zip bytes for the same arrays.
    """
    model = SpeakerModel.load(io.BytesIO(parameters))
    files, graphs = _serialize_graphs(model)
    manifest = {
        "format": FORMAT,
        **metadata,
        "framing": asdict(FRAMING),
        "call_voices": VOICES_PER_CALL,
        "dimensions": model.cohort.shape[1],
    }
    with writer.open_staging_directory(output_directory, BUNDLE_KIND) as staging:
        staging.write(manifest, {PARAMETERS: parameters, **files}, graphs)
        errors = {
            runtime: _measure_score_error(model, BackgroundModel(staging.directory, runtime))
            for runtime in RUNTIMES
        }
        faults = {runtime: _describe_fault(runtime, error) for runtime, error in errors.items()}
        staging.remove_faulty_graphs(faults)
    return {runtime: error for runtime, error in errors.items() if not faults[runtime]}


def write_thresholds(
    directory: Path, thresholds: Mapping[str, list[float]], sources: Iterable[str]
) -> None:
    """Replace the thresholds of the model in `directory`, and record their data's `sources`.

    Only the manifest changes, so enrolled voices stay valid.
    """
    path = directory / MANIFEST
    manifest = json.loads(path.read_bytes())
    manifest |= {"format": FORMAT, "thresholds": thresholds, "calibrated_on": sorted(sources)}
    write_file_atomically(path, (json.dumps(manifest, indent=1) + "\n").encode(), writer.FILE_MODE)


def _describe_fault(runtime: str, error: float) -> str | None:
    """Return why the graph of `runtime` fails with this score `error`, or None if it passes."""
    tolerance = INTEGER_TOLERANCE if runtime.endswith("-int") else FLOAT_TOLERANCE
    return None if error <= tolerance else f"has a score error of {error:.3f} (limit {tolerance})"


def _serialize_graphs(model: SpeakerModel) -> tuple[dict[str, bytes], dict[str, list[str]]]:
    """Return the graph files by name, and the embedding and scoring file names by runtime."""
    float_graphs = {"voice": model.build_embedding_graph(), "scoring": model.build_scoring_graph()}
    # Calibration inputs: an embedding against itself bounds the score, an axis vector the inputs.
    extremes = np.resize(model.cohort, (VOICES_PER_CALL, model.cohort.shape[1]))
    extremes[1] = np.eye(extremes.shape[1])[0]
    feeds = [{"heard": embedding[None], "voices": extremes} for embedding in extremes[:2]]
    integer_graphs = {
        "voice": quantise(float_graphs["voice"], generate_calibration_audio()),
        "scoring": quantise(float_graphs["scoring"], feeds),
    }
    files: dict[str, bytes] = {}
    names: dict[str, list[str]] = {}
    for runtime in RUNTIMES:
        suffix, dash, variant = runtime.partition("-")
        for stem, graph in (integer_graphs if variant else float_graphs).items():
            name = f"{stem}{dash}{variant}.{suffix}"
            files[name] = to_onnx(graph) if suffix == "onnx" else to_tflite(graph)
            names.setdefault(runtime, []).append(name)
    return files, names


def _measure_score_error(model: SpeakerModel, background: BackgroundModel) -> float:
    sounds = [
        synthesize(seed=seed)
        for synthesize in (
            synthesis.synthesize_scream,
            synthesis.synthesize_shout,
            synthesis.synthesize_speech,
        )
        for seed in (2, 3)
    ]
    sounds = [sound + synthesis.synthesize_room_noise(10)[: len(sound)] for sound in sounds]
    expected = np.array([model.compute_embedding(sound).voice for sound in sounds])
    actual = [
        background.score(embedding.voice, expected)
        for embedding in map(background.compute_embedding, sounds)
        if embedding
    ]
    return float(np.abs(actual - model.score(expected, expected)).max())
