"""Copies new clips into a collection, over SSH or from a local state directory.

The originals are kept.
"""

import contextlib
import io
import json
import os
import tarfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from shoutwatch.errors import ShoutwatchError, check_format
from shoutwatch.provisioning.transfer import CLIPS_FORMAT, list_finished_clips
from shoutwatch.sensor.clips import LABELS
from shoutwatch_tools.deployment.collection import SENSOR_CLIP_NAME_PATTERN, ClipCollection
from shoutwatch_tools.deployment.ssh import SshClient

BATCH_BYTES = 16_000_000  # the most that a lost connection makes the next run fetch again
LOCAL_ROOM = "local"  # a state directory does not record its sensor's location


@dataclass(frozen=True)
class FetchResult:
    room: str
    clip_count: int
    clips_enabled: bool  # whether the sensor keeps clips


@dataclass(frozen=True)
class ClipListing:
    room: str
    clips_enabled: bool
    sizes_bytes: dict[str, int]  # by path relative to the sensor's clips directory


@dataclass(frozen=True)
class RemoteClipSource:
    """The clips of the sensor at `host`. A `room` overrides the sensor's own location or id."""

    ssh_client: SshClient
    host: str
    room: str | None = None

    def read_listing(self) -> ClipListing:
        response = self.ssh_client.run(self.host, ["clips", "list"])
        try:
            listing = json.loads(response)
            check_format("its list of clips", listing["format"], CLIPS_FORMAT)
            sizes_bytes = {path: int(size) for path, size in listing["clips"].items()}
            room = self.room or str(listing["location"] or listing["id"])
            return ClipListing(room, bool(listing["enabled"]), sizes_bytes)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise ShoutwatchError(f"the response is not a clip list: {response!r:.80}") from None

    def read_clips(self, paths: Sequence[str]) -> dict[str, bytes]:
        archive = self.ssh_client.run(self.host, ["clips", "send"], "\n".join(paths).encode())
        return dict(_iter_archive_files(archive))


@dataclass(frozen=True)
class LocalClipSource:
    """The clips in a sensor's `state_directory` on this machine."""

    state_directory: Path

    def read_listing(self) -> ClipListing:
        clips_directory = self.state_directory / "clips"
        try:
            has_clips = clips_directory.name in os.listdir(self.state_directory)  # noqa: PTH208
            if has_clips:  # glob would report an unreadable directory as empty
                next(clips_directory.iterdir(), None)
            return ClipListing(LOCAL_ROOM, has_clips, list_finished_clips(clips_directory))
        except OSError as error:
            raise _make_read_error(error) from None

    def read_clips(self, paths: Sequence[str]) -> dict[str, bytes]:
        data_by_path = {}
        try:
            for path in paths:
                with contextlib.suppress(FileNotFoundError):  # the clip has just expired
                    data_by_path[path] = (self.state_directory / "clips" / path).read_bytes()
        except OSError as error:
            raise _make_read_error(error) from None
        return data_by_path


ClipSource = RemoteClipSource | LocalClipSource


def collect_clips(
    sources_by_name: Mapping[str, ClipSource], collection: ClipCollection, ssh_client: SshClient
) -> dict[str, FetchResult | ShoutwatchError]:
    """Copy each source's new clips into `collection`. Return each one's result or error."""
    fetched_names = collection.read_fetched_names()
    storage_lock = threading.Lock()
    progress_bar = tqdm(total=0, unit="B", unit_scale=True, disable=None, leave=False)

    def fetch_clips(source_name: str) -> FetchResult:
        source = sources_by_name[source_name]
        listing = source.read_listing()
        new_sizes = {
            path: size_bytes
            for path, size_bytes in listing.sizes_bytes.items()
            if _is_new_clip(path, fetched_names)
        }
        with storage_lock:
            progress_bar.total += sum(new_sizes.values())
        clip_count = 0
        for batch in _split_into_batches(new_sizes):
            for path, data in source.read_clips(batch).items():
                with storage_lock:
                    if path in new_sizes and _is_new_clip(path, fetched_names):
                        name = _store_clip(collection, listing.room, PurePosixPath(path), data)
                        fetched_names.add(name)
                        progress_bar.update(len(data))
                        clip_count += 1
        return FetchResult(listing.room, clip_count, listing.clips_enabled)

    collection.record_fetched_names(fetched_names)  # fails early if the directory is read-only
    try:
        with progress_bar:
            return ssh_client.map_hosts(sources_by_name, fetch_clips)
    finally:
        collection.record_fetched_names(fetched_names)


def _make_read_error(error: OSError) -> ShoutwatchError:
    return ShoutwatchError(
        f"cannot read {error.filename} ({error.strerror}); give the sensor's state directory, "
        "and run this as a user who may read it"
    )


def _is_new_clip(path: str, fetched_names: set[str]) -> bool:
    name = PurePosixPath(path).name
    return name not in fetched_names and bool(SENSOR_CLIP_NAME_PATTERN.fullmatch(name))


def _split_into_batches(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    batch = []
    batch_bytes = 0
    for path, size in sizes.items():
        batch.append(path)
        if (batch_bytes := batch_bytes + size) >= BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch


def _iter_archive_files(data: bytes) -> Iterator[tuple[str, bytes]]:
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            for member in archive:
                if member.isfile() and (file := archive.extractfile(member)):
                    yield member.name, file.read()
    except tarfile.TarError as error:
        raise ShoutwatchError(
            f"the clips are not a valid tar file ({error}); check that no login script prints text"
        ) from None


def _store_clip(collection: ClipCollection, room: str, path: PurePosixPath, data: bytes) -> str:
    """Store a clip with any label that it has on the sensor, and return its sensor-side name."""
    name = collection.add_clip(room, path.name, data)
    if path.parts[0] in LABELS:
        collection.set_label(name, path.parts[0])
    return path.name
