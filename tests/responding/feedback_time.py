"""Prints the time that a sensor takes to learn a mark, and to answer one behind a flood.

Run it as `PYTHONPATH=tests python tests/responding/feedback_time.py`.
"""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from responding.cpu_time import read_cpu_time_s
from rigs.site import SensorSite
from rigs.waiting import wait_until
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.events import BlockFeatures, Ended, Event
from shoutwatch.site.episodes import MAX_EPISODE_BLOCKS
from shoutwatch.site.store import SiteStore

MARK_COUNTS = (3, 30, 300)
FLOOD_MESSAGE_COUNTS = (2_000, 20_000)


def measure_mark(directory, mark_count):
    """Time the last of `mark_count` marks, on episodes of the largest size."""
    bundle = load_bundle("default")
    store = SiteStore(directory, bundle)
    rng = np.random.default_rng(0)
    for index in range(mark_count):
        vectors = rng.normal(size=(MAX_EPISODE_BLOCKS, bundle.feature_count))
        features = BlockFeatures(vectors, rng.normal(size=len(vectors)))
        store.add_event(str(index), Ended(Event("scream", 0, 1, 2, 5, 5, -20), features))
        start_s = time.process_time()
        store.set_mark(str(index), "false")
    assert store.model
    print(f"mark {mark_count}: {time.process_time() - start_s:.2f} s of CPU to store it and refit")


def measure_flood(directory, message_count):
    """Each message marks another unknown episode, at QoS 1."""
    with SensorSite(directory) as site:
        site.watcher = site.broker.watch("shoutwatch/yard/+")
        sensor = site.start_sensor_and_wait()
        site.play_scream()
        episode = site.watcher.wait_for_payloads("ended")[0]["episode"]
        episodes = [*map(str, range(message_count)), episode]
        lines = "\n".join(json.dumps({"episode": x, "verdict": "false"}) for x in episodes)
        command = ["mosquitto_pub", "-h", "127.0.0.1", "-p", str(site.broker.port), "-q", "1", "-l"]
        start_s, start_cpu_s = time.monotonic(), read_cpu_time_s(sensor)
        topic = "shoutwatch/yard/set/feedback"
        subprocess.run([*command, "-t", topic], input=lines.encode(), check=True)
        wait_until(lambda: f"{episode} has the verdict" in sensor.log, timeout_s=300)
        print(
            f"a mark behind {message_count} messages: {time.monotonic() - start_s:.1f} s, "
            f"and {read_cpu_time_s(sensor) - start_cpu_s:.1f} s of the sensor's CPU"
        )


if __name__ == "__main__":
    for measure, counts in (measure_mark, MARK_COUNTS), (measure_flood, FLOOD_MESSAGE_COUNTS):
        for count in counts:
            with tempfile.TemporaryDirectory() as temporary_directory:
                measure(Path(temporary_directory), count)
