"""How a sensor reports to its supervisor, and a minimal sd_notify(3) client."""

import contextlib
import os
import socket
import time
from typing import Protocol

from shoutwatch.terminal import escape_text

MAX_STATUS_LENGTH = 1000  # systemd discards a message over 4096 bytes


class ServiceNotifier(Protocol):
    """The supervisor restarts a sensor that stops calling `notify_watchdog`."""

    watchdog_interval_s: float

    def notify_ready(self) -> None: ...

    def notify_stopping(self) -> None: ...

    def notify_status(self, text: str, is_fault: bool) -> None: ...

    def notify_watchdog(self) -> None: ...


class SystemdNotifier:
    """A ServiceNotifier that does nothing outside systemd."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.watchdog_interval_s = int(os.environ.get("WATCHDOG_USEC") or 30e6) / 1e6 / 6
        self._next_watchdog_s = 0.0

    def notify_ready(self) -> None:
        self._send_message("READY=1")

    def notify_stopping(self) -> None:
        self._send_message("STOPPING=1")

    def notify_status(self, text: str, is_fault: bool = False) -> None:
        self._send_message(f"STATUS={escape_text(text)[:MAX_STATUS_LENGTH]}")

    def notify_watchdog(self) -> None:
        if time.monotonic() >= self._next_watchdog_s:
            self._next_watchdog_s = time.monotonic() + self.watchdog_interval_s
            self._send_message("WATCHDOG=1")

    def _send_message(self, message: str) -> None:
        if self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket,
            ):
                notify_socket.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)
