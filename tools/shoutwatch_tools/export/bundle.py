"""A detector's graphs, parameters and manifest, checked against the trained model."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shoutwatch.audio.chunks import split_into_chunks
from shoutwatch.detection.bundle import FORMAT, MANIFEST_FILENAME, Bundle, load_bundle
from shoutwatch.detection.site_reference import REFERENCE_FILENAME
from shoutwatch_tools.export import writer
from shoutwatch_tools.export.signals import (
    generate_calibration_audio,
    generate_typical_audio,
    generate_verification_audio,
)
from shoutwatch_tools.export.verification import GraphComparison, compare_graphs
from shoutwatch_tools.graph.builder import Graph
from shoutwatch_tools.graph.expand import pack_states
from shoutwatch_tools.graph.quantise import quantise
from shoutwatch_tools.graph.to_onnx import to_onnx
from shoutwatch_tools.graph.to_tflite import to_tflite
from shoutwatch_tools.models.families import PARAMETERS_FILENAME, Model, load_model
from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.models.learned.recall import build_site_reference

BUNDLE_KIND = writer.BundleKind("bundle", MANIFEST_FILENAME, FORMAT)
GRAPH_FILENAMES = {
    "tflite": "detector.tflite",
    "onnx": "detector.onnx",
    "tflite-int": "detector-int.tflite",
    "onnx-int": "detector-int.onnx",
}


@dataclass(frozen=True)
class ExportResult:
    comparisons: list[GraphComparison]
    integer_graph: Graph


def write_bundle(
    model: Model,
    output_directory: Path,
    text_files: Mapping[str, str] | None = None,
    *,
    audio: np.ndarray | None = None,
    require_integer: bool = False,
) -> ExportResult:
    """Write `model` and `text_files`, by file name, replacing any bundle at `output_directory`.

    The graphs are checked on `audio`, by default synthetic. A float graph that disagrees with the
    model is an error. An integer graph that disagrees is only left out, so that a training run is
    not lost, unless `require_integer` is set.
    """
    check_destination(output_directory)
    graph = model.describe()
    integer_graph = quantise(graph, generate_calibration_audio(), generate_typical_audio())
    files = _serialize_parameters(model)
    for runtime, name in GRAPH_FILENAMES.items():
        serialize = to_tflite if runtime.startswith("tflite") else to_onnx
        files[name] = serialize(integer_graph if runtime.endswith("-int") else pack_states(graph))
    scales = {
        name: scale for name, scale in integer_graph.get_io_scales().items() if "state_" not in name
    }
    audio = generate_verification_audio() if audio is None else audio
    chunks = split_into_chunks(audio, len(graph.inputs["audio"]))
    with writer.open_staging_directory(output_directory, BUNDLE_KIND) as staging:
        staging.write(_build_manifest(model, scales), files, GRAPH_FILENAMES)
        expected = model.reference(chunks.ravel())
        comparisons = compare_graphs(load_bundle(staging.directory), chunks, expected)
        faults = {comparison.runtime: comparison.fault for comparison in comparisons}
        staging.remove_faulty_graphs(faults, require_integer)
        for name, text in (text_files or {}).items():
            staging.add_file(name, text.encode(errors="surrogateescape"))
    return ExportResult(comparisons, integer_graph)


def write_derived_bundle(model: LearnedModel, base: Bundle, output_directory: Path) -> None:
    """Write `model`, which was made from the bundle `base`, as `write_bundle` does.

    Marks and own sounds are not part of a graph. If nothing else has changed, the verified graphs
    of `base` are copied, which saves quantizing the network again.
    """
    if not _has_graphs_of(base, model):
        write_bundle(model, output_directory)
        return
    files = _serialize_parameters(model)
    files |= {path.name: path.read_bytes() for path in base.graphs.values()}
    manifest = _build_manifest(model, base.manifest["scales"])
    with writer.open_staging_directory(output_directory, BUNDLE_KIND) as staging:
        staging.write(manifest, files, base.manifest["graphs"])


def check_destination(output_directory: Path) -> None:
    """Raise ShoutwatchError if a bundle cannot be written to `output_directory`."""
    writer.check_destination(output_directory, BUNDLE_KIND)


def _has_graphs_of(bundle: Bundle, model: LearnedModel) -> bool:
    """Return whether the graphs of `bundle` have the network, GMMs and outputs of `model`."""
    # The graphs of an earlier release lack the `features` output, and their bundle a `network_id`.
    if bundle.network_id != model.front_end.compute_id() or bundle.classes != (*model.mixtures,):
        return False
    stored = load_model(bundle).to_arrays()
    return all(
        np.array_equal(array, stored[name])
        for class_name, gmm in model.mixtures.items()
        for name, array in gmm.to_arrays(f"{class_name}.").items()
    )


def _build_manifest(model: Model, scales: Mapping[str, float]) -> dict[str, Any]:
    """`scales` are those of the integer graphs' inputs and outputs, by name."""
    manifest = model.manifest() | {"family": model.family}
    manifest["format"] = FORMAT if manifest.get("has_marks") else 1  # so older sensors can run it
    return manifest | {"scales": scales}


def _serialize_parameters(model: Model) -> dict[str, bytes]:
    """Return the content of each file of a bundle, by name, except the graphs and the manifest."""
    files = {PARAMETERS_FILENAME: _serialize_npz(model.to_arrays())}
    if isinstance(model, LearnedModel) and model.supports_site_model:
        files[REFERENCE_FILENAME] = _serialize_npz(build_site_reference(model).to_arrays())
    return files


def _serialize_npz(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()
