"""`shoutwatch run`: capture audio and publish alerts until SIGTERM or SIGINT."""

import argparse
import logging
import os
import signal
from pathlib import Path

from shoutwatch.commands import options
from shoutwatch.errors import UsageError
from shoutwatch.sensor.camera_group import CameraGroup
from shoutwatch.sensor.camera_runner import prefix_camera_name
from shoutwatch.sensor.service import Sensor, open_sensor
from shoutwatch.sensor.systemd import SystemdNotifier

SINGLE_SENSOR_FLAGS = ("config", "id", "source", "device")

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_arguments(parser, *options.ALL_FLAGS)
    parser.add_argument(
        "--cameras",
        type=Path,
        metavar="DIR",
        help="run one camera for each .toml config in DIR; the other flags apply to all of them",
    )


def run(args: argparse.Namespace) -> int:
    if args.speakers and not args.speakers.is_dir():
        log.warning("--speakers %s: no such directory, so nobody is enrolled yet", args.speakers)
    if args.cameras:
        _run_until_signal(_create_camera_group(args))
        return 0
    with open_sensor(options.read_settings(args), SystemdNotifier()) as sensor:
        if args.labels and sensor.labels_error:  # from the config, it must not stop a service
            raise UsageError(f"--{sensor.labels_error}")
        _run_until_signal(sensor)
    return 0


def _create_camera_group(args: argparse.Namespace) -> CameraGroup:
    for name in SINGLE_SENSOR_FLAGS:
        if getattr(args, name) is not None:
            raise UsageError(f"--{name} is for one sensor, so it cannot be used with --cameras")
    if os.environ.get("SHOUTWATCH_CAMERA_PASSWORD"):
        raise UsageError(
            "--cameras would send SHOUTWATCH_CAMERA_PASSWORD to every camera; unset it, "
            "and set camera.password or camera.password_file in each config"
        )
    for handler in logging.getLogger().handlers:
        handler.addFilter(prefix_camera_name)
    return CameraGroup(args.cameras, options.get_flag_values(args))


def _run_until_signal(service: Sensor | CameraGroup) -> None:
    for signal_number in signal.SIGTERM, signal.SIGINT:
        signal.signal(signal_number, lambda *_: service.stop())
    service.run()
