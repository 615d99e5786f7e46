import csv
import json
import shutil
from functools import partial

import numpy as np
import pytest
import soundfile

from rigs.bundles import copy_bundle
from shoutwatch.config import load_config
from shoutwatch.detection.bundle import MANIFEST_FILENAME, load_bundle
from shoutwatch.errors import ShoutwatchError
from shoutwatch.model_store import choose_bundle, install_model
from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.deployment.acceptance import check_model


@pytest.fixture
def rollout_cli(ssh_cli):
    return partial(ssh_cli, "rollout")


def get_active_model_names(tmp_path):
    return [choose_bundle(None, tmp_path / name).name for name in "ab"]


def install_on_sensor(tmp_path, sensor, model):
    install_model(model, load_config(None, {"state": tmp_path / sensor}))


def test_continues_after_unreachable_sensor(tmp_path, rollout_cli, capsys):
    new_bundle = copy_bundle(tmp_path / "new")
    (tmp_path / "fleet.csv").write_text("id,location,host\nyard,,a\nshed,,dead\nhall,,b\n")
    for action in ["--model", new_bundle, "--force"], ["--show"]:
        assert rollout_cli(*action, "--fleet", tmp_path / "fleet.csv") == 1
        out, err = capsys.readouterr()
        version = load_bundle(new_bundle).version
        rows = [line.split()[:2] for line in out.splitlines()[1:]]
        assert rows == [["a", version], ["dead", "-"], ["b", version]]
        assert "dead: SSH failed" in err
    assert get_active_model_names(tmp_path) == ["new", "new"]


def test_rollback_is_idempotent_and_skips_other_models(tmp_path, rollout_cli):
    install_on_sensor(tmp_path, "a", "open")
    assert rollout_cli("--model", "open", "b") == 0
    assert rollout_cli("--model", copy_bundle(tmp_path / "new"), "--force", "a") == 0
    for _ in range(2):
        assert rollout_cli("--back", "a", "b") == 0
        assert get_active_model_names(tmp_path) == ["open", "open"]


def test_rollback_without_history_requires_model(tmp_path, rollout_cli, capsys):
    install_on_sensor(tmp_path, "a", "open")
    install_on_sensor(tmp_path, "b", "paper")
    assert rollout_cli("--back", "a", "b") == 2
    assert "--back --model" in capsys.readouterr().err
    assert rollout_cli("--back", "--model", load_bundle("paper").version, "a", "b") == 0
    assert get_active_model_names(tmp_path) == ["open", "default"]
    assert [rollout_cli("--back", "a"), rollout_cli("--back", "a")] == [0, 0]
    assert get_active_model_names(tmp_path) == ["default", "default"]


def test_reports_sensor_error(tmp_path, rollout_cli, capsys):
    (tmp_path / "a").write_text("not a directory")
    assert rollout_cli("--model", "open", "a") == 1
    assert f"{tmp_path}/a/models" in capsys.readouterr().err


def test_rejects_corrupt_bundle(tmp_path, rollout_cli, capsys):
    assert rollout_cli("--model", copy_bundle(tmp_path / "new", "flipped"), "a") == 1
    assert "checksum" in capsys.readouterr().err
    assert not (tmp_path / "a").exists()


def copy_bundle_with_threshold(model, directory, threshold):
    shutil.copytree(load_bundle(model).directory, directory)
    manifest = json.loads((directory / MANIFEST_FILENAME).read_text())
    manifest["thresholds"] = dict.fromkeys(manifest["thresholds"], threshold)
    (directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))
    return load_bundle(directory)


def test_rejects_low_or_unmeasured_recall(tmp_path, rollout_cli, capsys):
    insensitive_bundle = copy_bundle_with_threshold(
        "default", tmp_path / "insensitive", 30
    ).directory
    for model, expected_message in (
        (insensitive_bundle, "shouts in its held-out scenes, under"),
        ("paper", "give --check"),
    ):
        assert rollout_cli("--model", model, "a") == 1
        assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("model", ["default", "open"])
def test_learned_models_pass_recall_check(model):
    check_model(load_bundle(model))


def test_recall_uses_recordings_without_held_out_scenes(tmp_path, corpus):
    with (corpus / "train.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if float(row["seconds"]) < 3]
    clips = [
        Clip(corpus / row["path"], label)
        for label in ("shout", "scream")
        for row in [row for row in rows if row["label"] == label][:10]
    ]
    sensitive_bundle = copy_bundle_with_threshold("paper", tmp_path / "sensitive", -20)
    check_model(sensitive_bundle, clips)
    with pytest.raises(ShoutwatchError, match="nothing shows that it finds screams"):
        check_model(sensitive_bundle, clips[:-1])
    with pytest.raises(ShoutwatchError, match="finds 0 of 10 shouts in your recordings"):
        check_model(copy_bundle_with_threshold("paper", tmp_path / "insensitive", 99), clips)


def test_regressed_model_needs_force(tmp_path, rollout_cli, capsys):
    manifest_path = copy_bundle(tmp_path / "new") / MANIFEST_FILENAME
    manifest = json.loads(manifest_path.read_text())
    false_alerts = {"trials": 900, "base": 16, "model": 48}
    comparison = {"format": 1, "base": "default", "false_alerts": false_alerts}
    manifest_path.write_text(json.dumps(manifest | {"trained_on": {"base_comparison": comparison}}))
    assert rollout_cli("--model", tmp_path / "new", "a") == 1
    assert "48 false alerts in 900 trials" in capsys.readouterr().err
    assert rollout_cli("--model", tmp_path / "new", "--force", "a") == 0
    assert get_active_model_names(tmp_path) == ["new", "default"]


def test_rejects_false_alerts_in_held_out_scenes(tmp_path):
    with pytest.raises(ShoutwatchError, match="other sounds in its held-out scenes"):
        check_model(copy_bundle_with_threshold("default", tmp_path / "sensitive", -20))


def test_rejects_more_false_alerts_than_default(tmp_path):
    clips = [Clip(tmp_path / f"{seed}.wav", "other") for seed in range(8)]
    for seed, clip in enumerate(clips):
        soundfile.write(clip.path, np.random.default_rng(seed).normal(0, 0.01, 32_000), 16_000)
    check_model(load_bundle("open"), clips)
    with pytest.raises(ShoutwatchError, match="8 false alerts in your recordings, where `default`"):
        check_model(copy_bundle_with_threshold("paper", tmp_path / "sensitive", -1000), clips)
