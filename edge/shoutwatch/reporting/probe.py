"""Tests the broker as `run` would use it, without disconnecting a running sensor."""

import contextlib
from typing import NamedTuple

from shoutwatch.config import Settings
from shoutwatch.errors import ShoutwatchError
from shoutwatch.reporting.broker_errors import BrokerError
from shoutwatch.reporting.connection import Connection
from shoutwatch.reporting.delivery import connect_as_sensor, make_client_id
from shoutwatch.reporting.discovery import build_discovery_payload
from shoutwatch.reporting.login import Login, read_login
from shoutwatch.reporting.messages import parse_message
from shoutwatch.reporting.payloads import Payload, encode_payload
from shoutwatch.reporting.topics import make_discovery_topic, make_topic

MAX_HEALTH_BYTES = 1280  # approximately; an alert is less than half that size
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class ProbeResult(NamedTuple):
    failure: str | None
    warnings: list[str]
    health: Payload  # of the running sensor, if there is one


def probe_broker(settings: Settings) -> ProbeResult:
    """Connect with `settings`, publish an empty message, and check the broker's limits."""
    sensor_id = settings.id
    health: Payload = {}
    try:
        login = read_login(settings)
        client_id, health = _detect_running_sensor(login, sensor_id)
        with contextlib.closing(connect_as_sensor(login, sensor_id, client_id)) as connection:
            # Empty and retained, so that the broker stores nothing.
            refusal = connection.publish(make_topic(sensor_id, "doctor"), b"", retain=True)
    except ShoutwatchError as error:
        return ProbeResult(str(error), [], health)
    if not connection.is_within_size_limit(
        make_topic(sensor_id, "health"), bytes(MAX_HEALTH_BYTES)
    ):
        failure = (
            f"{login.broker} takes packets of {connection.limits.max_packet_bytes} bytes at most"
        )
        return ProbeResult(f"{failure}; raise its max_packet_size to 16384", [], health)
    if refusal := refusal or health.get("refused"):
        advice = (
            format_acl_advice(sensor_id) if "authorized" in str(refusal) else "check its limits"
        )
        return ProbeResult(f"{login.broker} refused a message ({refusal!a}); {advice}", [], health)
    return ProbeResult(None, _collect_warnings(settings, login, connection), health)


def format_acl_advice(sensor_id: str) -> str:
    return f"the broker's ACL must let this user write {make_topic(sensor_id, '+')}"


def _detect_running_sensor(login: Login, sensor_id: str) -> tuple[str, Payload]:
    """Return the client id to test (the sensor's, unless it may be in use) and its health."""
    probe_client_id = f"{make_client_id(sensor_id)}.doctor"
    payloads_by_kind: dict[str, Payload] = {}
    try:
        with contextlib.closing(Connection(login, probe_client_id)) as connection:
            connection.subscribe(
                {make_topic(sensor_id, "status"): 0, make_topic(sensor_id, "health"): 0}
            )
            while len(payloads_by_kind) < 2 and (message := connection.receive(0.3)):
                with contextlib.suppress(ValueError):
                    _, kind, payloads_by_kind[kind] = parse_message(
                        message.topic, bytes(message.payload)
                    )
    except BrokerError:  # the broker may accept only the sensor's client id
        return make_client_id(sensor_id), {}
    if (
        payloads_by_kind.get("status") == {"status": "online"}
        or not connection.limits.retain_available
    ):
        return probe_client_id, payloads_by_kind.get("health", {})
    return make_client_id(sensor_id), {}


def _collect_warnings(settings: Settings, login: Login, connection: Connection) -> list[str]:
    limits = connection.limits
    discovery_payload = encode_payload(build_discovery_payload(settings))
    too_large = not connection.is_within_size_limit(
        make_discovery_topic(settings.id), discovery_payload
    )
    is_password_exposed = (
        login.password and not login.tls and login.broker.host not in _LOOPBACK_HOSTS
    )
    warnings = {
        "the password travels unencrypted; use mqtts://": is_password_exposed,
        "it retains nothing, so a consumer that starts later cannot tell that a sensor is "
        "offline; set retain_available true": not limits.retain_available,
        "it allows only QoS 0, so it hides refusals, and keeps no alerts for a consumer that is "
        "away; set max_qos 1": not limits.max_qos,
        "it has no subscription identifiers, so feedback that is sent while the sensor is offline "
        "is not queued": not limits.subscription_ids_available and settings.control.feedback,
        f"Home Assistant's discovery message is over its limit of {limits.max_packet_bytes} bytes; "
        "raise its max_packet_size to 16384": too_large and settings.mqtt.home_assistant,
    }
    return [text for text, applies in warnings.items() if applies]
