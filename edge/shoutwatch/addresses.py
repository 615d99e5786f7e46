"""Broker and camera addresses, and password files. No message made here contains a secret."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from shoutwatch.errors import UsageError

STDIN = "-"
MAX_PASSWORD_LENGTH = 8192
_BROKER_PORTS = {"mqtt": 1883, "mqtts": 8883}
_CAMERA_PORTS = {"rtsp": 554, "rtsps": 322, "http": 80, "https": 443, "rtmp": 1935, "rtmps": 443}
# One slash is enough, because pathlib collapses two.
_URL_PATTERN = re.compile(
    r"\b(?P<scheme>(?:rtsp|rtmp|http|mqtt)s?):/+(?:.*@)?(?P<host>[^/?#\s]*)(?P<path>\S*)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class BrokerAddress:
    host: str
    port: int
    tls: bool

    def __str__(self) -> str:
        return _format_origin("mqtts" if self.tls else "mqtt", self.host, self.port)


@dataclass(frozen=True)
class CameraAddress:
    origin: str  # scheme, host and port
    # Includes the query, in which some cameras take a token or a password.
    path: str = field(repr=False)
    username: str | None = None
    password: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.origin

    @property
    def scheme(self) -> str:
        return self.origin.partition(":")[0]


def parse_broker(text: str) -> BrokerAddress:
    """Parse a broker URL. Raises ValueError with the expected format."""
    expected_format = "mqtt://HOST[:PORT] or mqtts://HOST[:PORT], with a port from 1 to 65535"
    if "@" in text:
        raise ValueError(f"{expected_format}; give mqtt.username and mqtt.password_file separately")
    url, host, port = _split_url(text, _BROKER_PORTS, expected_format)
    if url.path.strip("/") or url.query or url.fragment:
        raise ValueError(expected_format)
    return BrokerAddress(host, port, url.scheme == "mqtts")


def parse_source(text: str) -> CameraAddress | str:
    """Parse a camera URL, or "-" as STDIN. Raises ValueError with the expected format."""
    if text == STDIN:
        return STDIN
    expected_format = (
        "rtsp://HOST[:PORT]/PATH, the same with rtsps, http, https, rtmp or rtmps, or - for a pipe"
    )
    scheme, is_url, remainder = text.strip().partition("://")
    if not is_url:
        raise ValueError(
            f"{expected_format}; use `shoutwatch scan` for a file, and --device for ALSA"
        )
    # Split at the last "@", because pasted passwords contain unescaped "@", "#" and "?".
    userinfo, _, host_and_path = remainder.rpartition("@")
    if "/" in userinfo:
        raise ValueError(
            f"{expected_format}, with %2F for a / in the password and %40 for an @ in the path"
        )
    url, host, port = _split_url(f"{scheme}://{host_and_path}", _CAMERA_PORTS, expected_format)
    username, _, password = (unquote(part) or None for part in userinfo.partition(":"))
    path = url.path + (f"?{url.query}" if url.query else "")
    return CameraAddress(_format_origin(url.scheme, host, port), path, username, password)


def redact_urls(text: str) -> str:
    """Return `text` with each URL reduced to its scheme, host and port.

    The login may contain any character, so it extends to the last "@" in the line.
    """

    def format_match(match: re.Match[str]) -> str:
        # If that "@" was in the query, what follows it is part of a password and not a host.
        if re.search(r"[?&]\w+=.*@", match[0]):
            return f"{match['scheme']}://..."
        return f"{match['scheme']}://{match['host']}{'/...' if match['path'] else ''}"

    return _URL_PATTERN.sub(format_match, text)


def read_password(setting_name: str, path: Path) -> str:
    """Read the one non-blank line of `path`. Errors name the setting `setting_name`."""
    try:
        lines = [line for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    except OSError as error:
        raise UsageError(f"{setting_name}: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        lines = []
    if len(lines) != 1 or len(lines[0]) > MAX_PASSWORD_LENGTH:
        raise UsageError(
            f"{setting_name}: {path} must contain only the password, as one UTF-8 line"
        )
    return lines[0]


def _split_url(
    text: str, default_ports: dict[str, int], expected_format: str
) -> tuple[SplitResult, str, int]:
    """Return the parsed URL `text`, its host and its port, or raise ValueError(expected_format)."""
    try:
        url = urlsplit(text.strip())
        port = url.port
        host = url.hostname or ""
        host.encode("idna")
    except ValueError:
        raise ValueError(expected_format) from None
    if url.scheme not in default_ports or not host or port == 0:
        raise ValueError(expected_format)
    return url, host, port or default_ports[url.scheme]


def _format_origin(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
