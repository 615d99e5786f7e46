"""Selects a sensor's model: the installed one, else the previous one, else `default`.

In the state directory, `models/` holds the installed bundles; `choice.json`, which names the
current and the previous one; and `running*` or `pinned*`, in which each running sensor records the
version that it has loaded.
"""

import contextlib
import fcntl
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.audio import RATE_HZ
from shoutwatch.config import Settings
from shoutwatch.detection.bundle import SHIPPED_MODELS, Bundle, load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Score
from shoutwatch.errors import ShoutwatchError, check_format
from shoutwatch.model_regression import list_bundle_regressions, raise_if_unfit

FORMAT = 1
MODELS_DIRECTORY = "models"
SELECTION_PATH = "models/choice.json"
RUNNING_PREFIX = "models/running"
PINNED_PREFIX = "models/pinned"  # for sensors whose settings name a model
SWITCH_TIMEOUT_S = 60.0  # a sensor changes model between events, and an event lasts up to 30 s

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSelection:
    """Each field is a shipped model's name, or the name of a directory in `models/`."""

    current: str = "default"
    previous: str | None = None


def read_selection(state_directory: Path) -> ModelSelection:
    """Read the stored selection. Without one, `default` is selected."""
    path = state_directory / SELECTION_PATH
    try:
        stored = json.loads(path.read_bytes())
        check_format(path, stored["format"], FORMAT)
        return ModelSelection(
            str(stored["current"]), stored["previous"] and str(stored["previous"])
        )
    except FileNotFoundError:
        return ModelSelection()
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ShoutwatchError(f"{path} is unreadable ({error}); install a model again") from error


def load_verified_bundle(model: str | Path, runtime: str | None = None) -> Bundle:
    """Load `model`, and score a one-second sweep to verify that `runtime` can run its graph."""
    bundle = load_bundle(model)
    sweep = 0.1 * np.sin(np.linspace(0, 100, RATE_HZ) ** 2).astype(np.float32)
    try:
        detector = Detector(bundle, runtime)
        outputs = detector.feed(sweep) + detector.finish()
    except Exception as error:  # the runtimes raise many types, and none may stop a sensor
        raise ShoutwatchError(f"{model}: this bundle does not run here ({error})") from error
    scores = [output.best for output in outputs if isinstance(output, Score)]
    if not scores or not np.isfinite(scores).all():
        raise ShoutwatchError(f"{model}: this bundle gives no finite scores; export it again")
    return bundle


def load_installed_bundle(name: str, state_directory: Path, runtime: str | None = None) -> Bundle:
    """Load and verify the bundle `name`, which is a field of ModelSelection."""
    model = name if name in SHIPPED_MODELS else state_directory / MODELS_DIRECTORY / name
    return load_verified_bundle(model, runtime)


def resolve_selection(
    state_directory: Path, runtime: str | None = None
) -> tuple[ModelSelection, Bundle]:
    """Return the stored selection and its current bundle, skipping models that fail to load."""
    try:
        selection = read_selection(state_directory)
    except ShoutwatchError as error:
        log.error("using the default model: %s", error)
        selection = ModelSelection()
    while selection.current != "default":
        try:
            return selection, load_installed_bundle(selection.current, state_directory, runtime)
        except ShoutwatchError as error:
            log.error("skipping an installed model: %s", error)
            selection = ModelSelection(selection.previous or "default")
    return selection, load_bundle("default")


def choose_bundle(
    pinned_model: str | None, state_directory: Path, runtime: str | None = None
) -> Bundle:
    """Load `pinned_model`, the `model` setting, or if that is None the installed model."""
    if pinned_model is not None:
        return load_bundle(pinned_model)
    return resolve_selection(state_directory, runtime)[1]


class ModelWatcher:
    """Follows the selection in a running sensor, and records the version that it has loaded."""

    def __init__(
        self, pinned_model: str | None, state_directory: Path, runtime: str | None = None
    ) -> None:
        self._pinned_model = pinned_model
        self._state_directory = state_directory
        self._runtime = runtime
        self._last_file_signature = self._read_file_signature()
        self.bundle = choose_bundle(pinned_model, state_directory, runtime)
        self._lock_descriptor: int | None = None
        self._write_loaded_version()

    def poll(self) -> Bundle | None:
        """Return the newly selected bundle, or None. An unchanged selection costs one `stat`."""
        file_signature = self._read_file_signature()
        if self._pinned_model is not None or file_signature == self._last_file_signature:
            return None
        self._last_file_signature = file_signature
        bundle = choose_bundle(None, self._state_directory, self._runtime)
        if bundle.version == self.bundle.version:
            return None
        self.bundle = bundle
        self._write_loaded_version()
        return bundle

    def close(self) -> None:
        """Release the version file, which marks this sensor as stopped."""
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def _read_file_signature(self) -> tuple[int, int] | None:
        """Return the inode and modification time of the selection file, or None without one."""
        try:
            file_stat = (self._state_directory / SELECTION_PATH).stat()
        except OSError:
            return None
        return file_stat.st_ino, file_stat.st_mtime_ns

    def _write_loaded_version(self) -> None:
        with contextlib.suppress(OSError):  # a full or read-only card must not stop the sensor
            if self._lock_descriptor is None:
                prefix = PINNED_PREFIX if self._pinned_model else RUNNING_PREFIX
                self._lock_descriptor = _acquire_version_file(self._state_directory, prefix)
            size_bytes = os.pwrite(self._lock_descriptor, self.bundle.version.encode(), 0)
            os.ftruncate(self._lock_descriptor, size_bytes)


def _acquire_version_file(state_directory: Path, prefix: str) -> int:
    """Lock the first free file named `prefix`[.N], since cameras share a state directory."""
    (state_directory / MODELS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    path = state_directory / prefix
    suffix_number = 1
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        except BlockingIOError:
            os.close(descriptor)
            suffix_number += 1
            path = state_directory / f"{prefix}.{suffix_number}"


def read_running_version(state_directory: Path) -> str | None:
    """Return the versions that running sensors have loaded, comma-separated, or None.

    Sensors with a pinned model count only if no other sensor is running.
    """
    versions = _read_loaded_versions(state_directory, RUNNING_PREFIX)
    versions = versions or _read_loaded_versions(state_directory, PINNED_PREFIX)
    return ", ".join(sorted(versions)) or None


def _read_loaded_versions(state_directory: Path, prefix: str) -> set[str]:
    """Return the model versions in the files named `prefix`* that a running sensor has locked."""
    versions = set()
    for path in state_directory.glob(f"{prefix}*"):
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                versions.add(file.read().decode(errors="replace"))
    return versions


def install_model(
    model: str | Mapping[str, bytes],
    settings: Settings,
    timeout_s: float = SWITCH_TIMEOUT_S,
    force: bool = False,
) -> Bundle:
    """Verify and select `model`, which is a shipped name or a bundle's files by name.

    The change is undone unless running sensors load the model within `timeout_s`. A model that
    records a regression against its base needs `force`. Installing the current model changes
    nothing, so an interrupted roll-out can be repeated.
    """
    with _lock_model_store(settings) as models_directory:
        old_selection, active_bundle = resolve_selection(settings.state, settings.runtime)
        name = model if isinstance(model, str) else _store_bundle(model, models_directory)
        bundle = load_installed_bundle(name, settings.state, settings.runtime)
        new_selection = old_selection
        if bundle.version != active_bundle.version:
            if not force:
                raise_if_unfit(bundle, list_bundle_regressions(bundle))
            new_selection = ModelSelection(name, old_selection.current)
        _apply_selection(old_selection, new_selection, bundle, settings.state, timeout_s)
        return bundle


def rollback_model(settings: Settings, timeout_s: float = SWITCH_TIMEOUT_S) -> Bundle:
    """Select the previous model. Only one is kept, so a second call fails and changes nothing."""
    with _lock_model_store(settings):
        old_selection = read_selection(settings.state)
        if old_selection.previous is None:
            raise ShoutwatchError("there is no previous model; install one, such as `default`")
        bundle = load_installed_bundle(old_selection.previous, settings.state, settings.runtime)
        _apply_selection(
            old_selection, ModelSelection(old_selection.previous), bundle, settings.state, timeout_s
        )
        return bundle


@contextmanager
def _lock_model_store(settings: Settings) -> Iterator[Path]:
    """Lock `models/` for one change, then delete all bundles but the current and previous one."""
    if settings.model is not None:
        raise ShoutwatchError(
            f'the config says model = "{settings.model}", which overrides an installed one; '
            "remove that line and restart the sensor"
        )
    models_directory = settings.state / MODELS_DIRECTORY
    models_directory.mkdir(parents=True, exist_ok=True)
    with (models_directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield models_directory
        finally:
            _prune_bundles(settings.state)


def _store_bundle(files: Mapping[str, bytes], models_directory: Path) -> str:
    """Write `files` to a new subdirectory of `models_directory`, and return its name."""
    directory = Path(mkdtemp(prefix="bundle-", dir=models_directory))
    directory.chmod(0o755)  # the service must be able to read what root installs
    for name, data in files.items():
        write_file_atomically(directory / name, data, 0o644)
    return directory.name


def _apply_selection(
    old_selection: ModelSelection,
    new_selection: ModelSelection,
    bundle: Bundle,
    state_directory: Path,
    timeout_s: float,
) -> None:
    """Write `new_selection`. Revert unless a running sensor loads `bundle` within `timeout_s`."""
    was_running = read_running_version(state_directory) is not None
    _write_selection(new_selection, state_directory)
    deadline = time.monotonic() + timeout_s
    try:
        while was_running and read_running_version(state_directory) != bundle.version:
            if time.monotonic() > deadline:
                raise ShoutwatchError(
                    f"the running sensor did not load {bundle.version} within {timeout_s:g} s, "
                    "so it keeps its model; check its log, and that it was not started with --model"
                )
            time.sleep(0.1)
    except BaseException:
        _write_selection(old_selection, state_directory)
        raise


def _write_selection(selection: ModelSelection, state_directory: Path) -> None:
    stored = json.dumps({"format": FORMAT, **asdict(selection)})
    write_file_atomically(state_directory / SELECTION_PATH, stored.encode(), 0o644)


def _prune_bundles(state_directory: Path) -> None:
    """Delete the installed bundles other than the current and the previous one."""
    try:
        selection = read_selection(state_directory)
    except ShoutwatchError:
        return  # the unreadable selection may refer to any of the bundles
    for directory in (state_directory / MODELS_DIRECTORY).glob("bundle-*"):
        if directory.name not in (selection.current, selection.previous):
            shutil.rmtree(directory)
