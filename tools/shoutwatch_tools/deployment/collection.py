"""The directory that `collect` fills, and the labelling of its clips.

    unsorted/         clips without a label
    learn/<label>/    for `adapt`
    check/<label>/    whole days that are held out, for `evaluate`
    discarded/        unusable clips
    collected.json    the names of all fetched clips, so that a deleted one is not fetched again

A clip's subdirectory is the only record of its label, so users may also move the files themselves.
"""

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

from shoutwatch.atomic_io import sync_directory, write_file_atomically
from shoutwatch.errors import ShoutwatchError, UsageError, check_format
from shoutwatch.sensor.clips import LABELS, UNSORTED

FORMAT = 1
DEFAULT_COLLECTION_DIRECTORY = Path("site")
FETCH_LOG_NAME = "collected.json"
LEARN_SPLIT = "learn"
CHECK_SPLIT = "check"
DISCARDED = "discarded"
CHECK_INTERVAL_DAYS = 4
RECORDING_EVENT_TYPE = "site"  # the event type in the file names of `shoutwatch record`

# A clip's name on the sensor: its time, the event type and the alert id.
SENSOR_CLIP_NAME_PATTERN = re.compile(r"(\d{8}T\d{6}Z)-([a-z]{1,16})-([0-9a-zA-Z-]{1,64})\.wav")
_COLLECTED_NAME_PATTERN = re.compile(rf"(?:(.+)_)?{SENSOR_CLIP_NAME_PATTERN.pattern}")
_SUBDIRECTORIES = (
    UNSORTED,
    DISCARDED,
    *(f"{split}/{name}" for split in (LEARN_SPLIT, CHECK_SPLIT) for name in LABELS),
)


@dataclass(frozen=True)
class CollectedClip:
    """A clip in a collection, with the fields that its file name encodes."""

    path: Path
    room: str  # reduced to the characters that are allowed in the file name
    time: datetime  # when it was saved, by the sensor's clock; time-zone aware
    event_type: str  # as classified by the sensor
    alert_id: str

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def day(self) -> date:
        return self.time.astimezone().date()


class ClipCollection:
    """The clips in `directory`. A directory that does not exist is an empty collection."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def list_unsorted(self) -> list[CollectedClip]:
        """List the clips without a label, oldest first."""
        return sorted(self.list_clips(UNSORTED), key=lambda clip: (clip.time, clip.name))

    def count_clips(self) -> Counter[str]:
        """Count clips by subdirectory: "unsorted", "discarded", "learn/other" and so on."""
        return Counter({name: len(self._list_clip_names(name)) for name in _SUBDIRECTORIES})

    def find_clip(self, name: str) -> CollectedClip:
        """Return the clip with the file name `name`, labelled or not. `name` may be untrusted."""
        if Path(name).name == name and _is_clip_name(name):
            for subdirectory in _SUBDIRECTORIES:
                path = self.directory / subdirectory / name
                if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long name)
                    return _parse_clip_path(path)
        raise ShoutwatchError(f"{self.directory} has no clip {name!r:.100}")

    def set_label(self, name: str, label: str) -> str:
        """Move the clip `name`, and return its new subdirectory. UNSORTED removes its label."""
        if label not in (*LABELS, UNSORTED, DISCARDED):
            raise UsageError(f"a label is one of {', '.join(LABELS)}, not {label!r:.40}")
        clip = self.find_clip(name)
        subdirectory = f"{self._select_split(clip)}/{label}" if label in LABELS else label
        (self.directory / subdirectory).mkdir(parents=True, exist_ok=True)
        clip.path.replace(self.directory / subdirectory / name)
        sync_directory(self.directory / subdirectory)
        return subdirectory

    def read_fetched_names(self) -> set[str]:
        """Return the sensor-side names of all clips that were ever fetched."""
        path = self.directory / FETCH_LOG_NAME
        try:
            document = json.loads(path.read_bytes())
            check_format(path, document["format"], FORMAT)
            names = set(document["fetched"])
        except FileNotFoundError:
            names = set()
        except (ValueError, TypeError, KeyError):
            raise ShoutwatchError(
                f"{path} is damaged. Move it away; deleted clips will then be fetched again"
            ) from None
        matches = (
            SENSOR_CLIP_NAME_PATTERN.search(path.name) for path in self.directory.rglob("*.wav")
        )
        return names | {match[0] for match in matches if match}

    def record_fetched_names(self, names: Iterable[str]) -> None:
        """Add `names` to the log of fetched clips."""
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        document = {"format": FORMAT, "fetched": sorted(self.read_fetched_names().union(names))}
        write_file_atomically(
            self.directory / FETCH_LOG_NAME, json.dumps(document, indent=0).encode()
        )

    def add_clip(self, room: str, sensor_clip_name: str, data: bytes) -> str:
        """Store the WAV file `data` as an unsorted clip, and return its name in the collection."""
        room_prefix = "_".join(re.findall(r"[^\W_]+(?:[.-][^\W_]+)*", room))[:40]
        name = f"{room_prefix}_{sensor_clip_name}".lstrip("_")
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        (self.directory / UNSORTED).mkdir(exist_ok=True)
        write_file_atomically(self.directory / UNSORTED / name, data)
        return name

    def _select_split(self, clip: CollectedClip) -> str:
        """Assign all clips of a day to one split, since clips minutes apart are correlated.

        The first labelled day goes to `learn`. The second, and then every fourth, goes to `check`.
        """
        if clip.event_type == RECORDING_EVENT_TYPE:  # recorded as training data
            return LEARN_SPLIT
        learn_days = self._list_days(LEARN_SPLIT)
        check_days = self._list_days(CHECK_SPLIT)
        if clip.day in learn_days | check_days:
            return LEARN_SPLIT if clip.day in learn_days else CHECK_SPLIT
        is_check_due = len(learn_days) > (CHECK_INTERVAL_DAYS - 1) * len(check_days)
        return CHECK_SPLIT if is_check_due else LEARN_SPLIT

    def _list_days(self, split: str) -> set[date]:
        clips = (clip for label in LABELS for clip in self.list_clips(f"{split}/{label}"))
        return {clip.day for clip in clips if clip.event_type != RECORDING_EVENT_TYPE}

    def list_clips(self, subdirectory: str) -> list[CollectedClip]:
        """List the clips in `subdirectory`, such as "learn/shout", in no particular order."""
        directory = self.directory / subdirectory
        return [_parse_clip_path(directory / name) for name in self._list_clip_names(subdirectory)]

    def _list_clip_names(self, subdirectory: str) -> list[str]:
        try:
            return list(filter(_is_clip_name, os.listdir(self.directory / subdirectory)))  # noqa: PTH208
        except FileNotFoundError:
            return []


def _is_clip_name(name: str) -> bool:
    return name.lower().endswith(".wav") and not name.startswith(".")


def _parse_clip_path(path: Path) -> CollectedClip:
    """Parse a clip's file name. A name of another form gives only the modification time."""
    if match := _COLLECTED_NAME_PATTERN.fullmatch(path.name):
        room, timestamp, event_type, alert_id = match.groups("")
        with contextlib.suppress(ValueError):
            time = datetime.fromisoformat(timestamp)
            return CollectedClip(path, room.replace("_", " "), time, event_type, alert_id)
    return CollectedClip(path, "", datetime.fromtimestamp(path.stat().st_mtime, UTC), "", "")
