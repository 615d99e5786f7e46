import socket

import pytest

from rigs.waiting import WAIT_TIMEOUT_S


@pytest.fixture
def notify_socket(tmp_path):
    """Yield a socket that receives sd_notify(3) messages, for NOTIFY_SOCKET."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(tmp_path / "notify"))
        listener.settimeout(WAIT_TIMEOUT_S)
        yield listener


@pytest.fixture
def wait_for_notification(notify_socket):
    """Return a function that waits for a notification with a prefix."""

    def wait_for_prefix(prefix):
        while not notify_socket.recv(4096).decode().startswith(prefix):
            pass

    return wait_for_prefix
