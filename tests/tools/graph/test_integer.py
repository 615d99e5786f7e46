"""Integer graphs against numpy in double precision."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from scipy import special

from rigs import stub_model
from shoutwatch.audio import synthesis
from shoutwatch.audio.chunks import split_into_chunks
from shoutwatch.detection.runtime import GraphRunner
from shoutwatch_tools.export.report import build_tensor_reports
from shoutwatch_tools.export.signals import generate_calibration_audio
from shoutwatch_tools.graph import ops
from shoutwatch_tools.graph.builder import Graph
from shoutwatch_tools.graph.evaluate import stream_graph
from shoutwatch_tools.graph.int8_convolutions import round_weights
from shoutwatch_tools.graph.quantise import quantise
from shoutwatch_tools.graph.to_onnx import to_onnx
from shoutwatch_tools.graph.to_tflite import to_tflite

WRITERS = {"tflite": to_tflite, "onnx": to_onnx}
RNG = np.random.default_rng(0)
VOICE = np.resize(synthesis.synthesize_shout(), 15360) + synthesis.synthesize_room_noise(0.96)


def quantize_to_pcm(audio):
    return (np.round(audio * 32768).clip(-32768, 32767) / 32768).astype(np.float32)


def run_graph(graph, suffix, audio, directory):
    path = directory / f"graph.{suffix}"
    path.write_bytes(WRITERS[suffix](graph))
    return GraphRunner(path).run(split_into_chunks(audio, len(graph.inputs["audio"])))


def get_tensor_types(graph):
    details = Interpreter(model_content=to_tflite(graph)).get_tensor_details()
    return {np.dtype(detail["dtype"]).name for detail in details}


@pytest.fixture(scope="module")
def spectrum():
    graph = Graph()
    graph.output("bands", stub_model.build_log_mel(graph))
    return quantise(graph, generate_calibration_audio())


@pytest.fixture(scope="module")
def detector():
    return quantise(stub_model.StubModel().describe(), generate_calibration_audio())


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    "audio",
    [VOICE, VOICE / 16, VOICE / 1000, VOICE * 50, VOICE / 16 + 0.05, VOICE * 0],
    ids=["voice", "24 dB down", "60 dB down", "clipped", "offset", "silence"],
)
def test_log_mel_is_accurate_at_any_level(spectrum, suffix, audio, tmp_path):
    padded = np.pad(quantize_to_pcm(audio), (192, 0))
    frames = np.lib.stride_tricks.sliding_window_view(padded, 512)[::320]
    power = abs(np.fft.rfft(frames * stub_model.WINDOW)) ** 2
    expected = np.log(power @ stub_model.MEL_FILTERS + stub_model.EPS)
    error = run_graph(spectrum, suffix, quantize_to_pcm(audio), tmp_path)["bands"] - expected
    assert np.sqrt(np.mean(error**2)) < 0.05


@pytest.mark.parametrize("level", [-1.0, 1.0])
def test_full_scale_input_does_not_overflow(spectrum, level, tmp_path):
    square = quantize_to_pcm(level * np.sign(np.sin(np.arange(3840) / 3)))
    float_graph = Graph()
    float_graph.output("bands", stub_model.build_log_mel(float_graph))
    np.testing.assert_allclose(
        run_graph(spectrum, "tflite", square, tmp_path)["bands"],
        stream_graph(float_graph, square)["bands"],
        atol=0.1,
    )


@pytest.mark.parametrize(("n", "frames"), [(256, 3), (512, 5), (512, 2)])
def test_paired_fft_has_no_overflow_or_crosstalk(n, frames, tmp_path):
    filters = np.eye(n // 2 + 1)[:, [0, 1, 32, n // 4, n // 2]]
    graph = Graph()
    rows = graph.input("audio", (frames * n,)).reshape(frames, n)
    graph.output("bands", ops.log_mel(rows, np.ones(n), filters, 1e-8))
    phases = np.outer([0, 1, 32, n // 4, n // 2], np.arange(n)) * 2 * np.pi / n
    squares = np.sign(np.cos(np.vstack([phases, phases + 0.7, phases + np.pi / 2 - 0.01])))
    audio = quantize_to_pcm(
        RNG.permutation(np.vstack([squares, squares, squares / 999, squares / 9]))
    ).ravel()
    actual = run_graph(quantise(graph, audio), "tflite", audio, tmp_path)["bands"]
    expected = stream_graph(graph, audio)["bands"]
    np.testing.assert_allclose(actual.max(axis=1), expected.max(axis=1), atol=0.01)


def test_compensated_rounding_reduces_error():
    mixing = RNG.normal(size=(8, 64))
    inputs = RNG.normal(size=(2, 500, 8)) @ mixing + RNG.normal(0, 0.3, (2, 500, 64))
    calibration_inputs, test_inputs = inputs
    matrix = RNG.normal(size=(16, 64))
    matrix *= 127 / abs(matrix).max(axis=1, keepdims=True)
    rounded = round_weights(matrix, np.cov(calibration_inputs.T))
    assert (rounded % 1 == 0).all()
    assert (abs(rounded).max(axis=1) == 127).all()
    compensated_error = (test_inputs @ (rounded - matrix).T).std()
    plain_error = (test_inputs @ (matrix.round() - matrix).T).std()
    assert compensated_error < plain_error / 2


def test_detector_has_no_float_tensor(detector):
    assert get_tensor_types(detector) == {"int8", "uint8", "int16", "int32", "int64"}
    assert detector.inputs["audio"].scale == 1 / 32768


@pytest.mark.parametrize("suffix", WRITERS)
def test_integer_scores_match_float(detector, suffix, tmp_path):
    audio = quantize_to_pcm(np.concatenate([VOICE, VOICE / 16, synthesis.synthesize_scream(0.96)]))
    expected = stream_graph(stub_model.StubModel().describe(), audio)
    for name, actual in run_graph(detector, suffix, audio, tmp_path).items():
        assert np.sqrt(np.mean((actual - expected[name]) ** 2)) < 0.05 * expected[name].std()


@pytest.mark.parametrize("suffix", WRITERS)
def test_quantizes_only_after_marker(suffix, tmp_path):
    graph = Graph()
    logs = ops.integer_from(ops.log(ops.abs(graph.input("audio", (64,))) + 1e-3).reshape(8, 8))
    graph.output("y", ops.logsumexp(graph.with_history("past", logs, 8)[:8], 1))
    audio = RNG.normal(size=640).astype(np.float32)
    integer_graph = quantise(graph, RNG.normal(size=6400))
    assert [tensor.dtype for tensor in integer_graph.inputs.values()] == ["float32", "int16"]
    delayed = np.pad(np.log(abs(audio) + 1e-3), (64, 0))[:640].reshape(-1, 8)
    actual = run_graph(integer_graph, suffix, audio, tmp_path)["y"]
    np.testing.assert_allclose(actual, special.logsumexp(delayed, 1), atol=0.01)


def test_rejects_float_only_operation():
    graph = Graph()
    graph.output("y", ops.sqrt(graph.input("audio", (4,))))
    with pytest.raises(ValueError, match=r"sqrt.*no integer form"):
        quantise(graph, np.ones(4))


def test_report_shows_saturation_and_range():
    graph = Graph()
    graph.output("y", graph.input("audio", (100,)) * 10)
    audio = np.linspace(0, 0.8, 200)
    report = build_tensor_reports(quantise(graph, audio / 4), audio)[-1]
    assert (report.name, report.min_value, report.max_value) == ("y", 0, 8)
    assert report.limit == pytest.approx(4)
    assert report.saturated_count / report.value_count == pytest.approx(0.5)
    assert 0 < report.rms_error < 1e-3
