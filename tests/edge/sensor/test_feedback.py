"""Marks that arrive on `set/feedback` change what a running sensor reports."""

import json
import subprocess
import threading

import pytest

import shoutwatch
from rigs.baby import SENSOR_CONFIG, make_baby_scene, make_real_scream_scene
from rigs.waiting import wait_until
from shoutwatch.audio import synthesis
from shoutwatch.config import load_config
from shoutwatch.reporting.messages import MAX_PAYLOAD_BYTES
from shoutwatch.sensor.feedback import FeedbackWorker
from shoutwatch.site.store import MAX_MARKED_EPISODES, SiteStore, get_site_directory

FEEDBACK_TOPIC = "shoutwatch/yard/set/feedback"


def send_mark(site, episode, verdict):
    site.broker.publish(FEEDBACK_TOPIC, {"schema": 1, "episode": episode, "verdict": verdict})


def play_and_wait_for(site, scene, leaf):
    """Play `scene` in a new episode, and return the first new payload on `leaf`."""
    count = len(site.watcher.get_payloads(leaf))
    site.microphone.play(synthesis.synthesize_room_noise(60))
    site.microphone.play(scene)
    return site.watcher.wait_for_payloads(leaf, count + 1)[count]


def test_mark_suppresses_cry_until_withdrawn_offline(site, corpus):
    cry = make_baby_scene(corpus)
    sensor = site.start_sensor_and_wait(config=SENSOR_CONFIG)
    site.watcher.wait_for_feedback(enabled=True, state="active", marks={})
    episode = play_and_wait_for(site, cry, "ended")["episode"]
    send_mark(site, episode, "false")
    site.watcher.wait_for_feedback(marks={episode: "false"})
    site.watcher.wait_for_health(site_model="active", active=None)
    alert_count = len(site.watcher.get_payloads("alert"))

    suppressed = play_and_wait_for(site, cry, "suppressed")
    assert suppressed["episode"] != episode and "number" not in suppressed
    assert len(site.watcher.get_payloads("alert")) == alert_count
    scream = play_and_wait_for(site, make_real_scream_scene(corpus), "alert")
    assert scream["number"] == alert_count + 1

    sensor.kill()
    sensor = site.start_sensor_and_wait(config=SENSOR_CONFIG)
    play_and_wait_for(site, cry, "suppressed")
    assert sensor.stop() == 0
    send_mark(site, episode, "none")
    site.start_sensor_and_wait(config=SENSOR_CONFIG)
    site.watcher.wait_for_feedback(marks={})
    play_and_wait_for(site, cry, "alert")

    send_mark(site, suppressed["episode"], "real")
    site.watcher.wait_for_feedback(marks={suppressed["episode"]: "real"})


def test_disabled_feedback_is_rejected_and_stores_nothing(site):
    site.start_sensor_and_wait(config="control.feedback = false")
    site.play_scream()
    episode = site.watcher.wait_for_payloads("ended")[0]["episode"]
    send_mark(site, episode, "false")
    feedback = site.watcher.wait_for_feedback(enabled=False, marks={}, rejected=bool)
    assert "control.feedback" in feedback["rejected"][episode]
    assert not get_site_directory(site.state_directory, "yard").exists()


def test_flood_changes_nothing_and_alert_arrives(site):
    site.watcher = site.broker.watch("shoutwatch/yard/+")
    sensor = site.start_sensor_and_wait()
    lines = [json.dumps({"episode": f"e{index}", "verdict": "false"}) for index in range(1000)]
    lines += ["{", "[]", '{"episode": "../a", "verdict": "false"}', '{"episode": "a"}'] * 250
    lines.append(json.dumps({"episode": "last", "verdict": "real"}))
    command = ["mosquitto_pub", "-p", str(site.broker.port), "-h", "127.0.0.1", "-l"]
    subprocess.run([*command, "-t", FEEDBACK_TOPIC], input="\n".join(lines).encode(), check=True)
    site.play_scream()
    site.watcher.wait_for_payloads("ended")
    feedback = site.watcher.wait_for_feedback(marks={}, rejected=lambda marks: "last" in marks)
    assert "unknown episode" in feedback["rejected"]["last"] and len(feedback["rejected"]) == 100
    assert sensor.log.count("ignoring the feedback") == 1
    site.watcher.wait_for_health(site_model="none")


@pytest.fixture
def worker(tmp_path):
    settings = load_config(None, {"id": "yard", "state": tmp_path})
    return FeedbackWorker(settings, shoutwatch.detector(), lambda: None)


def test_blocked_store_blocks_no_caller(worker, monkeypatch):
    entered, released, calls = threading.Event(), threading.Event(), []

    def set_mark_slowly(_store, episode, verdict):
        calls.append((episode, verdict))
        entered.set()
        released.wait()

    monkeypatch.setattr(SiteStore, "set_mark", set_mark_slowly)
    thread = threading.Thread(target=worker.run, daemon=True)
    thread.start()
    worker.submit_message(b'{"episode": "a", "verdict": "false"}')
    wait_until(entered.is_set)
    for verdict in ["false", "none"] * 500 + ["real"]:
        worker.submit_message(json.dumps({"episode": "b", "verdict": verdict}).encode())
    worker.finish()
    released.set()
    thread.join()
    assert calls == [("a", "false"), ("b", "real")]


def test_largest_status_fits_consumer_limit(worker):
    for index in range(500):
        worker.submit_message(json.dumps({"episode": f"{index:064}", "verdict": "false"}).encode())
    worker.process_pending()
    marks = {f"{index:032}": "false" for index in range(MAX_MARKED_EPISODES)}
    assert len(json.dumps([marks, worker.status.rejected])) < MAX_PAYLOAD_BYTES - 1024
