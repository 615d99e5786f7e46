"""Keeps the delivered alerts that Home Assistant may have missed, to send them again.

Home Assistant uses a clean MQTT session, so the broker queues nothing for it while it restarts, or
in the up to 10 s that it takes to reconnect to a restarted broker. It publishes `online` (its
birth message) once it has subscribed, and `offline` as its last will.
"""

import contextlib
import json
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.errors import ShoutwatchError, check_format
from shoutwatch.reporting.messages import parse_message
from shoutwatch.reporting.payloads import Payload, encode_payload
from shoutwatch.reporting.topics import make_topic

FORMAT_VERSION = 1
MAX_REPLAYED_ALERTS = 50
MAX_AGE_S = 86_400
WILL_DELAY_S = 120  # a broker may take 1.5 of Home Assistant's 60 s keep-alives to notice a loss
# After this long without a birth message, Home Assistant is assumed to have connected before the
# sensor did. It covers Home Assistant's start after a power cut.
START_TIMEOUT_S = 600
REPLAY_DELAY_S = 2.0  # for Home Assistant to subscribe, if it has only just received discovery

log = logging.getLogger(__name__)


@dataclass
class _Delivered:
    alert: Payload
    delivered_s: float  # monotonic
    is_due: bool = False  # for replay


class ReplayBuffer:
    """For use by one thread. `path` holds the alerts only while Home Assistant may be absent."""

    def __init__(self, path: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._path, self._clock = path, clock
        self._entries: list[_Delivered] = []
        self._is_offline = False  # its last will came, and no birth message since
        self._is_confirmed = False  # its birth message came during this connection
        self._connected_s = math.inf
        self._replay_s = math.inf
        self._load()
        self._saved_data = self._encode_state()

    def add(self, alert: Payload) -> None:
        """Record an alert that the broker has accepted."""
        self._entries.append(_Delivered(alert, self._clock()))
        if len(self._entries) > MAX_REPLAYED_ALERTS:
            # Only an episode's first alert of each type notifies, so others are evicted first.
            keys = [(e.alert.get("episode"), e.alert.get("event_type")) for e in self._entries]
            del self._entries[next((i for i, key in enumerate(keys) if key in keys[:i]), 0)]

    def handle_connect(self) -> None:
        self._connected_s = self._clock()
        if self._is_offline:  # its birth message may have come while the sensor was disconnected
            self._schedule_replay()

    def handle_disconnect(self) -> None:
        self._drop_received()
        self._is_confirmed = False
        self._connected_s = math.inf

    def handle_will(self) -> None:
        self._drop_received()
        self._is_offline = True
        self._is_confirmed = False
        self._replay_s = math.inf

    def handle_birth(self) -> None:
        if self._is_confirmed:  # it reconnected without a will, as when its integration reloads
            self._drop_received()
        self._schedule_replay()
        self._is_confirmed = True

    def get_wait_s(self) -> float:
        """Return the time until a replay is due, which is infinite if none is scheduled."""
        return max(self._replay_s - self._clock(), 0)

    def replay_next(self, publish: Callable[[Payload], bool]) -> bool:
        """Pass the next due alert to `publish`, which returns whether the broker accepted it.

        Returns False if no alert is due.
        """
        if self.get_wait_s():
            return False
        entry = next((entry for entry in self._entries if entry.is_due), None)
        if entry is None:
            self._replay_s = math.inf
            return False
        entry.is_due = not publish(entry.alert | {"late": True, "replayed": True})
        return True

    def save(self) -> None:
        """Write the state to disk if it has changed. The outbox reports disk failures."""
        if (data := self._encode_state()) != self._saved_data:
            self._saved_data = data
            with contextlib.suppress(OSError):
                write_file_atomically(self._path, data)

    def _is_presumed_connected(self) -> bool:
        is_settled = self._is_confirmed or self._clock() - self._connected_s > START_TIMEOUT_S
        return is_settled and not self._is_offline and self._replay_s == math.inf

    def _drop_received(self) -> None:
        if self._is_presumed_connected():
            self._drop_older_than(WILL_DELAY_S)

    def _drop_older_than(self, age_s: float) -> None:
        cutoff_s = self._clock() - age_s
        self._entries = [entry for entry in self._entries if entry.delivered_s >= cutoff_s]

    def _schedule_replay(self) -> None:
        self._drop_older_than(MAX_AGE_S)
        for entry in self._entries:
            entry.is_due = True
        self._is_offline = False
        self._replay_s = self._clock() + REPLAY_DELAY_S

    def _encode_state(self) -> bytes:
        entries = [] if self._is_presumed_connected() else self._entries
        alerts = [entry.alert for entry in entries]
        is_offline = self._is_offline and bool(alerts)
        return encode_payload({"format": FORMAT_VERSION, "offline": is_offline, "alerts": alerts})

    def _load(self) -> None:
        try:
            stored = json.loads(self._path.read_bytes())
            check_format(self._path, stored["format"], FORMAT_VERSION)
            for alert in stored["alerts"]:
                parse_message(make_topic(alert["sensor"], "alert"), encode_payload(alert))
                self.add(alert)
            self._is_offline = bool(stored["offline"])
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, TypeError, KeyError, ShoutwatchError) as error:
            log.warning("%s is unreadable, so its alerts are not replayed: %s", self._path, error)
