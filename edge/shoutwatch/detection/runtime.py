"""Runs a graph file call by call, carrying its state."""

import functools
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np

from shoutwatch.detection.bundle import Bundle
from shoutwatch.errors import ShoutwatchError

# Fastest first, on x86-64 and by Cortex-A53 instruction count: see docs/speed.md.
RUNTIMES = ("tflite", "tflite-int", "onnx", "onnx-int")
STATE_PREFIX, NEXT_STATE_PREFIX = "state_", "next_"
INT16 = np.iinfo(np.int16)
ONNX_TYPES = {"tensor(float)": np.float32, "tensor(int16)": np.int16, "tensor(uint8)": np.uint8}

GraphState = dict[str, np.ndarray]  # by input name


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discard the line that XNNPACK always writes to stderr. Errors are still raised."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


@functools.lru_cache(maxsize=3)  # the detector's graph, and the two of speaker matching
def _intern_bytes(data: bytes) -> bytes:
    """Return an earlier object equal to `data`, so that the sensors of a process share a graph."""
    return data


class _TfliteSession:
    # XNNPACK logs only once, so later loads leave stderr to the other threads.
    is_delegate_initialized = False
    # Two threads in `_suppress_stderr` at once would leave stderr redirected.
    allocation_lock = threading.Lock()

    def __init__(self, path: Path) -> None:
        try:
            from ai_edge_litert.interpreter import Interpreter
        except ModuleNotFoundError:  # 32-bit ARM has it only under its old name
            from tflite_runtime.interpreter import Interpreter
        content = _intern_bytes(path.read_bytes())
        self._interpreter = Interpreter(model_content=content, num_threads=1)
        with _TfliteSession.allocation_lock:
            with nullcontext() if _TfliteSession.is_delegate_initialized else _suppress_stderr():
                self._interpreter.allocate_tensors()
            _TfliteSession.is_delegate_initialized = True
        inputs = self._interpreter.get_input_details()
        outputs = self._interpreter.get_output_details()
        self.zero_inputs = {x["name"]: np.zeros(x["shape"], x["dtype"]) for x in inputs}
        self.scales = {x["name"]: x["quantization"][0] for x in inputs + outputs}
        self._inputs = {x["name"]: x["index"] for x in inputs}
        self._outputs = {x["name"]: x["index"] for x in outputs}

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name, value in inputs.items():
            self._interpreter.set_tensor(self._inputs[name], value)
        self._interpreter.invoke()
        return {name: self._interpreter.get_tensor(index) for name, index in self._outputs.items()}


class _OnnxSession:
    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3  # errors only
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.scales = json.loads(
            self._session.get_modelmeta().custom_metadata_map.get("scales", "{}")
        )
        self.zero_inputs = {
            x.name: np.zeros(x.shape, ONNX_TYPES[x.type]) for x in self._session.get_inputs()
        }
        self._outputs = [x.name for x in self._session.get_outputs()]

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))


def _load_session(path: Path) -> _TfliteSession | _OnnxSession:
    try:
        return _OnnxSession(path) if path.suffix == ".onnx" else _TfliteSession(path)
    except ModuleNotFoundError as error:
        package = "onnxruntime" if path.suffix == ".onnx" else "ai-edge-litert"
        raise ShoutwatchError(f"{path}: needs {package}; run: pip install {package}") from error
    except Exception as error:  # onnxruntime's errors have no narrower base
        advice = (
            "integer graphs need ai-edge-litert or onnxruntime, so on 32-bit ARM use "
            "--runtime tflite"
            if path.stem.endswith("-int")
            else "upgrade the runtime, or write the graph again with `shoutwatch-tools export`"
        )
        cause = str(error).partition("\n")[0]
        raise ShoutwatchError(f"{path}: this runtime cannot load it ({cause}); {advice}") from error


class GraphRunner:
    """A graph takes `audio` and each `state_X`, zero at first, and returns `next_X` for it.

    Audio goes in and results come out as float32, whatever the graph uses. A call replaces `state`
    and never modifies it, so assigning an earlier value rewinds the graph.
    """

    def __init__(self, path: Path) -> None:
        self._session = _load_session(path)
        self._states = {
            name: NEXT_STATE_PREFIX + name.removeprefix(STATE_PREFIX)
            for name in self._session.zero_inputs
            if name.startswith(STATE_PREFIX)
        }
        self.call_count = 0  # of calls with state, over all resets
        self.reset()

    def reset(self) -> None:
        """Set the state to zero."""
        self.state: GraphState = {name: self._session.zero_inputs[name] for name in self._states}

    def run_chunk(self, audio: np.ndarray) -> dict[str, np.ndarray]:
        """Run one call on `audio`, `[samples]`, and return the outputs other than state."""
        return self._dequantize_outputs(self._run_with_state(self._quantize_input("audio", audio)))

    def run(self, chunks: np.ndarray) -> dict[str, np.ndarray]:
        """Run each of `chunks`, `[calls, samples]` with at least one call; join the outputs."""
        if len(chunks) == 1:  # the usual case on a live sensor
            return self.run_chunk(chunks[0])
        chunk_outputs = [
            self._run_with_state(audio) for audio in self._quantize_input("audio", chunks)
        ]
        return self._dequantize_outputs(
            {name: np.concatenate([x[name] for x in chunk_outputs]) for name in chunk_outputs[0]}
        )

    def run_stateless(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Run a graph that has no state on the named `inputs`, and return its outputs."""
        quantized = {name: self._quantize_input(name, value) for name, value in inputs.items()}
        return self._dequantize_outputs(self._session.run(quantized))

    def _run_with_state(self, audio: np.ndarray) -> dict[str, np.ndarray]:
        self.call_count += 1
        outputs = self._session.run({"audio": audio, **self.state})
        self.state = {name: outputs.pop(next_name) for name, next_name in self._states.items()}
        return outputs

    def _quantize_input(self, name: str, value: np.ndarray) -> np.ndarray:
        scale = self._session.scales.get(name)
        return (
            np.rint(value / scale).clip(INT16.min, INT16.max).astype(np.int16) if scale else value
        )

    def _dequantize_outputs(self, outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name, value in outputs.items():
            if scale := self._session.scales.get(name):
                outputs[name] = value.astype(np.float32) * scale
        return outputs


def open_graph(bundle: Bundle, runtime: str | None = None) -> GraphRunner:
    """Load the graph of `bundle` for `runtime`, by default the fastest one that it has."""
    runtime = runtime or next((name for name in RUNTIMES if name in bundle.graphs), RUNTIMES[0])
    if runtime not in bundle.graphs:
        raise ShoutwatchError(
            f"{bundle.directory}: no graph for {runtime}; it has {', '.join(bundle.graphs)}"
        )
    return GraphRunner(bundle.graphs[runtime])
