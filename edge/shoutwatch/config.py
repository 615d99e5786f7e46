"""The sensor's settings, and loading them from TOML."""

# ruff: noqa: RUF009 (_make_setting_field and _make_section_field return dataclass fields)

import hashlib
import itertools
import json
import os
import socket
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import tzinfo
from pathlib import Path
from typing import Any

from shoutwatch.addresses import BrokerAddress, CameraAddress, parse_broker, parse_source
from shoutwatch.detection.bundle import SHIPPED_MODELS
from shoutwatch.errors import UsageError
from shoutwatch.label_settings import LabelSettings, parse_labels
from shoutwatch.schedule import SchedulePeriod, parse_periods, parse_time_zone
from shoutwatch.validators import (
    Validator,
    make_choice_validator,
    make_range_validator,
    validate_bool,
    validate_device,
    validate_id,
    validate_path,
    validate_sensors,
    validate_text,
)

FORMAT = 1
SYSTEM_CONFIG = Path("/etc/shoutwatch/shoutwatch.toml")
_MAX_BYTES = 65_536
_INPUT_SETTINGS = ("source", "microphone.device", "microphone.card")  # mutually exclusive
_TABLE_SETTINGS = ("sensors", "labels")  # their value is a table, so they are not sections


def _make_setting_field(validator: Validator, default: Any = None, secret: bool = False) -> Any:
    """Declare a setting. The value of a `secret` one never appears in an error or a repr."""
    metadata = {"validator": validator, "secret": secret}
    return field(default=default, repr=not secret, metadata=metadata)


def _make_section_field(section_class: type) -> Any:
    return field(default_factory=section_class, metadata={"section": section_class})


@dataclass(frozen=True)
class MicrophoneSettings:
    # An ALSA PCM. Secret, because a URL with a password may be given here by mistake.
    device: str | None = _make_setting_field(validate_device, secret=True)
    card: str | None = _make_setting_field(validate_text)  # a substring of the card's name
    channel: int | None = _make_setting_field(make_range_validator(1, 32))  # None mixes all
    gain_db: float = _make_setting_field(make_range_validator(-40, 60, integer_only=False), 0.0)
    rate_hz: int | None = _make_setting_field(make_range_validator(8_000, 192_000))
    collapse_db: float = _make_setting_field(make_range_validator(6, 120, integer_only=False), 20.0)
    keep_agc: bool = _make_setting_field(validate_bool, False)  # automatic gain control


@dataclass(frozen=True)
class CameraSettings:
    """Settings for a stream `source`. The credentials override those in its URL."""

    username: str | None = _make_setting_field(validate_text)
    password: str | None = _make_setting_field(validate_text, secret=True)
    password_file: Path | None = _make_setting_field(validate_path)
    verify: bool = _make_setting_field(validate_bool, True)  # the TLS certificate
    ca_file: Path | None = _make_setting_field(validate_path)


@dataclass(frozen=True)
class MqttSettings:
    # A mistyped URL may contain a password, so errors omit the value.
    broker: BrokerAddress | None = _make_setting_field(
        lambda url: parse_broker(validate_text(url)), secret=True
    )
    username: str | None = _make_setting_field(validate_text)
    password: str | None = _make_setting_field(validate_text, secret=True)
    password_file: Path | None = _make_setting_field(validate_path)
    ca_file: Path | None = _make_setting_field(validate_path)
    cert_file: Path | None = _make_setting_field(validate_path)
    key_file: Path | None = _make_setting_field(validate_path)
    home_assistant: bool = _make_setting_field(validate_bool, True)
    max_queued: int = _make_setting_field(make_range_validator(1, 100_000), 5_000)  # alerts


@dataclass(frozen=True)
class ControlSettings:
    """Which commands the sensor accepts over MQTT."""

    sensitivity: bool = _make_setting_field(validate_bool, False)
    arming: bool = _make_setting_field(validate_bool, False)
    feedback: bool = _make_setting_field(validate_bool, True)  # its effect on recall is bounded


@dataclass(frozen=True)
class ClipSettings:
    enabled: bool = _make_setting_field(validate_bool, False)
    max_mb: float = _make_setting_field(make_range_validator(1, 100_000, integer_only=False), 200)
    max_days: float = _make_setting_field(make_range_validator(1, 3_650, integer_only=False), 14)


@dataclass(frozen=True)
class Settings:
    """All settings. `load_config` computes the defaults of `id`, `state` and `speakers`."""

    id: str = _make_setting_field(validate_id, "")
    state: Path = _make_setting_field(validate_path, Path())
    location: str | None = _make_setting_field(validate_text)
    source: CameraAddress | str | None = _make_setting_field(
        lambda url: parse_source(validate_text(url)), secret=True
    )
    model: str | None = _make_setting_field(validate_text)
    runtime: str | None = _make_setting_field(
        make_choice_validator("tflite", "tflite-int", "onnx", "onnx-int")
    )
    sensitivity: int = _make_setting_field(make_range_validator(1, 5), 3)
    schedule: tuple[SchedulePeriod, ...] = _make_setting_field(parse_periods, ())
    time_zone: tzinfo | None = _make_setting_field(parse_time_zone)
    labels: tuple[LabelSettings, ...] = _make_setting_field(parse_labels, ())
    loudness: bool = _make_setting_field(validate_bool, True)  # use level relative to the room
    speakers: Path = _make_setting_field(validate_path, Path())
    # The id and location of each sensor that consumers expect.
    sensors: tuple[tuple[str, str | None], ...] = _make_setting_field(validate_sensors, ())
    microphone: MicrophoneSettings = _make_section_field(MicrophoneSettings)
    camera: CameraSettings = _make_section_field(CameraSettings)
    mqtt: MqttSettings = _make_section_field(MqttSettings)
    control: ControlSettings = _make_section_field(ControlSettings)
    clips: ClipSettings = _make_section_field(ClipSettings)


def _collect_setting_metadata() -> dict[str, Mapping[str, Any]]:
    """Return each setting's field metadata, keyed by its dotted name."""
    metadata_by_name: dict[str, Mapping[str, Any]] = {}
    for settings_field in fields(Settings):
        if section := settings_field.metadata.get("section"):
            metadata_by_name |= {
                f"{settings_field.name}.{section_field.name}": section_field.metadata
                for section_field in fields(section)
            }
        else:
            metadata_by_name[settings_field.name] = settings_field.metadata
    return metadata_by_name


def load_config(path: Path | None, flags: Mapping[str, Any] | None = None) -> Settings:
    """Load and validate the TOML file at `path`, then apply `flags`. Raises UsageError.

    `flags` maps dotted setting names to values, where None means "not given". Files that the
    settings refer to are not opened, so a sensor's config can be validated on any machine.
    """
    message_prefix = f"{path}: " if path else ""
    values: dict[str, Any] = {}
    if path:
        values = _validate_values(_flatten_table(read_toml(path)), message_prefix)
        values = {name: _resolve_relative_path(path, name, value) for name, value in values.items()}
    given_flags = {name: value for name, value in (flags or {}).items() if value is not None}
    overrides = _validate_values(given_flags, "")
    if overrides.keys() & _INPUT_SETTINGS:
        values = {name: value for name, value in values.items() if name not in _INPUT_SETTINGS}
    if "labels" in overrides:  # the flag selects the labels, and the file keeps their settings
        configured = {label.name: label for label in values.get("labels", ())}
        overrides["labels"] = tuple(
            configured.get(label.name, label) for label in overrides["labels"]
        )
    values |= overrides
    _check_setting_combinations(values, message_prefix)
    values.setdefault("state", get_default_state_directory())
    values.setdefault("speakers", values["state"] / "speakers")
    values.setdefault("id", derive_default_id(values["state"]))
    for settings_field in fields(Settings):
        if section := settings_field.metadata.get("section"):
            names = [name for name in values if name.startswith(f"{settings_field.name}.")]
            section_values = {name.partition(".")[2]: values.pop(name) for name in names}
            values[settings_field.name] = section(**section_values)
    return Settings(**values)


def get_default_state_directory() -> Path:
    """Return the service's state directory under systemd, or else the user's."""
    if directory := os.environ.get("STATE_DIRECTORY"):  # set by systemd
        return Path(directory)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "shoutwatch"


def derive_default_id(state_directory: Path) -> str:
    """Derive a stable sensor id from the hardware and `state_directory`.

    The id is not stored in a file, because a cloned SD card would then duplicate it.
    """
    serial_path = Path("/sys/firmware/devicetree/base/serial-number")
    machine_id_path = Path("/etc/machine-id")
    if os.access(serial_path, os.R_OK):
        hardware_id = serial_path.read_bytes()
    else:
        machine_id = machine_id_path.read_bytes() if machine_id_path.exists() else b""
        hardware_id = socket.gethostname().encode() + machine_id
    digest = hashlib.sha256(hardware_id + bytes(state_directory.resolve())).hexdigest()
    return f"sensor-{digest[:8]}"


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the config file at `path` without validating its settings. Raises UsageError."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise UsageError(f"{path}: over {_MAX_BYTES // 1024} KB, so not a config file")
        table = tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise UsageError(f"{path}: cannot read the config: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: not Unicode text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{path}: not valid TOML: {error}. Write key = value, with text in straight quotes, "
            "and text that has backslashes in 'single' quotes"
        ) from None
    version = table.pop("format", FORMAT)
    if version != FORMAT:
        raise UsageError(f"{path}: format {version!r} is not {FORMAT}; upgrade shoutwatch")
    return table


def _flatten_table(table: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in the TOML `table` by dotted name, such as `mqtt.broker`."""
    flat_table: dict[str, Any] = {}
    for key, value in table.items():
        is_section = type(value) is dict and key not in _TABLE_SETTINGS
        if is_section:
            flat_table |= {f"{key}.{subkey}": subvalue for subkey, subvalue in value.items()}
        else:
            flat_table[key] = value
    return flat_table


def _validate_values(values: Mapping[str, Any], message_prefix: str) -> dict[str, Any]:
    """Return the parsed `values` by dotted name, or raise one UsageError for all invalid ones."""
    metadata_by_name = _collect_setting_metadata()
    validated_values = {}
    error_messages = []
    for name, value in values.items():
        if name not in metadata_by_name:
            suggestion = _suggest_setting(name, metadata_by_name)
            error_messages.append(f"{message_prefix}unknown setting {name!r}; {suggestion}")
            continue
        try:
            validated_values[name] = metadata_by_name[name]["validator"](value)
        except ValueError as error:
            value_suffix = "" if metadata_by_name[name]["secret"] else f", not {value!r:.80}"
            error_messages.append(f"{message_prefix}{name} must be {error}{value_suffix}")
    if error_messages:
        raise UsageError("\n".join(error_messages))
    return validated_values


def _suggest_setting(name: str, known_names: Iterable[str]) -> str:
    """Return a hint that names the one of `known_names` most similar to the unknown `name`."""
    from difflib import SequenceMatcher

    def compute_similarity(other_name: str) -> float:
        # The key has double weight, because it may be correct but under the wrong heading.
        keys = name.lower().rpartition(".")[2], other_name.rpartition(".")[2]
        return (
            2 * SequenceMatcher(None, *keys).ratio()
            + SequenceMatcher(None, name, other_name).ratio()
        )

    section, _, key = max(known_names, key=compute_similarity).rpartition(".")
    section_hint = f"under [{section}]" if section else "above the first [heading]"
    return f"did you mean {key!r} {section_hint}?"


def _resolve_relative_path(config_path: Path, name: str, value: Any) -> Any:
    """Resolve a path against the config's directory, since a service runs in `/`."""
    if name == "model" and value not in SHIPPED_MODELS:
        return str(config_path.absolute().parent / validate_path(value))
    return config_path.parent / value if isinstance(value, Path) else value


def _check_setting_combinations(values: Mapping[str, Any], message_prefix: str) -> None:
    for first_name, other_name in (
        *itertools.combinations(_INPUT_SETTINGS, 2),
        ("camera.password", "camera.password_file"),
        ("mqtt.password", "mqtt.password_file"),
    ):
        if first_name in values and other_name in values:
            raise UsageError(f"{message_prefix}set {first_name} or {other_name}, not both")
    has_schedule = "schedule" in values or any(label.schedule for label in values.get("labels", ()))
    if has_schedule and "time_zone" not in values:
        raise UsageError(f'{message_prefix}schedule needs time_zone, such as "Europe/London"')
    if "camera.ca_file" in values and values.get("camera.verify") is False:
        raise UsageError(
            f"{message_prefix}camera.ca_file has no effect with camera.verify = false; remove one"
        )
    if "mqtt.key_file" in values and "mqtt.cert_file" not in values:
        raise UsageError(f"{message_prefix}mqtt.key_file needs mqtt.cert_file")
    broker = values.get("mqtt.broker")
    for name in "mqtt.ca_file", "mqtt.cert_file":
        if name in values and broker and not broker.tls:
            raise UsageError(
                f"{message_prefix}{name} is set, but mqtt:// is not encrypted; use mqtts://"
            )
