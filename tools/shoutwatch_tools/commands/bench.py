"""`shoutwatch-tools bench`: CPU, memory and start-up of `scan` and `run`, beside YAMNet."""

import argparse
import importlib.util
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from shoutwatch.audio.files import read_blocks
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.runtime import RUNTIMES, open_graph
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch_tools.bench.day import ACTIVE_SCENE, DAY_ROW, DayProfile, profile_day
from shoutwatch_tools.bench.scan_cost import measure_scan_costs
from shoutwatch_tools.bench.scenes import synthesize_scenes
from shoutwatch_tools.bench.systems import (
    ALL_FEATURES_SCENE,
    BaselineSystem,
    BenchmarkSystem,
    ShoutwatchSystem,
)
from shoutwatch_tools.bench.yamnet import Yamnet
from shoutwatch_tools.evaluation.text_tables import format_markdown_table

log = logging.getLogger(__name__)

MAX_DURATION_S = 300
# Scanning is so fast that it needs more audio to be measurable beside start-up.
SCAN_DURATION_FACTOR = 30
MAX_RECORDING_BLOCKS = 100  # of a long recording, only the beginning is kept in memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--yamnet", type=Path, metavar="PATH", help="yamnet.tflite, to compare")
    parser.add_argument(
        "--model",
        action="append",
        metavar="M[:RUNTIME]",
        help="such as paper or default:tflite-int; may be repeated (default: default)",
    )
    parser.add_argument("--audio", type=Path, metavar="FILE", help="also measure on this recording")
    parser.add_argument(
        "--day",
        type=Path,
        metavar="DIR",
        help="WAV files that together are a sample of a day; adds the live cost over 24 hours",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=20,
        help=f"live duration of each scene; {SCAN_DURATION_FACTOR} times as much is scanned "
        "(default: %(default)s)",
    )
    parser.add_argument("--only", choices=("scan", "live"))


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.seconds <= MAX_DURATION_S:
        raise UsageError(f"--seconds {args.seconds:g}: must be from 1 to {MAX_DURATION_S}")
    if args.only != "scan" and not importlib.util.find_spec("alsaaudio"):
        raise ShoutwatchError("live capture needs pyalsaaudio; install it, or give --only scan")
    models = [_load_shoutwatch_system(model_spec) for model_spec in args.model or ["default"]]
    systems: list[BenchmarkSystem] = [*models]
    systems += [BaselineSystem(None), _load_baseline(args.yamnet)] if args.yamnet else []
    scenes = synthesize_scenes()
    if args.audio:
        scenes["recording"] = _read_recording(args.audio)
    day = profile_day(load_bundle(models[0].model), args.day) if args.day else None
    if day:
        log.info("over the day, the gate leaves %.0f%% of the graph's calls", 100 * day.call_rate)
        scenes[ACTIVE_SCENE] = day.active_audio
    rows: dict[str, list[str]] = {}
    if args.only != "live":
        rows |= _measure_scan_rows(systems, scenes, SCAN_DURATION_FACTOR * args.seconds)
    if args.only != "scan":
        rows |= _measure_live_rows(systems, scenes, args.seconds, day)
    print(format_comparison_table([system.name for system in systems], rows))
    return 0


def _load_shoutwatch_system(model_spec: str) -> ShoutwatchSystem:
    model, _, runtime = model_spec.rpartition(":")
    system = (
        ShoutwatchSystem(model, runtime) if runtime in RUNTIMES else ShoutwatchSystem(model_spec)
    )
    open_graph(load_bundle(system.model), system.runtime)
    return system


def _load_baseline(path: Path) -> BaselineSystem:
    try:
        Yamnet(path)
    except ValueError as error:
        raise ShoutwatchError(
            f"{path}: not YAMNet ({error}); --yamnet takes Google's classification-tflite/1"
        ) from error
    return BaselineSystem(path)


def _read_recording(path: Path) -> np.ndarray:
    audio = np.concatenate(list(islice(read_blocks(path), MAX_RECORDING_BLOCKS)))
    if not len(audio):
        raise ShoutwatchError(f"{path}: contains no audio")
    return audio


def _format_cpu_cells(systems: Sequence[BenchmarkSystem], costs: Sequence[float]) -> list[str]:
    return format_costs_with_ratios(
        [1000 * cost for cost in costs], isinstance(systems[-1], BaselineSystem)
    )


def _measure_scan_rows(
    systems: Sequence[BenchmarkSystem], scenes: dict[str, np.ndarray], duration_s: float
) -> dict[str, list[str]]:
    return {
        f"scan, {name}: CPU ms/s": _format_cpu_cells(
            systems, measure_scan_costs(systems, audio, duration_s)
        )
        for name, audio in tqdm(scenes.items(), "scanning", unit="scene", disable=None)
    }


def _measure_live_rows(
    systems: Sequence[BenchmarkSystem],
    scenes: dict[str, np.ndarray],
    duration_s: float,
    day: DayProfile | None,
) -> dict[str, list[str]]:
    from shoutwatch_tools.bench.live_cost import (  # needs pyalsaaudio
        MOSQUITTO_PATH,
        measure_live_costs,
    )

    if not MOSQUITTO_PATH:
        log.warning("mosquitto is not installed, so the live figures are without MQTT")
    jobs = {name: (systems, audio) for name, audio in scenes.items()}
    jobs[ALL_FEATURES_SCENE] = (
        [
            replace(x, has_all_features=True) if isinstance(x, ShoutwatchSystem) else x
            for x in systems
        ],
        scenes["shouting"],
    )
    costs = {
        name: measure_live_costs(scene_systems, audio, duration_s)
        for name, (scene_systems, audio) in tqdm(
            jobs.items(), "listening", unit="scene", disable=None
        )
    }
    cpu_costs = {name: [cost.cpu_fraction for cost in row] for name, row in costs.items()}
    if day:
        cpu_costs[DAY_ROW] = day.interpolate_costs(cpu_costs["quiet"], cpu_costs[ACTIVE_SCENE])
    rows = {
        f"live, {name}: CPU ms/s": _format_cpu_cells(systems, row)
        for name, row in cpu_costs.items()
    }
    for system_costs in zip(*costs.values(), strict=True):
        cells = {
            "live: peak RSS, MB": f"{max(cost.peak_rss_bytes for cost in system_costs) / 1e6:.1f}",
            "start to listening, s": f"{min(cost.startup_s for cost in system_costs):.2f}",
            "CPU until then, s": f"{min(cost.startup_cpu_s for cost in system_costs):.2f}",
        }
        for name, cell in cells.items():
            rows.setdefault(name, []).append(cell)
    return rows


def format_costs_with_ratios(
    costs: Sequence[float], has_baseline: bool, digits: int = 2
) -> list[str]:
    """Format `costs`. With `has_baseline`, add the ratio of each to the last one."""
    cells = [f"{cost:.{digits}f}" for cost in costs]
    if has_baseline and costs[-1] > 0:
        for index, cost in enumerate(costs[:-1]):
            cells[index] += f" ({cost / costs[-1]:.2f}x)"
    return cells


def format_comparison_table(columns: Sequence[str], rows: Mapping[str, Sequence[str]]) -> str:
    """Return a Markdown table, given the cells of `rows` by row name."""
    return format_markdown_table(["", *columns], [[name, *cells] for name, cells in rows.items()])
