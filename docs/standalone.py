"""Prints the scores of `shoutwatch scan --no-loudness --no-gate`, with only numpy and onnxruntime.

Usage: python standalone.py BUNDLE FILE.wav, on 16 kHz mono 16-bit PCM. graphs.md has the steps.
"""

import json
import math
import sys
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

RATE_HZ, TARGETS, NO_SCORE, EPSILON = 16_000, ("shout", "scream"), -99.0, 1e-100


def run_graph(path: Path, audio: np.ndarray, framing: dict[str, int]) -> list[np.ndarray]:
    """Each frame's class scores, its log energy, and the level of its call in dBFS."""
    call_samples, hop_samples = framing["call_samples"], framing["hop_samples"]
    total_samples = len(audio) + framing["lookahead_samples"]
    remainder = audio[len(audio) // call_samples * call_samples :]
    padding = np.full(
        math.ceil(total_samples / call_samples) * call_samples - len(audio),
        remainder.mean() if len(remainder) else 0,
    )
    graph = onnxruntime.InferenceSession(path)
    inputs = {x.name: np.zeros(x.shape, np.float32) for x in graph.get_inputs()}
    names, frames = [x.name for x in graph.get_outputs()], []
    for samples in np.append(audio, padding).astype(np.float32).reshape(-1, call_samples):
        outputs = dict(zip(names, graph.run(None, inputs | {"audio": samples}), strict=True))
        inputs = {"state_" + n[5:]: x for n, x in outputs.items() if n.startswith("next_")}
        level = np.full(call_samples // hop_samples, 10 * math.log10(samples.var() + 1e-12))
        frames.append((outputs["scores"], outputs["log_energy"], level))
    return [
        np.concatenate(part)[: math.ceil(total_samples / hop_samples)]
        for part in zip(*frames, strict=True)
    ]


def loud_frames(log_energy: np.ndarray) -> np.ndarray:
    """Fits a two-state HMM by Baum-Welch. Returns which frames are in its high state."""
    all_frames = is_high = np.ones(len(log_energy), bool)
    if log_energy.var() <= 1e-8:
        return all_frames
    x = (log_energy[:, None] - log_energy.mean()) / log_energy.std()
    means, variances = np.array([x.max(), x.min()]), np.full(2, 0.1)
    initial, transitions = np.full(2, 0.5), np.full((2, 2), 0.5)
    for iteration in range(30):
        log_density = -0.5 * ((x - means) ** 2 / variances + np.log(variances))
        density = np.exp(log_density - log_density.max(axis=1, keepdims=True)) + EPSILON
        alpha, beta = initial * density, np.ones_like(density)
        for t in range(1, len(x)):
            alpha[t] = normalize_sum(alpha[t - 1] @ transitions * density[t])
            beta[-t - 1] = normalize_sum(transitions @ (density[-t] * beta[-t]))
        posterior = normalize_sum(alpha * beta, axis=1) + EPSILON
        previous, is_high = is_high, posterior[:, 0] >= posterior[:, 1]
        if iteration and (is_high == previous).all():
            break
        pairs = normalize_sum(
            alpha[:-1, :, None] * transitions * (density * beta)[1:, None], axis=(1, 2)
        )
        initial, transitions = posterior[0], normalize_sum(pairs.sum(axis=0) + EPSILON, axis=1)
        weights = normalize_sum(posterior, axis=0)
        means = (weights * x).sum(axis=0)
        variances = (weights * (x - means) ** 2).sum(axis=0).clip(1e-3)
    return is_high if is_high.any() else all_frames


def normalize_sum(x: np.ndarray, axis: int | tuple[int, int] = 0) -> np.ndarray:
    return x / x.sum(axis, keepdims=True)


def iter_scores(directory: Path, audio: np.ndarray) -> Iterator[list[float]]:
    """For each block: the seconds heard, the shout score and the scream score."""
    bundle = json.loads((directory / "bundle.json").read_bytes())
    if bundle.get("has_marks"):
        print(f"{directory}: this example ignores the marks from `adapt`", file=sys.stderr)
    framing, classes = bundle["framing"], bundle["classes"]
    likelihoods, log_energy, levels = run_graph(
        directory / bundle["graphs"]["onnx"], audio, framing
    )
    non_targets = likelihoods[:, [name not in TARGETS for name in classes]]
    margins = {t: likelihoods[:, [classes.index(t)]] - non_targets for t in TARGETS if t in classes}
    call_samples, shift_frames = framing["call_samples"], framing["shift_frames"]
    for end in [*range(shift_frames, len(levels), shift_frames), len(levels)]:
        block = np.arange(max(end - framing["block_frames"], 0), end)
        is_audible = levels[block].max() >= -115
        upper_bound = max(margin[block].max(axis=0).min() for margin in margins.values())
        if upper_bound >= bundle.get("select_above", -math.inf):
            block = block[loud_frames(log_energy[block].astype(float))]
        target_scores = {
            t: margin[block].mean(axis=0).min() for t, margin in margins.items() if is_audible
        }
        received_samples = min(
            math.ceil(end * framing["hop_samples"] / call_samples) * call_samples, len(audio)
        )
        yield [
            received_samples / RATE_HZ,
            *(max(target_scores.get(t, NO_SCORE), NO_SCORE) for t in TARGETS),
        ]


if __name__ == "__main__":
    with wave.open(sys.argv[2]) as file:
        if file.getparams()[:3] != (1, 2, RATE_HZ) or not file.getnframes():
            sys.exit(f"{sys.argv[2]}: give a recording in 16 kHz mono 16-bit PCM")
        pcm = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    print("time_s,shout,scream")
    for row in iter_scores(Path(sys.argv[1]), pcm / 32768):
        print(",".join(f"{value:.3f}" for value in row))
