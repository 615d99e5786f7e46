"""Five-byte fingerprints that identify a recording under any name, gain or lossless format.

A fingerprint hashes the order of the recording's segments by level, which a decoder's rounding does
not change. Neither audio nor names can be recovered from it, so a bundle may store the fingerprints
of its training recordings.
"""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.files import read_blocks
from shoutwatch.errors import ShoutwatchError
from shoutwatch.scanning import map_files
from shoutwatch_tools.corpus.clip import Clip, group_indices_by_file

FORMAT = 1
_DIGEST_BYTES = 5  # against 11,000 recordings, one unrelated recording in 100 million matches
_FRAME_SAMPLES = RATE_HZ // 200
_SEGMENT_COUNT = 32
# Of the highest frame power. Without trimming, short sounds padded with silence would collide.
_ACTIVE_POWER_FRACTION = 1e-4


class Fingerprinter:
    """Computes the fingerprint of one recording, which is added in chunks of any size."""

    def __init__(self) -> None:
        self._powers: list[np.ndarray] = []
        self._pending_samples = np.zeros(0, np.float32)

    def add(self, samples: np.ndarray) -> None:
        """Append `samples`, which are 16 kHz mono."""
        audio = np.concatenate([self._pending_samples, samples])
        framed_sample_count = len(audio) - len(audio) % _FRAME_SAMPLES
        frames = audio[:framed_sample_count].reshape(-1, _FRAME_SAMPLES)
        self._pending_samples = audio[framed_sample_count:]
        self._powers.append(np.einsum("ij,ij->i", frames, frames))

    def compute_digest(self) -> bytes | None:
        """Return the fingerprint, or None for silence or a sound too short to be distinctive."""
        powers = np.concatenate([np.zeros(0, np.float32), *self._powers])
        power_floor = _ACTIVE_POWER_FRACTION * powers.max(initial=0)
        active_indices = np.flatnonzero(powers > power_floor)
        if not len(active_indices):
            return None
        powers = powers[active_indices[0] : active_indices[-1] + 1]
        if len(powers) < _SEGMENT_COUNT / 2:
            return None
        segments = np.array_split(powers, min(_SEGMENT_COUNT, len(powers)))
        levels = [max(segment.mean(dtype=float), power_floor / 100) for segment in segments]
        order = np.argsort(levels, kind="stable").tolist()
        return hashlib.sha256(f"{len(powers)} {order}".encode()).digest()[:_DIGEST_BYTES]


def compute_fingerprints(
    clips: Sequence[Clip], previous: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return `trained_on["fingerprints"]` for the files of `clips`, merged with `previous`."""
    paths = list(group_indices_by_file(clips))
    file_digests = tqdm(
        map_files(_hash_file, paths, paths), "fingerprints", len(paths), delay=1, disable=None
    )
    digests = sorted({*filter(None, file_digests), *unpack_fingerprints(previous)})
    return {"format": FORMAT, "digests": base64.b64encode(b"".join(digests)).decode()}


def unpack_fingerprints(stored: Mapping[str, Any] | None) -> set[bytes]:
    """Return the digests in `stored`; none if it is missing or has another format."""
    if not stored or stored.get("format") != FORMAT:
        return set()
    packed = base64.b64decode(stored["digests"])
    return {
        packed[offset : offset + _DIGEST_BYTES] for offset in range(0, len(packed), _DIGEST_BYTES)
    }


def _hash_file(path: Path) -> bytes | None:
    """Return the fingerprint of the readable audio in `path`, or None if it is silent."""
    fingerprinter = Fingerprinter()
    with suppress(ShoutwatchError):  # damage after the last span did not stop the training
        for block in read_blocks(path):
            fingerprinter.add(block)
    return fingerprinter.compute_digest()
