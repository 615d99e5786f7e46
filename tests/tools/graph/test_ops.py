"""Each operation against numpy or scipy: on arrays, in a graph, in LiteRT and in onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from scipy import signal, special

from rigs.stub_model import StubModel
from shoutwatch_tools.graph import ops
from shoutwatch_tools.graph.builder import Graph
from shoutwatch_tools.graph.evaluate import iter_tensor_values, stream_graph
from shoutwatch_tools.graph.expand import pack_states
from shoutwatch_tools.graph.to_onnx import to_onnx
from shoutwatch_tools.graph.to_tflite import to_tflite

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 400)).astype(np.float32)
MATRIX = RNG.normal(size=(400, 5))
BIAS = RNG.normal(size=5)
KERNEL = RNG.normal(size=(5, 2, 3, 4))
WINDOW = np.hanning(400)
FILTERS = RNG.random((257, 7))


def compute_correlation(image, kernel):
    """Correlate `image` [H, W, C] with `kernel` [2, 3, C], with dilation (2, 1), stride (1, 3)."""
    dilated = np.insert(kernel, 1, 0, axis=0)
    return signal.correlate(image, dilated, "valid")[:, ::3, 0]


def compute_power(x):
    return abs(np.fft.fft(x, 512)[:, :257]) ** 2


NUMPY_CASES = {
    "arithmetic": lambda xp, x: (1 - x) * X[0] / (2 + x * x) + -x / 3 + 1 / (9 + x),
    "functions": lambda xp, x: xp.log(xp.sqrt(xp.abs(x)) + xp.exp(x)),
    "limits": lambda xp, x: (
        xp.clip(x, -0.5, 1) + xp.clip(x, 0, None) + xp.minimum(x, x[:1]) + xp.maximum(x, 0.1)
    ),
    "indexing": lambda xp, x: x[1:, None, 9:2:-2] + x[-1, 0] + x[..., 3][:5, None, None],
    "layout": lambda xp, x: xp.pad(
        x.reshape(6, -1, 8).transpose(2, 0, 1), [(1, 0), (0, 0), (2, 3)]
    ),
    "joining": lambda xp, x: xp.stack([xp.concatenate([x, X, x[:1]]), np.ones((13, 400))], -1),
    "take": lambda xp, x: xp.take(x, np.array([[1, 5], [-1, 0]]), 1),
    "reductions": lambda xp, x: (
        xp.sum(x, 1) + xp.amax(x, -1) + xp.amin(x, 1) + xp.mean(x, 0, keepdims=True)[0, :6]
    ),
    "products": lambda xp, x: (x @ x.transpose() @ (x @ MATRIX)) + (x @ MATRIX[:, 0])[:, None],
    "batched product": lambda xp, x: x.reshape(5, -1, 2) @ KERNEL[..., 0],
    "unchanged": lambda xp, x: x,
}
CASES = {
    name: (lambda x, f=f: f(ops, x), lambda x, f=f: f(np, x)) for name, f in NUMPY_CASES.items()
} | {
    "dense": (lambda x: ops.dense(x, MATRIX, BIAS), lambda x: x @ MATRIX + BIAS),
    "logsumexp": (lambda x: ops.logsumexp(99 * x, 1), lambda x: special.logsumexp(99 * x, 1)),
    "frame": (
        lambda x: ops.frame(x[0], 50, 16),
        lambda x: np.array([x[0, i : i + 50] for i in range(0, 351, 16)]),
    ),
    "power_spectrum": (lambda x: ops.power_spectrum(x, 512), compute_power),
    "log_mel": (
        lambda x: ops.log_mel(x, WINDOW, FILTERS, 1e3),
        lambda x: np.log(compute_power(x * WINDOW) @ FILTERS + 1e3),
    ),
    "conv2d": (
        lambda x: ops.conv2d(x.reshape(1, 6, 100, 4), KERNEL, BIAS, (1, 3), (2, 1))[0],
        lambda x: np.dstack([compute_correlation(x.reshape(6, 100, 4), k) for k in KERNEL]) + BIAS,
    ),
}


def run_in_litert(graph):
    interpreter = Interpreter(model_content=to_tflite(graph))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.mark.parametrize("name", CASES)
def test_operation_matches_oracle_in_all_runtimes(name):
    describe, oracle = CASES[name]
    expected = oracle(X.astype(np.float64))
    graph = Graph()
    graph.output("y", describe(graph.input("x", X.shape)))
    onnx_result = onnxruntime.InferenceSession(to_onnx(graph)).run(None, {"x": X})[0]
    (values,) = iter_tensor_values(graph, [{"x": X}])
    for result in (describe(X), values[graph.outputs["y"]], run_in_litert(graph), onnx_result):
        assert result.shape == expected.shape
        np.testing.assert_allclose(result, expected, atol=2e-6 * abs(expected).max())


def test_history_carries_across_calls():
    graph = Graph()
    with_history = graph.with_history("tail", graph.input("audio", (40,)), 70)
    graph.output("delayed", with_history[:40])
    delayed = stream_graph(graph, X[0])["delayed"]
    np.testing.assert_array_equal(delayed, np.concatenate([np.zeros(70), X[0, :-70]]))


def test_rejects_state_shape_change():
    graph = Graph()
    with pytest.raises(ValueError, match="cannot change its shape"):
        graph.next_state("floor", graph.state("floor", (4,))[:2])


def test_packed_state_gives_same_scores():
    graph = StubModel().describe()
    packed = pack_states(graph)
    assert list(packed.inputs) == ["audio", "state_all"]
    audio = np.resize(X, 4 * 3840)
    np.testing.assert_array_equal(
        stream_graph(packed, audio)["scores"], stream_graph(graph, audio)["scores"]
    )
