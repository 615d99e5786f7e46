"""A fleet's passwords, stored in credentials.json and hashed in the broker's password file."""

import base64
import hashlib
import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from shoutwatch.config import load_config
from shoutwatch.errors import ShoutwatchError, UsageError, check_format
from shoutwatch.outputs import check_output
from shoutwatch.provisioning.portable import CONFIG_NAME
from shoutwatch_tools.deployment.generated_files import write_private_file

FORMAT = 1
CREDENTIALS_FILE = "credentials.json"
PASSWORD_FILE = "broker/shoutwatch.passwd"
# Mosquitto's default. The passwords are 144 random bits, so more iterations add no security.
_PBKDF2_ITERATIONS = 101

log = logging.getLogger(__name__)


def read_passwords(directory: Path) -> dict[str, str]:
    """Read the passwords of the fleet in `directory`, by user name."""
    path = directory / CREDENTIALS_FILE
    try:
        document = json.loads(path.read_bytes())
        check_format(path, document["format"], FORMAT)
        return {name: str(password) for name, password in document["passwords"].items()}
    except FileNotFoundError:
        raise UsageError(f"{path} is missing; give the --out directory of `fleet write`") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ShoutwatchError(f"{path} is damaged; restore it, or move it away") from None


def load_or_generate_passwords(usernames: Sequence[str], directory: Path) -> dict[str, str]:
    """Return the stored passwords, plus random ones for new `usernames`. None is ever changed."""
    passwords = read_passwords(directory) if (directory / CREDENTIALS_FILE).exists() else {}
    hashes = _read_hashes(directory)
    config_passwords = _read_config_passwords(directory, passwords)
    if recovered := {name: config_passwords[name] for name in config_passwords.keys() & hashes}:
        log.warning("%s: recovered %d passwords from the configs", CREDENTIALS_FILE, len(recovered))
    passwords |= recovered
    active_usernames = set(hashes) if passwords else {*hashes, *config_passwords}
    lost_usernames = [name for name in usernames if name in active_usernames - passwords.keys()]
    if lost_usernames:
        raise ShoutwatchError(
            f"{directory / CREDENTIALS_FILE} has no password for {', '.join(lost_usernames)}, and "
            "a new one would lock them out. Restore that file, or start a new fleet in another "
            "directory"
        )
    return {name: secrets.token_hex(18) for name in usernames} | passwords


def write_passwords(
    directory: Path, passwords: Mapping[str, str], revoked_username: str = ""
) -> None:
    """Write both password files, without `revoked_username`. The broker's other users are kept."""
    hashes = _read_hashes(directory) | {
        name: _hash_password(text) for name, text in passwords.items()
    }
    document = json.dumps({"format": FORMAT, "passwords": passwords}, indent=1)
    lines = "".join(
        f"{name}:{hashes[name]}\n" for name in sorted(hashes) if name != revoked_username
    )
    file_contents = [(CREDENTIALS_FILE, document), (PASSWORD_FILE, lines)]
    if revoked_username:  # with this order, the command can be repeated after a crash
        file_contents.reverse()
    for name, text in file_contents:
        write_private_file(directory / name, text.encode())


def _read_hashes(directory: Path) -> dict[str, str]:
    path = directory / PASSWORD_FILE
    check_output(path, rb"(?m)^[^:\n]+:\$")
    lines = path.read_text().splitlines() if path.exists() else []
    return dict(line.split(":", 1) for line in lines if ":" in line)


def list_config_paths(directory: Path) -> list[Path]:
    """List the configs of all sensors and consumers, relative to the fleet's `directory`."""
    globs = (directory.glob(f"{kind}/*/{CONFIG_NAME}") for kind in ("sensors", "consumers"))
    return [path.relative_to(directory) for paths in globs for path in paths]


def _read_config_passwords(directory: Path, known_passwords: Mapping[str, str]) -> dict[str, str]:
    """Read from their own configs the passwords of users that are not in `known_passwords`."""
    passwords = {}
    for path in list_config_paths(directory):
        if (name := path.parent.name) not in known_passwords:
            with suppress(ShoutwatchError):
                mqtt = load_config(directory / path).mqtt
                if mqtt.username == name and mqtt.password:
                    passwords[name] = mqtt.password
    return passwords


def _hash_password(password: str) -> str:
    """Hash `password` in mosquitto_passwd's format: PBKDF2 with SHA-512 and a 12-byte salt."""
    salt = secrets.token_bytes(12)
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, _PBKDF2_ITERATIONS)
    encoded_salt = base64.b64encode(salt).decode()
    encoded_digest = base64.b64encode(digest).decode()
    return f"$7${_PBKDF2_ITERATIONS}${encoded_salt}${encoded_digest}"
