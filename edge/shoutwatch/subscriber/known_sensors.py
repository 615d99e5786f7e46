"""Persists which sensors exist, since a broker that loses its state forgets the dead ones."""

import json
import logging
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.errors import check_format
from shoutwatch.reporting.payloads import Payload
from shoutwatch.subscriber.fleet import Fleet

FORMAT_VERSION = 1
# A sensor that was retired while this consumer was stopped is indistinguishable from a dead one.
UNRESPONSIVE_RETENTION_S = 7 * 86_400

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _KnownSensor:
    location: str | None
    was_expected: bool
    unresponsive_since_s: float | None  # seconds since the epoch


class KnownSensorStore:
    """Loads the sensors saved at `path` into `fleet`. If `path` is None, nothing is persisted."""

    def __init__(self, path: Path | None, fleet: Fleet) -> None:
        self._path = path
        self._fleet = fleet
        self._is_modified = False
        self._sensors = {
            sensor_id: sensor
            for sensor_id, sensor in self._load().items()
            if sensor_id in fleet.expected or not _is_obsolete(sensor)
        }
        for sensor_id, sensor in self._sensors.items():
            fleet.add_known_sensor(sensor_id, sensor.location)

    def record_notice(self, notice: Payload) -> None:
        """Update the entry of the sensor that a notice of the fleet is about."""
        sensor_id = notice["sensor"]
        previous = self._sensors.get(sensor_id)
        if notice["notice"] in ("retired", "never_seen"):
            self._sensors.pop(sensor_id, None)
        else:
            since_s = previous.unresponsive_since_s if previous else None
            self._sensors[sensor_id] = _KnownSensor(
                notice["location"],
                was_expected=sensor_id in self._fleet.expected,
                unresponsive_since_s=(
                    since_s or time.time() if notice["notice"] == "silent" else None
                ),
            )
        self._is_modified |= self._sensors.get(sensor_id) != previous

    def save_changes(self) -> None:
        """Write the file if an entry has changed. A write error is logged, not raised."""
        if not (self._path and self._is_modified):
            return
        self._is_modified = False
        sensors = {sensor_id: asdict(sensor) for sensor_id, sensor in self._sensors.items()}
        document = {"format": FORMAT_VERSION, "sensors": sensors}
        try:
            write_file_atomically(self._path, json.dumps(document).encode())
        except OSError as error:
            log.warning("cannot save the list of sensors in %s: %s", self._path, error.strerror)

    def _load(self) -> dict[str, _KnownSensor]:
        if not (self._path and self._path.is_file()):
            return {}
        try:
            document = json.loads(self._path.read_bytes())
            check_format(self._path, document["format"], FORMAT_VERSION)
            return {key: _KnownSensor(**fields) for key, fields in document["sensors"].items()}
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("cannot read %s (%s); rebuilding it from the broker", self._path, error)
            return {}


def _is_obsolete(sensor: _KnownSensor) -> bool:
    """For a sensor that is not expected: whether it left the roster or has been gone too long."""
    since_s = sensor.unresponsive_since_s
    return sensor.was_expected or bool(since_s and time.time() - since_s > UNRESPONSIVE_RETENTION_S)
