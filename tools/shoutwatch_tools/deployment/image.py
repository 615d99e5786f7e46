"""Turns a stock Raspberry Pi OS Lite image into one that installs a sensor at first boot.

Files are staged in a directory of the root partition that only root can open. No secret is written
to the boot partition, where a deleted file could be recovered.
"""

import logging
import re
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from shoutwatch.detection.bundle import Bundle
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.model_store import load_verified_bundle
from shoutwatch.outputs import check_output
from shoutwatch.package_data import get_data_directory
from shoutwatch.provisioning.portable import PortableConfig, to_hostname
from shoutwatch.provisioning.reconfigure import read_validated_config
from shoutwatch.provisioning.transfer import read_bundle_files
from shoutwatch_tools.deployment import packages
from shoutwatch_tools.deployment.disk import (
    DirectoryEntry,
    DiskImage,
    FileEntry,
    FilesystemEntry,
    SymlinkEntry,
    check_programs,
    copy_image,
    open_image,
)
from shoutwatch_tools.deployment.os_config import OsConfig, build_root_entries, update_boot_files

SETUP_DIRECTORY = "/var/lib/shoutwatch-setup"
_FIRST_BOOT_UNIT = "shoutwatch-firstboot.service"

log = logging.getLogger(__name__)


def make_image(
    base_path: Path,
    config_path: Path,
    output_path: Path,
    os_config: OsConfig,
    model: Bundle | None,
    cache_directory: Path,
) -> None:
    """Write a sensor image to `output_path`, which appears only when it is complete.

    `base_path` is the stock image, and `model` the bundle to install, if any. Downloaded packages
    are kept in `cache_directory`.
    """
    check_programs()
    _check_paths(base_path, config_path, output_path)
    portable_config = read_validated_config(config_path)
    staged_files = _collect_staged_files(config_path, portable_config, model, os_config)
    if os_config.hostname is None and portable_config.explicit_id:
        os_config = replace(os_config, hostname=to_hostname(portable_config.explicit_id))
    with TemporaryDirectory(
        prefix=".shoutwatch-", dir=output_path.absolute().parent
    ) as temporary_directory:
        disk = copy_image(base_path, Path(temporary_directory, "sensor.img"))
        release = _detect_release(disk, base_path)
        for path in portable_config.missing_paths:
            if not disk.has_path(str(path)):
                raise UsageError(
                    f"{config_path}: {path} is not in the image; put it beside the config"
                )
        package_files = packages.collect_packages(release, cache_directory)
        staged_files |= {f"packages/{name}": data for name, data in package_files.items()}
        disk.write(build_root_entries(os_config, disk) | _build_first_boot_entries(staged_files))
        update_boot_files(os_config, disk, release)
        disk.path.chmod(0o600)  # it holds the passwords
        disk.path.replace(output_path)


def _check_paths(base_path: Path, config_path: Path, output_path: Path) -> None:
    if not base_path.is_file():
        raise UsageError(f"{base_path}: no such file; give the downloaded .img or .img.xz")
    is_special_file = output_path.exists() and not output_path.is_file()
    if is_special_file or output_path.resolve().parent == Path("/dev"):
        raise UsageError(
            f"{output_path}: --out must be a file, not a device or a directory; "
            "write that file to the card with Raspberry Pi Imager"
        )
    if output_path.exists() and (
        output_path.samefile(base_path) or output_path.samefile(config_path)
    ):
        raise UsageError(f"{output_path}: --out must not be the base or the config")
    if output_path.suffix.lower() in (".xz", ".gz", ".zip"):
        raise UsageError(f"{output_path}: the image is not compressed; end its name in .img")
    if not output_path.parent.is_dir():
        raise UsageError(f"{output_path.parent}: no such directory for --out")
    if not _is_sensor_image(output_path):
        # All images have a similar header, so this signature never matches.
        check_output(output_path, rb"(?!)")


def _is_sensor_image(path: Path) -> bool:
    try:
        return open_image(path.absolute()).has_path(SETUP_DIRECTORY)
    except (FileNotFoundError, ShoutwatchError):
        return False


def _collect_staged_files(
    config_path: Path, portable_config: PortableConfig, model: Bundle | None, os_config: OsConfig
) -> dict[str, bytes]:
    """Return the content of each file to stage, by its path relative to SETUP_DIRECTORY."""
    settings = portable_config.settings
    if settings.mqtt.broker is None:
        log.warning(
            "%s names no broker, so alerts will go only to the sensor's journal", config_path
        )
    files = {f"deploy/{name}": data for name, data in _read_deploy_files().items()}
    files |= {f"config/{path.as_posix()}": data for path, data in portable_config.files.items()}
    if model is not None:
        if settings.model is not None:
            raise UsageError(
                f"{config_path} sets `model`, which would override --model; remove one"
            )
        bundle = load_verified_bundle(model.directory, settings.runtime)
        files |= {f"model/{name}": data for name, data in read_bundle_files(bundle).items()}
    if os_config.ssh_keys:
        files["authorized_keys"] = "\n".join([*os_config.ssh_keys, ""]).encode()
    return files


def _read_deploy_files() -> dict[str, bytes]:
    """Read install.sh, the files that it lists and the first-boot files, and no other file."""
    directory = get_data_directory("deploy")
    installed_names = re.findall(
        r'^ +"\d{3} (\S+) ', (directory / "install.sh").read_text(), re.MULTILINE
    )
    names = [
        "install.sh",
        "firstboot/firstboot.sh",
        f"firstboot/{_FIRST_BOOT_UNIT}",
        *installed_names,
    ]
    return {name: (directory / name).read_bytes() for name in names}


def _detect_release(disk: DiskImage, base_path: Path) -> str:
    os_release = (disk.read("/usr/lib/os-release") or disk.read("/etc/os-release")).decode()
    match = re.search(r'^VERSION_CODENAME="?(\w+)', os_release, re.MULTILINE)
    release = match[1] if match else "an unknown system"
    if release not in packages.RELEASES:
        raise ShoutwatchError(
            f"{base_path} holds {release}; use Raspberry Pi OS Bookworm or Trixie"
        )
    if "raspbian" in os_release.lower() or (
        disk.has_path("/usr/lib/arm-linux-gnueabihf")
        and not disk.has_path("/usr/lib/aarch64-linux-gnu")
    ):
        raise ShoutwatchError(
            f"{base_path} is a 32-bit system; download the 64-bit (arm64) Lite image"
        )
    if disk.has_path(SETUP_DIRECTORY) or disk.has_path("/opt/shoutwatch"):
        raise ShoutwatchError(f"{base_path} already holds a sensor; start from the stock image")
    return release


def _build_first_boot_entries(staged_files: dict[str, bytes]) -> dict[str, FilesystemEntry]:
    return {
        SETUP_DIRECTORY: DirectoryEntry(0o700),
        **{
            f"{SETUP_DIRECTORY}/{name}": FileEntry(data, 0o600)
            for name, data in staged_files.items()
        },
        f"/etc/systemd/system/{_FIRST_BOOT_UNIT}": FileEntry(
            staged_files[f"deploy/firstboot/{_FIRST_BOOT_UNIT}"]
        ),
        f"/etc/systemd/system/multi-user.target.wants/{_FIRST_BOOT_UNIT}": SymlinkEntry(
            f"/etc/systemd/system/{_FIRST_BOOT_UNIT}"
        ),
        # Trixie's cloud-init may otherwise restore the host name of the first boot.
        "/etc/cloud/cloud.cfg.d/99_shoutwatch.cfg": FileEntry(b"preserve_hostname: true\n"),
    }
