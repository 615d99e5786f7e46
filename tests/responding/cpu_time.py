"""Prints the CPU time that `alerts --notify` takes for bursts of alerts from 30 sensors.

Run it as `PYTHONPATH=tests python tests/responding/cpu_time.py`.
"""

import contextlib
import os
import tempfile
import time
from pathlib import Path

from rigs.broker import MosquittoBroker
from rigs.notification_receiver import NotificationReceiver
from rigs.process import start_shoutwatch
from rigs.waiting import wait_until
from shoutwatch.config import load_config
from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch.reporting.connection import Connection
from shoutwatch.reporting.login import read_login
from shoutwatch.reporting.payloads import encode_payload

SENSOR_COUNT = 30
ALERT_COUNTS = (300, 3000)


def read_cpu_time_s(process):
    fields_from_third = Path(f"/proc/{process.popen.pid}/stat").read_text().rpartition(")")[2]
    user_ticks, system_ticks = map(int, fields_from_third.split()[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


def measure_burst(directory, alert_count):
    """Each alert starts a new episode, so none is dropped as a repeat."""
    with contextlib.ExitStack() as stack:
        broker = stack.enter_context(MosquittoBroker(directory / "broker"))
        receiver = stack.enter_context(NotificationReceiver())
        flags = "--broker", broker.url, "--state", directory, "--notify", receiver.make_url("phone")
        pager = stack.enter_context(start_shoutwatch("alerts", *flags))
        pager.wait_for_log("following")
        startup_s = read_cpu_time_s(pager)
        sender = Connection(read_login(load_config(None, {"mqtt.broker": broker.url})))
        stack.callback(sender.close)
        for index in range(alert_count + 1):
            sensor = f"room{index % SENSOR_COUNT}" if index < alert_count else "last"
            alert = {"sensor": sensor, "id": str(index), "event_type": "scream", "score": 5}
            alert |= {"time": format_rfc3339(time.time()), "over_talk_db": 20.0}
            sender.publish(f"shoutwatch/{sensor}/alert", encode_payload(alert))
        wait_until(
            lambda: any("last:" in entry["message"] for entry in receiver.notifications),
            timeout_s=300,
        )
        print(
            f"{alert_count} alerts, {len(receiver.notifications)} notifications: "
            f"{read_cpu_time_s(pager) - startup_s:.2f} s of CPU after {startup_s:.2f} s to start, "
            f"{pager.read_proc_field('status', 'VmHWM') // 1024} MiB"
        )


if __name__ == "__main__":
    for count in ALERT_COUNTS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            measure_burst(Path(temporary_directory), count)
