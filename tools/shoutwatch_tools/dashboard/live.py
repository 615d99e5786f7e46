"""The fragments of a page that update themselves: the alarms, the rooms and the latest episodes.

Pages poll for them. A poll holds a server thread for well under a millisecond, where a stream
would hold one for each open page, and a poll that fails shows at once that the server is gone.
"""

import hashlib
import secrets
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from flask import render_template

from shoutwatch_tools.dashboard.gaps import count_missing_alerts
from shoutwatch_tools.dashboard.index import EpisodeFilter, extract_episode_key
from shoutwatch_tools.dashboard.periods import DAY_S
from shoutwatch_tools.dashboard.recorder import Recorder
from shoutwatch_tools.dashboard.rooms import Room, list_rooms
from shoutwatch_tools.dashboard.schema import KINDS
from shoutwatch_tools.dashboard.uptime import LISTENING_CONDITIONS, Observation

# `revision` has no HTML: when its digest changes, History, Report and Sounds fetch their content.
FRAGMENT_NAMES = ("alarms", "rooms", "latest", "revision")
_ALARM_LIMIT = 20  # cards for this many of the oldest and of the newest episodes of each kind
_MAX_LATEST_EPISODES = 5


@dataclass(frozen=True)
class HtmlFragment:
    html: str
    digest: str


@dataclass(frozen=True)
class RoomTile:
    room: Room
    observation: Observation
    pending_kind: str | None
    missing_count: int  # alerts found to be missing in the last 24 hours
    sound_labels: list[str]  # of the bouts that are going on


class FragmentCache:
    """Renders a fragment once for each change, however many pages request it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._history = recorder.history
        self._process_id = secrets.token_hex(4)  # database versions restart with the process
        self._fragments: dict[str, tuple[object, HtmlFragment]] = {}
        self._context_getters = {
            "alarms": self._get_alarms_context,
            "rooms": self._get_rooms_context,
            "latest": self._get_latest_context,
        }
        self._locks = {name: threading.Lock() for name in self._context_getters}

    def get_fragment(self, name: str) -> HtmlFragment:
        """Return the current content of the fragment `name`, one of FRAGMENT_NAMES."""
        if name == "revision":
            return HtmlFragment("", f"{self._process_id}-{self._recorder.database.version}")
        with self._locks[name]:
            problem = self._recorder.get_problem()
            refusals = self._recorder.publisher.refusals
            cache_key = self._recorder.database.version, problem, refusals, time.time() // 60
            if name not in self._fragments or self._fragments[name][0] != cache_key:
                context = self._context_getters[name]()
                html = render_template(
                    f"{name}.html", problem=problem, refusals=refusals, **context
                )
                digest = hashlib.sha256(html.encode()).hexdigest()[:16]
                self._fragments[name] = cache_key, HtmlFragment(html, digest)
            return self._fragments[name][1]

    def _get_observations(self) -> dict[str, Observation]:
        return {} if self._recorder.get_problem() else dict(self._recorder.uptime.observations)

    def _get_alarms_context(self) -> dict[str, Any]:
        faults = [
            (sensor, observation)
            for sensor, observation in self._get_observations().items()
            if observation.condition not in ("ok", "retired")
        ]
        return {
            "episodes": self._history.list_pending(_ALARM_LIMIT),
            "pending_count": self._history.index.count_pending(),
            "faults": sorted(faults, key=lambda fault: -fault[1].since_s),
        }

    def _get_rooms_context(self) -> dict[str, Any]:
        now_s = time.time()
        database = self._recorder.database
        observations = self._get_observations()
        kinds_by_room = self._history.index.get_pending_kinds()
        rooms = list_rooms(database)
        pending_kinds = {
            room.sensor: KINDS[kinds_by_room[room.number]]
            for room in sorted(rooms, key=lambda room: kinds_by_room.get(room.number, -1))
            if room.number in kinds_by_room
        }
        sound_labels = defaultdict(list)
        for bout in self._recorder.sounds.list_open_bouts(now_s):
            observation = observations.get(bout["sensor"])
            if observation and observation.condition in LISTENING_CONDITIONS:
                sound_labels[bout["sensor"]].append(bout["label"])
        missing_counts = count_missing_alerts(database, now_s - DAY_S)
        tiles = [
            RoomTile(
                room,
                observations.get(room.sensor, Observation("unknown")),
                pending_kinds.get(room.sensor),
                missing_counts.get(room.sensor, 0),
                sound_labels[room.sensor],
            )
            for room in rooms
            if room.is_current and room.sensor in self._recorder.get_expected_sensors()
        ]
        tiles.sort(key=lambda tile: (not tile.pending_kind, tile.observation.condition == "ok"))
        return {"tiles": tiles, "counts": Counter(tile.observation.condition for tile in tiles)}

    def _get_latest_context(self) -> dict[str, Any]:
        episode_filter = EpisodeFilter(start_s=int(time.time() - DAY_S))
        sort_keys = self._history.index.find_latest(episode_filter, _MAX_LATEST_EPISODES)
        return {"episodes": self._history.get_episodes(list(map(extract_episode_key, sort_keys)))}
