"""MQTT topic names. The config validates that a sensor id is a single literal topic level."""

ROOT_TOPIC = "shoutwatch"
HOME_ASSISTANT_STATUS_TOPIC = "homeassistant/status"


def make_topic(sensor_id: str, leaf: str) -> str:
    return f"{ROOT_TOPIC}/{sensor_id}/{leaf}"


def make_discovery_topic(sensor_id: str) -> str:
    return f"homeassistant/device/{sensor_id}/config"


def list_retained_topics(sensor_id: str) -> list[str]:
    """Return every topic on which the sensor `sensor_id` publishes a retained message."""
    leaves = ("status", "health", "last_alert", "feedback")
    return [make_discovery_topic(sensor_id), *(make_topic(sensor_id, leaf) for leaf in leaves)]
