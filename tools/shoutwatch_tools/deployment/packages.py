"""Collects the packages that a sensor needs to install itself without a network."""

import hashlib
import logging
import lzma
import re
import subprocess
import sys
import urllib.request
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import shoutwatch
from shoutwatch.detection.bundle import MANIFEST_FILENAME, SHIPPED_MODELS
from shoutwatch.errors import ShoutwatchError
from shoutwatch.package_data import get_data_directory
from shoutwatch.provisioning.portable import list_manifest_files
from shoutwatch.speakers.background import MANIFEST as BACKGROUND


@dataclass(frozen=True)
class DebianRelease:
    python_version: str
    glibc_minor_version: int


RELEASES = {"bookworm": DebianRelease("3.11", 36), "trixie": DebianRelease("3.13", 41)}
DEBIAN_MIRROR_URL = "https://deb.debian.org/debian"
_SETUPTOOLS = "setuptools>=70.1"  # builds pyalsaaudio, and from this version needs no `wheel`

log = logging.getLogger(__name__)


def list_requirements(extra: str = "") -> list[str]:
    """List the sensor's requirements on aarch64, or with `extra`, only those that it adds."""
    from packaging.requirements import Requirement

    def resolve_requirements(extra: str) -> set[str]:
        target = {"platform_machine": "aarch64", "sys_platform": "linux", "extra": extra}
        return {
            f"{requirement.name}{requirement.specifier}"
            for requirement in map(Requirement, metadata.requires("shoutwatch") or [])
            if not requirement.marker or requirement.marker.evaluate(target)
        }

    base_requirements = resolve_requirements("")
    return sorted(resolve_requirements(extra) - base_requirements if extra else base_requirements)


def get_cache_directory(release: str, cache_root: Path) -> Path:
    """Return the download directory for the codename `release` and the current requirements."""
    requirements = [list_requirements(extra) for extra in ("", "alsa", "notify")]
    digest = hashlib.sha256(repr(requirements).encode()).hexdigest()
    return cache_root / f"{release}-{digest[:8]}"


def collect_packages(release: str, cache_root: Path) -> dict[str, bytes]:
    """Return the wheels, pyalsaaudio's source and its headers by file name, using a cache."""
    directory = get_cache_directory(release, cache_root)
    if not directory.is_dir():
        cache_root.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache_root) as temporary_directory:
            partial_directory = Path(temporary_directory, "packages")
            _download_python_packages(release, partial_directory)
            _download_headers(release, partial_directory)
            partial_directory.rename(directory)
    name, wheel = build_sensor_wheel()
    return {file.name: file.read_bytes() for file in directory.iterdir()} | {name: wheel}


def list_pip_target_options(release: str) -> list[str]:
    """List the options that make pip select aarch64 wheels for the codename `release`."""
    glibc_minor_versions = range(17, RELEASES[release].glibc_minor_version + 1)
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in glibc_minor_versions)]
    return [
        "--only-binary=:all:",
        f"--python-version={RELEASES[release].python_version}",
        *(f"--platform={name}_aarch64" for name in platforms),
    ]


def _download_python_packages(release: str, directory: Path) -> None:
    log.info("downloading the aarch64 packages for Python %s", RELEASES[release].python_version)
    wheel_requirements = [*list_requirements(), *list_requirements("notify"), _SETUPTOOLS]
    for arguments in (
        [*list_pip_target_options(release), *wheel_requirements],
        ["--no-binary=pyalsaaudio", "--no-deps", *list_requirements("alsa")],
    ):
        command = [sys.executable, "-m", "pip", "download", "--dest", str(directory), *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise ShoutwatchError(
                f"cannot download the sensor's packages:\n{result.stderr.strip()}"
            )


def _download_headers(release: str, directory: Path) -> None:
    log.info("downloading the headers of Python and ALSA")
    python_package = f"libpython{RELEASES[release].python_version}-dev"
    download_debs(release, [python_package, "libasound2-dev"], directory)


def download_debs(release: str, names: list[str], directory: Path) -> None:
    """Download the arm64 Debian packages `names` into `directory`, without their dependencies."""
    index = lzma.decompress(
        _download_from_mirror(f"dists/{release}/main/binary-arm64/Packages.xz")
    ).decode()
    for name in names:
        entry = index.partition(f"\nPackage: {name}\n")[2].partition("\n\n")[0]
        fields = dict(re.findall(r"^(Filename|SHA256): (\S+)", entry, re.MULTILINE))
        if len(fields) != 2:
            raise ShoutwatchError(f"{DEBIAN_MIRROR_URL} does not list {name} for {release}")
        data = _download_from_mirror(fields["Filename"])
        if hashlib.sha256(data).hexdigest() != fields["SHA256"]:
            raise ShoutwatchError(
                f"{name} from {DEBIAN_MIRROR_URL} does not match its checksum; try again"
            )
        (directory / f"{name}.deb").write_bytes(data)


def _download_from_mirror(path: str) -> bytes:
    try:
        with urllib.request.urlopen(f"{DEBIAN_MIRROR_URL}/{path}", timeout=60) as response:
            return response.read()
    except OSError as error:
        raise ShoutwatchError(f"cannot download {DEBIAN_MIRROR_URL}/{path}: {error}") from None


def build_sensor_wheel() -> tuple[str, bytes]:
    """Build a wheel of the running `shoutwatch` package. Return its file name and content."""
    from hatchling.builders.wheel import WheelBuilder

    project = {
        "name": "shoutwatch",
        "version": shoutwatch.__version__,
        "requires-python": ">=3.11",
        "dependencies": list_requirements(),
        "scripts": {"shoutwatch": "shoutwatch.cli:main"},
    }
    wheel = {"bypass-selection": True, "force-include": _list_wheel_files()}
    config = {"project": project, "tool": {"hatch": {"build": {"targets": {"wheel": wheel}}}}}
    with TemporaryDirectory() as temporary_directory:
        (path,) = WheelBuilder(temporary_directory, config=config).build(versions=["standard"])
        return Path(path).name, Path(path).read_bytes()


def _list_wheel_files() -> dict[str, str]:
    """Map source paths to wheel paths. Only code, schemas and shipped bundles are included."""
    package_directory = Path(shoutwatch.__file__).parent
    models_directory = get_data_directory("models")
    files = {}
    for path in (*package_directory.rglob("*.py"), *package_directory.rglob("*.schema.json")):
        if not path.is_relative_to(models_directory):
            files[str(path)] = f"shoutwatch/{path.relative_to(package_directory)}"
    manifest_paths = [models_directory / name / MANIFEST_FILENAME for name in SHIPPED_MODELS]
    for manifest_path in (*manifest_paths, models_directory / "voices" / BACKGROUND):
        for path in (*list_manifest_files(manifest_path), manifest_path.with_name("README.md")):
            files[str(path)] = f"shoutwatch/models/{path.relative_to(models_directory)}"
    return files
