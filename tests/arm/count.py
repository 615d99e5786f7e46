"""Runs inside qemu: prints, as JSON, the instructions per audio second of each system.

Usage: count.py JOBS SYSTEM..., where a system is MODEL:RUNTIME or YAMNet's .tflite file. JOBS is
check.py's pickle of the scenes, in which `quiet` comes first, and of each model's site model.
"""

import json
import os
import pickle
import sys
from pathlib import Path

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.config import MicrophoneSettings
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.sensor.live import LiveDetector
from shoutwatch.sources.pcm import PcmConverter, PcmFormat
from shoutwatch_tools.bench.yamnet import LIVE_RATE_HZ, WINDOW_SAMPLES, Yamnet

BLOCK_BYTES = 2 * round(0.24 * LIVE_RATE_HZ)  # what `run` reads at a time
WARM_UP_SAMPLES = 20 * RATE_HZ  # long enough for the loudness stage to start
COUNTER = np.memmap(os.environ["INSTRUCTION_COUNTER"], np.uint64, "r")


def iter_chunks(mode, pcm):
    """Yield 16 kHz audio. For "live", `pcm` is converted from 48 kHz while it is counted."""
    if mode == "scan":
        yield np.frombuffer(pcm, "<i2") / np.float32(32768)
        return
    converter = PcmConverter(PcmFormat(LIVE_RATE_HZ, 1, "S16_LE"), MicrophoneSettings())
    for offset in range(0, len(pcm), BLOCK_BYTES):
        yield converter.convert(pcm[offset : offset + BLOCK_BYTES]).samples


def measure_instructions_per_second(sink, mode, pcm):
    start_count = int(COUNTER[0])
    sample_count = 0
    for samples in iter_chunks(mode, pcm):
        sink.feed(samples)
        sample_count += len(samples)
    return (int(COUNTER[0]) - start_count) / (sample_count / RATE_HZ)


def measure_yamnet(path, scenes):
    """Measure the first scene of each mode, since YAMNet's cost does not depend on the audio."""
    yamnet, costs = Yamnet(Path(path)), {}
    yamnet.feed(np.zeros(WINDOW_SAMPLES * 3 // 2, np.float32))  # the resampler buffers under half
    for mode, pcm, _ in scenes:
        if mode not in costs:
            costs[mode] = measure_instructions_per_second(yamnet, mode, pcm)
        yield costs[mode]


def measure_shoutwatch(system, scenes, site_models, warm_up_audio):
    model, _, runtime = system.rpartition(":")
    bundle, sinks = load_bundle(model), {}
    for mode, pcm, has_all_features in scenes:
        if has_all_features not in sinks:
            options = {"labels": bundle.labels, "site_model": site_models[model]}
            detector = Detector(bundle, runtime, **options if has_all_features else {})
            sinks[has_all_features] = LiveDetector(detector, lambda *_: None)
            sinks[has_all_features].feed(warm_up_audio)
        yield measure_instructions_per_second(sinks[has_all_features], mode, pcm)


def main(jobs_path, *systems):
    scenes, site_models, quiet_pcm = pickle.loads(Path(jobs_path).read_bytes())
    warm_up_audio = np.resize(next(iter_chunks("scan", quiet_pcm)), WARM_UP_SAMPLES)
    next(iter_chunks("live", quiet_pcm))  # imports the resampler, which is not to be counted
    columns = [
        measure_yamnet(system, scenes)
        if system.endswith(".tflite")
        else measure_shoutwatch(system, scenes, site_models, warm_up_audio)
        for system in systems
    ]
    print(json.dumps(list(zip(*columns, strict=True))))


if __name__ == "__main__":
    main(*sys.argv[1:])
