"""A minimal YAMNet sensor, with windows that do not overlap, and without events or MQTT.

It reads files and captures with shoutwatch's own code, so only the detectors differ. Run it as
`python -m shoutwatch_tools.bench.yamnet MODEL scan FILE` or `... MODEL run DEVICE`.
With `-` as the model it only reads the audio, which gives a lower bound for any detector.
"""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

WINDOW_SAMPLES = 15_600
LIVE_RATE_HZ = 48_000


class Yamnet:
    def __init__(self, path: Path) -> None:
        self._interpreter = Interpreter(str(path), num_threads=1)
        self._interpreter.allocate_tensors()
        input_details = self._interpreter.get_input_details()[0]
        if list(input_details["shape"]) != [WINDOW_SAMPLES]:
            raise ValueError(f"its input is not {WINDOW_SAMPLES} samples")
        self._input_index = input_details["index"]
        self._output_index = self._interpreter.get_output_details()[0]["index"]
        self._pending_samples = np.zeros(0, np.float32)

    def feed(self, samples: np.ndarray) -> list[np.ndarray]:
        """Return the class scores of each window that the 16 kHz `samples` complete."""
        self._pending_samples = np.concatenate([self._pending_samples, samples])
        scores = []
        while len(self._pending_samples) >= WINDOW_SAMPLES:
            self._interpreter.set_tensor(self._input_index, self._pending_samples[:WINDOW_SAMPLES])
            self._interpreter.invoke()
            scores.append(self._interpreter.get_tensor(self._output_index))
            self._pending_samples = self._pending_samples[WINDOW_SAMPLES:]
        return scores


def _iter_microphone_samples(device: str) -> Iterator[np.ndarray]:
    from shoutwatch.config import MicrophoneSettings
    from shoutwatch.sources.alsa import AlsaSource
    from shoutwatch.sources.faults import MicrophoneFault
    from shoutwatch.sources.pcm import PcmConverter

    settings = MicrophoneSettings(device=device, rate_hz=LIVE_RATE_HZ)
    microphone = AlsaSource(settings)
    converter = PcmConverter(microphone.pcm_format, settings)
    yield converter.convert(microphone.read()).samples
    print(f"listening on {device}", file=sys.stderr, flush=True)
    while True:
        with contextlib.suppress(MicrophoneFault):  # no audio comes while other processes start
            yield converter.convert(microphone.read()).samples


def _iter_file_samples(file: str) -> Iterator[np.ndarray]:
    from shoutwatch.audio.files import read_blocks

    return read_blocks(Path(file))


def main(model: str, command: str, source: str) -> None:
    yamnet = None if model == "-" else Yamnet(Path(model))
    iter_samples = _iter_microphone_samples if command == "run" else _iter_file_samples
    for samples in iter_samples(source):
        if yamnet:
            yamnet.feed(samples)


if __name__ == "__main__":
    main(*sys.argv[1:])
