"""Selection and opening of ALSA devices."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rigs.site import make_scream_scene
from rigs.waiting import wait_until
from shoutwatch.config import MicrophoneSettings
from shoutwatch.sources import sound_cards
from shoutwatch.sources.alsa import AlsaSource
from shoutwatch.sources.faults import MicrophoneFault

USB_CARD = sound_cards.SoundCard("hw:CARD=Device,DEV=0", "USB PnP Sound Device")


@pytest.mark.parametrize(
    ("socket_name", "device"), [("bus", USB_CARD.device), ("pipewire-0", "default")]
)
def test_uses_sound_server_only_if_running(tmp_path, monkeypatch, socket_name, device):
    monkeypatch.setattr(sound_cards, "list_capture_cards", lambda: [USB_CARD])
    monkeypatch.setattr(sound_cards.alsaaudio, "pcms", lambda _: ["default", "pulse", "pipewire"])
    monkeypatch.delenv("PULSE_SERVER", raising=False)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    (tmp_path / socket_name).touch()
    assert sound_cards.choose_device(MicrophoneSettings()) == device


def test_reports_missing_audio_group(monkeypatch):
    original_uid = os.geteuid()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        Path(directory, "pcmC1D0c").touch(0)
        monkeypatch.setattr(sound_cards, "DEVICE_DIRECTORY", Path(directory))
        os.seteuid(original_uid or 65534)  # root may open anything
        try:
            with pytest.raises(MicrophoneFault, match=r"denied.*audio group"):
                AlsaSource(MicrophoneSettings(device="no-such-card"))
        finally:
            os.seteuid(original_uid)


def test_falls_back_to_higher_sample_rate(site, monkeypatch):
    def open_at_nearest_rate(*args, rate, **options):
        """ALSA grants a card's nearest rate, where for a plugin it rounds up."""
        return original_pcm(
            *args, rate=min(11_025, 22_050, key=lambda hz: abs(hz - rate)), **options
        )

    original_pcm = sound_cards.alsaaudio.PCM
    site.create_microphone(rate_hz=22_050, lower_rate_hz=11_025)
    monkeypatch.setenv("ALSA_CONFIG_PATH", site.microphone.env["ALSA_CONFIG_PATH"])
    monkeypatch.setattr(sound_cards.alsaaudio, "PCM", open_at_nearest_rate)
    with contextlib.closing(AlsaSource(MicrophoneSettings(device="virtual"))) as microphone:
        assert microphone.pcm_format.rate_hz == 22_050


def test_failed_opens_do_not_leak_memory(site):
    site.microphone.set_fault("unplugged")
    script = """
import contextlib, gc, sys
from shoutwatch.config import MicrophoneSettings
from shoutwatch.sources.alsa import AlsaSource, MicrophoneFault
for _ in range(2):
    gc.collect()
    before = sys.getallocatedblocks()
    for _ in range(500):
        with contextlib.suppress(MicrophoneFault):
            AlsaSource(MicrophoneSettings(device="virtual"))
gc.collect()
print(sys.getallocatedblocks() - before)
"""
    env = os.environ | site.microphone.env
    assert int(subprocess.check_output([sys.executable, "-c", script], env=env)) < 100


def test_disables_agc_on_every_open(site):
    site.microphone.enable_all_switches()
    assert "switched off 'Auto Gain Control'" in site.start_sensor_and_wait().log
    assert site.microphone.switches == [False, False, False, True]
    site.microphone.set_fault("unplugged")
    site.watcher.wait_for_health(microphone="absent")
    site.microphone.enable_all_switches()
    site.microphone.set_fault(None)
    wait_until(lambda: site.microphone.switches == [False, False, False, True])


@pytest.mark.parametrize(("locked", "config"), [(True, ""), (False, "microphone.keep_agc = true")])
def test_doctor_reports_enabled_agc(site, locked, config):
    site.microphone.enable_all_switches(locked)
    doctor = site.start_command("doctor", "--seconds", 0.2, config=config)
    assert doctor.wait() == 0
    assert doctor.stdout.count("switch it off in: alsamixer -D virtual") == 3
    assert all(site.microphone.switches) and "switched off" not in doctor.log


def test_alsa_source_does_not_load_ffmpeg(site):
    sensor = site.start_sensor_and_wait()
    site.microphone.play(make_scream_scene())
    site.watcher.wait_for_payloads("ended")
    memory_maps = Path(f"/proc/{sensor.popen.pid}/maps").read_text()
    assert "libasound" in memory_maps and "libavcodec" not in memory_maps
