"""The Subscriber that `alerts` and the dashboard share, against Mosquitto."""

import contextlib
import threading

import pytest

from rigs.waiting import wait_until
from shoutwatch.config import load_config
from shoutwatch.reporting.connection import Connection
from shoutwatch.reporting.login import read_login
from shoutwatch.reporting.payloads import HEALTH_EXPIRY_S
from shoutwatch.subscriber.connections import EVENT_KINDS
from shoutwatch.subscriber.deduplication import Deduplicator
from shoutwatch.subscriber.fleet import Fleet
from shoutwatch.subscriber.responses import make_acknowledgement, make_feedback
from shoutwatch.subscriber.session import Session, Subscriber

EVENT = {"sensor": "hall", "id": "a", "episode": "e", "time": "2030-01-02T03:04:05Z", "score": 5}
ALERT = EVENT | {"event_type": "scream"}
CLIENT_ID = "consumer"


@pytest.fixture
def login(site):
    site.start_broker(extra_config="queue_qos0_messages true")  # as EMQX does by default
    return read_login(load_config(None, {"mqtt.broker": site.broker.url}))


@contextlib.contextmanager
def run_subscriber(login, kinds=("alert",), on_poll=None):
    """Yield the growing list of (kind, or a notice's condition; payload), once subscribed."""
    messages = []

    def record_message(kind, payload):
        messages.append((payload.get("notice", kind), payload))

    subscriber = Subscriber(Fleet(), kinds, record_message, on_poll)
    session = Session(CLIENT_ID, 600, Deduplicator(None))
    thread = threading.Thread(target=subscriber.run, args=[login, session])
    thread.start()
    try:
        wait_until(lambda: messages)
        yield messages
    finally:
        subscriber.stop()
        thread.join()


def wait_for_kind(messages, kind, count=1):
    """Return all kinds received so far, once `kind` has occurred `count` times."""

    def list_kinds():
        return [received_kind for received_kind, _ in messages]

    wait_until(lambda: list_kinds().count(kind) >= count, list_kinds)
    return list_kinds()


def test_delivers_requested_kinds_in_order(site, login):
    site.broker.publish("shoutwatch/hall/acknowledge", {"episode": "retained"}, retain=True)
    payloads = {
        "suppressed": ALERT | {"suppressed": True},
        "sound": EVENT | {"event_type": "baby_cry"},
        "sound_ended": EVENT | {"event_type": "baby_cry", "duration_s": 40},
        "acknowledge": {"episode": "e"},
        "set/feedback": make_feedback("e", "false"),
        "alert": ALERT,
    }
    with run_subscriber(login, EVENT_KINDS) as messages:
        site.broker.publish("shoutwatch/hall/acknowledge", {"alert": "no episode"})
        for kind, payload in payloads.items():
            for _ in range(2):
                site.broker.publish(f"shoutwatch/hall/{kind}", payload)
        assert wait_for_kind(messages, "alert") == [
            *("broker_ok", "suppressed", "sound", "sound_ended"),
            *("acknowledge", "acknowledge", "set/feedback", "set/feedback", "alert"),
        ]
    assert {payload["sensor"] for _, payload in messages[1:]} == {"hall"}


def test_delivers_retained_feedback(site, login):
    feedback = {"enabled": True, "state": "active", "marks": {"e": "false"}, "rejected": {}}
    site.broker.publish("shoutwatch/hall/feedback", feedback, retain=True)
    with run_subscriber(login, ("alert", "feedback")) as messages:
        wait_for_kind(messages, "feedback")
    assert messages[-1][1]["marks"] == {"e": "false"}


def test_on_poll_publishes(login):
    refusals = []

    def publish_once(publish):
        if not refusals:
            acknowledgement = make_acknowledgement("e", "a", "dashboard")
            refusals.append(publish("hall", "acknowledge", acknowledgement))

    with run_subscriber(login, ("alert", "acknowledge"), publish_once) as messages:
        wait_for_kind(messages, "acknowledge")
    assert refusals == [None]
    assert messages[-1][1].items() >= {"episode": "e", "alert": "a", "by": "dashboard"}.items()


def test_heartbeats_and_unrequested_sounds_stay_out_of_the_backlog(site, login):
    with contextlib.closing(Connection(login, CLIENT_ID, None, 600)) as earlier_run:
        earlier_run.subscribe({"shoutwatch/+/health": 0, "shoutwatch/+/sound": 1})
    with run_subscriber(login):
        pass
    site.broker.publish("shoutwatch/hall/health", {"microphone": "ok"})
    site.broker.publish("shoutwatch/hall/status", "online")
    site.broker.publish("shoutwatch/hall/sound", EVENT | {"event_type": "dog_bark"})
    site.broker.publish("shoutwatch/hall/alert", ALERT)
    with contextlib.closing(Connection(login, CLIENT_ID, None, 600)) as backlog:
        assert wait_until(lambda: backlog.receive(0.1)).topic == "shoutwatch/hall/alert"


def test_retained_online_is_not_trusted_after_broker_restart(site, login):
    with run_subscriber(login) as messages:
        with contextlib.closing(Connection(login)) as sensor:
            sensor.publish("shoutwatch/hall/status", b"online", True)
            # The remaining expiry of a heartbeat that is 20 s old.
            health = b'{"microphone": "ok"}'
            sensor.publish("shoutwatch/hall/health", health, True, HEALTH_EXPIRY_S - 20)
        wait_for_kind(messages, "ok")
        site.broker.stop()
        site.broker.start()
        wait_for_kind(messages, "broker_ok", 2)
        site.broker.publish("shoutwatch/yard/status", "offline")  # follows the retained messages
        assert wait_for_kind(messages, "offline")[-2:] == ["broker_ok", "offline"]
