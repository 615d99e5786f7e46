import os
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile

from rigs.microphone import mix_with_room_noise
from rigs.site import make_double_scream
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.config import ClipSettings
from shoutwatch.sensor.clips import ClipStore
from shoutwatch_tools.corpus.manifest import read_manifest


def test_clip_contains_event_and_loads_as_training_data(site):
    site.start_sensor_and_wait(config="clips.enabled = true")
    site.play_scream()
    (ended,) = site.watcher.wait_for_payloads("ended")
    clip = site.state_directory / "clips/unsorted" / ended["clip"]
    audio, rate_hz = soundfile.read(clip)
    assert np.sum(audio**2) > 0.9 * np.sum(make_double_scream() ** 2) and rate_hz == RATE_HZ
    assert clip.stat().st_mode & 0o777 == 0o600
    clip.rename(site.state_directory / "clips/other" / clip.name)
    assert [entry.label for entry in read_manifest(site.state_directory / "clips")] == ["other"]


def test_reports_clip_save_failure_without_blocking(site):
    site.state_directory.mkdir()
    (site.state_directory / "clips").touch()
    site.start_sensor_and_wait(config="clips.enabled = true")
    site.play_scream()
    assert "clip" not in site.watcher.wait_for_payloads("ended")[0]
    site.watcher.wait_for_health(storage_error=bool)


def test_prunes_only_oldest_unsorted_clips(tmp_path):
    clip_store = ClipStore(tmp_path, ClipSettings(enabled=True, max_mb=1, max_days=2))

    def save_clip(name, age_days):
        samples = np.zeros(10 * RATE_HZ)  # 320 KB
        path = tmp_path / "unsorted" / clip_store.save("shout", name, samples)
        os.utime(path, (time.time() - age_days * 86_400,) * 2)
        return path

    labeled_path = save_clip("sorted", 9).rename(tmp_path / "shout/sorted.wav")
    expired_path = save_clip("stale", 3)
    clip_store.prune()
    assert not expired_path.exists()
    paths = [save_clip(str(hours), hours / 24) for hours in (4, 3, 2, 1)]
    assert [path.exists() for path in [labeled_path, *paths]] == [True, False, True, True, True]


SMALL_DISK_SCRIPT = """
import contextlib, sys, numpy, pathlib
from shoutwatch.config import ClipSettings
from shoutwatch.reporting.outbox import Outbox
from shoutwatch.sensor.clips import ClipStore
disk = pathlib.Path(sys.argv[1])
(outbox := Outbox(disk / "o", 999)).reserve_disk_space()
for number in range(150):
    if number == 120:  # another program fills the disk
        with contextlib.suppress(OSError):
            (disk / "log").write_bytes(bytes(20_000_000))
    outbox.add_alert({"id": str(number), "more": "x" * 250}, {"id": str(number)})
    with contextlib.suppress(OSError):
        ClipStore(disk / "clips", ClipSettings()).save("shout", str(number), numpy.zeros(80_000))
print(Outbox(disk / "o", 999).queued_count, len(list(disk.rglob("*.wav"))))
"""


@pytest.mark.parametrize("size", ["400k", "17m"])
def test_clips_reserve_disk_space_for_alerts(tmp_path, size):
    mount_command = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        f'mount -t tmpfs -o size={size} tmpfs "$0" && "$@"',
    ]
    if subprocess.run([*mount_command, tmp_path, "true"], check=False).returncode:
        pytest.skip("a small disk needs user namespaces")
    command = [*mount_command, tmp_path, sys.executable, "-c", SMALL_DISK_SCRIPT, tmp_path]
    assert subprocess.check_output(command, text=True).split() == ["150", "0"]


def test_record_output_loads_as_manifest(site):
    input_samples = mix_with_room_noise(synthesis.synthesize_speech())
    site.microphone.play(input_samples, wait=False)
    recorder = site.start_command("record", "--seconds", 5, "--out", site.directory / "data")
    assert recorder.wait() == 0
    (clip,) = read_manifest(site.directory / "data")
    assert (clip.label, str(clip.path)) == ("other", recorder.stdout.strip())
    np.testing.assert_allclose(clip.read(), input_samples[: 5 * RATE_HZ], atol=1e-4)


def test_record_keeps_partial_file_when_stopped(site):
    site.microphone.play(synthesis.synthesize_room_noise(11), wait=False)
    recorder = site.start_command("record")
    recorder.wait_for_log("10 of 300 s")
    assert recorder.stop() == 0
    assert soundfile.info(recorder.stdout.strip()).duration >= 10


def test_record_deletes_file_without_signal(site):
    site.microphone.set_fault("zeros")
    recorder = site.start_command("record", "--seconds", 0.2)
    assert recorder.wait() == 1
    assert "microphone flat" in recorder.log and not list(site.state_directory.rglob("*.wav"))
