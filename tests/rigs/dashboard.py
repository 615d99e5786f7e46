"""The real dashboard command, synthetic messages and histories for it, and a browser."""

import contextlib
import io
import os
import shutil
import sys
import time
import urllib.parse
import urllib.request

import numpy as np
import soundfile

from rigs.broker import find_free_port
from rigs.microphone import mix_with_room_noise
from rigs.process import BackgroundProcess
from rigs.waiting import WAIT_TIMEOUT_S, wait_until
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch_tools.dashboard.database import Database
from shoutwatch_tools.dashboard.rooms import get_or_create_room
from shoutwatch_tools.dashboard.schema import SUMMARIZE_EPISODES

_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def make_alert(sensor="hall", time_s=None, **fields):
    alert_id = os.urandom(16).hex()
    return {
        "schema": 1,
        "sensor": sensor,
        "id": alert_id,
        "episode": alert_id,
        "event_type": "scream",
        "time": format_rfc3339(time_s or time.time()),
        "score": 4.5,
    } | fields


def make_wav_clip():
    soundfile.write(
        data := io.BytesIO(),
        mix_with_room_noise(synthesis.synthesize_scream(), gap_s=2),
        RATE_HZ,
        format="WAV",
    )
    return data.getvalue()


def publish_online_status(broker, sensor, **health):
    health = {"microphone": "ok", "armed": True, "time": format_rfc3339(time.time())} | health
    broker.publish(f"shoutwatch/{sensor}/health", health, retain=True)
    broker.publish(f"shoutwatch/{sensor}/status", "online", retain=True)


class DashboardProcess:
    """A context manager. After `kill`, `start` runs it again on the same port."""

    def __init__(self, state_directory, *flags, env=None):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [sys.executable, "-m", "shoutwatch_tools", "dashboard", *flags]
        self._command += ["--state", state_directory, "--port", self.port]
        self._env = {"SHOUTWATCH_CONFIG": os.devnull} | (env or {})

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.process = BackgroundProcess(self._command, self._env)
        wait_until(lambda: self.process.stdout, lambda: f"the dashboard:\n{self.process.log}")

    def kill(self):
        self.process.__exit__()

    def open(self, path, **form):
        """Request `path`, with POST if there are `form` fields."""
        data = urllib.parse.urlencode(form).encode() if form else None
        return _NO_PROXY_OPENER.open(self.url + path, data, WAIT_TIMEOUT_S)

    def fetch_text(self, path, **form):
        with self.open(path, **form) as response:
            return response.read().decode()


def make_history(state_directory, rooms, alert_count, days, outage_count, acknowledged=True):
    """Write a seeded history that ends now, in bulk. `rooms` maps sensor ids to locations.

    Each alert is its own episode, which is the most work for the pages.
    """
    rng = np.random.default_rng(0)
    now_s = time.time()
    first_s = now_s - days * 86_400
    with Database(state_directory / "dashboard/history.sqlite").open_transaction() as connection:
        connection.execute("PRAGMA cache_size = -400000")
        for sensor, location in rooms.items():
            get_or_create_room(connection, sensor, location)
        starts_s = np.sort(rng.uniform(first_s, now_s - 600, alert_count))
        _insert_episodes(connection, rng, len(rooms), starts_s, acknowledged)
        _insert_spans(connection, rng, len(rooms), outage_count, first_s, now_s)


def _insert_episodes(connection, rng, room_count, starts_s, acknowledged):
    count = len(starts_s)
    room_weights = rng.gamma(0.6, size=room_count)
    rooms = 1 + rng.choice(room_count, count, p=room_weights / room_weights.sum())
    kinds = rng.choice([1, 1, 2], count)
    verdicts = rng.choice([0, 1, 2, 2], count)
    waits_s = rng.lognormal(3, 0.8, count)
    columns = (column.tolist() for column in (rooms, starts_s, kinds, verdicts, waits_s))
    connection.executemany(
        "INSERT INTO episodes (episode, room, received_s, kind, verdict, wait_s) "
        "VALUES (lower(hex(randomblob(16))), ?, ?, ?, ?, ?)",
        zip(*columns, strict=True),
    )
    connection.execute(
        "INSERT INTO alerts SELECT key, room, episode, key, "
        "strftime('%Y-%m-%dT%H:%M:%fZ', received_s, 'unixepoch'), received_s, received_s, 1, 0, "
        "kind, 4.5, -20.5, 'default', 1 + key % 30 / 10.0, NULL, NOT ?1, iif(?1, wait_s, NULL) "
        "FROM episodes",
        (acknowledged,),
    )
    connection.execute(SUMMARIZE_EPISODES)


def _insert_spans(connection, rng, room_count, outage_count, first_s, now_s):
    spans = [(0, "ok", first_s, now_s)]
    outage_rooms = rng.integers(1, room_count + 1, outage_count)
    for room in range(1, room_count + 1):
        up_s = first_s
        for start_s in np.sort(rng.uniform(first_s, now_s - 3_600, np.sum(outage_rooms == room))):
            if start_s > up_s:
                end_s = start_s + rng.uniform(20, 3_600)
                condition = ("offline", "deaf")[room % 2]
                spans += [(room, "ok", up_s, start_s), (room, condition, start_s, end_s)]
                up_s = end_s
        spans.append((room, "ok", up_s, now_s))
        connection.execute(
            "UPDATE sensors SET condition = 'ok', since_s = ?, is_start_known = 1 "
            "WHERE current_room = ?",
            (up_s, room),
        )
    connection.executemany("INSERT INTO spans VALUES (?, ?, ?, ?, '')", spans)


@contextlib.contextmanager
def launch_chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=WAIT_TIMEOUT_S * 1000)
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        assert path, "chromium is not on PATH"
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield browser
        browser.close()
