"""Installs a model on sensors over SSH, and reverts a roll-out."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.config import get_default_state_directory
from shoutwatch.detection.bundle import Bundle
from shoutwatch.errors import ShoutwatchError, UsageError, check_format
from shoutwatch.model_regression import list_bundle_regressions
from shoutwatch.provisioning.transfer import pack_bundle
from shoutwatch_tools.deployment.ssh import SshClient

FORMAT = 1
_HISTORY_FILE = "rollouts.json"  # in the workstation's state directory
_STATUS_PATTERN = re.compile(r"^current +(.+)\nprevious +(.+)\nrunning +(.+)$", re.MULTILINE)


@dataclass(frozen=True)
class SensorModelStatus:
    """A sensor's models, as `shoutwatch model` prints them."""

    current: str
    previous: str
    running: str
    note: str = ""


ResultsByHost = dict[str, SensorModelStatus | ShoutwatchError]


def query_models(hosts: Sequence[str], ssh_client: SshClient) -> ResultsByHost:
    """Return the model status of each of `hosts`, or its error."""
    return ssh_client.map_hosts(hosts, lambda host: _run_model_command(ssh_client, host, ["show"]))


def deploy_model(bundle: Bundle, hosts: Sequence[str], ssh_client: SshClient) -> ResultsByHost:
    """Install `bundle`, which the caller has validated, on `hosts`. This is idempotent."""
    data = pack_bundle(bundle)
    # --force is sent only where it is needed, because earlier releases reject the flag.
    arguments = ["install", "-", *(["--force"] if list_bundle_regressions(bundle) else [])]
    # Every host is recorded first: a sensor may install the model and then lose its connection.
    previous_history = {
        host: version for host, version in _read_history().items() if host not in hosts
    }
    _write_history(previous_history | dict.fromkeys(hosts, bundle.version))
    return ssh_client.map_hosts(
        hosts, lambda host: _run_model_command(ssh_client, host, arguments, data, "done")
    )


def revert_model(
    hosts: Sequence[str], ssh_client: SshClient, version: str | None = None
) -> ResultsByHost:
    """Roll back those `hosts` that run `version`, by default the last one sent to any of them."""
    if version is None:
        sent_versions = [sent for host, sent in _read_history().items() if host in hosts]
        version = sent_versions[-1] if sent_versions else None
    if version is None and len(set(hosts)) > 1:
        raise UsageError(
            "this computer has rolled out nothing to these sensors, so name the model to roll "
            "back: --back --model NAME@HASH, as --show prints it"
        )

    def revert_host(host: str) -> SensorModelStatus:
        status = _run_model_command(ssh_client, host, ["show"])
        if version not in (None, status.current):
            return replace(status, note=f"left alone: does not have {version}")
        if status.previous == "none":
            return replace(status, note="left alone: no previous model")
        return _run_model_command(ssh_client, host, ["back"], note="went back")

    return ssh_client.map_hosts(hosts, revert_host)


def _run_model_command(
    ssh_client: SshClient, host: str, arguments: list[str], data: bytes = b"", note: str = ""
) -> SensorModelStatus:
    response = ssh_client.run(host, ["model", *arguments], data).decode(errors="replace")
    if not (match := _STATUS_PATTERN.search(response)):
        raise ShoutwatchError(f"the response lists no models: {response!r:.80}")
    return SensorModelStatus(match[1], match[2], match[3], note)


def _get_history_path() -> Path:
    return get_default_state_directory() / _HISTORY_FILE


def _read_history() -> dict[str, str]:
    """Read the version last sent to each host, in chronological order."""
    try:
        document = json.loads(_get_history_path().read_bytes())
        check_format(_get_history_path(), document["format"], FORMAT)
        return dict(document["sent"])
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return {}  # `revert_model` then requires a version


def _write_history(versions_by_host: dict[str, str]) -> None:
    get_default_state_directory().mkdir(0o700, parents=True, exist_ok=True)
    write_file_atomically(
        _get_history_path(),
        json.dumps({"format": FORMAT, "sent": versions_by_host}, indent=1).encode(),
    )
