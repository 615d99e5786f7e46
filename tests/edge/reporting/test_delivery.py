"""No alert is lost when the broker, the process or the disk fails."""

import resource
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rigs.site import make_long_scream_scene
from rigs.waiting import wait_until
from shoutwatch.config import load_config
from shoutwatch.package_data import get_data_directory
from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch.reporting.outbox import Outbox
from shoutwatch.reporting.publisher import BrokerPublisher
from shoutwatch.sensor.call_queue import CallQueue

ALLOW_ALL_ACL = "topic readwrite #\n"


def make_acl_denying(leaf):
    leaves = {"alert", "ended", "last_alert", "status", "health", "feedback", "doctor"} - {leaf}
    return "topic read #\n" + "".join(f"topic write shoutwatch/yard/{name}\n" for name in leaves)


def wait_for_logged_ids(sensor, count):
    sensor.wait_for_log(", id ", count)
    return [line.split()[-1] for line in sensor.log.splitlines() if ", id " in line]


def test_alerts_persist_in_order_across_outage_and_kill(site):
    sensor = site.start_sensor_and_wait()
    site.play_scream()
    site.watcher.wait_for_payloads("ended")
    site.broker.stop()
    site.play_scream()
    site.play_scream()
    ids = wait_for_logged_ids(sensor, 3)
    sensor.kill()
    restart_time = format_rfc3339(time.time())
    site.broker.start()
    site.start_sensor()
    wait_until(lambda: {end["id"] for end in site.watcher.get_payloads("ended")} == set(ids))
    alerts = list({alert["id"]: alert for alert in site.watcher.get_payloads("alert")}.values())
    assert [alert["id"] for alert in alerts] == ids
    assert alerts[1]["late"] and alerts[2]["late"]
    site.watcher.wait_for_health(queued=0, microphone="ok", time=lambda sent: sent > restart_time)
    assert alerts[0]["time"] < alerts[1]["time"] < alerts[2]["time"] < restart_time
    site.play_scream()
    wait_until(lambda: site.watcher.get_payloads("alert")[-1]["id"] not in ids)
    assert site.watcher.get_payloads("alert")[-1]["episode"] == alerts[0]["episode"]


def test_resends_unacknowledged_alert(site):
    sensor = site.start_sensor_and_wait()
    site.broker.send_signal(signal.SIGSTOP)
    site.play_scream()
    ids = wait_for_logged_ids(sensor, 1)
    site.broker.send_signal(signal.SIGKILL)
    site.broker.start()
    (alert,) = site.broker.watch().wait_for_payloads("last_alert")
    assert (alert["id"], alert["late"]) == (ids[0], True)


def test_restart_ends_interrupted_event(site):
    sensor = site.start_sensor_and_wait()
    site.microphone.play(make_long_scream_scene(), unpaced=False, wait=False)
    (alert,) = site.watcher.wait_for_payloads("alert")
    sensor.kill()
    assert site.watcher.wait_for_payloads("status", 2) == ["online", "offline"]
    site.create_microphone()
    site.start_sensor()
    (ended,) = site.watcher.wait_for_payloads("ended")
    assert (ended["id"], ended["interrupted"]) == (alert["id"], True)


def test_refused_alert_is_queued_and_reported(site):
    site.start_broker(acl=make_acl_denying("alert"))
    site.start_sensor_and_wait(config="mqtt.home_assistant = false")
    site.play_scream()
    site.watcher.wait_for_health(queued=1, refused="shoutwatch/yard/alert: Not authorized")
    doctor = site.start_command("doctor", "--seconds", 0.1)
    assert doctor.wait() == 1 and "Not authorized" in doctor.stdout and "ACL" in doctor.stdout
    assert not site.watcher.get_payloads("ended")
    site.broker.set_acl(ALLOW_ALL_ACL)
    assert site.watcher.wait_for_payloads("alert")[0]["late"]
    site.watcher.wait_for_health(queued=0, refused=None)


def test_refused_topics_do_not_block_alerts(site):
    site.start_broker(acl=make_acl_denying("ended"))
    site.start_sensor_and_wait()
    site.play_scream()
    site.play_scream()
    site.watcher.wait_for_payloads("alert", 2)
    site.watcher.wait_for_health(refused=lambda text: text and "ended" in text and "config" in text)


def test_full_outbox_counts_dropped_alerts(site):
    sensor = site.start_sensor_and_wait(config="mqtt.max_queued = 1")
    site.broker.stop()
    site.play_scream()
    site.play_scream()
    ids = wait_for_logged_ids(sensor, 2)
    site.broker.start()
    assert [alert["id"] for alert in site.watcher.wait_for_payloads("alert")] == ids[1:]
    site.broker.watch().wait_for_health(dropped=1)


@pytest.mark.parametrize("disk", ["full", "unwritable"])
def test_delivers_alerts_despite_disk_failure(site, disk):
    if disk == "unwritable":
        site.state_directory.touch()
    sensor = site.start_sensor_and_wait()
    if disk == "full":
        resource.prlimit(sensor.popen.pid, resource.RLIMIT_FSIZE, (0, 0))
    site.play_scream()
    site.watcher.wait_for_payloads("ended")
    assert len(site.watcher.get_payloads("alert")) == 1
    site.watcher.wait_for_health(storage_error=bool, queued=0)


def test_shipped_acl_isolates_sensor_topics(site):
    users = {"yard": "a", "hall": "b", "homeassistant": "c"}
    acl = (get_data_directory("deploy") / "mosquitto/acl").read_text()
    site.start_broker(users=users, acl=acl, default_user="homeassistant")
    site.start_sensor_and_wait(env={"SHOUTWATCH_MQTT_PASSWORD": "a"})
    for topic in (
        "shoutwatch/yard/alert",
        "shoutwatch/yard/set/test",
        "homeassistant/device/yard/config",
    ):
        site.broker.publish(topic, "forged", user="hall")
    site.broker.publish("shoutwatch/yard/set/test", "")
    site.watcher.wait_for_payloads("ended")
    site.watcher.wait_for_health(refused=None)
    assert site.watcher.get_payloads("config") and "forged" not in site.watcher.stdout


def test_shipped_acl_lets_only_consumers_acknowledge_and_mark(site):
    users = {name: name for name in ("yard", "hall", "alerts", "homeassistant")}
    acl = (get_data_directory("deploy") / "mosquitto/acl").read_text()
    site.start_broker(users=users, acl=acl)
    watcher = site.broker.watch("shoutwatch/#", user="alerts")
    for user in users:
        for leaf in "set/disarm", "acknowledge", "set/feedback":
            site.broker.publish(f"shoutwatch/yard/{leaf}", user, user=user)
    assert watcher.wait_for_payloads("feedback", 2) == ["alerts", "homeassistant"]
    assert watcher.get_payloads("acknowledge") == ["alerts", "homeassistant"]
    assert watcher.get_payloads("disarm") == ["homeassistant"]


def test_shipped_acl_allows_documented_command(site):
    acl = (get_data_directory("deploy") / "mosquitto/acl").read_text()
    site.start_broker(users={"yard": "a", "homeassistant": "PASSWORD"}, acl=acl)
    manual = (Path(__file__).parents[3] / "docs/mqtt.md").read_text().splitlines()
    (command,) = [line.split() for line in manual if line.startswith("mosquitto_pub")]
    sensor = site.broker.watch("shoutwatch/yard/set/+", user="yard")
    subprocess.run([*command, "-h", "127.0.0.1", "-p", str(site.broker.port)], check=True)
    assert sensor.wait_for_payloads("disarm") == ["30"]


def test_alerts_overtake_flood_of_commands(site):
    """The commands are queued first, so the PUBACK of `status` or an alert comes after them all."""
    settings = load_config(
        None, {"id": "yard", "mqtt.broker": site.broker.url, "state": site.directory}
    )
    watcher = site.broker.watch("shoutwatch/yard/alert", "shoutwatch/yard/status")
    publisher = BrokerPublisher(settings, Outbox(site.directory / "o", 9))
    command_count, flood_ready, alerts_received = 0, threading.Event(), threading.Event()

    def on_command(_name, _payload):
        nonlocal command_count
        command_count += 1
        if command_count == 1:
            flood_ready.wait()
        elif command_count == 100:
            alerts_received.wait()

    publisher.start(CallQueue().spawn_thread, on_command)
    watcher.wait_for_payloads("status")
    arguments = "-h", "127.0.0.1", "-p", str(site.broker.port), "-t", "shoutwatch/yard/set/feedback"
    subprocess.run(["mosquitto_pub", *arguments, "-m", "x", "--repeat", "300"], check=True)
    for alert_id in "abc":
        publisher.publish_alert({"id": alert_id}, {"id": alert_id}, [])
    flood_ready.set()
    watcher.wait_for_payloads("alert", 3)  # while the delivery thread is blocked within the flood
    alerts_received.set()
    publisher.finish(40)
    watcher.wait_for_payloads("status", 2)
    assert [alert["id"] for alert in watcher.get_payloads("alert")] == ["a", "b", "c"]


def test_finish_waits_for_queued_alerts(site):
    settings = load_config(None, {"id": "yard", "mqtt.broker": site.broker.url})
    publisher = BrokerPublisher(settings, Outbox(site.directory / "o", 9))
    site.broker.stop()
    publisher.publish_alert({"id": "a"}, {"id": "a"}, [])
    with ThreadPoolExecutor() as pool:
        publisher.start(CallQueue().spawn_thread, print)
        finished = pool.submit(publisher.finish, 40)
        site.broker.start()
        finished.result()
    assert site.broker.watch().wait_for_payloads("last_alert")[0]["id"] == "a"
