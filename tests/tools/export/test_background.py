import hashlib
import shutil

import numpy as np

from rigs.voices import (
    FORMAT_1_THRESHOLDS,
    copy_format_1_background,
    enroll_screams,
    synthesize_voice,
    write_speaker_manifest,
)
from shoutwatch.package_data import get_data_directory
from shoutwatch.speakers.background import BackgroundModel
from shoutwatch.speakers.matcher import SpeakerMatcher
from shoutwatch_tools.cli import main
from shoutwatch_tools.evaluation.speakers import held_out
from shoutwatch_tools.training.speakers import calibration


def test_export_keeps_enrollments_valid(tmp_path, capsys):
    """The parameters are recompressed first, as another Python version might have zipped them."""
    model_directory = shutil.copytree(
        get_data_directory("models") / "voices", tmp_path / "voices" / "background"
    )
    parameters = model_directory / "parameters.npz"
    manifest = model_directory / "background.json"
    old_digest = hashlib.sha256(parameters.read_bytes()).hexdigest()
    np.savez_compressed(parameters, **np.load(parameters))
    new_digest = hashlib.sha256(parameters.read_bytes()).hexdigest()
    manifest.write_text(manifest.read_text().replace(old_digest, new_digest))
    enroll_screams(model_directory.parent, "ana")
    assert main(["speakers", "export", str(model_directory)]) == 0
    assert capsys.readouterr().out.count("scores within") == 4
    matcher = SpeakerMatcher(model_directory.parent)
    assert matcher.match(synthesize_voice("ana"), "scream").speaker == "ana"


def test_calibrate_upgrades_format_1_and_keeps_enrollments(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(held_out, "SITE_COUNT", 1)
    monkeypatch.setattr(calibration, "EPISODES_PER_ROUND", 100)
    model_directory = copy_format_1_background(tmp_path / "voices")
    enroll_screams(tmp_path / "voices", "ana")
    manifest_path = write_speaker_manifest(tmp_path / "data.csv", range(0, 12, 2), "scream")
    arguments = [str(model_directory), str(manifest_path)]
    assert main(["speakers", "evaluate", *arguments]) == 1
    assert "run `speakers calibrate` first" in capsys.readouterr().err
    assert main(["speakers", "calibrate", *arguments, "--sources", "typo"]) == 1
    assert "no clip has the source typo" in capsys.readouterr().err

    assert main(["speakers", "calibrate", *arguments]) == 0

    background = BackgroundModel(model_directory)
    assert background.normalize_by_household
    assert background.thresholds["scream"] != FORMAT_1_THRESHOLDS
    assert len(SpeakerMatcher(tmp_path / "voices")) == 1
    capsys.readouterr()
    assert main(["speakers", "evaluate", *arguments, "--offsets", "9"]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "one event" in line]
    assert [cell.strip() for row in rows for cell in row[5:8]] == ["0.0 (0-0)"] * 9
    assert main(["speakers", "evaluate", *arguments, "--enrolled=6"]) == 1
    assert "7 speakers from one source" in capsys.readouterr().err
