"""`shoutwatch-tools image`: make an SD card image that installs a sensor."""

import argparse
import getpass
import os
import sys
from pathlib import Path

from shoutwatch.errors import UsageError
from shoutwatch_tools.commands.model_selection import add_model_arguments, load_validated_bundle
from shoutwatch_tools.corpus.table import read_text
from shoutwatch_tools.deployment.image import make_image
from shoutwatch_tools.deployment.os_config import OsConfig, WifiConfig, read_public_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base", type=Path, required=True, help="64-bit Raspberry Pi OS Lite, .img or .img.xz")
    add("--config", type=Path, required=True, help="the sensor's settings")
    add("--out", type=Path, required=True, help="the image file to write")
    add_model_arguments(parser)
    add("--hostname", help="default: the sensor's id")
    add("--wifi", metavar="NAME", help="the Wi-Fi network to join; asks for its password")
    add("--wifi-country", metavar="CC", help="where the sensor is, such as GB, US or DE")
    add("--wifi-password-file", type=Path, metavar="FILE", help="read the password from here")
    add("--ssh-key", type=Path, metavar="FILE", help="public keys that may log in as pi")
    add("--ntp", metavar="HOST", help="a time server, for a site without internet")
    add("--i2s", action="store_true", help="enable an I2S microphone")
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    add(
        "--cache",
        type=Path,
        default=cache_home / "shoutwatch/packages",
        metavar="DIR",
        help="the cache directory for downloaded packages",
    )


def run(args: argparse.Namespace) -> int:
    ssh_keys = read_public_keys(args.ssh_key) if args.ssh_key else ()
    os_config = OsConfig(args.hostname, _read_wifi_config(args), ssh_keys, args.ntp, args.i2s)
    bundle = None if args.model is None else load_validated_bundle(args)
    make_image(args.base, args.config, args.out, os_config, bundle, args.cache)
    print(f"wrote {args.out}; it holds the sensor's passwords, so keep it private")
    return 0


def _read_wifi_config(args: argparse.Namespace) -> WifiConfig | None:
    """Return the network that the `--wifi` options describe, or None if none is given."""
    if args.wifi is None and args.wifi_country is None and args.wifi_password_file is None:
        return None
    if args.wifi is None or args.wifi_country is None:
        raise UsageError("Wi-Fi needs both --wifi and --wifi-country")
    if args.wifi_password_file:
        password = read_text(args.wifi_password_file).strip("\n")
    elif sys.stdin.isatty():
        password = getpass.getpass(f"password of {args.wifi} (none for an open network): ")
    else:
        raise UsageError("there is no terminal to ask for the password; give --wifi-password-file")
    return WifiConfig(args.wifi, password, args.wifi_country.upper())
