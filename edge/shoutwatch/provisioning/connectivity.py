"""Diagnoses why a sensor is unreachable, and writes the diagnosis to the boot partition.

Any computer can read that partition. Raspberry Pi OS keeps its journal in memory, so the journal is
lost when the card is removed.
"""

import re
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.config import load_config
from shoutwatch.errors import ShoutwatchError
from shoutwatch.reporting.connection import Connection
from shoutwatch.reporting.login import read_login
from shoutwatch.terminal import escape_lines, escape_text

REPORT_NAME = "shoutwatch-network.txt"
CONNECTED_MESSAGE = "The sensor is connected again."
_MAX_LOG_LINES = 40
_MAX_LOG_CHARACTERS = 8_000
_JOURNAL_COMMAND = ("journalctl", "-b", "-q", "--no-hostname", "-o", "short-monotonic", "-n", "300")
# Patterns in the logs of wpa_supplicant and NetworkManager, the most specific first.
_CAUSE_BY_LOG_PATTERN = {
    "WRONG_KEY|4-Way Handshake failed": "the Wi-Fi password seems to be wrong",
    "ip-config-unavailable|dhcp4.*no lease": "it joined the Wi-Fi, but got no address by DHCP",
    "ASSOC-REJECT|AUTH-REJECT|Authentication with .* timed out": (
        "the access point rejects it. It must allow WPA2, and this board's MAC address"
    ),
}

CommandRunner = Callable[..., str]


@dataclass(frozen=True)
class ConnectivityDiagnosis:
    summary: str  # one line
    details: str = ""


def capture_output(*command: str) -> str:
    """Run `command` and return its stdout, or "" if the program is missing or times out."""
    try:
        return subprocess.run(command, capture_output=True, errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def write_connectivity_report(
    boot_directory: Path, config_path: Path, run_command: CommandRunner = capture_output
) -> None:
    """Check the network and the broker, and write the report if the diagnosis has changed.

    A sensor that has always been connected gets no report.
    """
    fault = _detect_network_fault(run_command) or _detect_broker_fault(config_path)
    diagnosis = fault or ConnectivityDiagnosis(CONNECTED_MESSAGE)
    summary = escape_text(diagnosis.summary)
    report_path = boot_directory / REPORT_NAME
    previous_summary = CONNECTED_MESSAGE
    if report_path.exists():
        previous_summary = report_path.read_text(errors="replace").partition("\n")[0]
    if summary != previous_summary:
        timestamp = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
        header = f"{summary}\nFirst seen at {timestamp}, by the sensor's clock."
        write_file_atomically(
            report_path, escape_lines(f"{header}\n\n{diagnosis.details}").encode()
        )


def _detect_network_fault(run_command: CommandRunner) -> ConnectivityDiagnosis | None:
    if any(not address.startswith("169.254.") for address in run_command("hostname", "-I").split()):
        return None
    devices = run_command("nmcli", "-t", "-f", "TYPE,STATE,DEVICE", "device")
    log = run_command(*_JOURNAL_COMMAND, "-u", "wpa_supplicant", "-u", "NetworkManager")
    if "802-11-wireless" not in run_command("nmcli", "-t", "-f", "TYPE", "connection"):
        cause = "no Wi-Fi network is set up, and Ethernet has no address"
    elif not re.search("^wifi:", devices, re.MULTILINE):
        cause = "this board has no Wi-Fi, or its driver failed"
    elif re.search("^wifi:unavailable", devices, re.MULTILINE):
        cause = "the Wi-Fi radio is off, as it is until a country is set"
    else:
        cause = next(
            (cause for pattern, cause in _CAUSE_BY_LOG_PATTERN.items() if re.search(pattern, log)),
            "it does not find the Wi-Fi network. Check the name and the range; "
            "a Zero 2 W or a Pi 3 B needs 2.4 GHz",
        )
    log_tail = "\n".join(log.splitlines()[-_MAX_LOG_LINES:])[-_MAX_LOG_CHARACTERS:]
    return ConnectivityDiagnosis(f"The sensor has no network: {cause}.", f"{devices}\n{log_tail}\n")


def _detect_broker_fault(config_path: Path) -> ConnectivityDiagnosis | None:
    try:
        settings = load_config(config_path)
        if settings.mqtt.broker:
            with closing(Connection(read_login(settings))):
                pass
    except ShoutwatchError as error:
        return ConnectivityDiagnosis(f"The sensor has a network, but cannot send alerts: {error}")
    return None
