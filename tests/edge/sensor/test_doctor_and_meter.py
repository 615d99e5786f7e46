import numpy as np
import pytest

from rigs.site import make_scream_scene
from shoutwatch.audio import synthesis


def run_doctor(site, expected_exit_code):
    doctor = site.start_command("doctor", "--seconds", 0.4)
    assert doctor.wait() == expected_exit_code, doctor.stdout + doctor.log
    rows = (line.split(None, 2) for line in doctor.stdout.splitlines())
    return {subject: f"{check_status} {text}" for check_status, subject, text in rows}


def test_doctor_passes_healthy_site_without_alert(site):
    assert site.watcher
    results = run_doctor(site, 0)
    assert results.pop("clock").startswith(("ok", "warn"))
    assert set(results) == {"microphone", "level", "clipping", "model", "speed", "outbox", "broker"}
    assert all(text.startswith("ok") for text in results.values())
    assert [topic for topic, *_ in site.watcher.get_messages()] == ["shoutwatch/yard/doctor"]


@pytest.mark.parametrize(
    ("gain", "expected_exit_code", "subject", "advice"),
    [
        (0, 1, "level", "alsamixer"),
        (0.03, 0, "level", "gain_db = 3"),
        (400, 1, "clipping", "lower"),
    ],
)
def test_doctor_suggests_level_fix(site, gain, expected_exit_code, subject, advice):
    site.create_microphone(sample_format="S32_LE", gains=(gain,))
    assert advice in run_doctor(site, expected_exit_code)[subject]


def test_doctor_reports_all_faults(site):
    site.microphone.set_fault("unplugged")
    site.broker.stop()
    site.state_directory.touch()
    results = run_doctor(site, 1)
    assert "plug it in" in results["microphone"] and "is the broker running" in results["broker"]
    assert "not writable" in results["outbox"]


def test_doctor_reports_label_that_model_lacks(site):
    doctor = site.start_command("doctor", "--seconds", 0.2, config='labels = ["dog_brak"]')
    assert doctor.wait() == 1 and "has no label dog_brak" in doctor.stdout


def test_doctor_uses_sensor_health_when_microphone_busy(site):
    site.start_sensor_and_wait()
    site.watcher.wait_for_health(microphone="ok")
    site.microphone.set_fault("busy")
    assert "the running sensor has it" in run_doctor(site, 0)["microphone"]
    assert site.watcher.get_payloads("status") == ["online"]


def test_meter_shows_scores_and_alert(site):
    site.microphone.play(
        np.concatenate([synthesis.synthesize_room_noise(2), make_scream_scene()]), wait=False
    )
    meter = site.start_command("meter", "--seconds", 10)
    assert meter.wait() == 0
    lines = meter.stdout.splitlines()
    assert lines[2].split()[2] in ("-55", "-56", "-57") and "|." in lines[2]
    assert sum("ALERT" in line for line in lines) == 1
    assert "raises an alert from sensitivity" in lines[-1]
