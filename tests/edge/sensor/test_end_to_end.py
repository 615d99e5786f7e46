"""Plays audio into ALSA, reads alerts from `mosquitto_sub`, and compares them with `scan`."""

import csv
import os

import numpy as np
import pytest
import soundfile
import soxr

from rigs.microphone import configure_file_device, encode_pcm, mix_with_room_noise
from rigs.process import start_shoutwatch
from rigs.site import make_scream_scene
from rigs.waiting import wait_until
from shoutwatch.audio import RATE_HZ, synthesis


def scan_audio(directory, audio, rate_hz=RATE_HZ):
    pcm = np.frombuffer(encode_pcm(audio, "S16_LE"), "<i2")
    soundfile.write(directory / "scene.wav", pcm, rate_hz)
    with start_shoutwatch("scan", "--json", directory / "scene.wav") as scan:
        assert scan.wait() == 0
        return scan.json_lines


def assert_same_events(alerts, events):
    assert [alert["event_type"] for alert in alerts] == [event["label"] for event in events]
    for alert, event in zip(alerts, events, strict=True):
        for field in "start_s", "alert_s":
            assert alert[field] == pytest.approx(event[field], abs=0.06)


def assert_run_agrees_with_scan(site, audio, min_event_count, rate_hz=RATE_HZ):
    device_samples = audio if rate_hz == RATE_HZ else soxr.resample(audio, RATE_HZ, rate_hz)
    events = scan_audio(site.directory, device_samples, rate_hz)
    assert len(events) >= min_event_count
    site.create_microphone(rate_hz=rate_hz)
    site.microphone.play(audio, wait=False)
    sensor = site.start_sensor(config='location = "Back yard"')
    ended_payloads = site.watcher.wait_for_payloads("ended", len(events))
    wait_until(lambda: site.microphone.seconds_read >= len(audio) // RATE_HZ)
    assert sensor.stop() == 0
    assert site.watcher.wait_for_payloads("status", 2) == ["online", "offline"]
    alerts = site.watcher.get_payloads("alert")
    assert_same_events(alerts, events)
    assert [ended_payload["id"] for ended_payload in ended_payloads] == [
        alert["id"] for alert in alerts
    ]
    peaks = [event["score"] for event in events]
    assert [ended_payload["peak_score"] for ended_payload in ended_payloads] == pytest.approx(
        peaks, abs=0.1
    )
    durations = [event["end_s"] - event["start_s"] for event in events]
    assert [ended_payload["duration_s"] for ended_payload in ended_payloads] == pytest.approx(
        durations, abs=0.06
    )
    return alerts


@pytest.mark.parametrize("rate_hz", [16_000, 48_000])
def test_publishes_synthetic_screams(site, rate_hz):
    audio = np.concatenate(
        [
            make_scream_scene(),
            make_scream_scene(),
            synthesis.synthesize_room_noise(60),
            make_scream_scene(),
        ]
    )
    alerts = assert_run_agrees_with_scan(site, audio, 3, rate_hz)
    first, second, third = (alert["episode"] for alert in alerts)
    assert first == second != third
    assert len({alert["id"] for alert in alerts}) == 3
    assert {(alert["sensor"], alert["location"]) for alert in alerts} == {("yard", "Back yard")}
    late_subscriber = site.broker.watch("shoutwatch/#")
    assert late_subscriber.wait_for_payloads("last_alert") == alerts[-1:]
    assert late_subscriber.wait_for_payloads("status") == ["offline"]
    assert late_subscriber.wait_for_payloads("health")
    assert not late_subscriber.get_payloads("alert") + late_subscriber.get_payloads("ended")
    assert not list(site.state_directory.rglob("*.wav"))


def test_publishes_real_shouts_and_screams(site, corpus):
    with (corpus / "dev.csv").open() as file:
        rows = list(csv.DictReader(file))
    selected_rows = [
        row
        for label in ("shout", "scream")
        for row in [r for r in rows if r["label"] == label][::7][:10]
    ]
    sounds = [
        0.3 * soundfile.read(corpus / row["path"], dtype="float32")[0] for row in selected_rows
    ]
    alerts = assert_run_agrees_with_scan(site, mix_with_room_noise(*sounds, gap_s=6), 6)
    first_scream_s = 2 + sum(len(sound) / RATE_HZ + 6 for sound in sounds[:10])
    assert alerts[0]["alert_s"] < first_scream_s < alerts[-1]["alert_s"]


def run_on_file(directory, input_path):
    flags = "--device", "raw", "--state", directory / "state"
    return start_shoutwatch("run", *flags, env=configure_file_device(directory, input_path))


def test_prints_file_alerts_once_without_broker(tmp_path):
    audio = np.concatenate([make_scream_scene(), make_scream_scene()])
    (tmp_path / "in.raw").write_bytes(encode_pcm(audio, "S16_LE"))
    with run_on_file(tmp_path, tmp_path / "in.raw") as sensor:
        sensor.wait_for_log("microphone stalled")
        assert sensor.stop() == 0
        assert_same_events(sensor.json_lines, scan_audio(tmp_path, audio))


def test_reads_fifo_with_unaligned_writes(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    data = encode_pcm(make_scream_scene(), "S16_LE")
    with run_on_file(tmp_path, tmp_path / "fifo") as sensor:
        with (tmp_path / "fifo").open("wb", buffering=0) as fifo:
            for start in range(0, len(data), 333):
                fifo.write(data[start : start + 333])
                os.sched_yield()
        wait_until(lambda: sensor.json_lines)
        assert sensor.stop() == 0
        assert_same_events(sensor.json_lines, scan_audio(tmp_path, make_scream_scene()))


def test_reports_device_hang_on_open(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with run_on_file(tmp_path, tmp_path / "fifo") as sensor:
        sensor.wait_for_log("microphone stalled")
        assert sensor.stop() == 0
