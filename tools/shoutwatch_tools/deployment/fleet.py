"""Writes a fleet directory: each sensor's boot files, and the broker's password file and ACL."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tomli_w

from shoutwatch import config
from shoutwatch.errors import ShoutwatchError, UsageError, raise_if_problems
from shoutwatch.package_data import get_data_directory
from shoutwatch.provisioning.portable import CONFIG_NAME, read_portable_config
from shoutwatch.provisioning.reconfigure import read_validated_config
from shoutwatch.reporting.topics import list_retained_topics
from shoutwatch_tools.deployment.credentials import (
    PASSWORD_FILE,
    list_config_paths,
    load_or_generate_passwords,
    read_passwords,
    write_passwords,
)
from shoutwatch_tools.deployment.generated_files import GeneratedFileRegistry, write_private_file
from shoutwatch_tools.deployment.roster import CONSUMERS, RosterEntry, format_cell_error

ACL_PATH = Path("broker/shoutwatch.acl")
# A row that sets any setting of a group overrides the template's values for the whole group.
_MUTUALLY_EXCLUSIVE_SETTINGS = (
    {"source", "microphone.device", "microphone.card"},
    {"camera.password", "camera.password_file"},
)

FlatSettings = dict[str, Any]  # settings by dotted name

log = logging.getLogger(__name__)


def write_fleet(roster: Sequence[RosterEntry], template: Path, directory: Path) -> list[str]:
    """Write or update `directory` for `roster`, with the shared settings in the config `template`.

    Invalid input changes nothing, and a sensor keeps its password until it is retired. Return the
    ids that have a password but are not in `roster`.
    """
    shared_settings = _read_template(template)
    names = [*CONSUMERS, *(entry.id for entry in roster)]
    passwords = load_or_generate_passwords(names, directory)
    configs = {
        Path("consumers", name): _build_consumer_settings(name, shared_settings, roster)
        for name in CONSUMERS
    }
    configs |= {
        Path("sensors", entry.id): _build_sensor_settings(entry, shared_settings)
        for entry in roster
    }
    files = {ACL_PATH: _build_acl().encode()}
    for config_directory, referenced_files in _read_referenced_files(configs, template).items():
        login = {
            "mqtt.username": config_directory.name,
            "mqtt.password": passwords[config_directory.name],
        }
        files |= {config_directory / path: data for path, data in referenced_files.items()}
        files[config_directory / CONFIG_NAME] = _serialize_toml(configs[config_directory] | login)
    registry = _open_registry(directory)
    registry.check_conflicts(files)
    if not registry.has_registry_file:
        _backup_replaced_files(directory, files)
    write_passwords(directory, passwords)
    registry.update(files, configs)
    return sorted(set(passwords) - set(names))


def revoke_sensor(sensor_id: str, directory: Path) -> bool:
    """Remove the password and files of `sensor_id`. Return False if the fleet has no such id."""
    passwords = read_passwords(directory)
    if sensor_id in CONSUMERS or passwords.pop(sensor_id, None) is None:
        return False
    write_passwords(directory, passwords, revoked_username=sensor_id)
    registry = _open_registry(directory)
    registry.remove_files([Path("sensors", sensor_id)])
    # `alerts` would otherwise keep reporting the sensor as missing.
    alerts_config_path = get_consumer_config_path(Path(), "alerts")
    if registry.has_registry_file and registry.is_intact(alerts_config_path):
        settings = _flatten_settings(config.read_toml(directory / alerts_config_path))
        settings.pop(f"sensors.{sensor_id}", None)
        registry.update({alerts_config_path: _serialize_toml(settings)}, [])
    return True


def get_consumer_config_path(directory: Path, name: str) -> Path:
    """Return the config path of `name`, one of CONSUMERS, in the fleet's `directory`."""
    return directory / "consumers" / name / CONFIG_NAME


def _build_acl() -> str:
    lines = [
        (get_data_directory("deploy") / "mosquitto/acl").read_text(),
        "# `shoutwatch-tools fleet retire`, which clears a sensor's retained topics.",
        "user fleet",
        *(f"topic readwrite {topic}" for topic in list_retained_topics("+")),
        "",
        "# Add your own users below this line. `fleet write` keeps them.",
    ]
    return "\n".join(lines) + "\n"


def _read_template(template: Path) -> FlatSettings:
    mqtt = read_validated_config(template).settings.mqtt
    if mqtt.broker is None:
        raise UsageError(f"{template}: a fleet needs a broker; set mqtt.broker")
    if mqtt.password_file:
        raise UsageError(
            f"{template}: remove mqtt.password_file; each sensor gets its own password"
        )
    return _flatten_settings(config.read_toml(template))


def _build_sensor_settings(entry: RosterEntry, shared_settings: FlatSettings) -> FlatSettings:
    overridden_names = {
        name
        for group in _MUTUALLY_EXCLUSIVE_SETTINGS
        if group & entry.settings.keys()
        for name in group
    }
    # A row's `labels` cell replaces all of the template's [labels.NAME] tables.
    inherited_settings = {
        name: value
        for name, value in shared_settings.items()
        if name not in overridden_names and name.partition(".")[0] not in entry.settings
    }
    return inherited_settings | entry.settings | {"id": entry.id, "location": entry.location}


def _build_consumer_settings(
    name: str, shared_settings: FlatSettings, roster: Sequence[RosterEntry]
) -> FlatSettings:
    settings = {key: value for key, value in shared_settings.items() if key.startswith("mqtt.")}
    if name == "alerts":
        settings["time_zone"] = shared_settings.get("time_zone")
        settings |= {f"sensors.{entry.id}": entry.location or "" for entry in roster}
    return settings


def _read_referenced_files(
    configs: Mapping[Path, FlatSettings], template: Path
) -> dict[Path, dict[Path, bytes]]:
    """Validate each config as if it were beside `template`, and read the files that it names."""
    referenced_files = {}
    problems = []
    files_by_config_text: dict[bytes, dict[Path, bytes]] = {}
    with _mirror_template_directory(template) as temporary_path:
        for config_directory, settings in configs.items():
            # Without id and location most configs are identical, and are validated once.
            text = _serialize_toml(settings | {"id": None, "location": None})
            try:
                if text not in files_by_config_text:
                    temporary_path.write_bytes(text)
                    files_by_config_text[text] = read_validated_config(temporary_path).files
                referenced_files[config_directory] = files_by_config_text[text]
            except ShoutwatchError as error:
                cause = format_cell_error(error).replace(f"{temporary_path}: ", "")
                cause = cause.replace(f"{temporary_path.parent}/", "")
                cause = cause.replace("beside it", f"beside {template}")
                problems.append(f"{config_directory.name}: {cause}")
    raise_if_problems("the fleet's settings", problems)
    return referenced_files


@contextmanager
def _mirror_template_directory(template: Path) -> Iterator[Path]:
    """Yield a temporary config path, in a directory with links to the siblings of `template`."""
    with TemporaryDirectory() as temporary_directory:
        for path in template.absolute().parent.iterdir():
            if path.name != CONFIG_NAME:
                Path(temporary_directory, path.name).symlink_to(path)
        yield Path(temporary_directory, CONFIG_NAME)


def _flatten_settings(table: Mapping[str, Any]) -> FlatSettings:
    flat: FlatSettings = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": setting for name, setting in value.items()}
        else:
            flat[key] = value
    return flat


def _serialize_toml(settings: FlatSettings) -> bytes:
    table: dict[str, Any] = {"format": config.FORMAT}
    for name, value in sorted(settings.items()):
        section, _, key = name.rpartition(".")
        if value is not None:
            (table.setdefault(section, {}) if section else table)[key] = value
    return tomli_w.dumps(table).encode()


def _open_registry(directory: Path) -> GeneratedFileRegistry:
    """Open the registry. The first release kept none, so the files that it wrote are adopted."""
    registry = GeneratedFileRegistry(directory, appendable_paths=[ACL_PATH])
    if not registry.has_registry_file and (directory / PASSWORD_FILE).exists():
        registry.register_existing([ACL_PATH])
        for path in list_config_paths(directory):
            with suppress(ShoutwatchError):
                registry.register_existing(
                    path.parent / name for name in read_portable_config(directory / path).files
                )
    return registry


def _backup_replaced_files(directory: Path, files: Mapping[Path, bytes]) -> None:
    """Back up each file that would lose a line, since without a registry it may hold an edit."""
    for path in [ACL_PATH, *list_config_paths(directory)]:
        if path in files and (directory / path).exists():
            old_content = (directory / path).read_bytes()
            lost_lines = set(old_content.splitlines()) - {b"", *files[path].splitlines()}
            backup_path = directory / "replaced" / path
            if lost_lines and not backup_path.exists():
                write_private_file(backup_path, old_content)
                log.warning("%s has changed; the old one is now %s", directory / path, backup_path)
