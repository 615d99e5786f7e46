"""Validates and installs a new config on an installed sensor."""

import contextlib
import os
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from shoutwatch.addresses import read_password
from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.config import Settings, load_config
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.model_store import choose_bundle, load_verified_bundle
from shoutwatch.provisioning.portable import (
    CONFIG_NAME,
    SERVICE_STATE_DIRECTORY,
    PortableConfig,
    read_portable_config,
)
from shoutwatch.reporting.login import read_login
from shoutwatch.speakers.background import BACKGROUND_DIRECTORY_NAME
from shoutwatch.speakers.voices import SUFFIX, list_voice_files

CAMERAS_DIRECTORY = "cameras"  # the cameras' configs, beside the main one
REPORT_NAME = "shoutwatch-note.txt"
# Notepad appends .txt, and Windows hides that extension.
BOOT_CONFIG_NAMES = (CONFIG_NAME, f"{CONFIG_NAME}.txt")


def check_referenced_files(settings: Settings) -> None:
    """Open the certificates, password files and voices that `settings` names, as `run` would."""
    if settings.mqtt.broker:
        read_login(settings)
    if settings.camera.password_file:
        read_password("camera.password_file", settings.camera.password_file)
    if not settings.speakers.is_relative_to(settings.state) and settings.speakers.exists():
        from shoutwatch.speakers.matcher import SpeakerMatcher

        SpeakerMatcher(settings.speakers)


def read_validated_config(source: Path) -> PortableConfig:
    """Read and validate `source` on a workstation, except files that only the sensor has."""
    portable_config = read_portable_config(source)
    for path in portable_config.missing_paths:
        if not path.is_absolute():
            raise UsageError(f"{source}: {path} is not beside it, or is an empty directory")
    if not portable_config.missing_paths:
        check_referenced_files(portable_config.settings)
    return portable_config


def apply_config(source: Path, config_directory: Path) -> PortableConfig:
    """Copy the config `source` and its files into `config_directory`, readable only by its owner.

    A referenced file that is not beside `source` must be on the sensor already. If validation
    fails, nothing changes.
    """
    portable_config = read_portable_config(source)
    speakers_directory = portable_config.settings.speakers
    # An empty speakers directory beside the config removes all enrolled voices.
    replaces_voices = (
        speakers_directory.is_relative_to(source.parent) and speakers_directory.is_dir()
    )
    if replaces_voices:
        missing_paths = [
            path
            for path in portable_config.missing_paths
            if source.parent / path != speakers_directory
        ]
        portable_config = replace(portable_config, missing_paths=missing_paths)
    for path in portable_config.missing_paths:
        if not (config_directory / path).exists():
            raise UsageError(f"{source}: {path} is neither beside it nor on the sensor")
    _validate_config(portable_config, config_directory)
    if source.resolve() != (config_directory / CONFIG_NAME).resolve():
        _write_files(portable_config.files, config_directory)
        _delete_stale_voices(portable_config, config_directory, replaces_voices)
    return portable_config


def _delete_stale_voices(
    portable_config: PortableConfig, config_directory: Path, replaces_voices: bool
) -> None:
    """Delete old voices whose directory was replaced, or is no longer named by any config."""
    speakers_directory = load_config(config_directory / CONFIG_NAME).speakers.resolve()
    camera_settings = map(_try_load_config, config_directory.glob(f"{CAMERAS_DIRECTORY}/*.toml"))
    kept_directories = {camera.speakers.resolve() for camera in camera_settings if camera}
    if replaces_voices:
        kept_directories.discard(speakers_directory)
        speakers_directory.mkdir(0o700, parents=True, exist_ok=True)
        os.chown(speakers_directory, *_get_owner(config_directory))
    else:
        kept_directories.add(speakers_directory)
    stale_paths = [
        path
        for path in config_directory.rglob(f"*{SUFFIX}")
        if path.parent.resolve() not in kept_directories
        and path.relative_to(config_directory) not in portable_config.files
    ]
    _delete_files_securely(stale_paths)
    has_own_background = any(
        BACKGROUND_DIRECTORY_NAME in path.parts[:-1] for path in portable_config.files
    )
    if replaces_voices and not has_own_background:
        shutil.rmtree(speakers_directory / BACKGROUND_DIRECTORY_NAME, ignore_errors=True)


def _get_owner(path: Path) -> tuple[int, int]:
    return path.stat().st_uid, path.stat().st_gid


def _validate_config(portable_config: PortableConfig, config_directory: Path) -> None:
    """Validate the config in a staging directory that holds both its new and its kept files."""
    with TemporaryDirectory() as temporary_directory:
        staging_directory = Path(temporary_directory)
        _write_files(portable_config.files, staging_directory)
        for path in portable_config.missing_paths:
            if not path.is_absolute():
                (staging_directory / path).parent.mkdir(parents=True, exist_ok=True)
                (staging_directory / path).symlink_to(config_directory.absolute() / path)
        settings = load_config(staging_directory / CONFIG_NAME)
        try:
            check_referenced_files(settings)
        except ShoutwatchError as error:
            raise UsageError(str(error).replace(f"{staging_directory}/", "")) from None
    if settings.runtime:
        bundle = choose_bundle(settings.model, SERVICE_STATE_DIRECTORY)
        load_verified_bundle(bundle.directory, settings.runtime)


def _write_files(files: dict[Path, bytes], config_directory: Path) -> None:
    """Write `files`, the config last, so that it never references a missing file."""
    owner = _get_owner(config_directory)
    for path in sorted(files, key=lambda path: path == Path(CONFIG_NAME)):
        for parent in reversed(path.parents[:-1]):
            (config_directory / parent).mkdir(0o700, exist_ok=True)
            os.chown(config_directory / parent, *owner, follow_symlinks=False)
        write_file_atomically(config_directory / path, files[path], owner=owner)


def import_boot_config(boot_directory: Path, config_directory: Path) -> PortableConfig | None:
    """Apply and erase the config in `boot_directory`, and write a report of the result there.

    Return None if there is no config.
    """
    candidate_paths = (boot_directory / name for name in BOOT_CONFIG_NAMES)
    source = next(filter(Path.is_file, candidate_paths), None)
    if source is None:
        return None
    try:
        _reject_broker_removal(source, config_directory)
        portable_config = apply_config(source, config_directory)
    except (ShoutwatchError, OSError) as error:
        report = (
            f"{source.name} was NOT applied. The sensor keeps the settings that it had.\n\n"
            f"{error}\n\nCorrect or delete the file: until then, any password in it stays here.\n"
        )
        write_file_atomically(boot_directory / REPORT_NAME, report.encode())
        raise
    _erase_boot_config(source, portable_config)
    voice_count = len(list_voice_files(load_config(config_directory / CONFIG_NAME).speakers))
    report = (
        f"{source.name} was applied, and then erased from here with the files that it names.\n"
        f"Voices now enrolled on the sensor: {voice_count}.\n"
    )
    write_file_atomically(boot_directory / REPORT_NAME, report.encode())
    return portable_config


def _erase_boot_config(source: Path, portable_config: PortableConfig) -> None:
    """Erase `source`, the files that it references, and the directories that this empties."""
    boot_directory = source.parent
    referenced_paths = [
        boot_directory / path for path in portable_config.files if path != Path(CONFIG_NAME)
    ]
    _delete_files_securely([source, *referenced_paths])
    speakers_directory = portable_config.settings.speakers
    directories = {speakers_directory, *speakers_directory.parents}
    directories.update(*(path.parents for path in referenced_paths))
    for directory in sorted(directories, reverse=True):
        if boot_directory in directory.parents:
            with contextlib.suppress(OSError):  # the directory is not empty
                directory.rmdir()


def load_active_settings(config_directory: Path) -> Settings | None:
    """Load the installed config, or return None if it is missing or invalid."""
    return _try_load_config(config_directory / CONFIG_NAME)


def _try_load_config(config_path: Path) -> Settings | None:
    try:
        return load_config(config_path)
    except ShoutwatchError:
        return None


def _reject_broker_removal(source: Path, config_directory: Path) -> None:
    """Raise if `source` removes the broker, as an empty or truncated file would, unnoticed."""
    old_settings = load_active_settings(config_directory)
    if load_config(source).mqtt.broker is None and old_settings and old_settings.mqtt.broker:
        raise UsageError(
            f"{source}: it names no broker, so no alert would leave the sensor. "
            "The file replaces all the settings: give [mqtt] too"
        )


def _delete_files_securely(files: list[Path]) -> None:
    """Overwrite `files` with zeros and delete them, since deleted data stays on a card."""
    for path in files:
        if not path.is_symlink():
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
                file.flush()
                os.fsync(file.fileno())
        path.unlink()
