"""Audio to features, through the streaming graph that a sensor runs."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.chunks import split_into_chunks
from shoutwatch.detection.runtime import GraphRunner
from shoutwatch_tools.graph.to_tflite import to_tflite
from shoutwatch_tools.models.gmm import Gmm
from shoutwatch_tools.models.learned.front_end import LearnedFrontEnd
from shoutwatch_tools.models.learned.held_out import PeakBlocks
from shoutwatch_tools.models.learned.layout import CALL_SAMPLES

SEGMENT_SAMPLES = 5 * RATE_HZ  # a long recording counts as many scenes, of about this length
MIN_CALLS = 10


class FeatureExtractor:
    def __init__(
        self, front_end: LearnedFrontEnd, mixtures: Mapping[str, Gmm], block_count: int
    ) -> None:
        """Keep the `block_count` blocks of each scene that `mixtures` score highest."""
        self._framing = front_end.layout.framing
        self._mixtures = mixtures
        self._block_count = block_count
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "features.tflite"
            path.write_bytes(to_tflite(front_end.build_features_graph()))
            self._graph = GraphRunner(path)

    def extract_peak_blocks(self, audio: np.ndarray) -> PeakBlocks:
        """Return the highest-scoring blocks of the scene `audio`."""
        return self.select_peak_blocks(*self.compute_frames(audio))

    def select_peak_blocks(self, features: np.ndarray, log_energy: np.ndarray) -> PeakBlocks:
        """Return the highest-scoring blocks in the result of `compute_frames`."""
        return PeakBlocks.from_scene(
            features, log_energy, self._framing, self._mixtures, self._block_count
        )

    def compute_frames(
        self, audio: np.ndarray, keep_state: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return features `[frames, features]` and log energy `[frames]` of 16 kHz `audio`.

        With `keep_state`, `audio` continues that of the previous call.
        """
        padding = max(-len(audio) % CALL_SAMPLES, MIN_CALLS * CALL_SAMPLES - len(audio))
        if not keep_state:
            self._graph.reset()
        outputs = self._graph.run(split_into_chunks(np.pad(audio, (0, padding)), CALL_SAMPLES))
        return outputs["features"], outputs["log_energy"]
