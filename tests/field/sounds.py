"""The sounds benchmark: how well a baby's cry and a dog's bark are separated from other clips.

The scenes are mixed as in field.py, from a manifest and its residents. The product and YAMNet score
the same files. docs/benchmarks.md has the method.
"""

import argparse
import csv
import json
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from field import (
    GRACE_S,
    build_scenes,
    compute_cache_key,
    compute_equal_error_rate,
    score_with_yamnet,
)

KIND_BY_LABEL = {"baby_cry": "baby", "dog_bark": "dog"}
YAMNET_CLASSES = {"baby_cry": [19, 20], "dog_bark": [69, 70]}  # crying and baby cry; dog and bark
AMBIGUOUS_KINDS = ("animal", "wild-other")  # these contain some dogs and babies
Scores = dict[str, np.ndarray]  # by stream: [rows, time_s and then each label]


def write_merged_manifest(manifests: list[Path], output_path: Path) -> None:
    """Write all babies, dogs and backgrounds of `manifests`, and every second other clip."""
    with output_path.open("w") as file:
        writer = csv.DictWriter(file, ["path", "label", "kind", "sex"], extrasaction="ignore")
        writer.writeheader()
        for manifest in manifests:
            for index, row in enumerate(csv.DictReader(manifest.open())):
                is_needed = row["kind"] in (*KIND_BY_LABEL.values(), "background")
                if is_needed or (index % 2 and row["kind"] not in AMBIGUOUS_KINDS):
                    writer.writerow(
                        row | {"path": manifest.resolve().parent / row["path"], "label": "other"}
                    )


def score_with_product(command: str, streams: list[Path]) -> Scores:
    with tempfile.TemporaryDirectory() as directory:
        options = ["--no-loudness", "--labels", ",".join(KIND_BY_LABEL), "--scores", directory]
        subprocess.run(
            [*shlex.split(command), "scan", *options, *streams],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return {
            path.stem: np.array(
                [
                    [float(row[key]) for key in ("time_s", *KIND_BY_LABEL)]
                    for row in csv.DictReader(path.open())
                ]
            )
            for path in Path(directory).glob("*.csv")
        }


def compute_metrics(truth: list[dict], scores: Scores) -> dict[str, float]:
    peaks = []
    for clip in truth:
        rows = np.asarray(scores[clip["stream"]])
        times_s = rows[:, 0]
        is_in_clip = (times_s > clip["start_s"]) & (times_s <= clip["end_s"] + GRACE_S)
        peaks.append(rows[is_in_clip, 1:].max(axis=0))
    metrics = {}
    for (label, kind), column in zip(KIND_BY_LABEL.items(), np.array(peaks).T, strict=True):
        is_target = np.array([clip["kind"] == kind for clip in truth])
        targets = column[is_target]
        others = column[~is_target]
        metrics[f"{label} EER %"] = round(100 * compute_equal_error_rate(targets, others), 1)
        metrics[f"{label} missed at 1% false %"] = round(
            100 * float((targets <= np.quantile(others, 0.99)).mean()), 1
        )
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory with dev.csv and rooms/dev")
    parser.add_argument("--command", default="shoutwatch", help="'' for none")
    parser.add_argument("--yamnet", type=Path, help="yamnet.tflite, to run beside the product")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "sound-scenes")
    parser.add_argument("--out", type=Path, help="also write the figures here as JSON")
    args = parser.parse_args()

    impulse_response_paths = sorted(args.corpus.glob("rooms/dev/*.flac"))
    manifests = [args.corpus / "dev.csv", args.corpus / "residents.csv"]
    directory = args.cache / compute_cache_key(*manifests, Path(__file__), *impulse_response_paths)
    directory.mkdir(parents=True, exist_ok=True)
    write_merged_manifest(manifests, directory / "manifest.csv")
    truth = build_scenes(directory / "manifest.csv", impulse_response_paths, 0, directory)
    results = {}
    streams = sorted(directory.glob("*.wav"))
    if args.command:
        results["shoutwatch"] = compute_metrics(truth, score_with_product(args.command, streams))
    if args.yamnet:
        scores = score_with_yamnet(args.yamnet, streams, list(YAMNET_CLASSES.values()))
        results["YAMNet"] = compute_metrics(truth, scores)
    print(f"{len(truth)} clips in {directory}", json.dumps(results, indent=1), sep="\n")
    if args.out:
        args.out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
