"""An OpenSSH server on a free loopback port, which accepts the user who runs the tests."""

import getpass
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from rigs.broker import find_free_port, is_port_open
from rigs.process import BackgroundProcess
from rigs.waiting import wait_until


def generate_ssh_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub")


@contextmanager
def serve_ssh_sensors(directory, state_directories):
    """Yield an ssh config with a host for each key of `state_directories`.

    Each host's `shoutwatch` uses that state directory. Every other host name is unreachable.
    """
    directory.mkdir()
    port = find_free_port()
    host_key = generate_ssh_key(directory / "host")
    user_key = generate_ssh_key(directory / "user")
    (directory / "known").write_text(f"[127.0.0.1]:{port} {host_key.read_text()}")
    (directory / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {directory}/host\nAuthorizedKeysFile {user_key}\n"
        "PidFile none\nStrictModes no\nPasswordAuthentication no\nUsePAM yes\n"
        "AcceptEnv STATE_DIRECTORY SHOUTWATCH_CONFIG PYTHONPATH\n"
    )
    python_path = os.environ.get("PYTHONPATH", "")  # the hosts must run the code under test
    host_blocks = "".join(
        f"Host {name}\nProxyCommand none\n"
        f"SetEnv STATE_DIRECTORY={state_directory} SHOUTWATCH_CONFIG=/dev/null "
        f'PYTHONPATH="{python_path}"\n'
        for name, state_directory in state_directories.items()
    )
    (directory / "config").write_text(
        f"{host_blocks}Host *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f"IdentityFile {directory}/user\nUserKnownHostsFile {directory}/known\nBatchMode yes\n"
        "KexAlgorithms curve25519-sha256\nProxyCommand false\n"
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # sshd's privilege separation directory
    with BackgroundProcess(
        ["/usr/sbin/sshd", "-D", "-e", "-f", directory / "sshd_config"]
    ) as server:
        wait_until(lambda: is_port_open(port), lambda: f"sshd:\n{server.log}")
        yield directory / "config"
