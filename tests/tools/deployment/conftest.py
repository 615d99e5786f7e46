import sys

import pytest

from rigs.sshd import serve_ssh_sensors
from shoutwatch_tools.cli import main


@pytest.fixture(autouse=True)
def isolated_state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "workstation"))


@pytest.fixture
def ssh_cli(tmp_path):
    """Run a tools command over SSH. The state directories of hosts a and b are in `tmp_path`."""
    with serve_ssh_sensors(tmp_path / "ssh", {name: tmp_path / name for name in "ab"}) as config:
        ssh_options = [
            "--ssh-config",
            config,
            "--remote-command",
            f"{sys.executable} -m shoutwatch",
        ]
        yield lambda command, *arguments: main([command, *map(str, [*ssh_options, *arguments])])
