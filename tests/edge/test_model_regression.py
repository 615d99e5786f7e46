import json

import pytest

from rigs.bundles import copy_bundle
from shoutwatch.cli import main
from shoutwatch.detection.bundle import MANIFEST_FILENAME
from shoutwatch.model_regression import is_regression
from shoutwatch.model_store import choose_bundle


@pytest.mark.parametrize(
    ("base_count", "model_count", "expected"),
    [
        (16, 48, True),
        (16, 24, False),
        (0, 3, False),
        (0, 5, True),
        (900, 1100, False),
        (48, 16, False),
    ],
)
def test_regression_must_be_large_and_significant(base_count, model_count, expected):
    assert is_regression(base_count, model_count) == expected


def install_compared_bundle(tmp_path, comparison, *options):
    manifest_path = tmp_path / "tuned" / MANIFEST_FILENAME
    if not manifest_path.exists():
        copy_bundle(manifest_path.parent)
    trained_on = {"base_comparison": {"format": 1, "base": "default"} | comparison}
    manifest = json.loads(manifest_path.read_text()) | {"trained_on": trained_on}
    manifest_path.write_text(json.dumps(manifest))
    state_options = ["--state", str(tmp_path / "state")]
    return main(["model", "install", str(manifest_path.parent), *state_options, *options])


@pytest.mark.parametrize(
    ("comparison", "expected_message"),
    [
        ({"false_alerts": {"trials": 900, "base": 16, "model": 48}}, "48 false alerts in 900"),
        ({"misses": {"trials": 400, "base": 90, "model": 200}}, "200 missed shouts"),
        ({"misses": {"base": "many"}}, "unreadable"),
        ({"format": 2}, "upgrade shoutwatch"),
    ],
)
def test_install_refuses_regression_without_force(tmp_path, capsys, comparison, expected_message):
    assert install_compared_bundle(tmp_path, comparison) == 1
    assert expected_message in capsys.readouterr().err
    assert choose_bundle(None, tmp_path / "state").name == "default"
    assert install_compared_bundle(tmp_path, comparison, "--force") == 0
    assert choose_bundle(None, tmp_path / "state").name == "tuned"


def test_install_accepts_small_change(tmp_path):
    comparison = {"false_alerts": {"trials": 900, "base": 16, "model": 18}}
    assert install_compared_bundle(tmp_path, comparison) == 0
