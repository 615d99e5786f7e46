"""The commands with a camera or a pipe as the source, as far as the broker."""

import io
import subprocess
import wave

import numpy as np
import pytest

from rigs import media
from rigs.camera import RtspCamera
from rigs.microphone import encode_pcm
from rigs.process import start_shoutwatch
from rigs.site import make_scream_scene
from rigs.waiting import wait_until
from shoutwatch.audio import RATE_HZ, synthesis

PASSWORD = "p@ss:w#rd%41 é"


@pytest.fixture
def camera():
    with RtspCamera() as fake_camera:
        yield fake_camera


def format_source_config(camera, userinfo=""):
    return f'source = "{camera.origin.replace("//", f"//{userinfo}")}/live?token=s3cret"\n'


def assert_alerts(site, camera):
    ended_count = len(site.watcher.get_payloads("ended"))
    camera.play(make_scream_scene())
    site.watcher.wait_for_payloads("ended", ended_count + 1)


def test_camera_recovers_without_leaking_secrets(site):
    (site.directory / "password").write_text(PASSWORD + "\r\n \r\n")
    with RtspCamera(f"admin:{PASSWORD}") as camera:
        camera.fault = "no audio track"
        sensor = site.start_sensor(
            config=format_source_config(camera, "admin@") + 'camera.password_file = "password"'
        )
        states = {"no audio track": "unsupported", "losing": "stalled", "off": "absent"}
        for fault, state in states.items():
            camera.fault = fault
            site.watcher.wait_for_health(microphone=state, level_dbfs=None)
            camera.fault = None
            site.watcher.wait_for_health(microphone="ok", device=lambda name: "8000 Hz" in name)
            assert_alerts(site, camera)
        assert sensor.stop() == 0
    combined_output = sensor.log + site.watcher.stdout
    assert (
        camera.origin in combined_output
        and "s3cret" not in combined_output
        and "%40ss" not in combined_output
    )
    assert "p@ss" not in combined_output and "Warning" not in combined_output


def test_wrong_password_reports_denied_and_backs_off(site):
    with RtspCamera("admin:right") as camera:
        sensor = site.start_sensor(config=format_source_config(camera, "admin:hunter2@"))
        site.watcher.wait_for_health(microphone="denied")
        request_count = len(camera.requests)
        env = {"SHOUTWATCH_CAMERA_PASSWORD": "right"}
        doctor = site.start_command(
            "doctor", config=format_source_config(camera, "admin:hunter2@"), env=env
        )
        assert doctor.wait() == 0 and "8000 Hz, 1 ch, pcm_mulaw" in doctor.stdout
    assert sum("OPTIONS" in request for request in camera.requests[request_count:]) == 2  # doctor's
    assert "camera.password" in sensor.log and "hunter2" not in sensor.log + site.watcher.stdout


def test_alerts_for_scream_during_pause(site, camera):
    site.start_sensor_and_wait(config=format_source_config(camera))
    camera.fault = "paused"
    camera.play(make_scream_scene())
    site.watcher.wait_for_health(microphone="stalled")
    camera.fault = None
    site.watcher.wait_for_payloads("ended")
    site.watcher.wait_for_health(microphone="ok", overruns=0)
    assert camera.count_requests("PLAY") == 1


def test_alerts_despite_wrongly_declared_rate(site):
    with RtspCamera(rate_hz=16_000) as camera:
        config = format_source_config(camera)
        doctor = site.start_command("doctor", "--seconds", 0.2, config=config)
        assert doctor.wait() == 0 and "declares 8000 Hz but sends 16000 Hz" in doctor.stdout
        site.start_sensor(config=config)
        site.watcher.wait_for_health(device=lambda name: "16000 Hz" in (name or ""))
        assert_alerts(site, camera)


def test_reconnects_lagging_stream(site, camera):
    site.start_sensor_and_wait(config=format_source_config(camera))
    camera.fault = "slow"
    site.watcher.wait_for_health(overruns=bool)
    camera.fault = None
    wait_until(lambda: camera.count_requests("PLAY") >= 2)
    assert_alerts(site, camera)


def test_meter_and_record_accept_camera(site, camera):
    camera.play(np.concatenate([make_scream_scene(), synthesis.synthesize_room_noise(5)]))
    meter = site.start_command("meter", "--seconds", 8, config=format_source_config(camera))
    assert meter.wait() == 0 and "ALERT" in meter.stdout
    flags = "--seconds", 0.5, "--label", "doorbell"
    record = site.start_command("record", *flags, config=format_source_config(camera))
    assert record.wait() == 0 and "/clips/doorbell/" in record.stdout
    with wave.open(record.stdout.strip()) as recording:
        assert recording.getnframes() == RATE_HZ // 2


def make_wav_header():
    """Return the header that a recorder writes before it knows the length."""
    with wave.open(header := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE_HZ, 0, "NONE", ""))
    return header.getvalue()


def start_pipe_sensor(site, *flags):
    flags = "--source", "-", "--id", "yard", "--state", site.state_directory, *flags
    return site.enter_context(start_shoutwatch("run", *flags, stdin=subprocess.PIPE))


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        (make_wav_header(), []),
        (make_wav_header(), ["--rate-hz", 48_000]),
        (b"", ["--rate-hz", RATE_HZ]),
    ],
    ids=["WAV", "WAV, whatever the setting", "raw"],
)
def test_reads_pipe_to_eof_and_exits(site, header, flags):
    assert site.watcher
    sensor = start_pipe_sensor(site, "--broker", site.broker.url, *flags)
    sensor.popen.communicate(header + 2 * encode_pcm(make_scream_scene(), "S16_LE"))
    assert sensor.wait() == 0
    first_alert, second_alert = site.watcher.wait_for_payloads("alert", 2)
    assert 2 < first_alert["alert_s"] < 5
    assert second_alert["alert_s"] - first_alert["alert_s"] == pytest.approx(
        len(make_scream_scene()) / RATE_HZ, abs=1
    )


def test_pipe_alerts_before_eof_and_after_stall(site):
    sensor = start_pipe_sensor(site)
    scream = encode_pcm(make_scream_scene(), "S16_LE")
    with sensor.popen.stdin as pipe:
        pipe.write(make_wav_header() + scream)
        pipe.flush()
        wait_until(lambda: sensor.json_lines)
        sensor.wait_for_log("microphone stalled")
        pipe.write(scream)
    assert sensor.wait() == 0 and len(sensor.json_lines) == 2


def test_pipe_content_cannot_open_file(site, monkeypatch):
    monkeypatch.chdir(site.directory)
    media.write_media(
        site.directory / "private.wav", make_scream_scene(), "wav", "pcm_s16le", RATE_HZ
    )
    sensor = start_pipe_sensor(site)
    sensor.popen.communicate(b"ffconcat version 1.0\nfile private.wav\n")
    assert sensor.wait() == 1 and not sensor.stdout


@pytest.mark.parametrize(
    "data", [b"", encode_pcm(synthesis.synthesize_room_noise(3), "S16_LE")], ids=["empty", "raw"]
)
def test_rejects_unknown_pipe_format(site, data):
    sensor = start_pipe_sensor(site)
    sensor.popen.communicate(data)
    assert sensor.wait() == 1
    assert sensor.log.count("give --rate-hz") == 1
