"""The pages that wait for one destination, and the threads that deliver them."""

import json
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from shoutwatch.reporting.payloads import encode_payload

RETRY_DELAYS_S = (1, 2, 5, 10, 30, 60)
MAX_ATTEMPTS = 1440  # at least a day
MAX_PAGES = 10_000
SLOW_ATTEMPT_S = 1.0  # attempts run one at a time, unless one takes longer than this
MAX_RUNNING = 4
MAX_RUNNING_LIVE = 64
SOUND_PREFIX = "sound:"  # of the id of a page that is evicted before any other

log = logging.getLogger(__name__)


class Destination(Protocol):
    name: str  # for the log, so it holds no secret
    live_wait_s: float  # how long a live page may wait for running attempts to finish

    def send_page(self, payload: bytes, cancelled: threading.Event) -> str | None:
        """Deliver a JSON payload. Return None on success, else the cause of the failure."""


@dataclass
class _Page:
    payload: bytes
    due_s: float
    attempt_count: int = 0


class PageQueue:
    """Retries each page until `destination` accepts it. Live pages go before all others.

    Every method must be called with `condition` held. After each attempt, `on_removal` is called
    with it held if the page has left the queue, and `condition` is notified.
    """

    def __init__(
        self,
        destination: Destination,
        condition: threading.Condition,
        clock: Callable[[], float],
        on_removal: Callable[[], None],
    ) -> None:
        self.destination = destination
        self._condition = condition
        self._clock = clock
        self._on_removal = on_removal
        self._pages: dict[str, _Page] = {}
        self._live_pages: dict[str, _Page] = {}  # those that have not been tried yet
        self._start_times_s: dict[str, float] = {}  # of the running attempts, by page id
        self.cancelled = threading.Event()

    @property
    def is_running(self) -> bool:
        return bool(self._start_times_s)

    def get_payloads(self) -> dict[str, bytes]:
        """Return the payload of each waiting or running page by id, oldest first."""
        return {page_id: page.payload for page_id, page in self._pages.items()}

    def add_page(self, page_id: str, payload: bytes, is_live: bool = False) -> None:
        """Add a page, unless one with `page_id` is in the queue."""
        if page_id in self._pages:
            return
        self._pages[page_id] = page = _Page(payload, self._clock())
        if is_live:
            self._live_pages[page_id] = page
        if len(self._pages) > MAX_PAGES:
            waiting_ids = [key for key in self._pages if key not in self._start_times_s]
            evicted_id = min(waiting_ids, key=lambda key: not key.startswith(SOUND_PREFIX))
            log.error(
                "%d pages wait for %s; dropped %a", MAX_PAGES, self.destination.name, evicted_id
            )
            self._remove_page(evicted_id)

    def cancel_pages(self, id_prefix: str) -> list[str]:
        """Remove the pages whose id has `id_prefix`. Return the ids of those not running."""
        page_ids = [page_id for page_id in self._pages if page_id.startswith(id_prefix)]
        for page_id in page_ids:
            self._remove_page(page_id)
        return [page_id for page_id in page_ids if page_id not in self._start_times_s]

    def start_due_pages(self) -> None:
        """Start a thread for each page that may be attempted now."""
        while page_id := self._select_next_page():
            self._live_pages.pop(page_id, None)
            self._start_times_s[page_id] = self._clock()
            arguments = (page_id, self._pages[page_id])
            threading.Thread(target=self._attempt_page, args=arguments, daemon=True).start()

    def _remove_page(self, page_id: str) -> None:
        self._pages.pop(page_id, None)
        self._live_pages.pop(page_id, None)

    def _select_next_page(self) -> str | None:
        """Return the id of a page whose delivery may start now, live pages first, or None."""
        now_s = self._clock()
        running = self._start_times_s
        is_unblocked = all(now_s - start_s > SLOW_ATTEMPT_S for start_s in running.values())
        for page_id, page in self._live_pages.items():
            has_waited = now_s - page.due_s >= self.destination.live_wait_s
            can_start = len(running) < MAX_RUNNING_LIVE and (is_unblocked or has_waited)
            return page_id if can_start else None
        if not is_unblocked or len(running) >= MAX_RUNNING:
            return None
        due_ids = (key for key, page in self._pages.items() if page.due_s <= now_s)
        return next((key for key in due_ids if key not in running), None)

    def _attempt_page(self, page_id: str, page: _Page) -> None:
        """Send `page` once. Remove it on success or after MAX_ATTEMPTS, or schedule a retry."""
        try:
            failure = self.destination.send_page(page.payload, self.cancelled)
        except Exception as error:  # otherwise the page would count as running forever
            failure = type(error).__name__  # its message may hold a URL
        with self._condition:
            page.attempt_count += 1
            is_last_attempt = page.attempt_count == MAX_ATTEMPTS
            if failure:
                page.payload = mark_late(page.payload)
                delay_index = min(page.attempt_count, len(RETRY_DELAYS_S)) - 1
                page.due_s = self._clock() + RETRY_DELAYS_S[delay_index]
            if failure and (is_last_attempt or page.attempt_count <= len(RETRY_DELAYS_S)):
                action = "giving up" if is_last_attempt else "it will be retried"
                name = self.destination.name
                log.error("%s failed (%s) for %a; %s", name, failure, page_id, action)
            del self._start_times_s[page_id]
            if not failure or is_last_attempt:
                self._remove_page(page_id)
                self._on_removal()
            self._condition.notify_all()


def mark_late(payload: bytes) -> bytes:
    """Return the JSON object `payload` with `late` set."""
    return encode_payload(json.loads(payload) | {"late": True})
