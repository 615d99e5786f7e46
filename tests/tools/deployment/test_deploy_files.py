import os
import shutil
import subprocess
import tomllib
from collections import defaultdict

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from shoutwatch.package_data import get_data_directory

DEPLOY_DIRECTORY = get_data_directory("deploy")


def test_scripts_pass_shellcheck():
    scripts = [*DEPLOY_DIRECTORY.rglob("*.sh"), *DEPLOY_DIRECTORY.parent.glob("tests/*/*.sh")]
    assert DEPLOY_DIRECTORY / "install.sh" in scripts
    subprocess.run(["shellcheck", *scripts], check=True)


@pytest.mark.parametrize("name", ["", "@", "-cameras", "-alerts", "-dashboard"])
def test_unit_exposure_within_limit(name):
    unit = DEPLOY_DIRECTORY / f"systemd/shoutwatch{name}.service"
    command = ["systemd-analyze", "security", "--offline=true", "--threshold=25", unit]
    assert "Overall exposure" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    ("architecture", "kernel", "python_version", "is_supported"),
    [
        ("arm64", "aarch64", "3.13", True),
        ("armhf", "armv7l", "3.11", True),
        ("armhf", "aarch64", "3.11", False),
        ("armhf", "armv7l", "3.13", False),
        ("armhf", "armv6l", "3.11", False),
        ("arm64", "aarch64", "3.9", False),
        ("amd64", "x86_64", "3.14", True),
        ("amd64", "x86_64", "3.15", False),
    ],
)
def test_installer_checks_platform_first(
    tmp_path, architecture, kernel, python_version, is_supported
):
    # `id` reports a user other than root, so that the script exits before it installs anything.
    outputs = {"dpkg": architecture, "uname": kernel, "python3": python_version, "id": 1000}
    for name, output in outputs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {output}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run(
        [DEPLOY_DIRECTORY / "install.sh"], env=env, capture_output=True, text=True
    )
    assert result.returncode == 2
    assert ("run this with sudo" if is_supported else "64-bit Raspberry Pi OS") in result.stderr


@pytest.fixture
def run_installer_functions(tmp_path):
    """Run shell code after sourcing install.sh, with the units installed under `tmp_path`.

    The real systemctl enables and disables units there. Its other commands are only printed.
    """
    shutil.copytree(DEPLOY_DIRECTORY / "systemd", tmp_path / "etc/systemd/system")
    preamble = """
        source "$1"
        test_root=$2
        sync() { :; }
        systemctl() {
            case "$*" in
            *enable* | *disable*) command systemctl --root="$test_root" "$@" ;;
            *) echo "$*" ;;
            esac
        }
    """

    def run_script(script):
        command = ["bash", "-c", preamble + script, "bash", DEPLOY_DIRECTORY / "install.sh"]
        return subprocess.check_output([*command, tmp_path], text=True).splitlines()

    return run_script


INSTALL = "parse_arguments; enable_units"
DISABLE_SENSOR = "systemctl --quiet disable shoutwatch"


@pytest.mark.parametrize(
    ("history", "options", "expected_action", "expected_state"),
    [
        ("", "", "restart", "enabled"),
        (INSTALL, "", "restart", "enabled"),
        (f"{INSTALL}; {DISABLE_SENSOR}", "", "try-restart", "disabled"),
        ("parse_arguments --no-sensor; enable_units", "", "try-restart", "disabled"),
        (INSTALL, "--no-sensor", "stop", "disabled"),
    ],
    ids=["first install", "upgrade", "cameras only", "after --no-sensor", "--no-sensor"],
)
def test_installer_keeps_sensor_unit_state(
    run_installer_functions, history, options, expected_action, expected_state
):
    run_installer_functions(history)
    lines = run_installer_functions(
        f"parse_arguments {options}; enable_units; restart_services; "
        "systemctl is-enabled shoutwatch || true"
    )
    assert lines == [
        "try-restart shoutwatch-cameras.service shoutwatch@*",
        "try-restart shoutwatch-alerts.service",
        f"{expected_action} shoutwatch.service",
        expected_state,
    ]


def test_cameras_option_replaces_single_camera_units(run_installer_functions):
    lines = run_installer_functions(
        "UNIT_DIRECTORY=$test_root/etc/systemd/system; systemctl --quiet enable shoutwatch@garden; "
        "parse_arguments --cameras; enable_units; restart_cameras; "
        "systemctl is-enabled shoutwatch@garden shoutwatch-cameras"
    )
    assert lines == [
        "stop shoutwatch@*",
        "restart shoutwatch-cameras.service",
        "disabled",
        "enabled",
    ]


def test_camera_units_have_same_sandbox():
    sandboxes = [
        (DEPLOY_DIRECTORY / "systemd" / name).read_text().partition("LimitCORE")[2]
        for name in ("shoutwatch@.service", "shoutwatch-cameras.service")
    ]
    assert "ProtectSystem" in sandboxes[0] and sandboxes[0] == sandboxes[1]


def test_armv7l_requirements_exclude_unusable_versions():
    project = tomllib.loads((DEPLOY_DIRECTORY.parent / "pyproject.toml").read_text())["project"]
    specifiers = defaultdict(SpecifierSet)
    for requirement in map(Requirement, project["dependencies"]):
        if not requirement.marker or requirement.marker.evaluate({"platform_machine": "armv7l"}):
            specifiers[requirement.name] &= requirement.specifier
    assert "1.24.2" in specifiers["numpy"]  # Debian Bookworm's
    assert "18.1.1" in specifiers["av"]
    assert "19.2.0" not in specifiers["av"]  # has only a source package for Python 3.11


def test_installer_copies_every_unit_but_dashboard(run_installer_functions):
    entries = run_installer_functions('printf "%s\\n" "${FILES[@]}"')
    sources = {DEPLOY_DIRECTORY / entry.split()[1] for entry in entries}
    assert all(source.is_file() for source in sources)
    omitted_units = set(DEPLOY_DIRECTORY.glob("systemd/*")) - sources
    assert [unit.name for unit in omitted_units] == ["shoutwatch-dashboard.service"]
