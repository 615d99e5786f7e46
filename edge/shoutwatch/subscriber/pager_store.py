"""Persists the pager's waiting pages, open incidents and metadata in one QueueStore.

Format 1 had pages of `--exec` only. In format 2, a page's row id starts with "@ROLE.INDEX ".
"""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shoutwatch.errors import check_format
from shoutwatch.reporting.store import QueueStore, RowKey
from shoutwatch.subscriber.incidents import Incident, IncidentAlert

FORMAT_VERSION = 2

log = logging.getLogger(__name__)


class StoredPage(NamedTuple):
    role: str  # "exec", "notify" or "escalate"
    destination_index: int  # among the destinations of that role; a URL is never stored
    page_id: str
    payload: bytes


@dataclass
class PagerState:
    pages: list[StoredPage] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)


class PagerStore:
    """If `path` is None, nothing is persisted. Call `load` before `save`."""

    def __init__(self, path: Path | None) -> None:
        self._store = QueueStore(path, "page") if path else None
        self._incident_rows: dict[RowKey, bytes] = {}
        self._has_failed = False

    def load(self) -> PagerState:
        """Read the stored state. Damaged pages are counted in the log."""
        if not self._store:
            return PagerState()
        rows, metadata, lost_count = self._store.load()
        check_format(self._store.path, metadata.get("format", 1), FORMAT_VERSION)
        if lost_count:
            log.error(
                "%s: %d waiting pages were damaged or never saved", self._store.path, lost_count
            )
        pages = []
        incidents = {}  # by id; after a crash, a later row holds the later revision
        for (kind, row_id), payload in rows.items():
            if kind == "incident":
                fields = json.loads(payload)
                fields["alerts"] = [IncidentAlert(**alert) for alert in fields["alerts"]]
                incidents[fields["id"]] = Incident(**fields)
            elif match := re.fullmatch(r"@(\w+)\.(\d+) (.*)", row_id, re.DOTALL):
                pages.append(StoredPage(match[1], int(match[2]), match[3], payload))
            else:
                pages.append(StoredPage("exec", 0, row_id, payload))
        return PagerState(pages, list(incidents.values()), metadata)

    def save(
        self,
        pages: Iterable[StoredPage],
        incidents: Iterable[Incident],
        metadata: Mapping[str, Any],
    ) -> None:
        """Write what has changed. A write error is logged, not raised."""
        if not self._store:
            return
        # Pages come first: a crash in between then repeats a notification instead of losing it.
        rows = {
            ("page", f"@{page.role}.{page.destination_index} {page.page_id}"): page.payload
            for page in pages
        }
        incident_rows = {}
        for incident in incidents:
            key = ("incident", f"{incident.id} {incident.revision}")
            incident_rows[key] = self._incident_rows.get(key) or _encode_incident(incident)
        self._incident_rows = incident_rows
        try:
            self._store.save(rows | incident_rows, {"format": FORMAT_VERSION, **metadata})
            self._has_failed = False
        except OSError as error:
            if not self._has_failed:
                log.error("cannot save the pages, so a restart would lose them: %s", error)
            self._has_failed = True


def _encode_incident(incident: Incident) -> bytes:
    # Not `dataclasses.asdict`, which would deep-copy every alert at each change.
    return json.dumps(incident, default=vars, separators=(",", ":")).encode()
