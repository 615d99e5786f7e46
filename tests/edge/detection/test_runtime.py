import subprocess
import sys

import numpy as np
import pytest

from shoutwatch.detection.runtime import GraphRunner
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.graph.builder import Graph
from shoutwatch_tools.graph.quantise import quantise
from shoutwatch_tools.graph.to_onnx import to_onnx
from shoutwatch_tools.graph.to_tflite import to_tflite

CHUNKS = np.random.default_rng(0).uniform(-1, 1, (5, 4)).astype(np.float32)
GRAPH_FILENAMES = ["sum.tflite", "sum.onnx", "sum-int.tflite", "sum-int.onnx"]


def write_running_sum_graph(path):
    graph = Graph()
    total = graph.input("audio", (4,)) + graph.state("total", (4,))
    graph.next_state("total", total)
    graph.output("total", total)
    if "-int" in path.name:
        graph = quantise(graph, CHUNKS.ravel())
    path.write_bytes(to_onnx(graph) if path.suffix == ".onnx" else to_tflite(graph))
    return path


@pytest.mark.parametrize("name", GRAPH_FILENAMES)
def test_state_is_carried_until_reset(name, tmp_path):
    runner = GraphRunner(write_running_sum_graph(tmp_path / name))
    chunk_totals = [runner.run_chunk(chunk)["total"] for chunk in CHUNKS]
    np.testing.assert_allclose(chunk_totals, CHUNKS.cumsum(axis=0), atol=1e-3)
    runner.reset()
    np.testing.assert_array_equal(runner.run(CHUNKS)["total"], np.ravel(chunk_totals))


def test_clips_samples_above_full_scale(tmp_path):
    runner = GraphRunner(write_running_sum_graph(tmp_path / "sum-int.tflite"))
    total = runner.run_chunk(np.array([1, 1.5, -1, -7], np.float32))["total"]
    np.testing.assert_allclose(total, [1, 1, -1, -1], atol=1e-3)


@pytest.mark.parametrize("name", GRAPH_FILENAMES)
def test_load_error_names_file_and_fix(name, tmp_path):
    (tmp_path / name).write_bytes(b"from a later release")
    advice = "--runtime tflite" if "-int" in name else "shoutwatch-tools export"
    with pytest.raises(ShoutwatchError, match=f"{name}: this runtime cannot load it.*{advice}"):
        GraphRunner(tmp_path / name)


def test_missing_runtime_error_names_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ShoutwatchError, match="pip install onnxruntime"):
        GraphRunner(write_running_sum_graph(tmp_path / "sum.onnx"))


def test_load_suppresses_and_restores_stderr(tmp_path):
    script = (
        "import pathlib, sys; from shoutwatch.detection.runtime import GraphRunner\n"
        "GraphRunner(pathlib.Path(sys.argv[1])); print('after', file=sys.stderr)"
    )
    command = [sys.executable, "-c", script, write_running_sum_graph(tmp_path / "sum.tflite")]
    assert subprocess.run(command, capture_output=True, text=True).stderr == "after\n"


@pytest.mark.parametrize("write", [to_tflite, to_onnx])
def test_accepts_non_audio_inputs(write, tmp_path):
    graph, inputs = Graph(), {"a": 30 * CHUNKS, "b": CHUNKS.T.copy()}
    graph.output("product", graph.input("a", (5, 4)) @ graph.input("b", (4, 5)))
    path = tmp_path / f"graph.{write.__name__.removeprefix('to_')}"
    path.write_bytes(write(quantise(graph, [inputs])))
    product = GraphRunner(path).run_stateless(**inputs)["product"]
    np.testing.assert_allclose(product, 30 * CHUNKS @ CHUNKS.T, atol=0.02)
