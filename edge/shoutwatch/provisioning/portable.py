"""Reads a config together with the files that it references, for copying to a sensor."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from shoutwatch.addresses import STDIN
from shoutwatch.config import (
    SYSTEM_CONFIG,
    Settings,
    derive_default_id,
    get_default_state_directory,
    load_config,
)
from shoutwatch.detection.bundle import SHIPPED_MODELS, open_verified_manifest
from shoutwatch.errors import UsageError
from shoutwatch.speakers import background
from shoutwatch.speakers.voices import list_voice_files

CONFIG_NAME = SYSTEM_CONFIG.name
SERVICE_STATE_DIRECTORY = Path("/var/lib/shoutwatch")
# Absolute paths must be inside these directories of the sensor, which the service can read.
SENSOR_DIRECTORIES = (
    SYSTEM_CONFIG.parent,
    SERVICE_STATE_DIRECTORY,
    Path("/etc/ssl/certs"),
    Path("/usr/share"),
)


@dataclass(frozen=True)
class PortableConfig:
    """A config's settings, and the content of the files that go with it."""

    settings: Settings
    files: dict[Path, bytes]  # by path relative to the config, which itself is CONFIG_NAME
    missing_paths: list[Path]  # referenced, but not beside it; absolute ones refer to the sensor

    @property
    def explicit_id(self) -> str | None:
        """The sensor's id, or None if it is the default that is derived from the machine."""
        is_default = self.settings.id == derive_default_id(self.settings.state)
        return None if is_default else self.settings.id


def read_portable_config(path: Path) -> PortableConfig:
    """Read the config at `path` and its files. Raise if the installed service cannot use it."""
    settings = load_config(path)
    _check_service_compatibility(path, settings)
    files = {Path(CONFIG_NAME): path.read_bytes()}
    missing_paths = []
    for name, referenced_path in _read_unresolved_paths(path).items():
        is_on_sensor = any(map(referenced_path.is_relative_to, SENSOR_DIRECTORIES))
        if (
            ".." in referenced_path.parts
            or not referenced_path.name
            or (referenced_path.is_absolute() and not is_on_sensor)
        ):
            raise UsageError(
                f"{path}: the sensor will not find {name} at {referenced_path}; "
                "put it beside the config, and give only its name"
            )
        source = path.parent / referenced_path
        candidates = (
            list_enrolled_files(source) if name == "speakers" and not is_on_sensor else [source]
        )
        existing_files = [] if is_on_sensor else [file for file in candidates if file.is_file()]
        files |= {file.relative_to(path.parent): file.read_bytes() for file in existing_files}
        if not existing_files:
            missing_paths.append(referenced_path)
    return PortableConfig(settings, files, missing_paths)


def list_enrolled_files(directory: Path) -> list[Path]:
    """List the voice files in `directory` and their background model, and no other file."""
    files = list_voice_files(directory)
    manifest_path = directory / background.BACKGROUND_DIRECTORY_NAME / background.MANIFEST
    if files and manifest_path.exists():
        files += list_manifest_files(manifest_path)
    return files


def list_manifest_files(manifest: Path) -> list[Path]:
    """Return `manifest`, the path of any kind of bundle's manifest, and the files that it lists."""
    with open_verified_manifest(manifest, sys.maxsize, "bundle") as stored:
        return [manifest, *(manifest.with_name(name) for name in stored["files"])]


def _read_unresolved_paths(config_path: Path) -> dict[str, Path]:
    """Return the config's paths by setting name, with relative paths left relative.

    Loading makes paths absolute, so a copy is loaded: relative ones then point into its directory.
    """
    with TemporaryDirectory() as directory:
        settings = load_config(Path(shutil.copy(config_path, directory)))
    values_by_name = {
        f"{section}.{key}": value
        for section in ("mqtt", "camera")
        for key, value in vars(getattr(settings, section)).items()
    }
    # Voices in the state directory belong to the sensor, and need not exist yet.
    if not any(map(settings.speakers.is_relative_to, (settings.state, SERVICE_STATE_DIRECTORY))):
        values_by_name["speakers"] = settings.speakers
    return {
        name: path.relative_to(directory) if path.is_relative_to(directory) else path
        for name, path in values_by_name.items()
        if isinstance(path, Path)
    }


def to_hostname(sensor_id: str) -> str:
    """Convert `sensor_id` to the closest valid DNS label."""
    return sensor_id.lower().replace("_", "-")[:63].rstrip("-")


def update_hosts_text(hosts_text: str, hostname: str) -> str:
    """Return `hosts_text`, the content of /etc/hosts, with `hostname` at Debian's 127.0.1.1."""
    lines = [line for line in hosts_text.splitlines() if line.split()[:1] != ["127.0.1.1"]]
    return "\n".join([*lines, f"127.0.1.1\t{hostname}\n"])


def _check_service_compatibility(path: Path, settings: Settings) -> None:
    if settings.state not in (get_default_state_directory(), SERVICE_STATE_DIRECTORY):
        raise UsageError(
            f"{path}: the service can write only to {SERVICE_STATE_DIRECTORY}; remove `state`"
        )
    if settings.model not in (None, *SHIPPED_MODELS):
        raise UsageError(
            f"{path}: remove `model`; a bundle reaches a sensor by "
            "`shoutwatch-tools image --model` or `shoutwatch-tools rollout`"
        )
    if settings.source == STDIN:
        raise UsageError(f"{path}: the service has no standard input; remove `source`")
    if settings.runtime and settings.runtime.startswith("onnx"):
        raise UsageError(f"{path}: an installed sensor has no onnxruntime; remove `runtime`")
