"""Compares the sensor's results on emulated ARM with native ones, and counts its instructions.

`make arm` runs this script. It exits with 1 if a result differs.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr

from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.detection.bundle import load_bundle
from shoutwatch_tools.bench.day import ACTIVE_SCENE, DAY_ROW, profile_day
from shoutwatch_tools.bench.scenes import encode_pcm16, loop_audio, synthesize_scenes
from shoutwatch_tools.bench.systems import ALL_FEATURES_SCENE, write_full_site_model
from shoutwatch_tools.bench.yamnet import LIVE_RATE_HZ
from shoutwatch_tools.commands.bench import format_comparison_table, format_costs_with_ratios

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
REPOSITORY_ROOT = SCRIPT_DIRECTORY.parents[1]
EMULATORS = {"aarch64": ("qemu-aarch64", "cortex-a53"), "armhf": ("qemu-arm", "cortex-a7")}
ARMHF_LIBRARIES = "/usr/lib/arm-linux-gnueabihf"
# In score units. The last bit of a float front end can change the rounding of its integer layers.
TOLERANCES = {"tflite": 0.01, "tflite-int": 0.1}
MEASURED_DURATION_S = 15.6  # 16 of YAMNet's windows, and one period of the gate in a quiet room


@dataclass(frozen=True)
class ScanResult:
    events: list[dict]
    scores: np.ndarray

    def list_decisions(self):
        return [
            (event["label"], event["alert_s"], event["end_s"], event["speaker"])
            for event in self.events
        ]


def build_emulator_command(root, *options):
    emulator, cpu = EMULATORS[root.name]
    variables = {
        "PYTHONPATH": f"{root}/site-packages:{REPOSITORY_ROOT}/edge:{REPOSITORY_ROOT}/tools",
        "PYTHONHOME": f"{root}/usr",
        "PYTHONPYCACHEPREFIX": f"{root}/bytecode",
        "PYTHONHASHSEED": "0",
        "OPENBLAS_NUM_THREADS": "1",
        "LD_LIBRARY_PATH": f"{root}{ARMHF_LIBRARIES}/blas:{root}{ARMHF_LIBRARIES}/lapack",
    }
    environment_options = [
        argument for pair in variables.items() for argument in ("-E", "=".join(pair))
    ]
    return [
        emulator,
        "-cpu",
        cpu,
        "-L",
        root,
        *environment_options,
        *options,
        root / "usr/bin/python3",
        "-s",
    ]


def run_scan(python_command, directory, model, runtime):
    """Scan the demo scene. Return a ScanResult, or the error message."""
    flags = ["--model", model, "--runtime", runtime, "--speakers", directory / "voices"]
    command = [*python_command, "-m", "shoutwatch", "scan", "--json", "--scores", directory, *flags]
    result = subprocess.run([*command, directory / "demo.wav"], capture_output=True, text=True)
    if result.returncode:
        return result.stderr.strip()
    scores = np.loadtxt(directory / "demo.csv", delimiter=",", skiprows=1)
    return ScanResult([json.loads(line) for line in result.stdout.splitlines()], scores)


def compare_results(native, emulated, tolerance):
    """Return whether the two results match within `tolerance`, and a description."""
    if isinstance(emulated, str):
        return False, emulated
    if not native.events or native.list_decisions() != emulated.list_decisions():
        return False, f"events {native.list_decisions()} against {emulated.list_decisions()}"
    detector_difference = np.abs(native.scores - emulated.scores).max()
    speaker_difference = max(
        abs(native_event["speaker_score"] - emulated_event["speaker_score"])
        for native_event, emulated_event in zip(native.events, emulated.events, strict=True)
    )
    description = f"same events; {detector_difference:.3f}, {speaker_difference:.3f}"
    return max(detector_difference, speaker_difference) <= tolerance, description


def prepare_scan_inputs(directory):
    # At a microphone's rate, so that each architecture's build of soxr is compared too.
    scene = soxr.resample(synthesis.synthesize_demo_scene()[0], RATE_HZ, LIVE_RATE_HZ)
    soundfile.write(directory / "demo.wav", scene, LIVE_RATE_HZ)
    synthesizers = {"ana": synthesis.synthesize_scream, "ben": synthesis.synthesize_shout}
    for name, synthesize_voice in synthesizers.items():
        recording = directory / f"{name}.wav"
        soundfile.write(
            recording, np.concatenate([synthesize_voice(seed=n) for n in range(1, 13)]), RATE_HZ
        )
        enroll_arguments = ["enroll", name, recording, "--speakers", directory / "voices"]
        subprocess.run(
            [sys.executable, "-m", "shoutwatch_tools", *enroll_arguments],
            check=True,
            stdout=sys.stderr,
        )


def check_results(roots, models, directory):
    prepare_scan_inputs(directory)
    rows = {}
    all_match = True
    for model in models:
        for runtime, tolerance in TOLERANCES.items():
            native = run_scan([sys.executable], directory, model, runtime)
            if isinstance(native, str):
                sys.exit(native)
            for arch in EMULATORS:
                result = run_scan(build_emulator_command(roots / arch), directory, model, runtime)
                is_match, description = compare_results(native, result, tolerance)
                is_unsupported = arch == "armhf" and runtime == "tflite-int"
                if is_unsupported and "use --runtime tflite" in description:
                    is_match = True
                    description = "refused, with advice"
                rows.setdefault(f"{model} {runtime}", []).append(description)
                all_match &= is_match
    print("Against this machine: the largest difference of a detector's and a speaker's score\n")
    print(format_comparison_table(list(EMULATORS), rows), flush=True)
    return all_match


def write_count_jobs(path, systems, day):
    """Write the scenes and the site models for count.py, and return the name of each scene."""
    audio = {name: loop_audio(x, MEASURED_DURATION_S) for name, x in synthesize_scenes().items()}
    audio |= {ACTIVE_SCENE: day.active_audio} if day else {}
    scenes = {
        f"live, {name}": ("live", encode_pcm16(samples, LIVE_RATE_HZ), False)
        for name, samples in audio.items()
        if name != "speech"
    }
    scenes[f"live, {ALL_FEATURES_SCENE}"] = ("live", scenes["live, shouting"][1], True)
    scenes["scan, speech"] = ("scan", encode_pcm16(audio["speech"], RATE_HZ), False)
    models = {system.rpartition(":")[0] for name, system in systems.items() if name != "YAMNet"}
    site_models = {
        model: write_full_site_model(path.parent / f"site-{index}", load_bundle(model)).model
        for index, model in enumerate(models)
    }
    quiet_pcm = encode_pcm16(audio["quiet"], RATE_HZ)
    path.write_bytes(pickle.dumps((list(scenes.values()), site_models, quiet_pcm)))
    return list(scenes)


def count_instructions(root, systems, directory, day):
    row_names = write_count_jobs(directory / "jobs", systems, day)
    plugin = directory / "counter.so"
    counter = directory / "counter"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-o", plugin, SCRIPT_DIRECTORY / "counter.c"], check=True
    )
    counter.write_bytes(bytes(8))
    command = [
        *build_emulator_command(root, "-plugin", plugin),
        SCRIPT_DIRECTORY / "count.py",
        directory / "jobs",
        *systems.values(),
    ]
    output = subprocess.check_output(
        command, env=os.environ | {"INSTRUCTION_COUNTER": str(counter)}
    )
    counts = dict(zip(row_names, np.array(json.loads(output)) / 1e6, strict=True))
    if day:
        print(f"\nOver the day, the gate leaves {day.call_rate:.1%} of the graph's calls")
        counts[f"live, {DAY_ROW}"] = day.interpolate_costs(
            counts["live, quiet"], counts[f"live, {ACTIVE_SCENE}"]
        )
    rows = {
        name: format_costs_with_ratios(row, "YAMNet" in systems, digits=1)
        for name, row in counts.items()
    }
    print("\nMillions of Cortex-A53 instructions per audio second\n")
    print(format_comparison_table(list(systems), rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", type=Path, help="the parent of the aarch64 and armhf roots")
    parser.add_argument("--models", nargs="+", default=["default", "paper"])
    parser.add_argument("--yamnet", help="yamnet.tflite, to count beside the product")
    parser.add_argument("--day", type=Path, help="the output directory of day.py")
    parser.add_argument("--only", choices=("results", "counts"))
    args = parser.parse_args()
    systems = {model: f"{model}:tflite" for model in args.models}
    systems[f"{args.models[0]} tflite-int"] = f"{args.models[0]}:tflite-int"
    systems |= {"YAMNet": args.yamnet} if args.yamnet else {}
    roots = args.roots.resolve()
    all_match = True
    if args.only != "counts":
        with tempfile.TemporaryDirectory() as directory:
            all_match = check_results(roots, args.models, Path(directory))
    if args.only != "results":
        day = profile_day(load_bundle(args.models[0]), args.day) if args.day else None
        with tempfile.TemporaryDirectory() as directory:
            count_instructions(roots / "aarch64", systems, Path(directory), day)
    return 0 if all_match else 1


if __name__ == "__main__":
    sys.exit(main())
