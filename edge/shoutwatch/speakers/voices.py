"""The speakers directory: one private file of embeddings for each enrolled person."""

import json
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shoutwatch.detection.bundle import TARGETS
from shoutwatch.errors import ShoutwatchError, check_format
from shoutwatch.speakers.frames import normalize_length

FORMAT = 1
SUFFIX = ".voice"
KINDS = ("speech", *TARGETS)


@dataclass(frozen=True, eq=False)
class SpeakerEmbedding:
    """The embedding of one kind of voice. Audio cannot be reconstructed from it."""

    kind: str  # one of KINDS
    seconds: float  # duration of the voice frames that it was computed from
    vector: np.ndarray  # [dimensions], of unit length


@dataclass(frozen=True, eq=False)
class EnrolledVoice:
    """The content of one voice file. The field names are its JSON keys."""

    name: str
    background: str  # the hash of the background model that computed the embeddings
    # Keyed by a hash of the audio, so that a recording that is enrolled twice counts once.
    recordings: dict[str, list[SpeakerEmbedding]]

    def compute_profiles(self) -> list[SpeakerEmbedding]:
        """Merge the embeddings of all recordings into one for each kind of voice."""
        return merge_embeddings(
            embedding for embeddings in self.recordings.values() for embedding in embeddings
        )

    def format_summary(self) -> str:
        """Format the name, the seconds of each kind of voice and the number of recordings."""
        durations = ", ".join(
            f"{profile.kind} {profile.seconds:.1f} s" for profile in self.compute_profiles()
        )
        return f"{self.name}: {durations}; recordings: {len(self.recordings)}"


def merge_embeddings(embeddings: Iterable[SpeakerEmbedding]) -> list[SpeakerEmbedding]:
    """Average `embeddings` by kind, each weighted by the square root of its duration.

    Kinds stay separate, so that an hour of speech does not outweigh three shouts.
    """
    embeddings = list(embeddings)
    profiles = []
    for kind in KINDS:
        if same_kind := [embedding for embedding in embeddings if embedding.kind == kind]:
            weighted_sum = np.sum(
                [embedding.vector * embedding.seconds**0.5 for embedding in same_kind], axis=0
            )
            seconds = sum(embedding.seconds for embedding in same_kind)
            profiles.append(SpeakerEmbedding(kind, seconds, normalize_length(weighted_sum)))
    return profiles


def normalize_name(name: str) -> str:
    """Return a comparison key for `name` that ignores case, spacing and Unicode encoding form."""
    return unicodedata.normalize("NFKC", " ".join(name.split())).casefold()


def list_voice_files(directory: Path) -> list[Path]:
    """List the voice files in `directory`, sorted. A missing directory has none.

    Raises ShoutwatchError if the directory cannot be read.
    """
    try:
        paths = sorted(directory.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ShoutwatchError(
            f"{directory}: cannot read the speakers directory: {error.strerror}"
        ) from error
    return [path for path in paths if path.suffix == SUFFIX and not path.name.startswith(".")]


def read_voice(path: Path) -> EnrolledVoice:
    """Read the voice file at `path`. Raises ShoutwatchError if it is unreadable or invalid."""
    try:
        document = json.loads(path.read_bytes())
        check_format(path, document["format"], FORMAT)
        recordings = {
            key: list(map(_parse_embedding, embeddings))
            for key, embeddings in document["recordings"].items()
        }
        voice = EnrolledVoice(str(document["name"]), str(document["background"]), recordings)
        if not voice.compute_profiles():
            raise ValueError("it has no embeddings")
        return voice
    except OSError as error:
        raise ShoutwatchError(f"{path}: {error.strerror}; the sensor's user must own it") from error
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ShoutwatchError(
            f"{path}: damaged ({error}); delete it and enrol that person again"
        ) from error


def serialize_voice(voice: EnrolledVoice) -> bytes:
    """Encode `voice` as the JSON content of a voice file."""
    recordings = {
        key: [
            vars(embedding) | {"vector": embedding.vector.astype(float).round(5).tolist()}
            for embedding in embeddings
        ]
        for key, embeddings in voice.recordings.items()
    }
    return json.dumps({"format": FORMAT} | vars(voice) | {"recordings": recordings}).encode()


def _parse_embedding(document: dict[str, object]) -> SpeakerEmbedding:
    vector = np.array(document["vector"], np.float32)
    seconds = float(str(document["seconds"]))
    if vector.ndim != 1 or not abs(np.linalg.norm(vector) - 1) < 0.01:
        raise ValueError("an embedding is not a unit vector")
    if not 0 < seconds < 1e6:
        raise ValueError(f"an embedding has the invalid duration seconds={seconds}")
    return SpeakerEmbedding(str(document["kind"]), seconds, vector)
