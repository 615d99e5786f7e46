"""Copies of a shipped bundle, intact or with one fault."""

import json
import shutil

from shoutwatch.detection.bundle import FORMAT, MANIFEST_FILENAME, compute_sha256, load_bundle

ERROR_MESSAGE_BY_FAULT = {
    "flipped": "checksum",
    "newer": "newer",
    "not a graph": "does not run",
    "wrong framing": "does not run",
    "no manifest": "not a model",
}


def copy_bundle(directory, fault=None):
    """Copy the `paper` bundle to `directory`, name it after that, and apply `fault`."""
    shutil.copytree(load_bundle("paper").directory, directory)
    manifest = json.loads((directory / MANIFEST_FILENAME).read_text()) | {"name": directory.name}
    (directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))
    if fault:
        corrupt_bundle(directory, fault)
    return directory


def corrupt_bundle(directory, fault):
    manifest = json.loads((directory / MANIFEST_FILENAME).read_text())
    graph_path = directory / manifest["graphs"]["tflite"]
    if fault in ("flipped", "not a graph"):
        graph_path.write_bytes(graph_path.read_bytes()[::-1])
    if fault == "not a graph":
        manifest["files"][graph_path.name] = compute_sha256(graph_path)
    if fault == "newer":
        manifest["format"] = FORMAT + 1
    if fault == "wrong framing":
        manifest["framing"]["call_samples"] *= 2
    (directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))
    if fault == "no manifest":
        (directory / MANIFEST_FILENAME).unlink()
