"""Measures page latency and memory use, on a small history and on very large ones."""

import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import numpy as np

from rigs.broker import MosquittoBroker
from rigs.dashboard import (
    DashboardProcess,
    make_alert,
    make_history,
    make_wav_clip,
    publish_online_status,
)
from rigs.waiting import wait_until
from shoutwatch_tools.deployment.collection import ClipCollection

MAX_LATENCY_MS = 200
MAX_MEMORY_MB = 150
CLIENT_COUNT = 50
REPEAT_COUNT = 7
PAGES = [
    *("/", "/history", "/history?range=365", "/history?range=365&sensor=room-7&verdict=false"),
    *("/report", "/report?range=365", "/review"),
]
HISTORIES = {  # sensors, alerts, outages, whether anybody acknowledges
    "small": (30, 2_000, 500, True),
    "large": (500, 1_000_000, 25_000, True),
    "large, never acknowledged": (500, 1_000_000, 25_000, False),
}


def read_clocks_ms(dashboard):
    """Return the wall-clock time and the dashboard's CPU time."""
    threads = Path(f"/proc/{dashboard.process.popen.pid}/task").glob("*/schedstat")
    cpu_time_ns = sum(int(thread.read_text().split()[0]) for thread in threads)
    return np.array([1000 * time.perf_counter(), cpu_time_ns / 1e6])


def measure_page_ms(dashboard, path):
    """Return the median wall-clock and CPU time. A write before each request defeats the cache."""
    durations_ms = []
    for _ in range(REPEAT_COUNT):
        dashboard.fetch_text("/note", episode=1, note="a")
        start_ms = read_clocks_ms(dashboard)
        with dashboard.open(path) as response:
            response.read()
        durations_ms.append(read_clocks_ms(dashboard) - start_ms)
    return np.median(durations_ms, axis=0)


def measure_alert_latency_ms(dashboard, broker):
    """Return the time from publishing an alert until a poll includes it."""
    name = f"at {time.time()}"
    start_s = time.perf_counter()
    broker.publish("shoutwatch/room-1/alert", make_alert("room-1", location=name))
    wait_until(lambda: name in dashboard.fetch_text("/live?alarms=&rooms=&latest="))
    return 1000 * (time.perf_counter() - start_s)


def run_benchmark(directory, sensor_count, alert_count, outage_count, acknowledged):
    rooms = {f"room-{number}": f"Room {number}" for number in range(1, sensor_count + 1)}
    make_history(directory, rooms, alert_count, 364, outage_count, acknowledged)
    clip = ClipCollection(directory / "site").add_clip(
        "Room 1", "20270101T000000Z-scream-1.wav", make_wav_clip()
    )
    for number in range(2, 4 * sensor_count):
        (directory / "site/unsorted" / clip.replace("-1.wav", f"-{number}.wav")).touch()
    with MosquittoBroker(directory / "broker") as broker:
        for sensor in rooms:
            publish_online_status(broker, sensor)
        start_s = time.perf_counter()
        with DashboardProcess(
            directory, "--broker", broker.url, "--clips", directory / "site"
        ) as dashboard:
            print(f"  {time.perf_counter() - start_s:8.1f} s  to start")
            wait_until(
                lambda: f"All {sensor_count} rooms" in dashboard.fetch_text("/"), "every room"
            )
            max_latency_ms = 0
            for path in [*PAGES, f"/clips/{clip}/spectrogram.png"]:
                latency_ms, cpu_ms = measure_page_ms(dashboard, path)
                max_latency_ms = max(max_latency_ms, latency_ms)
                print(f"  {latency_ms:8.0f} ms ({cpu_ms:.0f} of CPU) {path}")
            start_s = time.perf_counter()
            with dashboard.open("/alerts.csv") as export:
                row_count = sum(1 for _ in export) - 1
            print(f"  {time.perf_counter() - start_s:8.1f} s  to export {row_count:,} alerts")
            assert row_count == alert_count
            measure_under_load(dashboard, broker)
            peak_mb = dashboard.process.read_proc_field("status", "VmHWM") * 1024 / 1e6
    size_mb = (directory / "dashboard/history.sqlite").stat().st_size / 1e6
    print(f"  {peak_mb:8.0f} MB of memory at the peak; {size_mb:.0f} MB on disk")
    return max_latency_ms < MAX_LATENCY_MS and peak_mb < MAX_MEMORY_MB


def measure_under_load(dashboard, broker):
    """Measure alert latency while pages poll, and while eight request a year's report."""
    stop_event = threading.Event()

    def poll_fragments():
        digests = dict.fromkeys(["alarms", "rooms", "latest"], "")
        while not stop_event.wait(0.35):
            fragments = json.loads(dashboard.fetch_text(f"/live?{urlencode(digests)}"))
            digests |= {name: fragment["digest"] for name, fragment in fragments.items()}

    with ThreadPoolExecutor(CLIENT_COUNT + 8) as pool:
        poll_futures = [pool.submit(poll_fragments) for _ in range(CLIENT_COUNT)]
        try:
            time.sleep(2)
            latencies_ms = [
                measure_alert_latency_ms(dashboard, broker) for _ in range(REPEAT_COUNT)
            ]
            report_futures = [
                pool.submit(dashboard.fetch_text, "/report?range=365") for _ in range(8)
            ]
            loaded_latency_ms = measure_alert_latency_ms(dashboard, broker)
        finally:
            stop_event.set()
    assert all(report.result() for report in report_futures) and not any(
        p.exception() for p in poll_futures
    )
    print(
        f"  {max(latencies_ms):8.0f} ms at worst for an alert to be served, "
        f"with {CLIENT_COUNT} pages open"
    )
    print(f"  {loaded_latency_ms:8.0f} ms during eight reports of a year")


if __name__ == "__main__":
    passed = True
    for name in sys.argv[1:] or HISTORIES:
        print("{}: {:,} sensors, {:,} alerts, {:,} outages".format(name, *HISTORIES[name]))
        with tempfile.TemporaryDirectory() as temporary_directory:
            passed &= run_benchmark(Path(temporary_directory), *HISTORIES[name])
    sys.exit(0 if passed else f"over {MAX_LATENCY_MS} ms or {MAX_MEMORY_MB} MB")
