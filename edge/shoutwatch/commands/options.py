"""The flags that several commands share, and their conversion to settings."""

import argparse
import os
from pathlib import Path
from typing import Any, NamedTuple

from shoutwatch.config import SYSTEM_CONFIG, Settings, load_config
from shoutwatch.terminal import hide_process_arguments


class _Flag(NamedTuple):
    setting: str  # the dotted name of the setting that the flag overrides
    value_type: Any
    metavar: str
    help_text: str


_FLAGS = {
    "source": _Flag(
        "source",
        str,
        "URL",
        "a camera's rtsp://, http:// or rtmp:// URL, or - for a pipe; "
        "its password is $SHOUTWATCH_CAMERA_PASSWORD",
    ),
    "device": _Flag("microphone.device", str, "PCM", "ALSA device (default: the first input)"),
    "channel": _Flag("microphone.channel", int, "N", "use only this channel, counting from 1"),
    "gain-db": _Flag("microphone.gain_db", float, "DB", "gain applied to the microphone"),
    "rate-hz": _Flag("microphone.rate_hz", int, "HZ", "sample rate for ALSA, or of a raw pipe"),
    "model": _Flag("model", str, "M", "a shipped model's name, or a bundle directory"),
    "runtime": _Flag("runtime", str, "R", "tflite, tflite-int, onnx or onnx-int"),
    "sensitivity": _Flag("sensitivity", int, "1-5", "5 is the most sensitive (default: 3)"),
    "labels": _Flag(
        "labels", str, "L,...", "also report these sounds, of those that the model has"
    ),
    "broker": _Flag("mqtt.broker", str, "URL", "mqtt://HOST:PORT or mqtts://HOST:PORT"),
    "username": _Flag("mqtt.username", str, "NAME", "its password is $SHOUTWATCH_MQTT_PASSWORD"),
    "id": _Flag("id", str, "NAME", "this sensor's name in topics"),
    "state": _Flag("state", Path, "DIR", "directory for state that persists across restarts"),
    "speakers": _Flag("speakers", Path, "DIR", "enrolled voices (default: STATE/speakers)"),
}
MICROPHONE_FLAGS = ("source", "device", "channel", "gain-db", "rate-hz")
DETECTOR_FLAGS = ("model", "runtime", "sensitivity", "state")
ALL_FLAGS = tuple(_FLAGS)


def add_config_arguments(parser: argparse.ArgumentParser, *flag_names: str) -> None:
    """Add `--config` and the shared flags named in `flag_names` to `parser`."""
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help=f"TOML settings (default: $SHOUTWATCH_CONFIG, or {SYSTEM_CONFIG} if it is readable)",
    )
    for name in flag_names:
        flag = _FLAGS[name]
        parser.add_argument(
            f"--{name}", type=flag.value_type, metavar=flag.metavar, help=flag.help_text
        )


def parse_seconds(text: str) -> float:
    """Parse a duration in seconds, as an argparse type."""
    if not 0 < float(text) <= 86_400:
        raise argparse.ArgumentTypeError(f"give more than 0 and at most 86400 seconds, not {text}")
    return float(text)


def read_settings(args: argparse.Namespace) -> Settings:
    """Load the config file that `args` or the environment selects, and apply the flags."""
    if "://" in (getattr(args, "source", None) or ""):  # the URL may hold a password or token
        hide_process_arguments([args.source])
    path = args.config or os.environ.get("SHOUTWATCH_CONFIG")
    if not path and os.access(SYSTEM_CONFIG, os.R_OK):
        path = SYSTEM_CONFIG
    return load_config(Path(path) if path else None, get_flag_values(args))


def get_flag_values(args: argparse.Namespace) -> dict[str, Any]:
    """Return each shared flag's value in `args`, or None, by the name of its setting."""
    return {
        flag.setting: getattr(args, name.replace("-", "_"), None) for name, flag in _FLAGS.items()
    }
