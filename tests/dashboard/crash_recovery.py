"""Kills the dashboard 50 times while 1,000 alerts arrive and verdicts are being saved."""

import csv
import http.client
import io
import random
import re
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rigs.broker import MosquittoBroker
from rigs.dashboard import DashboardProcess, make_alert
from rigs.waiting import wait_until

KILL_COUNT = 50
ALERT_COUNT = 1_000
SENSOR_COUNT = 5


def fetch_exported_rows(dashboard):
    return list(csv.DictReader(io.StringIO(dashboard.fetch_text("/alerts.csv"))))


def mark_episodes_until_stopped(dashboard, saved_verdicts, stop_event):
    """Mark each episode once, and record in `saved_verdicts` what the dashboard confirmed."""
    attempted_keys = set()
    while not stop_event.wait(0.01):
        try:
            for key in (
                set(re.findall(r'data-episode="(\d+)"', dashboard.fetch_text("/history")))
                - attempted_keys
            ):
                attempted_keys.add(key)
                verdict = ("real", "false")[int(key) % 2]
                dashboard.fetch_text("/mark", episode=key, verdict=verdict)
                dashboard.fetch_text("/note", episode=key, note=f"note {key}")
                saved_verdicts[f"note {key}"] = verdict
        except (OSError, http.client.HTTPException):
            pass


def main(directory):
    rng = random.Random(0)
    saved_verdicts = {}
    sent_alerts = []
    stop_event = threading.Event()

    def publish_alerts(count):
        for _ in range(count):
            sensor = f"room-{len(sent_alerts) % SENSOR_COUNT}"
            sent_alerts.append(
                make_alert(sensor, series="a", number=len(sent_alerts) // SENSOR_COUNT + 1)
            )
            broker.publish(f"shoutwatch/{sensor}/alert", sent_alerts[-1])
            if len(sent_alerts) % 10 == 0:  # a duplicate, as after a lost PUBACK
                broker.publish(f"shoutwatch/{sensor}/alert", sent_alerts[-1])

    with (
        MosquittoBroker(directory / "broker") as broker,
        DashboardProcess(directory, "--broker", broker.url) as dashboard,
        ThreadPoolExecutor() as pool,
    ):
        dashboard.process.wait_for_log("following")
        marking_future = pool.submit(
            mark_episodes_until_stopped, dashboard, saved_verdicts, stop_event
        )
        try:
            for _ in range(KILL_COUNT):
                publish_future = pool.submit(publish_alerts, ALERT_COUNT // KILL_COUNT)
                time.sleep(rng.uniform(0, 0.25))
                dashboard.kill()
                publish_future.result()
                dashboard.start()
            wait_until(lambda: len(fetch_exported_rows(dashboard)) >= ALERT_COUNT, "every alert")
        finally:
            stop_event.set()
        marking_future.result()
        rows = fetch_exported_rows(dashboard)
        report = dashboard.fetch_text("/report?range=1")
    assert Counter(row["id"] for row in rows) == Counter(payload["id"] for payload in sent_alerts)
    assert saved_verdicts.items() <= {row["note"]: row["verdict"] for row in rows}.items()
    assert len(saved_verdicts) > KILL_COUNT and "never arrived" not in report
    print(
        f"{KILL_COUNT} kills: {len(rows):,} alerts, each once, "
        f"and all {len(saved_verdicts)} saved verdicts"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
