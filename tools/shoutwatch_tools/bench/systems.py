"""The command lines of the programs that are compared."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shoutwatch.detection.bundle import Bundle, load_bundle
from shoutwatch.detection.events import BlockFeatures, Ended, Event
from shoutwatch.detection.site_model import MAX_EXEMPLARS
from shoutwatch.site.store import SiteStore, get_site_directory
from shoutwatch_tools.bench.yamnet import LIVE_RATE_HZ

DEVICE = "bench"
ENVIRONMENT = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # as `shoutwatch` sets it for itself
ALL_FEATURES_SCENE = "shouting, with every label and a site model"
EPISODE_BLOCKS = 50


def write_full_site_model(directory: Path, bundle: Bundle) -> SiteStore:
    """Mark random features in `directory` until the site model has its maximum size."""
    store, rng = SiteStore(directory, bundle), np.random.default_rng(0)
    event = Event("shout", 0, 0, 1, 0, 0, 0)
    for index in range(MAX_EXEMPLARS // EPISODE_BLOCKS if bundle.network_id else 0):
        for verdict in ("false", "real"):
            vectors = rng.standard_normal((EPISODE_BLOCKS, bundle.feature_count), np.float32)
            features = BlockFeatures(vectors, np.ones(EPISODE_BLOCKS))
            store.add_event(f"{verdict}-{index}", Ended(event, features))
            store.set_mark(f"{verdict}-{index}", verdict)
    return store


@dataclass(frozen=True)
class ShoutwatchSystem:
    model: str
    runtime: str | None = None
    has_all_features: bool = False  # whether `run` gets every label and a site model

    @property
    def name(self) -> str:
        return " ".join(filter(None, [Path(self.model).name, self.runtime]))

    def build_scan_command(self, file: Path) -> list[str]:
        return self._build_command("scan", "--json", str(file))

    def build_run_command(self, directory: Path, broker_url: str | None) -> list[str]:
        """Return the command, with a config in `directory` that no real sensor uses."""
        config = directory / "config.toml"
        config.write_text(f'id = "{directory.name}"\nstate = "state"\n')
        flags = ["--config", str(config), "--device", DEVICE, "--rate-hz", str(LIVE_RATE_HZ)]
        if self.has_all_features:
            bundle = load_bundle(self.model)
            write_full_site_model(get_site_directory(directory / "state", directory.name), bundle)
            flags += ["--labels", ",".join(bundle.labels)]
        return self._build_command("run", *flags, *(["--broker", broker_url] if broker_url else []))

    def _build_command(self, *arguments: str) -> list[str]:
        runtime = ["--runtime", self.runtime] if self.runtime else []
        return [sys.executable, "-m", "shoutwatch", *arguments, "--model", self.model, *runtime]


@dataclass(frozen=True)
class BaselineSystem:
    model: Path | None  # YAMNet's file, or no detector at all

    @property
    def name(self) -> str:
        return "YAMNet" if self.model else "input alone"

    def build_scan_command(self, file: Path) -> list[str]:
        return self._build_command("scan", str(file))

    def build_run_command(self, directory: Path, broker_url: str | None) -> list[str]:
        return self._build_command("run", DEVICE)

    def _build_command(self, *arguments: str) -> list[str]:
        model = str(self.model or "-")
        return [sys.executable, "-m", "shoutwatch_tools.bench.yamnet", model, *arguments]


BenchmarkSystem = ShoutwatchSystem | BaselineSystem
