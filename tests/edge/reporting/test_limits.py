"""A sensor respects the limits that its broker advertises, and `doctor` reports them."""

import pytest

from rigs.waiting import wait_until
from shoutwatch.config import load_config
from shoutwatch.reporting.connection import Connection
from shoutwatch.reporting.login import read_login
from shoutwatch.reporting.probe import probe_broker


def make_sensor_settings(site):
    return load_config(None, {"id": "yard", "mqtt.broker": site.broker.url})


@pytest.mark.parametrize(
    ("limit", "warning"),
    [
        ("retain_available false", "retain_available"),
        ("max_qos 0", "max_qos"),
        ("max_packet_size 1500", "discovery"),
    ],
)
def test_respects_and_warns_of_broker_limits(site, limit, warning):
    site.start_broker(extra_config=limit)
    probe = probe_broker(make_sensor_settings(site))
    assert not probe.failure and warning in " ".join(probe.warnings)
    sensor = site.start_sensor_and_wait()
    site.broker.publish("shoutwatch/yard/set/test", "")
    site.watcher.wait_for_payloads("ended")
    site.watcher.wait_for_health(queued=0)
    probe_broker(make_sensor_settings(site))
    assert sensor.stop() == 0
    wait_until(lambda: site.watcher.get_payloads("status")[-1] == "offline")
    assert site.watcher.get_payloads("status").count("offline") == 1
    assert len(site.watcher.get_payloads("alert")) == 1 and sensor.log.count("connected to") == 1


def test_tolerates_unadvertised_size_limit(site):
    site.start_broker(extra_config="message_size_limit 1500")
    sensor = site.start_sensor_and_wait()
    site.watcher.wait_for_health(refused=lambda text: text and "config" in text)
    site.broker.publish("shoutwatch/yard/set/test", "")
    site.watcher.wait_for_payloads("ended")
    assert sensor.log.count("connected to") <= 4


def test_probe_fails_on_small_packet_limit(site):
    site.start_broker(extra_config="max_packet_size 300")
    assert "max_packet_size" in probe_broker(make_sensor_settings(site)).failure


def test_probe_uses_sensor_client_id(site):
    site.start_broker(
        acl="pattern readwrite shoutwatch/%c/#\n", extra_config="clientid_prefixes shoutwatch-"
    )
    assert "ACL" in probe_broker(make_sensor_settings(site)).failure
    site.broker.set_acl("topic readwrite #\n")
    wait_until(lambda: not probe_broker(make_sensor_settings(site)).failure)


def test_adopts_server_keepalive(site):
    site.start_broker(extra_config="max_keepalive 10\nlog_type all")
    connection = Connection(read_login(make_sensor_settings(site)), "a")
    connection.close()
    assert connection.limits.keepalive_s == 10
    wait_until(lambda: site.broker.log.count("New client connected") == 2)
    assert "k10" in site.broker.log.split("New client connected")[2]
