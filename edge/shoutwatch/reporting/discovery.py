"""The MQTT discovery message that adds a sensor to Home Assistant as a device."""

from collections.abc import Iterable

from shoutwatch import __version__
from shoutwatch.config import Settings
from shoutwatch.detection.bundle import SENSITIVITIES, TARGETS
from shoutwatch.reporting.controls import MAX_DISARM_MINUTES
from shoutwatch.reporting.payloads import EVENT_TYPES, HEALTH_EXPIRY_S, Payload
from shoutwatch.reporting.replay import MAX_REPLAYED_ALERTS
from shoutwatch.reporting.topics import make_topic

SWITCH_OFF_MINUTES = 60
HISTORY_LENGTH = MAX_REPLAYED_ALERTS + 10  # with a margin for alerts that overtake a replay

# Each event entity keeps its latest events in the attribute `history`, which Home Assistant
# restores after a restart. The templates drop repeats by it, and it is the blueprint's only state.
# In them, `v` is the payload. A template without output fires no event.
_EVENT_TEMPLATE = """
{{% set v = value_json if value_json is defined and value_json is mapping else {{}} %}}
{{% set history = state_attr(entity_id, 'history') or [] %}}
{{% set received = now().timestamp() %}}
{{% if {condition} %}}
{{{{ dict({attributes}, history=(history + [dict({entry}, received=received)])[-{length}:])
| to_json }}}}
{{% endif %}}
"""
# Home Assistant's recorder stores at most 16 KB of attributes, so ids are shortened.
_ALERT_TEMPLATE_PARTS = {
    "condition": "v.id is string and v.id[:12] not in history | map(attribute='id')",
    "attributes": "v",
    "entry": "id=v.id[:12], episode=v.get('episode'), type=v.event_type, late=v.get('late'), "
    "time=as_timestamp(v.time, none) if v.get('time_synced') else none, "
    "talk_db=v.get('over_talk_db'), quiet_db=v.get('over_quiet_db')",
}
# These two have no `episode` attribute, which an earlier blueprint takes as the mark of an alert.
_ACKNOWLEDGEMENT_TEMPLATE_PARTS = {
    "condition": "v.episode is string",
    "attributes": "event_type='acknowledged', by=(v.get('by') or '') | string | truncate(32)",
    "entry": "type='acknowledged', episode=v.episode[:64], false_alarm=v.get('verdict') == 'false',"
    " alert=((v.get('alert') or '') | string)[:12]",
}
_SPEAKER_TEMPLATE_PARTS = {
    "condition": "v.get('speaker') and v.speaker not in "
    "history | selectattr('episode', 'eq', v.episode) | map(attribute='speaker')",
    "attributes": "event_type='identified', speaker=v.speaker",
    "entry": "type='identified', episode=v.episode, speaker=v.speaker",
}


def build_discovery_payload(settings: Settings, announced_labels: Iterable[str] = ()) -> Payload:
    """Describe the entities for `settings`, and remove those of other `announced_labels`."""
    sensor_id = settings.id
    availability = {"availability_topic": make_topic(sensor_id, "status")}
    stateful_entities = _make_state_entities(settings) | _make_control_entities(settings)
    entities = {key: entity | availability for key, entity in stateful_entities.items()}
    # Events have no availability topic: a return from "unavailable" would look like a new event.
    entities |= _make_event_entities(sensor_id)
    components = {
        key: {"unique_id": f"shoutwatch_{sensor_id}_{key}", **entity}
        for key, entity in entities.items()
    }
    # A component with only a platform removes the entity that an earlier config created.
    optional_platforms = {"sensitivity": "number", "armed": "switch", "disarm": "number"}
    optional_platforms |= {f"sound_{label}": "binary_sensor" for label in announced_labels}
    for key, platform in optional_platforms.items():
        components.setdefault(key, {"platform": platform})
    return {
        "device": {
            "identifiers": [f"shoutwatch_{sensor_id}"],
            "name": settings.location or sensor_id,
            "model": "shoutwatch",
            "serial_number": sensor_id,
            "sw_version": __version__,
        },
        "origin": {"name": "shoutwatch", "sw_version": __version__},
        "components": components,
    }


def _make_event_entities(sensor_id: str) -> dict[str, Payload]:
    def make_event(name: str, leaf: str, types: Iterable[str], parts: dict[str, str]) -> Payload:
        template = _EVENT_TEMPLATE.format(length=HISTORY_LENGTH, **parts)
        return {
            "platform": "event",
            "name": name,
            "state_topic": make_topic(sensor_id, leaf),
            "event_types": list(types),
            "value_template": template.replace("\n", ""),
            "qos": 1,
        }

    return {
        "alert": make_event("Alert", "alert", EVENT_TYPES, _ALERT_TEMPLATE_PARTS),
        "acknowledgement": make_event(
            "Acknowledgement", "acknowledge", ["acknowledged"], _ACKNOWLEDGEMENT_TEMPLATE_PARTS
        ),
        "speaker": make_event("Speaker", "ended", ["identified"], _SPEAKER_TEMPLATE_PARTS),
    }


def _make_health_entity(
    sensor_id: str, platform: str, name: str, expression: str, **extra_fields: object
) -> Payload:
    """Return an entity whose state is the Jinja `expression` of the `health` payload."""
    if platform in ("binary_sensor", "switch"):
        expression = f"'ON' if {expression} else 'OFF'"
    expiry = {"expire_after": HEALTH_EXPIRY_S} if platform.endswith("sensor") else {}
    return {
        "platform": platform,
        "name": name,
        "state_topic": make_topic(sensor_id, "health"),
        "value_template": f"{{{{ {expression} }}}}",
        **expiry,
        **extra_fields,
    }


def _make_state_entities(settings: Settings) -> dict[str, Payload]:
    """Return the discovery config of each read-only state entity, by its component key."""

    def make_binary_sensor(name: str, expression: str, device_class: str) -> Payload:
        return _make_health_entity(
            settings.id, "binary_sensor", name, expression, device_class=device_class
        )

    def make_sensor(name: str, field: str, **extra_fields: object) -> Payload:
        # `get`, because a retained health message may be from an earlier release.
        expression = f"value_json.get('{field}')"
        return _make_health_entity(settings.id, "sensor", name, expression, **extra_fields)

    def make_sound_sensor(label: str) -> Payload:
        name = label.replace("_", " ").capitalize()
        entity = make_binary_sensor(name, f"'{label}' in value_json.active_sounds", "sound")
        # The state is unknown while the model lacks the label.
        entity["value_template"] = (
            f"{{% if '{label}' in value_json.get('labels', []) %}}"
            f"{entity['value_template']}{{% else %}}None{{% endif %}}"
        )
        return entity

    diagnostic = {"entity_category": "diagnostic"}
    level = {"unit_of_measurement": "dBFS", "state_class": "measurement"}
    return {
        **{
            label: make_binary_sensor(label.title(), f"value_json.active == '{label}'", "sound")
            for label in TARGETS
        },
        **{f"sound_{label.name}": make_sound_sensor(label.name) for label in settings.labels},
        "microphone_problem": make_binary_sensor(
            "Microphone problem", "value_json.microphone not in ['ok', 'starting']", "problem"
        ),
        "delivery_problem": make_binary_sensor(
            "Delivery problem", "value_json.refused or value_json.storage_error", "problem"
        ),
        "level": make_sensor("Level", "level_dbfs", **level, **diagnostic),
        "peak_level": make_sensor("Peak level", "level_peak_dbfs", **level),
        "mean_level": make_sensor("Mean level", "level_mean_dbfs", **level),
        "microphone": make_sensor("Microphone", "microphone", **diagnostic),
        "site_model": make_sensor("Site model", "site_model", **diagnostic),
    }


def _make_control_entities(settings: Settings) -> dict[str, Payload]:
    sensor_id = settings.id

    def make_control(
        platform: str, name: str, expression: str, command: str, **extra_fields: object
    ) -> Payload:
        command_topic = make_topic(sensor_id, f"set/{command}")
        return _make_health_entity(
            sensor_id, platform, name, expression, command_topic=command_topic, **extra_fields
        )

    test_button = {
        "platform": "button",
        "name": "Send test",
        "command_topic": make_topic(sensor_id, "set/test"),
    }
    controls = {"test": test_button}
    if settings.control.sensitivity:
        controls["sensitivity"] = make_control(
            "number", "Sensitivity", "value_json.sensitivity", "sensitivity",
            min=SENSITIVITIES[0], max=SENSITIVITIES[-1], step=1, entity_category="config",
        )  # fmt: skip
    if settings.control.arming:
        controls["armed"] = make_control(
            "switch", "Armed", "value_json.armed", "disarm",
            payload_on="0", payload_off=str(SWITCH_OFF_MINUTES), state_on="ON", state_off="OFF",
        )  # fmt: skip
        controls["disarm"] = make_control(
            "number", "Disarm for", "value_json.disarmed_minutes", "disarm",
            min=0, max=MAX_DISARM_MINUTES, step=1, mode="box", unit_of_measurement="min",
        )  # fmt: skip
    return controls
