"""Mosquitto on a free loopback port, with its command-line clients as independent observers."""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess

from rigs.process import BackgroundProcess
from rigs.waiting import wait_until

MOSQUITTO_PATH = shutil.which("mosquitto", path=os.environ["PATH"] + ":/usr/sbin")


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class MosquittoBroker:
    """A context manager. With `users` (name: password) nobody else may connect.

    `acl` is the text of an ACL file, and `extra_config` is appended to the config. `watch` and
    `publish` log in as `default_user`.
    """

    def __init__(self, directory, users=None, acl=None, extra_config="", default_user=None):
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._users, self._default_user = directory, users or {}, default_user
        self._watchers, self._process = [], None
        self.port, self._qos = find_free_port(), "0" if "max_qos 0" in extra_config else "1"
        self.url = f"mqtt://127.0.0.1:{self.port}"
        lines = [f"user {getpass.getuser()}", f"allow_anonymous {str(not users).lower()}"]
        lines += ["persistence true", f"persistence_location {directory}/"]
        lines += ["max_queued_messages 200000", "set_tcp_nodelay true"]
        if users:
            (directory / "passwd").write_text("".join(f"{n}:{p}\n" for n, p in users.items()))
            subprocess.run(["mosquitto_passwd", "-U", directory / "passwd"], check=True)
            lines.append(f"password_file {directory}/passwd")
        if acl:
            (directory / "acl").write_text(acl)
            lines.append(f"acl_file {directory}/acl")
        lines += [f"listener {self.port} 127.0.0.1", extra_config]
        (directory / "mosquitto.conf").write_text("\n".join(lines) + "\n")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        for process in [*self._watchers, self._process]:
            process.__exit__()

    def start(self):
        if self._process:
            self._process.__exit__()
        self._process = BackgroundProcess(
            [MOSQUITTO_PATH, "-c", self._directory / "mosquitto.conf"]
        )
        # Mosquitto opens its port before it logs "running", and ignores SIGTERM in between.
        wait_until(lambda: "running" in self.log and is_port_open(self.port), lambda: self.log)

    @property
    def log(self):
        return self._process.log

    def stop(self):
        self._process.stop()

    def send_signal(self, signal_number):
        self._process.popen.send_signal(signal_number)

    def set_acl(self, acl):
        (self._directory / "acl").write_text(acl)
        self.send_signal(signal.SIGHUP)

    def publish(self, topic, payload, retain=False, user=None):
        """`payload` is text, bytes, or anything that is to be sent as JSON."""
        if not isinstance(payload, str | bytes):
            payload = json.dumps(payload)
        data = payload.encode() if isinstance(payload, str) else payload
        flags = ["-t", topic, "-s" if data else "-n", *["-r"] * retain]
        subprocess.run(
            ["mosquitto_pub", *self._make_client_arguments(user), *flags], input=data, check=True
        )

    def watch(self, *filters, user=None):
        """Start `mosquitto_sub` with a persistent session, and wait until it has subscribed."""
        flags = [word for name in filters or ["#"] for word in ("-t", name)]
        flags += ["-i", f"watcher{len(self._watchers)}", "-c", "-d", "-F", "> %t %r %p"]
        watcher = MessageWatcher(
            ["stdbuf", "-oL", "mosquitto_sub", *self._make_client_arguments(user), *flags]
        )
        self._watchers.append(watcher)
        wait_until(lambda: "Subscribed" in watcher.stdout, lambda: f"mosquitto_sub:\n{watcher.log}")
        return watcher

    def _make_client_arguments(self, user):
        user = user or self._default_user
        login = ["-u", user, "-P", self._users[user]] if user else []
        return ["-h", "127.0.0.1", "-p", str(self.port), "-V", "5", "-q", self._qos, *login]


class MessageWatcher(BackgroundProcess):
    def get_messages(self):
        """Return each message's topic, retain flag and payload, which is parsed if it is JSON."""
        lines = [
            line.split(" ", 3) for line in self.stdout.split("\n")[:-1] if line.startswith("> ")
        ]
        return [
            (topic, retained == "1", json.loads(text) if text.startswith("{") else text)
            for _, topic, retained, text in lines
        ]

    def get_payloads(self, leaf):
        return [payload for topic, _, payload in self.get_messages() if topic.endswith(f"/{leaf}")]

    def wait_for_payloads(self, leaf, count=1):
        """Wait for `count` payloads on topics that end in `leaf`, and return all of them."""
        wait_until(lambda: len(self.get_payloads(leaf)) >= count, f"{count} on {leaf}")
        return self.get_payloads(leaf)

    def wait_for_health(self, **expected):
        return self._wait_for_latest("health", expected)

    def wait_for_feedback(self, **expected):
        return self._wait_for_latest("feedback", expected)

    def _wait_for_latest(self, leaf, expected):
        """Wait until a sensor's latest `leaf` matches the `expected` values or predicates."""

        def get_latest_payload():
            messages = reversed(self.get_messages())
            return next((p for topic, _, p in messages if topic.split("/")[2:] == [leaf]), None)

        def get_matching_payload():
            payload = get_latest_payload()
            is_match = payload and all(
                matcher(payload[key]) if callable(matcher) else payload[key] == matcher
                for key, matcher in expected.items()
            )
            return payload if is_match else None

        return wait_until(get_matching_payload, lambda: f"{expected} in {get_latest_payload()}")
