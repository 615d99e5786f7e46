"""Operating system settings in an image: host name, Wi-Fi, SSH, NTP and I2S."""

import base64
import re
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from shoutwatch.errors import UsageError
from shoutwatch.provisioning.portable import update_hosts_text
from shoutwatch_tools.corpus.table import read_text
from shoutwatch_tools.deployment.disk import DiskImage, FileEntry, FilesystemEntry, SymlinkEntry

_HOSTNAME_PATTERN = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"  # RFC 1123, 2.1
_PUBLIC_KEY_PATTERN = re.compile(
    r"(?:^|\s)((?:sk-)?(?:ssh|ecdsa)-\S+)\s+([A-Za-z0-9+/]+=*)(?:\s|$)"
)
_COUNTRY_PARAMETER = "cfg80211.ieee80211_regdom="
_FEATURE_DISABLE_PARAMETER = "brcmfmac.feature_disable="
# On a mixed WPA2/WPA3 network, Trixie tries only WPA3, which a Zero 2 W's firmware cannot finish
# (github.com/raspberrypi/linux/issues/7634). This is the stock mask, and SAE_EXT of kernel 6.18.
_DISABLE_WPA3_MASK = "0x2282000"


@dataclass(frozen=True)
class WifiConfig:
    name: str
    password: str = field(repr=False)  # empty for an open network
    country: str

    def __post_init__(self) -> None:
        if not 0 < len(self.name.encode()) <= 32:
            raise UsageError(f"--wifi takes a network name of 1 to 32 bytes, not {self.name!r}")
        is_valid_passphrase = 8 <= len(self.password.encode()) <= 63 and self.password.isprintable()
        if not (is_valid_passphrase or re.fullmatch("([0-9A-Fa-f]{64})?", self.password)):
            raise UsageError("the Wi-Fi password must be one line of 8 to 63 characters")
        if not re.fullmatch("[A-Z]{2}", self.country) or self.country in ("UK", "EN", "EU"):
            raise UsageError(
                f"--wifi-country takes an ISO 3166 code, such as GB, US or DE, not {self.country!r}"
            )


@dataclass(frozen=True)
class OsConfig:
    hostname: str | None = None
    wifi: WifiConfig | None = None
    ssh_keys: tuple[str, ...] = ()
    ntp_server: str | None = None
    i2s: bool = False

    def __post_init__(self) -> None:
        if self.hostname is not None and not re.fullmatch(_HOSTNAME_PATTERN, self.hostname):
            raise UsageError(
                f"a host name is up to 63 letters, digits and inner hyphens, not {self.hostname!r}"
            )
        if self.ntp_server is not None and not re.fullmatch(r"[A-Za-z0-9.:-]+", self.ntp_server):
            raise UsageError(f"--ntp takes one host name or address, not {self.ntp_server!r}")


def read_public_keys(path: Path) -> tuple[str, ...]:
    """Read and validate the OpenSSH public keys in `path`. A bad key would lock its user out."""
    text = read_text(path)
    if "PRIVATE KEY" in text:
        raise UsageError(f"{path}: this is a private key; give the public one, {path.stem}.pub")
    lines = [line.strip() for line in text.splitlines()]
    keys = tuple(line for line in lines if line and not line.startswith("#"))
    if not keys or not all(map(_is_public_key, keys)):
        raise UsageError(
            f"{path}: not OpenSSH public keys, each on one line, as in ~/.ssh/id_ed25519.pub"
        )
    return keys


def _is_public_key(line: str) -> bool:
    """Check the RFC 4253 section 6.6 format: length-prefixed fields, starting with the key type."""
    match = _PUBLIC_KEY_PATTERN.search(line)
    if not match or len(match[2]) % 4:
        return False
    blob = base64.b64decode(match[2])
    offset = 0
    while offset < len(blob):
        offset += 4 + int.from_bytes(blob[offset : offset + 4], "big")
    return offset == len(blob) and blob[4:].startswith(match[1].encode())


def build_root_entries(os_config: OsConfig, disk: DiskImage) -> dict[str, FilesystemEntry]:
    """Return the root partition entries that apply `os_config` to `disk`, by absolute path."""
    texts = {}
    if os_config.hostname:
        texts["/etc/hostname"] = f"{os_config.hostname}\n"
        texts["/etc/hosts"] = update_hosts_text(
            disk.read("/etc/hosts").decode(), os_config.hostname
        )
    if os_config.ntp_server:
        texts["/etc/systemd/timesyncd.conf.d/shoutwatch.conf"] = (
            f"[Time]\nNTP={os_config.ntp_server}\n"
        )
    if os_config.ssh_keys:
        texts["/etc/ssh/sshd_config.d/10-shoutwatch.conf"] = "PasswordAuthentication no\n"
    if os_config.wifi:  # the stock image keeps the radio off until a country is set
        texts["/var/lib/NetworkManager/NetworkManager.state"] = "[main]\nWirelessEnabled=true\n"
    entries: dict[str, FilesystemEntry] = {
        path: FileEntry(text.encode()) for path, text in texts.items()
    }
    if os_config.ssh_keys:  # the first-user dialog would give sudo to anyone with a keyboard
        entries["/etc/systemd/system/userconfig.service"] = SymlinkEntry("/dev/null")
    if os_config.wifi:
        profile = FileEntry(_format_connection_profile(os_config.wifi).encode(), 0o600)
        entries["/etc/NetworkManager/system-connections/shoutwatch.nmconnection"] = profile
    return entries


def _format_connection_profile(wifi: WifiConfig) -> str:
    """Format a NetworkManager keyfile. The SSID is written as bytes, which need no escaping."""
    lines = [
        "[connection]",
        "id=shoutwatch",
        f"uuid={uuid.uuid4()}",
        "type=wifi",
        "autoconnect-retries=0",  # unlimited
        "auth-retries=0",  # not enough after a failed handshake: see shoutwatch-wifi.service
        "[wifi]",
        "ssid=" + "".join(f"{byte};" for byte in wifi.name.encode()),
        "hidden=true",  # probes by SSID, which also finds broadcast networks
    ]
    if wifi.password:
        escaped = wifi.password.replace("\\", "\\\\").replace(" ", "\\s")
        lines += ["[wifi-security]", "key-mgmt=wpa-psk", f"psk={escaped}"]
    return "\n".join([*lines, ""])


def update_boot_files(os_config: OsConfig, disk: DiskImage, release: str) -> None:
    """Apply `os_config` to cmdline.txt and config.txt. `release` is the Debian codename."""
    if os_config.wifi:
        parameters = disk.read_boot("cmdline.txt").decode().split()
        parameters = [
            parameter for parameter in parameters if not parameter.startswith(_COUNTRY_PARAMETER)
        ]
        parameters.append(_COUNTRY_PARAMETER + os_config.wifi.country)
        if release == "trixie" and not any(
            parameter.startswith(_FEATURE_DISABLE_PARAMETER) for parameter in parameters
        ):
            parameters.append(_FEATURE_DISABLE_PARAMETER + _DISABLE_WPA3_MASK)
        disk.write_boot("cmdline.txt", f"{' '.join(parameters)}\n".encode())
    if os_config.i2s:
        overlay = b"\n[all]\ndtparam=i2s=on\ndtoverlay=googlevoicehat-soundcard\n"
        disk.write_boot("config.txt", disk.read_boot("config.txt") + overlay)
