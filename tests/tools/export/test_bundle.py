import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from rigs.stub_model import StubModel
from shoutwatch.audio import synthesis
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.cli import main
from shoutwatch_tools.export import bundle as exporting
from shoutwatch_tools.export.bundle import write_bundle
from shoutwatch_tools.export.signals import generate_verification_audio
from shoutwatch_tools.export.verification import GraphComparison

AUDIO = generate_verification_audio()[5 * 16000 : 9 * 16000]


class MismatchedModel(StubModel):
    """Training and graph disagree a little about every class."""

    def reference(self, audio):
        return super().reference(audio) + 0.2


def read_files(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def written_bundle(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("written") / "new" / "bundle"
    write_bundle(StubModel(), output_directory, {"README.md": "A card.\n"}, audio=AUDIO)
    return output_directory


@pytest.fixture
def existing_bundle(written_bundle, tmp_path):
    return shutil.copytree(written_bundle, tmp_path / "bundle")


@pytest.fixture
def zero_calibration(monkeypatch):
    for name in ("generate_calibration_audio", "generate_typical_audio"):
        monkeypatch.setattr(exporting, name, lambda: np.zeros(3840))


def test_bundle_has_four_graphs_and_scales(written_bundle):
    bundle = load_bundle(written_bundle)
    assert set(bundle.graphs) == {"tflite", "onnx", "tflite-int", "onnx-int"}
    assert bundle.manifest["scales"]["audio"] == 1 / 32768
    assert (written_bundle / "README.md").read_text() == "A card.\n"
    assert list(written_bundle.parent.iterdir()) == [written_bundle]


def test_export_is_deterministic(existing_bundle, written_bundle):
    write_bundle(StubModel(), existing_bundle, audio=AUDIO)
    assert read_files(existing_bundle) == read_files(written_bundle)


def test_overwrite_preserves_unlisted_files(existing_bundle):
    (existing_bundle / "notes").mkdir()
    (existing_bundle / "notes" / "bundle.json").write_text("mine")
    link = existing_bundle.with_name("link")
    link.symlink_to(existing_bundle)
    write_bundle(StubModel(threshold=1), link, audio=AUDIO)
    assert load_bundle(existing_bundle).thresholds[3] == 1
    assert (existing_bundle / "notes" / "bundle.json").read_text() == "mine"
    assert link.is_symlink()


def test_mismatch_preserves_old_bundle(existing_bundle, written_bundle):
    with pytest.raises(ShoutwatchError, match=r"not written.*tflite graph"):
        write_bundle(MismatchedModel(), existing_bundle, audio=AUDIO)
    assert read_files(existing_bundle) == read_files(written_bundle)
    assert list(existing_bundle.parent.iterdir()) == [existing_bundle]


def test_interrupted_rename_restores_old_bundle(existing_bundle, written_bundle, monkeypatch):
    rename = Path.rename

    def rename_or_interrupt(path, target):
        if path.name == "new":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_bundle(StubModel(threshold=1), existing_bundle, audio=AUDIO)
    assert read_files(existing_bundle) == read_files(written_bundle)


def test_rejects_faulty_required_integer_graph(zero_calibration, tmp_path):
    with pytest.raises(ShoutwatchError, match=r"tflite-int graph takes \d+ of \d+ decisions"):
        write_bundle(StubModel(), tmp_path / "out", require_integer=True)
    assert not list(tmp_path.iterdir())


def test_omits_faulty_optional_integer_graph(zero_calibration, existing_bundle, caplog):
    write_bundle(StubModel(), existing_bundle, audio=AUDIO)
    assert set(load_bundle(existing_bundle).graphs) == {"tflite", "onnx"}
    assert not list(existing_bundle.glob("*-int.*"))
    assert "is omitted" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("out", "a file", "not a bundle"),
        ("out/thesis.txt", "years of work", "not a bundle"),
        ("out/bundle.json", '{"entry": "main.js"}', "not a bundle"),
        ("out/bundle.json", json.dumps({"format": 99, "files": {}}), "newer release"),
    ],
)
def test_rejects_non_bundle_destination(name, text, message, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(ShoutwatchError, match=message):
        write_bundle(StubModel(), tmp_path / "out")
    assert read_files(tmp_path) == {Path(name): text.encode()}


@pytest.mark.parametrize("name", ["default", "paper"])
def test_export_rebuilds_shipped_bundle(name, tmp_path, capsys):
    soundfile.write(tmp_path / "own.wav", synthesis.synthesize_scream(2), 16000)
    arguments = ["--model", name, "--out", tmp_path / "out", "--check", tmp_path / "own.wav"]
    assert main(["export", *map(str, arguments)]) == 0
    shipped, rebuilt = load_bundle(name), load_bundle(tmp_path / "out")
    assert rebuilt.manifest.keys() == shipped.manifest.keys()
    assert (rebuilt.thresholds, rebuilt.framing) == (shipped.thresholds, shipped.framing)
    sizes = {runtime: path.stat().st_size for runtime, path in rebuilt.graphs.items()}
    assert sizes["tflite-int"] <= max(700_000, sizes["tflite"] / 3)
    assert (rebuilt.directory / "README.md").exists() == (shipped.directory / "README.md").exists()
    stdout = capsys.readouterr().out
    assert "saturated" in stdout
    assert "checked on 49 s" in stdout


def test_export_rejects_unknown_family(written_bundle, tmp_path, capsys):
    assert main(["export", "--model", str(written_bundle), "--out", str(tmp_path / "out")]) == 1
    assert "family 'stand-in'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("runtime", "mismatch_count", "is_rejected"),
    [("tflite", 1, True), ("tflite-int", 10, False), ("onnx-int", 11, True)],
)
def test_mismatch_tolerance_depends_on_runtime(runtime, mismatch_count, is_rejected):
    assert bool(GraphComparison(runtime, 1, 0, 0, 0, 0, 2000, mismatch_count).fault) == is_rejected
