"""Real shouts through mediamtx and the sensor to Mosquitto, all on loopback."""

import argparse
import contextlib
import csv
import json
import multiprocessing
import os
import shutil
import signal
import statistics
import tempfile
import time
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

import av
import numpy as np
import soxr

from rigs.broker import find_free_port, is_port_open
from rigs.camera import create_certificate
from rigs.process import BackgroundProcess, start_shoutwatch
from rigs.site import SensorSite
from rigs.waiting import wait_until
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.audio.files import read_audio
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Ended

SLOT_COUNT = 8
SLOT_S = 6
ONSET_S = 3
RATES_HZ = {"aac": 16_000, "pcm_mulaw": 8_000, "pcm_alaw": 8_000, "libopus": 48_000}
MAX_GROUP_RSS_MB = 250
PASSWORD = "p@ss#w0rd!"


def build_shout_sequence(corpus):
    """Return one shout per slot. They are easy ones, because the transport is under test."""
    with (corpus / "dev.csv").open() as file:
        paths = [row["path"] for row in csv.DictReader(file) if row["label"] == "shout"]
    detector = Detector(load_bundle("default"), loudness=False)
    slots = []
    for path in paths[::2]:
        slot = synthesis.synthesize_room_noise(SLOT_S)
        shout = 0.4 * read_audio(corpus / path)[: 2 * RATE_HZ]
        slot[ONSET_S * RATE_HZ :][: len(shout)] += shout
        detector.reset()
        ended_outputs = [
            output
            for output in detector.feed(slot) + detector.finish()
            if isinstance(output, Ended)
        ]
        slots += [(output.event.peak_score, slot) for output in ended_outputs[:1]]
    return np.concatenate([slot for _, slot in sorted(slots, key=lambda s: -s[0])[:SLOT_COUNT]])


class MediamtxServer:
    """mediamtx with RTSP, RTSPS and RTMP. Anyone may publish, and reading needs a password."""

    def __init__(self, site, program):
        self._site = site
        self._program = program
        self.ports = {scheme: find_free_port() for scheme in ("rtsp", "rtsps", "rtmp")}
        self.config_directory = site.directory / "cameras"
        self.config_directory.mkdir()
        self._config = site.directory / "mediamtx.yml"
        self.certificate_path, key_path = create_certificate(site.directory)
        settings = dict.fromkeys(["hls", "webrtc", "srt"], False) | {
            "rtmpAddress": f"127.0.0.1:{self.ports['rtmp']}",
            "rtspTransports": ["tcp"],
            "rtspAddress": f"127.0.0.1:{self.ports['rtsp']}",
            "rtspsAddress": f"127.0.0.1:{self.ports['rtsps']}",
            "rtspEncryption": "optional",
            "rtspServerKey": str(key_path),
            "rtspServerCert": str(self.certificate_path),
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": "viewer", "pass": PASSWORD, "permissions": [{"action": "read"}]},
            ],
            "paths": {"all_others": None},
        }
        self._config.write_text(json.dumps(settings))
        self.start()

    def start(self):
        self.process = self._site.enter_context(BackgroundProcess([self._program, self._config]))
        wait_until(
            lambda: is_port_open(self.ports["rtsp"]), lambda: f"mediamtx:\n{self.process.stdout}"
        )

    def write_config(self, name, path, scheme="rtsp", config=""):
        """Write the config of the sensor `name` for the stream `path`. Returns its path."""
        url = f"{scheme}://127.0.0.1:{self.ports[scheme]}/{path}"
        if scheme == "rtmp":  # mediamtx takes its login in the query
            url += f"?user=viewer&pass={quote(PASSWORD, safe='')}"
        else:
            config += f'\ncamera.username = "viewer"\ncamera.password = "{PASSWORD}"'
        config_path = self.config_directory / f"{name}.toml"
        config_path.write_text(f'id = "{name}"\nsource = "{url}"\n{config}')
        return config_path

    def start_sensor(self, name, path, scheme="rtsp", config=""):
        return self.start_run_command("--config", self.write_config(name, path, scheme, config))

    def start_run_command(self, *flags):
        flags += "--state", self._site.state_directory, "--broker", self._site.broker.url
        return self._site.enter_context(start_shoutwatch("run", *flags))


class CameraPublisher(multiprocessing.get_context("fork").Process):
    """Publishes `audio` in a loop in real time, with a video track, and reconnects."""

    def __init__(self, server, path, codec, audio):
        super().__init__(daemon=True)
        self._url = f"rtsp://127.0.0.1:{server.ports['rtsp']}/{path}"
        self._codec = codec
        self._audio = soxr.resample(audio, RATE_HZ, RATES_HZ[codec])
        self.started_at = multiprocessing.Value("d")  # the time of this connection's first sample
        self.max_delay_s = multiprocessing.Value("d")  # the longest delay caused by CPU load
        self.start()

    def run(self):
        while True:
            options = {"rtsp_transport": "tcp", "rtpflags": "skip_rtcp", "pkt_size": "1200"}
            with (
                contextlib.suppress(av.FFmpegError),
                av.open(self._url, "w", "rtsp", options) as output,
            ):
                self._publish(output)
            time.sleep(0.3)

    def _publish(self, output):
        rate_hz = RATES_HZ[self._codec]
        video = output.add_stream("mpeg4", 25, width=64, height=64)
        audio = output.add_stream(self._codec, rate_hz, layout="mono")
        output.start_encoding()
        video_frame = av.VideoFrame(64, 64, "yuv420p")
        frame_samples = rate_hz // 25
        self.started_at.value = time.time()
        for frame_index in range(10**9):
            sleep_s = self.started_at.value + (frame_index + 1) / 25 - time.time()
            self.max_delay_s.value = max(self.max_delay_s.value, -sleep_s)
            time.sleep(max(sleep_s, 0))
            start_index = frame_index * frame_samples % len(self._audio)
            chunk = self._audio[None, start_index : start_index + frame_samples]
            frame = av.AudioFrame.from_ndarray(chunk, "flt", "mono")
            frame.sample_rate = rate_hz
            frame.pts = frame_index * frame_samples
            video_frame.pts = frame_index
            output.mux(audio.encode(frame) + video.encode(video_frame))


def get_sensor_payloads(site, sensor, topic_suffix):
    return [
        payload
        for payload in site.watcher.get_payloads(topic_suffix)
        if payload["sensor"] == sensor
    ]


def check_codecs(site, server, audio):
    sensors = {}
    for codec in RATES_HZ:
        CameraPublisher(server, codec, codec, audio)
        sensors[codec] = server.start_sensor(codec, codec)
    ca_setting = f'camera.ca_file = "{server.certificate_path}"'
    sensors["tls"] = server.start_sensor("tls", "aac", "rtsps", ca_setting)
    sensors["rtmp"] = server.start_sensor("rtmp", "aac", "rtmp")
    unverified = server.start_sensor("unverified", "aac", "rtsps")
    for name, sensor in sensors.items():
        wait_until(
            lambda name=name: len(get_sensor_payloads(site, name, "alert")) >= 4,
            lambda s=sensor: s.log,
            90,
        )
        health = get_sensor_payloads(site, name, "health")[-1]
        print(f"{name:10} 4 alerts from {health['device']}, {health['overruns']} gaps")
        assert not health["overruns"] and "w0rd" not in sensor.log + site.watcher.stdout
    print("a self-signed certificate:", unverified.log.splitlines()[-1])
    assert (
        not get_sensor_payloads(site, "unverified", "alert") and "camera.ca_file" in unverified.log
    )


def check_faults(site, server, audio, fault_count=20):
    CameraPublisher(server, "yard", "aac", audio)
    sensor = server.start_sensor("yard", "yard")
    rss_kib = []
    latencies_s = []
    clock_offsets_s = []
    site.watcher.wait_for_payloads("alert")
    intermittent_count = 0
    for fault_index in range(fault_count):
        fault_signal = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)[fault_index % 3]
        site.watcher.wait_for_health(microphone=lambda state: state in ("ok", "intermittent"))
        fault_started_at = time.monotonic()
        server.process.popen.send_signal(fault_signal)
        state = site.watcher.wait_for_health(microphone=lambda state: state != "ok")["microphone"]
        reported_s = time.monotonic() - fault_started_at
        intermittent_count += state == "intermittent"
        time.sleep(fault_index % 4)  # outages of several lengths
        alert_count = len(site.watcher.get_payloads("alert"))
        restored_at = time.monotonic()
        if fault_signal == signal.SIGSTOP:
            server.process.popen.send_signal(signal.SIGCONT)
        else:
            server.process.wait()
            server.start()
        alert = site.watcher.wait_for_payloads("alert", alert_count + 1)[-1]
        if fault_signal != signal.SIGSTOP:  # after a pause, the alert may be for late audio
            clock_offsets_s.append(parse_timestamp(alert) - alert["alert_s"])
        latencies_s.append((reported_s, time.monotonic() - restored_at))
        rss_kib.append(sensor.read_proc_field("status", "VmRSS"))
        print(
            f"{fault_signal.name}: {state} after %.1f s, alert %.1f s after return,"
            % latencies_s[-1],
            rss_kib[-1],
            "KiB",
        )
    drift_s = np.ptp(clock_offsets_s)
    reported_s, resumed_s = np.max(latencies_s, axis=0)
    print(f"at worst in health after {reported_s:.1f} s, and an alert after {resumed_s:.1f} s")
    print(intermittent_count, "outages began or were reported in the state `intermittent`")
    print(site.watcher.get_payloads("health")[-1]["overruns"], "other gaps")
    print(
        f"RSS grew {rss_kib[-1] - rss_kib[2]} KiB after the third; alert_s drifted {drift_s:.1f} s"
    )
    assert reported_s < 5 and resumed_s < 10 and rss_kib[-1] - rss_kib[2] < 2048 and drift_s < 1.5


def check_eight_cameras(site, server, audio):
    codec_by_camera = {f"camera{n}": list(RATES_HZ)[n % len(RATES_HZ)] for n in range(8)}
    cameras = {
        name: CameraPublisher(server, name, codec, audio) for name, codec in codec_by_camera.items()
    }
    site.create_microphone(rate_hz=48_000, background=audio)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # of this thread, and so of what it starts
    for name in cameras:
        server.write_config(name, name)
    group = server.start_run_command("--cameras", server.config_directory)
    for name in cameras:
        group.wait_for_log(f"{name}: listening on")
    processes = {"eight cameras": group, "ALSA": site.start_sensor_and_wait()}
    os.sched_setaffinity(0, cores)
    start = time.time() + SLOT_S
    duration_s = (2 * SLOT_COUNT + 1) * SLOT_S
    initial_cpu_s = {name: read_cpu_time_s(process) for name, process in processes.items()}
    for camera in cameras.values():
        camera.max_delay_s.value = 0
    time.sleep(duration_s)
    start_times = {name: camera.started_at.value for name, camera in cameras.items()} | {
        "yard": site.microphone.capture_started_at
    }
    print(f"the cameras sent up to {max(c.max_delay_s.value for c in cameras.values()):.2f} s late")
    for name, process in processes.items():
        cpu_load = (read_cpu_time_s(process) - initial_cpu_s[name]) / duration_s
        print(f"{name}: {cpu_load:.1%} of the core, peak RSS {read_peak_rss_mb(process):.0f} MB")
    median_delays_s = {}
    for name, start_time in start_times.items():
        alert_times_s = [
            parse_timestamp(alert) - start_time
            for alert in get_sensor_payloads(site, name, "alert")
            if parse_timestamp(alert) > start
        ]
        delays_s = [(alert_s - ONSET_S) % SLOT_S for alert_s in alert_times_s]
        assert len(delays_s) >= SLOT_COUNT, f"{name}: {len(delays_s)} alerts\n{group.log}"
        median_delays_s[name] = statistics.median(delays_s)
        print(
            f"{codec_by_camera.get(name, 'ALSA'):10} {len(delays_s)} alerts,",
            f"{median_delays_s[name]:.2f} s after the onset (at most {max(delays_s):.2f})",
        )
    assert read_peak_rss_mb(group) < MAX_GROUP_RSS_MB
    assert max(median_delays_s.values()) < median_delays_s["yard"] + 0.5


def read_peak_rss_mb(process):
    return process.read_proc_field("status", "VmHWM") * 1024 / 1e6


def parse_timestamp(payload):
    return datetime.fromisoformat(payload["time"]).timestamp()


def read_cpu_time_s(sensor):
    ticks = Path(f"/proc/{sensor.popen.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    checks = {"codecs": check_codecs, "faults": check_faults, "eight": check_eight_cameras}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--mediamtx", default="mediamtx")
    parser.add_argument("--corpus", type=Path, required=True)
    args = parser.parse_args()
    if not shutil.which(args.mediamtx) or not (args.corpus / "dev.csv").is_file():
        parser.error("give MEDIAMTX=PROGRAM, and CORPUS=DIRECTORY with a dev.csv")
    with tempfile.TemporaryDirectory() as directory, SensorSite(Path(directory)) as site:
        assert site.watcher
        checks[args.check](
            site, MediamtxServer(site, args.mediamtx), build_shout_sequence(args.corpus)
        )
