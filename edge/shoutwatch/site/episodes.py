"""One episode's features and mark, and the JSON file that stores them."""

import base64
import hashlib
import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from shoutwatch.detection.events import BlockFeatures, Event
from shoutwatch.errors import check_format

FORMAT = 1
VERDICTS = ("false", "real", "none")
MAX_EPISODE_BLOCKS = 96  # 23 s of sound, and 18 KB on disk with 64 features
MAX_FILE_BYTES = 200_000
_VECTOR_TYPE = np.dtype("<f2")


@dataclass(frozen=True, eq=False)
class StoredEpisode:
    """The highest-scoring blocks of an episode's events. It holds no audio."""

    episode: str
    network: str  # the id of the network that computed the features
    time: float  # Unix time of its first event
    label: str  # of its first event
    features: BlockFeatures
    event_times_s: np.ndarray  # [blocks], the `alert_s` of the event that each block belongs to
    verdict: str = "none"
    marked_until_s: float = -1.0  # the verdict covers the events up to this `alert_s`

    @classmethod
    def create(
        cls, episode: str, network: str, time: float, event: Event, features: BlockFeatures
    ) -> Self:
        """Return an unmarked episode that consists of `event`."""
        no_features = features[:0]
        stored = cls(episode, network, time, event.label, no_features, np.zeros(0))
        return stored.add_event(event, features)

    @property
    def marked_features(self) -> BlockFeatures:
        """The blocks that the verdict covers."""
        return self.features[self.event_times_s <= self.marked_until_s]

    def add_event(self, event: Event, features: BlockFeatures) -> Self:
        """Return a copy with `features` as the blocks of `event`, in place of any that it had.

        Beyond MAX_EPISODE_BLOCKS, unmarked blocks are dropped first, and then the lowest scores.
        """
        is_other_event = self.event_times_s != event.alert_s
        features = BlockFeatures.join([self.features[is_other_event], features])
        times_s = np.full(len(features), event.alert_s)
        times_s[: is_other_event.sum()] = self.event_times_s[is_other_event]
        order = np.lexsort((-features.margins, times_s > self.marked_until_s))
        kept = np.sort(order[:MAX_EPISODE_BLOCKS])
        # Rounded as on disk, so that the site model is the same after a restart.
        vectors = features.vectors[kept].astype(_VECTOR_TYPE)
        features = BlockFeatures(vectors, features.margins[kept].round(3))
        return replace(self, features=features, event_times_s=times_s[kept])

    def set_verdict(self, verdict: str) -> Self:
        """Return a copy in which `verdict` covers all events so far."""
        marked_until_s = -1.0 if verdict == "none" else float(self.event_times_s.max())
        return replace(self, verdict=verdict, marked_until_s=marked_until_s)

    def serialize(self) -> bytes:
        content = vars(self) | {
            "features": base64.b64encode(self.features.vectors.tobytes()).decode(),
            "margins": self.features.margins.tolist(),
            "event_times_s": self.event_times_s.tolist(),
        }
        fields = {"format": FORMAT, "sha256": _compute_checksum(content), "content": content}
        return json.dumps(fields).encode()


def get_episode_key(episode: str) -> str:
    """Return the stem of the file that stores `episode`, which may be any text."""
    return hashlib.sha256(episode.encode(errors="backslashreplace")).hexdigest()[:16]


def read_episode(path: Path) -> StoredEpisode:
    """Read the file at `path`.

    Raise OSError or ValueError if it is damaged, and ShoutwatchError if its format is newer.
    """
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES)
    try:
        fields = json.loads(data)
        check_format(path, fields["format"], FORMAT)
        content = fields["content"]
        if fields["sha256"] != _compute_checksum(content):
            raise ValueError("it does not match its checksum")
        margins = np.array(content["margins"], float)
        vectors = np.frombuffer(base64.b64decode(content["features"]), _VECTOR_TYPE)
        stored = StoredEpisode(
            str(content["episode"]),
            str(content["network"]),
            float(content["time"]),
            str(content["label"]),
            BlockFeatures(vectors.reshape(len(margins), -1), margins),
            np.array(content["event_times_s"], float).reshape(len(margins)),
            content["verdict"],
            float(content["marked_until_s"]),
        )
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"a field is missing or has the wrong type: {error}") from error
    is_finite = np.isfinite(vectors).all() and math.isfinite(margins.sum() + stored.time)
    if not is_finite or stored.verdict not in VERDICTS:
        raise ValueError("a value is out of range")
    if get_episode_key(stored.episode) != path.stem:
        raise ValueError("its name does not match its episode")
    return stored


def _compute_checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
