"""docs/graphs.md and its example are all that a program in another language has to go by."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.cli import main
from shoutwatch.detection.bundle import SHIPPED_MODELS, load_bundle

DOCS_DIRECTORY = Path(__file__).resolve().parents[3] / "docs"
ISOLATED_RUN_SCRIPT = (
    "import runpy, sys; sys.modules['shoutwatch'] = sys.modules['shoutwatch_tools'] = None\n"
    f"runpy.run_path({str(DOCS_DIRECTORY / 'standalone.py')!r}, run_name='__main__')"
)


@pytest.mark.parametrize(
    ("model", "sample_count"), [("default", 330_001), ("default", 15_360), ("paper", 330_001)]
)
def test_example_matches_scan_scores(model, sample_count, tmp_path):
    audio = np.concatenate(
        [synthesis.synthesize_shout(), np.zeros(3 * RATE_HZ), synthesis.synthesize_demo_scene()[0]]
    )
    recording = tmp_path / "yard.wav"
    soundfile.write(recording, audio[:sample_count], RATE_HZ)
    flags = ["--model", model, "--no-loudness", "--no-gate", "--scores", str(tmp_path)]
    assert main(["scan", *flags, str(recording)]) == 0
    command = [sys.executable, "-c", ISOLATED_RUN_SCRIPT, load_bundle(model).directory, recording]
    output_lines = subprocess.check_output(command, text=True).splitlines()
    actual, expected = (
        np.loadtxt(rows, delimiter=",", skiprows=1)
        for rows in (output_lines, tmp_path / "yard.csv")
    )
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize("model", SHIPPED_MODELS)
def test_docs_list_all_manifest_keys(model):
    manifest, page = load_bundle(model).manifest, (DOCS_DIRECTORY / "graphs.md").read_text()
    assert not [key for key in [*manifest, *manifest["framing"]] if f"`{key}`" not in page]
