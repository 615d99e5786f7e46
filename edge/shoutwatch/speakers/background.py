"""The background model: graphs that compute and score speaker embeddings, and the thresholds."""

from pathlib import Path

import numpy as np

from shoutwatch.detection.bundle import open_verified_manifest
from shoutwatch.detection.runtime import GraphRunner
from shoutwatch.errors import ShoutwatchError
from shoutwatch.package_data import get_data_directory
from shoutwatch.speakers.frames import (
    PooledEmbedding,
    SpeakerFraming,
    normalize_peak,
    select_loudest_segment,
)
from shoutwatch.speakers.voices import KINDS

# The thresholds of format 1 are for scores that are not normalised by the household.
FORMAT = 2
MANIFEST = "background.json"
PARAMETERS = "parameters.npz"
BACKGROUND_DIRECTORY_NAME = "background"
# The numbers of enrolled speakers for which the manifest stores a threshold.
CALIBRATED_SPEAKER_COUNTS = (1, 2, 5, 10, 20, 50, 100)


def find_background_model(speakers_directory: Path) -> Path:
    """Return the directory of the model in `speakers_directory`, or else of the shipped model."""
    custom_directory = speakers_directory / BACKGROUND_DIRECTORY_NAME
    return (
        custom_directory
        if (custom_directory / MANIFEST).exists()
        else get_data_directory("models") / "voices"
    )


def interpolate_threshold(thresholds: list[float], speaker_count: int) -> float:
    """Return the threshold for `speaker_count` enrolled speakers.

    `thresholds` has one value for each of CALIBRATED_SPEAKER_COUNTS.
    """
    return float(np.interp(np.log(speaker_count), np.log(CALIBRATED_SPEAKER_COUNTS), thresholds))


class BackgroundModel:
    """The background model in `directory`, with its graphs loaded for `runtime`."""

    def __init__(self, directory: Path, runtime: str = "tflite") -> None:
        with open_verified_manifest(directory / MANIFEST, FORMAT, "background model") as manifest:
            self.hash = str(manifest["files"][PARAMETERS])
            self.dimensions = int(manifest["dimensions"])
            self.thresholds = {kind: list(manifest["thresholds"][kind]) for kind in KINDS}
            self.normalize_by_household = bool(manifest["format"] >= 2)
            self._framing = SpeakerFraming(**manifest["framing"])
            self._voices_per_call = int(manifest["call_voices"])
            if runtime not in manifest["graphs"]:
                raise ShoutwatchError(
                    f"{directory}: no graphs for the runtime {runtime}; use --runtime tflite"
                )
            embedding_path, scoring_path = (
                directory / name for name in manifest["graphs"][runtime]
            )
        self._embedding_runner = GraphRunner(embedding_path)
        self._scoring_runner = GraphRunner(scoring_path)

    def compute_embedding(self, samples: np.ndarray) -> PooledEmbedding | None:
        """Embed the loudest segment of `samples` (16 kHz mono).

        Returns None if the audio is constant or shorter than one hop.
        """
        samples = select_loudest_segment(samples)
        frame_count = len(samples) // self._framing.hop_samples
        if not frame_count or samples.min() == samples.max():
            return None
        chunks = self._framing.split_into_chunks(normalize_peak(samples))
        frames = self._embedding_runner.run(chunks)
        return self._framing.aggregate_frames(
            frames["embeddings"][:frame_count], frames["log_energy"][:frame_count]
        )

    def score(self, probe_vector: np.ndarray, enrolled_vectors: np.ndarray) -> np.ndarray:
        """Score `probe_vector` `[dimensions]` against each of `enrolled_vectors`.

        `enrolled_vectors` is `[profiles, dimensions]`, and the result is `[profiles]`.
        """
        probe = probe_vector[None].astype(np.float32)
        padding_rows = -len(enrolled_vectors) % self._voices_per_call
        padded = np.pad(enrolled_vectors.astype(np.float32), ((0, padding_rows), (0, 0)))
        scores = [
            self._scoring_runner.run_stateless(heard=probe, voices=batch)["scores"][0]
            for batch in padded.reshape(-1, self._voices_per_call, self.dimensions)
        ]
        return np.concatenate(scores)[: len(enrolled_vectors)]
