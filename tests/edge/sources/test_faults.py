"""Microphone faults, from libasound to the broker."""

import numpy as np
import pytest

from rigs.microphone import configure_file_device
from rigs.site import make_long_scream_scene, make_scream_scene
from rigs.waiting import wait_until
from shoutwatch.audio import RATE_HZ, synthesis


@pytest.mark.parametrize(
    ("microphone_options", "flags"),
    [
        ({"rate_hz": 44_100, "gains": (1, 1)}, []),
        ({"rate_hz": 48_000, "sample_format": "S24_3LE", "gains": (1, -1)}, []),
        ({"rate_hz": 48_000, "sample_format": "S24_LE", "gains": (0, 1)}, ["--channel", 2]),
        (
            {"rate_hz": 48_000, "sample_format": "S32_LE", "gains": (0.03, 0), "offset": 0.05},
            ["--channel", 1, "--gain-db", 30],
        ),
    ],
    ids=["44.1 kHz stereo", "inverted S24_3LE", "right only S24_LE", "quiet I2S with an offset"],
)
def test_alerts_with_common_microphone_formats(site, microphone_options, flags):
    site.create_microphone(**microphone_options)
    site.start_sensor_and_wait(*flags)
    health = site.watcher.wait_for_health(microphone="ok")
    assert f"{microphone_options['rate_hz']} Hz, 2 ch" in health["device"]
    assert health["level_dbfs"] == pytest.approx(-56, abs=4)
    site.play_scream()
    assert site.watcher.wait_for_payloads("alert")[0]["level_dbfs"] == pytest.approx(-18, abs=6)


def assert_alerts_resume(site):
    alert_count = len(site.watcher.get_payloads("alert"))
    site.microphone.play(make_scream_scene(), wait=False)
    site.microphone.set_fault(None)
    site.watcher.wait_for_payloads("alert", alert_count + 1)
    site.watcher.wait_for_health(microphone="ok", microphone_error=None)


@pytest.mark.parametrize(("fault", "state"), [("unplugged", "absent"), ("busy", "busy")])
def test_recovers_from_fault_at_startup(site, fault, state):
    site.microphone.set_fault(fault)
    sensor = site.start_sensor()
    site.watcher.wait_for_health(microphone=state, level_dbfs=None)
    assert_alerts_resume(site)
    assert sensor.log.count(f"microphone {state}") == 1


@pytest.mark.parametrize(
    ("fault", "state"), [("unplugged", "absent"), ("stalled", "stalled"), ("hanging", "stalled")]
)
def test_fault_ends_event_and_alerts_resume(site, fault, state):
    site.start_sensor_and_wait()
    site.microphone.play(make_long_scream_scene(), unpaced=False, wait=False)
    (alert,) = site.watcher.wait_for_payloads("alert")
    site.microphone.set_fault(fault)
    site.watcher.wait_for_health(microphone=state, active=None)
    assert site.watcher.wait_for_payloads("ended")[0]["id"] == alert["id"]
    assert_alerts_resume(site)


def test_noise_gate_reports_flat_and_still_alerts(site):
    site.start_sensor_and_wait()
    open_count = site.microphone.open_count
    site.microphone.set_fault("zeros")
    site.microphone.play(np.zeros(3 * RATE_HZ))
    site.watcher.wait_for_health(microphone="flat")
    wait_until(lambda: site.microphone.open_count > open_count)
    assert_alerts_resume(site)


def test_reopens_device_stuck_at_zero(site):
    site.start_sensor_and_wait()
    site.microphone.set_fault("stuck at zero")
    site.microphone.play(np.zeros(3 * RATE_HZ))
    site.microphone.set_fault(None)
    site.watcher.wait_for_health(microphone="flat")
    site.watcher.wait_for_health(microphone="ok")
    assert_alerts_resume(site)


def test_constant_signal_reports_flat(site):
    site.create_microphone(background=np.zeros(RATE_HZ), offset=0.3, unpaced=True)
    site.start_sensor()
    site.watcher.wait_for_health(microphone="flat")
    assert not site.watcher.get_payloads("alert")


def test_muffled_state_persists_after_kill(site):
    site.create_microphone(
        sample_format="S32_LE", background=synthesis.synthesize_room_noise(4) / 30
    )
    site.microphone.play(
        np.concatenate(
            [synthesis.synthesize_room_noise(30), synthesis.synthesize_room_noise(70) / 30]
        ),
        wait=False,
    )
    sensor = site.start_sensor()
    site.watcher.wait_for_health(microphone="muffled")
    sensor.kill()
    site.start_sensor().wait_for_log("microphone muffled")
    site.microphone.play(np.tile(synthesis.synthesize_room_noise(4), 4))
    site.watcher.wait_for_health(microphone="ok")


def test_repeated_buffer_reports_looping_and_still_alerts(site):
    site.create_microphone(background=synthesis.synthesize_room_noise(0.128))
    site.microphone.play(np.tile(synthesis.synthesize_room_noise(0.128), 700), wait=False)
    site.start_sensor()
    site.watcher.wait_for_health(microphone="looping")
    site.microphone.play(np.concatenate([make_scream_scene(), synthesis.synthesize_room_noise(10)]))
    site.watcher.wait_for_payloads("alert")
    site.watcher.wait_for_health(microphone="ok")


def test_counts_overrun_without_fault(site):
    site.start_sensor_and_wait()
    site.microphone.set_fault("overrun")
    site.watcher.wait_for_health(overruns=1)
    assert_alerts_resume(site)
    states = {health["microphone"] for health in site.watcher.get_payloads("health")}
    assert states <= {"starting", "ok"}


@pytest.mark.parametrize(
    ("flags", "state"), [(["--channel", 2], "unsupported"), (["--device", "nothing"], "absent")]
)
def test_reports_unusable_device(site, flags, state):
    env = configure_file_device(site.directory, "/dev/zero") if "--device" in flags else None
    site.start_sensor(*flags, env=env)
    site.watcher.wait_for_health(microphone=state)
