"""The persistent queue of messages that the broker has not accepted yet."""

import json
import logging
import math
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from shoutwatch.config import Settings
from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch.reporting.payloads import Payload, encode_payload
from shoutwatch.reporting.store import QueueContents, QueueStore, RowKey

LATE_THRESHOLD_S = 2.0
# The kind of the `ended` message to send if the process dies during an event. It is stored with the
# event's first message, and only a later process sends it.
OPEN_KIND = "open"

log = logging.getLogger(__name__)


def get_outbox_path(settings: Settings) -> Path:
    return settings.state / "outbox" / f"{settings.id}.queue"


def read_outbox_status(settings: Settings) -> tuple[int, dict[str, Any]]:
    """Return a sensor's queued alert count and metadata, read-only. Both are empty on OSError."""
    try:
        messages, metadata, _ = _load_contents(QueueStore(get_outbox_path(settings), "alert"))
    except OSError:
        return 0, {}
    return sum(kind == "alert" for kind, _ in messages), metadata


def _load_contents(store: QueueStore) -> QueueContents:
    """Load `store`, merged with an outbox of format 1 if there is one."""
    stored = store.load()
    if not (legacy_path := store.path.with_suffix(".sqlite")).is_file():
        return stored
    from shoutwatch.reporting.migration import read_format_1  # imports SQLite, which is large

    legacy = read_format_1(legacy_path)
    return QueueContents(
        stored.rows | legacy.rows,
        legacy.metadata | stored.metadata,
        stored.lost_count + legacy.lost_count,
    )


def _recover_numbering(stored: dict[RowKey, bytes], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the newest alert's numbering, if a crash came between its row and the metadata."""
    newest = json.loads(next((stored[key] for key in reversed(stored) if key[0] == "alert"), b"{}"))
    series, last_number = metadata.get("numbering") or (newest.get("series"), 0)
    is_ahead = "number" in newest and newest["series"] == series and newest["number"] > last_number
    return {"numbering": [series, newest["number"]]} if is_ahead else {}


class Outbox:
    """An in-memory queue that is written through to `path`, so a failing disk blocks no message.

    It holds up to `max_events` messages of `event_kind`, and the matching ones of `ended_kind`.
    `metadata` holds other state that must persist across restarts. Thread-safe.
    """

    def __init__(
        self, path: Path, max_events: int, event_kind: str = "alert", ended_kind: str = "ended"
    ) -> None:
        self._store = QueueStore(path, event_kind)
        self._max_events = max_events
        self._event_kind, self._ended_kind = event_kind, ended_kind
        self._lock = threading.Lock()
        self._messages: dict[RowKey, bytes] = {}  # oldest first
        self._added_at_s: dict[RowKey, float] = {}  # monotonic; absent once a message is late
        self._loaded = self._dirty = False
        self._synced_at_s = 0.0
        self.kinds = event_kind, ended_kind
        self.metadata: dict[str, Any] = {}
        self.queued_count = 0  # of `event_kind`
        self.error: str | None = None  # why the last write to disk failed
        self._sync()

    def add_alert(self, alert: Payload, interrupted_end: Payload, **metadata: Any) -> None:
        """Like `add_event`, but give `alert` the next number and store `metadata` with it.

        A series of numbers is named after its start time, and lasts as long as the metadata.
        """
        with self._lock:
            series, last_number = self.metadata.get("numbering") or (format_rfc3339(time.time()), 0)
            self.metadata |= metadata | {"numbering": [series, last_number + 1]}
            self._put_event(alert | {"series": series, "number": last_number + 1}, interrupted_end)

    def add_event(self, event: Payload, interrupted_end: Payload | None = None) -> None:
        """Queue `event`. The next process sends `interrupted_end` unless `add_ended` follows."""
        with self._lock:
            self._put_event(event, interrupted_end)

    def add_ended(self, ended: Payload) -> None:
        """Queue `ended`, unless its event was dropped."""
        with self._lock:
            if self._delete((OPEN_KIND, ended["id"])):
                self._put((self._ended_kind, ended["id"]), encode_payload(ended))
                self._sync()

    def get_oldest(
        self, kinds: Collection[str], skipped_ids: Collection[str] = ()
    ) -> tuple[str, Payload] | None:
        """Return the kind and payload of the next message of `kinds`. An end follows its event."""
        with self._lock:
            for key, data in self._messages.items():
                kind, event_id = key
                event_key = self._event_kind, event_id
                is_ready = key == event_key or event_key not in self._messages
                if kind in kinds and is_ready and event_id not in skipped_ids:
                    waited_s = time.monotonic() - self._added_at_s.get(key, -math.inf)
                    return kind, json.loads(data) | {"late": waited_s > LATE_THRESHOLD_S}
        return None

    def remove(self, kind: str, event_id: str) -> None:
        with self._lock:
            self._delete((kind, event_id))
            # A backlog is synced once a second, since a crash then causes only repeats.
            if len(self._messages) <= 1 or time.monotonic() - self._synced_at_s > 1:
                self._sync()

    def mark_late(self) -> None:
        """Set `late` in every queued message."""
        with self._lock:
            self._added_at_s.clear()

    def set_metadata(self, name: str, value: Any) -> None:
        with self._lock:
            if self.metadata.get(name) != value:
                self.metadata[name], self._dirty = value, True
                self._sync()

    def reserve_disk_space(self) -> None:
        """Create and preallocate the files, so that a disk that fills later still takes alerts."""
        with self._lock:
            self._dirty = True
            self._sync()

    def flush(self) -> None:
        """Write any unsaved changes to disk."""
        with self._lock:
            if self.error or self._dirty:
                self._sync()

    def _put_event(self, event: Payload, interrupted_end: Payload | None) -> None:
        self._put((self._event_kind, event["id"]), encode_payload(event))
        if interrupted_end:
            self._put((OPEN_KIND, event["id"]), encode_payload(interrupted_end))
        self._sync()

    def _put(self, key: RowKey, data: bytes) -> None:
        self._messages[key], self._dirty = data, True
        self._added_at_s[key] = time.monotonic()
        self.queued_count += key[0] == self._event_kind

    def _delete(self, key: RowKey) -> bool:
        if self._messages.pop(key, None) is None:
            return False
        self._added_at_s.pop(key, None)
        self._dirty = True
        self.queued_count -= key[0] == self._event_kind
        return True

    def _trim(self) -> None:
        """Drop the oldest events. Ends are bounded too, for a broker that refuses only them."""
        while self.queued_count > self._max_events:
            self._drop_oldest(self._event_kind)
            self._add_dropped_count(1)
        while len(self._messages) - self.queued_count > self._max_events + 8:
            self._drop_oldest(self._ended_kind, OPEN_KIND)

    def _drop_oldest(self, *kinds: str) -> None:
        event_id = next(event_id for kind, event_id in self._messages if kind in kinds)
        for kind in *self.kinds, OPEN_KIND:
            self._delete((kind, event_id))

    def _add_dropped_count(self, count: int) -> None:
        self.metadata["dropped"], self._dirty = self.metadata.get("dropped", 0) + count, True

    def _sync(self) -> None:
        try:
            try:
                self._load_once()
            finally:
                self._trim()
            if self._dirty:
                self._store.save(self._messages, self.metadata)
                self._store.path.with_suffix(".sqlite").unlink(missing_ok=True)
            self._dirty, self.error = False, None
        except OSError as error:
            message = f"cannot save the outbox, so a restart would lose it: {error}"
            if message != self.error:
                log.error("%s", message)
            self.error = message
        self._synced_at_s = time.monotonic()

    def _load_once(self) -> None:
        """Prepend the messages of earlier processes, and end the events that they left open."""
        if self._loaded:
            return
        stored, metadata, lost_count = _load_contents(self._store)
        self._loaded = True
        self.metadata = metadata | _recover_numbering(stored, metadata) | self.metadata
        if lost_count:
            log.error(
                "%s: %d queued events were damaged or never saved", self._store.path, lost_count
            )
            self._add_dropped_count(lost_count)
        self.queued_count += sum(kind == self._event_kind for kind, _ in stored)
        restored = {
            (self._ended_kind if kind == OPEN_KIND else kind, event_id): data
            for (kind, event_id), data in stored.items()
        }
        self._messages = restored | self._messages
        self._dirty |= bool(restored)
