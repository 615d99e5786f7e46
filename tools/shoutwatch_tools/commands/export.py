"""`shoutwatch-tools export`: write a bundle's graphs again from its parameters, and check them."""

import argparse
from pathlib import Path

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.files import read_blocks
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.errors import UsageError
from shoutwatch_tools.export.bundle import write_bundle
from shoutwatch_tools.export.report import TensorReport, build_tensor_reports
from shoutwatch_tools.export.signals import generate_verification_audio
from shoutwatch_tools.export.verification import GraphComparison
from shoutwatch_tools.models.families import load_model

MAX_CHECK_DURATION_S = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="default", help="default, open, paper or a bundle")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="BUNDLE", help="may be the model's own directory"
    )
    parser.add_argument(
        "--check",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help=f"check on these recordings too, {MAX_CHECK_DURATION_S // 60} minutes at most",
    )


def run(args: argparse.Namespace) -> int:
    bundle = load_bundle(args.model)
    model = load_model(bundle)
    audio = _load_check_audio(args.check)
    # The card states the terms of the training data, which also apply to the copy.
    model_card = {
        path.name: path.read_text("utf-8", "surrogateescape")
        for path in bundle.directory.glob("README.md")
    }
    export_result = write_bundle(model, args.out, model_card, audio=audio, require_integer=True)
    _print_tensors(build_tensor_reports(export_result.integer_graph, audio))
    _print_graphs(export_result.comparisons)
    print(f"\nWrote {args.out}, checked on {len(audio) / RATE_HZ:.0f} s of audio.")
    return 0


def _load_check_audio(recording_paths: list[Path]) -> np.ndarray:
    chunks = [generate_verification_audio()]
    sample_count = 0
    for block in (block for path in recording_paths for block in read_blocks(path)):
        chunks.append(block.clip(-1, 1))
        sample_count += len(block)
        if sample_count > MAX_CHECK_DURATION_S * RATE_HZ:
            raise UsageError(
                f"--check takes {MAX_CHECK_DURATION_S // 60} minutes at most; give less audio"
            )
    return np.concatenate(chunks)


def _print_tensors(reports: list[TensorReport]) -> None:
    print(f"{'tensor':24}{'shape':14}{'min':>9}{'max':>9}{'limit':>9}  rms error  saturated")
    for report in reports:
        shape = "x".join(map(str, report.shape))
        note = " (by design)" if report.is_saturation_allowed and report.saturated_count else ""
        print(
            f"{report.name:18}{report.dtype:6}{shape:14}"
            f"{report.min_value:9.2f}{report.max_value:9.2f}{report.limit:9.2f}"
            f"{report.rms_error:11.5f}{report.saturated_count / report.value_count:11.2%}{note}"
        )


def _print_graphs(comparisons: list[GraphComparison]) -> None:
    print(f"\n{'graph':12}{'KB':>6}  rms error of scores  decisions that differ")
    for comparison in comparisons:
        print(
            f"{comparison.runtime:12}{comparison.size_bytes / 1000:6.0f}"
            f"{comparison.block_error:21.5f}"
            f"  {comparison.mismatch_count} of {comparison.decision_count}"
        )
