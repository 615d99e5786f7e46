"""Long runs against real Mosquitto and libasound. Each prints its figures and asserts its target.

make soak, or: PYTHONPATH=tests python tests/soak/soak.py restarts|faults|memory|fleet
"""

import collections
import random
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from paho.mqtt import client as paho

from rigs.microphone import mix_with_room_noise
from rigs.process import start_shoutwatch
from rigs.site import SensorSite, make_long_scream_scene, make_scream_scene
from rigs.waiting import wait_until
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.config import load_config
from shoutwatch.detection.events import Event
from shoutwatch.reporting.clock import Clock
from shoutwatch.reporting.payloads import PayloadBuilder, encode_payload


def start_subscriber(site):
    flags = "--json", "--ended", "--broker", site.broker.url, "--state", site.directory / "desk"
    subscriber = site.enter_context(start_shoutwatch("alerts", *flags))
    subscriber.wait_for_log("following")
    return subscriber


def get_ids_with_field(subscriber, field):
    return [line["id"] for line in subscriber.json_lines if field in line]


def run_restarts_soak(site, alert_count=1000, restart_count=50):
    rng, subscriber, logs = random.Random(0), start_subscriber(site), ""
    site.create_microphone()
    sensor = site.start_command("run")
    # Half of the kills happen during a broker outage.
    failures = ["broker", "kill", "both"] * (restart_count // 2)
    rng.shuffle(failures)
    # Two extra screams, because a kill loses the audio that has not been scored yet.
    burst = np.tile(make_scream_scene(), alert_count // len(failures) + 2)
    for number, failure in enumerate(failures, 1):
        logged_count = sensor.log.count(", id ")
        site.microphone.play(burst, wait=False)
        # Inject the failure while alerts are in flight.
        sensor.wait_for_log(", id ", logged_count + 1)
        time.sleep(rng.uniform(0, 0.05))
        if failure != "kill":
            site.broker.stop()
        if failure != "broker":
            sensor.kill()
            logs += sensor.log
            sensor = site.start_command("run")
        connection_count = sensor.log.count("connected to")
        site.microphone.wait_until_played()
        if failure != "kill":
            site.broker.start()
        sensor.wait_for_log("connected to", connection_count + 1 if failure == "broker" else 1)
        print(f"\r{number} of {len(failures)} failures", end="", file=sys.stderr)
    site.microphone.set_fault("unplugged")
    sensor.wait_for_log("microphone absent")
    # Health can overtake events that the sensor has yet to store, but a test alert cannot.
    site.broker.watch("+/+/health").wait_for_health(microphone="absent")
    site.broker.publish("shoutwatch/yard/set/test", "")
    wait_until(lambda: '"event_type":"test"' in subscriber.stdout, "the last alert", 120)
    # An alert is logged once it is in the outbox, so a kill can leave it delivered but unlogged.
    logged_ids = re.findall(r", id (\w+)", logs + sensor.log)
    received_alerts = [line for line in subscriber.json_lines if "score" in line]
    ids = [line["id"] for line in received_alerts]
    wait_until(
        lambda: len(get_ids_with_field(subscriber, "duration_s")) >= len(ids), "every alert's end"
    )
    print(f"\n{received_alerts[-1]['number']} alerts reached the outbox, and {len(ids)} were shown")
    late_count = sum(alert["late"] for alert in received_alerts)
    print(f"{restart_count} broker restarts, {restart_count} kills, {late_count} alerts late")
    assert len(ids) >= alert_count, "the model raised too few alerts"
    assert set(logged_ids) <= set(ids), f"{len(set(logged_ids) - set(ids))} lost"
    numbers = [alert["number"] for alert in received_alerts]
    assert numbers == list(range(1, len(numbers) + 1)), "alerts are repeated or out of order"
    assert sorted(get_ids_with_field(subscriber, "duration_s")) == sorted(ids)
    assert '"missing"' not in subscriber.stdout


def run_faults_soak(site):
    sensor = site.start_sensor_and_wait()
    for fault in "unplugged", "busy", "stalled", "hanging", "zeros", "stuck at zero":
        site.watcher.wait_for_health(microphone="ok", active=None)
        if fault == "busy":  # EBUSY occurs only when the device is opened
            site.microphone.set_fault("unplugged")
            site.watcher.wait_for_health(microphone="absent")
        start_s = time.monotonic()
        site.microphone.set_fault(fault)
        state = "busy" if fault == "busy" else lambda state: state != "ok"
        site.watcher.wait_for_health(microphone=state)
        recovery_s = time.monotonic()
        site.microphone.set_fault(None)
        site.watcher.wait_for_health(microphone="ok")
        count = len(site.watcher.get_payloads("alert"))
        site.microphone.play(make_long_scream_scene()[: 3 * RATE_HZ], unpaced=False, wait=False)
        site.watcher.wait_for_payloads("alert", count + 1)
        reported_s, resumed_s = recovery_s - start_s, time.monotonic() - recovery_s
        print(
            f"{fault:14} in health after {reported_s:.1f} s; alert {resumed_s:.1f} s after return"
        )
        assert reported_s < 5 and resumed_s < 5
        site.microphone.play(synthesis.synthesize_room_noise(5))
    site.microphone.set_fault("hanging")
    site.watcher.wait_for_health(microphone="stalled")
    start_s = time.monotonic()
    assert sensor.stop() == 0
    print(f"SIGTERM with a hanging microphone: {time.monotonic() - start_s:.1f} s")
    assert time.monotonic() - start_s < 2


def run_memory_soak(site, hours=24):
    background = np.concatenate(
        [
            mix_with_room_noise(synthesis.synthesize_speech(), synthesis.synthesize_beeps()),
            make_scream_scene(),
            synthesis.synthesize_room_noise(160),
        ]
    )
    site.create_microphone(rate_hz=48_000, background=background, unpaced=True)
    sensor, sizes_kb = site.start_sensor_and_wait(), []
    for seconds in [600, *range(3600, hours * 3600 + 1, 3600)]:
        wait_until(lambda s=seconds: site.microphone.seconds_read >= s, timeout_s=3600)
        sizes_kb.append(sensor.read_proc_field("status", "VmRSS"))
        print(f"{seconds / 3600:4.1f} h: {sizes_kb[-1]} KiB", file=sys.stderr)
    alert_count = len(site.watcher.get_payloads("alert"))
    print(
        f"RSS {sizes_kb[0]} KiB after 10 minutes, at most {max(sizes_kb)} KiB; {alert_count} alerts"
    )
    assert max(sizes_kb) - sizes_kb[0] < 2e6 / 1024 and alert_count > 10 * hours


def run_fleet_soak(site, sensor_count=500, alerts_per_second=1000, duration_s=60):
    subscriber, senders = start_subscriber(site), []
    for number in range(sensor_count):
        settings = load_config(None, {"id": f"s{number}"})
        client = paho.Client(paho.CallbackAPIVersion.VERSION2, settings.id, protocol=paho.MQTTv5)
        client.connect("127.0.0.1", site.broker.port, keepalive=600)
        client.publish(f"shoutwatch/{settings.id}/status", b"online", retain=True)
        senders.append((settings.id, client, PayloadBuilder(settings, Clock(), None)))
    sent_ids, messages = [], []
    for name, client, builder in senders * (alerts_per_second * duration_s // sensor_count):
        alert = builder.build_alert(Event("scream", 0, 1, 1, 5, 5, -20), "simulated")
        number = len(messages) // sensor_count + 1
        alert |= {"series": "2020-01-01T00:00:00.000Z", "number": number}
        messages.append((client, f"shoutwatch/{name}/alert", encode_payload(alert)))
        sent_ids.append(alert["id"])
    start_s = time.monotonic()
    for number, (client, topic, data) in enumerate(messages):
        if (early_s := start_s + number / alerts_per_second - time.monotonic()) > 0:
            time.sleep(early_s)
        client.loop_read()  # consume the previous PUBACK, without waiting for it
        client.publish(topic, data, qos=1)
    end_s = time.monotonic()

    def count_shown_alerts():
        time.sleep(0.5)  # reading 20 MB of output more often would starve the subscriber
        return subscriber.stdout.count('"score"')

    wait_until(
        lambda: count_shown_alerts() >= len(sent_ids),
        lambda: f"the subscriber, which showed {count_shown_alerts()} of {len(sent_ids)} alerts",
        120,
    )
    print(f"{len(sent_ids)} alerts from {sensor_count} sensors in {end_s - start_s:.1f} s")
    cpu_s = int(Path(f"/proc/{subscriber.popen.pid}/schedstat").read_text().split()[0]) / 1e9
    print(f"all shown {time.monotonic() - end_s:.1f} s later, for {cpu_s:.1f} s of CPU", end=" ")
    print(f"and {subscriber.read_proc_field('status', 'VmHWM')} KiB")
    assert collections.Counter(get_ids_with_field(subscriber, "score")) == collections.Counter(
        sent_ids
    )
    assert '"missing"' not in subscriber.stdout
    assert end_s - start_s < duration_s + 1, "this machine is too busy to send at that rate"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, SensorSite(Path(directory)) as sensor_site:
        {
            "restarts": run_restarts_soak,
            "faults": run_faults_soak,
            "memory": run_memory_soak,
            "fleet": run_fleet_soak,
        }[sys.argv[1]](sensor_site)
