import json
import shutil

import pytest

from shoutwatch.detection.bundle import FORMAT, MANIFEST_FILENAME, load_bundle
from shoutwatch.errors import ShoutwatchError


@pytest.fixture
def bundle_directory(tmp_path):
    return shutil.copytree(load_bundle("paper").directory, tmp_path / "copy")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format": FORMAT + 1}, "newer.*upgrade"),
        ({"thresholds": {"3": 1}}, "no finite threshold for sensitivity 1"),
        ({"classes": ["speech", "other"]}, "class to alert on"),
        ({"framing": {"call_samples": 0}}, "damaged"),
        ({"files": {}}, "no checksum"),
    ],
)
def test_rejects_invalid_manifest(bundle_directory, overrides, message):
    manifest = json.loads((bundle_directory / MANIFEST_FILENAME).read_text())
    (bundle_directory / MANIFEST_FILENAME).write_text(json.dumps(manifest | overrides))
    with pytest.raises(ShoutwatchError, match=message):
        load_bundle(bundle_directory)


@pytest.mark.parametrize("name", ["detector.tflite", "parameters.npz", MANIFEST_FILENAME])
def test_rejects_truncated_file(bundle_directory, name):
    (bundle_directory / name).write_bytes((bundle_directory / name).read_bytes()[:200])
    with pytest.raises(ShoutwatchError, match="damaged bundle"):
        load_bundle(bundle_directory)


def test_unknown_name_lists_shipped_models():
    with pytest.raises(ShoutwatchError, match="default, open, paper"):
        load_bundle("defualt")
