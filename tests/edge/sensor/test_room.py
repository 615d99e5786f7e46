"""What the sensor learns of its room is shown, and outlasts a restart."""

import csv
import json
import shutil

import numpy as np
import pytest

from rigs.waiting import wait_until
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.audio.files import read_audio
from shoutwatch.config import load_config
from shoutwatch.detection.loudness_weights import LoudnessWeights
from shoutwatch.detection.room import RoomCalibration, RoomLevelTracker
from shoutwatch.package_data import get_data_directory
from shoutwatch.sensor.live import create_room_store


@pytest.fixture
def model_flags(tmp_path):
    """`default`, with weights for loudness that add nothing."""
    directory = shutil.copytree(get_data_directory("models") / "default", tmp_path / "model")
    manifest, classes = json.loads((directory / "bundle.json").read_text()), ("speech", "other")
    weights = LoudnessWeights.create_neutral(classes, 46.9)
    (directory / "bundle.json").write_text(json.dumps({"loudness": weights.to_json()} | manifest))
    return "--model", directory


def save_room_state(site):
    flags = {"id": "yard", "state": site.state_directory, "microphone.device": "virtual"}
    room = RoomLevelTracker()
    room.calibration = RoomCalibration(speech_db=-41.0, speech_window_count=200)
    site.state_directory.mkdir()
    create_room_store(load_config(None, flags)).save(room)


def test_speech_level_persists_across_restart(site, model_flags, corpus):
    with (corpus / "dev.csv").open() as file:
        paths = [row["path"] for row in csv.DictReader(file) if row["label"] == "speech"]
    speech = np.concatenate([0.2 * read_audio(corpus / path) for path in paths[::9][:60]])
    speech = np.resize(speech, 150 * RATE_HZ) + synthesis.synthesize_room_noise(150)
    site.microphone.play(speech, wait=False)
    sensor = site.start_sensor(*model_flags)
    site.watcher.wait_for_health(loudness=True, agc=False)
    wait_until((site.state_directory / "room-yard.json").exists)
    sensor.kill()
    previous_health_count = len(site.watcher.get_payloads("health"))
    assert site.watcher.get_payloads("health")[0]["room_talk_dbfs"] is None
    site.start_sensor(*model_flags)
    assert (
        -40
        < site.watcher.wait_for_payloads("health", previous_health_count + 2)[-1]["room_talk_dbfs"]
        < -15
    )


@pytest.mark.parametrize(
    ("config", "expected_speech_dbfs"),
    [("", -41), ("microphone.gain_db = 6", None), ("loudness = false", None)],
)
def test_restores_room_state_only_for_matching_config(
    site, model_flags, config, expected_speech_dbfs
):
    save_room_state(site)
    site.start_sensor(*model_flags, config=config)
    health = site.watcher.wait_for_payloads("health")[0]
    assert (health["room_talk_dbfs"], health["loudness"]) == (
        expected_speech_dbfs,
        "loudness" not in config,
    )


def test_meter_and_doctor_show_saved_room_state(site, model_flags):
    save_room_state(site)
    site.microphone.play(np.tile(synthesis.synthesize_room_noise(4), 12), wait=False)
    meter = site.start_command("meter", *model_flags, "--seconds", 45)
    assert meter.wait() == 0
    lines = meter.stdout.splitlines()
    assert "over talk" in lines[1] and -18 < int(lines[-2].split()[3]) < -8
    doctor = site.start_command("doctor", *model_flags, "--seconds", 0.2)
    assert doctor.wait() == 0 and "level is of no use" in doctor.stdout
