"""CameraSource against cameras on loopback: quirks, protocols, TLS and the causes it names."""

import contextlib
import struct
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from urllib.parse import quote

import numpy as np
import pytest

from rigs import media
from rigs.broker import find_free_port
from rigs.camera import AAC_TRACK, HttpCamera, RtspCamera, create_certificate
from rigs.process import BackgroundProcess
from rigs.waiting import wait_until
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.audio.ffmpeg_log import capture_ffmpeg_errors
from shoutwatch.config import load_config
from shoutwatch.errors import UsageError
from shoutwatch.sources.camera import CameraSource
from shoutwatch.sources.faults import EndOfInput, MicrophoneFault, Overrun
from shoutwatch.sources.stream import StreamTimeouts

# Stalls are reported at once, but a connection is given up only after the default time.
PROMPT_REPORT_TIMEOUTS = StreamTimeouts(start_report_s=0.3, stall_report_s=0.3)
ROOM_NOISE = synthesis.synthesize_room_noise(3)


def open_camera(url, timeouts=PROMPT_REPORT_TIMEOUTS, **camera_settings):
    flags = {f"camera.{name}": value for name, value in camera_settings.items()}
    settings = load_config(None, {"source": url} | flags)
    return contextlib.closing(CameraSource(settings.source, settings, timeouts))


def read_samples(source, duration_s=0.5):
    """Return at least `duration_s` of audio, from one segment."""
    blocks = []
    for block in source.iter_blocks():
        blocks.append(block.samples)
        duration_s -= block.duration_s
        if duration_s <= 0:
            return np.concatenate(blocks)


def read_fault(source):
    with pytest.raises(MicrophoneFault) as raised:
        read_samples(source, 60)
    return raised.value


def assert_reads_room_noise(source):
    assert 20 * np.log10(read_samples(source).std()) == pytest.approx(-56, abs=4)


@pytest.mark.parametrize(
    "quirk",
    ["requires video", "closes audio-only sessions", "talk-back track", "mismatched transport"],
)
def test_reads_camera_with_quirk(quirk):
    with RtspCamera(quirk=quirk) as camera, open_camera(f"{camera.origin}/live") as source:
        assert_reads_room_noise(source)
        assert camera.count_requests("PLAY") == 1


def test_never_opens_video_decoder(tmp_path):
    body = media.encode_media(tmp_path, ROOM_NOISE, "mpegts", "aac", RATE_HZ, video_codec="libx264")
    with HttpCamera(body) as camera, open_camera(camera.origin) as source:
        with capture_ffmpeg_errors() as errors, source._connector.open_container(errors):
            assert "Codec (h264) not on whitelist" in str(errors)  # probing would have decoded
        assert_reads_room_noise(source)


def test_waits_for_slow_start():
    assert StreamTimeouts().start_s > 30  # the time that go2rtc allows
    with RtspCamera() as camera, open_camera(camera.origin) as source, ThreadPoolExecutor() as pool:
        camera.is_ready.clear()
        samples = pool.submit(read_samples, source)
        wait_until(lambda: camera.count_requests("DESCRIBE") and source.fault)
        assert source.fault.state == "stalled"
        camera.is_ready.set()
        assert len(samples.result()) and camera.count_requests("DESCRIBE") == 1


def test_pause_is_reported_and_loses_no_audio():
    tone = 0.3 * np.sin(2 * np.pi * 500 * np.arange(2 * RATE_HZ) / RATE_HZ)
    with RtspCamera() as camera, open_camera(camera.origin) as source, ThreadPoolExecutor() as pool:
        blocks = source.iter_blocks()
        next(blocks)
        camera.fault = "paused"
        camera.play(tone)

        def measure_tone_s():
            tone_s = 0.0
            for block in blocks:
                if block.level_dbfs > -30:
                    tone_s += block.duration_s
                elif tone_s:
                    return tone_s

        tone_s = pool.submit(measure_tone_s)
        wait_until(lambda: source.fault and not camera.sound)
        assert source.fault.state == "stalled"
        camera.fault = None
        assert tone_s.result() == pytest.approx(2, abs=0.25)
        assert camera.count_requests("PLAY") == 1


def test_reconnects_after_stall_timeout():
    with RtspCamera() as camera, open_camera(camera.origin, StreamTimeouts(stall_s=1)) as source:
        read_samples(source)
        camera.fault = "losing"
        assert read_fault(source).state == "stalled"
        assert camera.count_requests("PLAY") == 1 and source.retry_delay_s == 1


def test_reports_video_without_audio():
    with RtspCamera() as camera, open_camera(camera.origin) as source, ThreadPoolExecutor() as pool:
        camera.fault = "video only"
        pool.submit(read_fault, source)
        wait_until(lambda: "video but no audio; switch on audio" in str(source.fault))
        source.cancel_read()


def test_corrects_declared_sample_rate():
    with RtspCamera(rate_hz=16_000) as camera, open_camera(camera.origin) as source:
        with pytest.raises(Overrun):
            read_samples(source, 60)
        block = next(source.iter_blocks())
        assert len(block.samples) == len(block.raw)
        assert "16000 Hz, 1 ch, pcm_mulaw, declared as 8000 Hz" in str(source)


def test_timestamp_jump_without_loss_is_no_long_gap():
    with RtspCamera() as camera, open_camera(camera.origin) as source:
        read_samples(source)
        camera.jump_s = 3600
        lost_s = 0
        try:
            read_samples(source, 1)
        except Overrun as overrun:  # a busy machine has delayed the reader
            lost_s = overrun.lost_s
        assert lost_s < 60


def test_measures_lost_packets():
    with RtspCamera() as camera, open_camera(camera.origin) as source:
        read_samples(source)
        first_count = camera.packet_count
        camera.fault = "losing"
        wait_until(lambda: camera.packet_count > first_count + 75)
        camera.fault = None
        max_lost_s = (camera.packet_count - first_count + 1) * 0.02
        with pytest.raises(Overrun) as raised:
            read_samples(source, 60)
        assert 0.25 < raised.value.lost_s <= max_lost_s + 0.02


def test_resampler_delay_yields_no_empty_block():
    with RtspCamera() as camera, open_camera(camera.origin) as source:
        blocks = list(islice(source.iter_blocks(), 12))
    assert min(block.level_dbfs for block in blocks) > -80
    received_s = sum(len(block.raw) for block in blocks) / 8000
    assert sum(block.duration_s for block in blocks) == pytest.approx(received_s, abs=0.12)


@pytest.mark.parametrize(
    ("method", "status", "state"),
    [("SETUP", 453, "busy"), ("DESCRIBE", 503, "busy"), ("PLAY", 500, "absent")],
)
def test_names_refusal_status(method, status, state):
    with RtspCamera() as camera, open_camera(camera.origin) as source:
        camera.status_by_method[method] = status
        fault = read_fault(source)
    assert fault.state == state and f"answered {status}" in fault.cause
    assert "switch on audio" not in str(fault)


def test_backs_off_after_404_until_audio_arrives():
    with RtspCamera() as camera, open_camera(camera.origin) as source:
        camera.status_by_method["DESCRIBE"] = 404
        delays_s = []
        for _ in range(7):
            assert "password" in str(read_fault(source))
            delays_s.append(source.retry_delay_s)
            source._last_attempt_at -= source.retry_delay_s  # skip the wait
        assert delays_s == [2, 4, 8, 16, 32, 60, 60] and camera.count_requests("DESCRIBE") == 7
        camera.status_by_method.clear()
        read_samples(source)
        assert source.retry_delay_s == 0


@pytest.mark.parametrize(
    ("track", "payload", "cause"),
    [
        (AAC_TRACK, b"\xff" * 160, "cannot be decoded"),
        (AAC_TRACK, struct.pack(">HH", 16, 156 << 3) + b"\x5a" * 156, "aac audio cannot be"),
        ("m=audio 0 RTP/AVP 98\r\na=rtpmap:98 X-VENDOR/8000", bytes(160), "is not supported"),
    ],
    ids=["invalid RTP payload", "invalid AAC", "unknown codec"],
)
def test_names_undecodable_audio(track, payload, cause):
    with RtspCamera() as camera, open_camera(camera.origin) as source:
        camera.audio_track = track
        camera.background = payload
        fault = read_fault(source)
    assert fault.state == "unsupported" and cause in fault.cause
    assert "another audio codec" in str(fault)


@pytest.mark.parametrize("password", ["p@ss: w/r?d#%41+é&[]", "!$&'()*+,;=@" * 10 + "x"])
@pytest.mark.parametrize("protocol", ["rtsp", "http"])
def test_sends_login_unchanged(tmp_path, protocol, password):
    if protocol == "rtsp":
        camera = RtspCamera(f"admin:{password}")
    else:
        body = media.encode_media(tmp_path, ROOM_NOISE, "wav", "pcm_s16le", RATE_HZ)
        camera = HttpCamera(body, f"admin:{password}")
    url = camera.origin.replace("//", f"//admin:{quote(password, safe='')}@")
    with camera, open_camera(url) as source:
        assert_reads_room_noise(source)


def test_rejects_login_that_ffmpeg_would_truncate():
    with RtspCamera() as camera, pytest.raises(UsageError, match=r"128 bytes.*only 127"):
        open_camera(camera.origin, username="admin", password="x" * 122)


@pytest.mark.parametrize("protocol", ["rtsp", "http"])
def test_verifies_certificate(tmp_path, monkeypatch, protocol):
    certificate = create_certificate(tmp_path)
    body = media.encode_media(tmp_path, ROOM_NOISE, "wav", "pcm_s16le", RATE_HZ)
    camera = (
        RtspCamera(None, certificate) if protocol == "rtsp" else HttpCamera(body, None, certificate)
    )
    with camera:
        with open_camera(camera.origin) as source:
            assert "certificate is not trusted; set camera.ca_file" in str(read_fault(source))
        assert not camera.requests
        for settings in {"ca_file": certificate[0]}, {"verify": False}:
            with open_camera(camera.origin, **settings) as source:
                assert_reads_room_noise(source)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))  # the system's trust store
        with open_camera(camera.origin) as source:
            assert_reads_room_noise(source)


def test_rejects_certificate_of_other_host(tmp_path):
    certificate = create_certificate(tmp_path, "DNS:other.invalid")
    with (
        RtspCamera(certificate=certificate) as camera,
        open_camera(camera.origin, ca_file=certificate[0]) as source,
    ):
        assert "certificate is for another host" in read_fault(source).cause


@pytest.mark.parametrize(("name", "cause"), [("missing", "cannot read"), ("key.pem", "no certif")])
def test_rejects_unusable_ca_file(tmp_path, name, cause):
    with RtspCamera() as camera, pytest.raises(UsageError, match=f"camera.ca_file: .*{cause}"):
        create_certificate(tmp_path)
        open_camera(camera.origin, ca_file=tmp_path / name)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("flv", "aac", {"video_codec": "libx264"}),
        ("mpegts", "aac", {"video_codec": "libx264"}),
        ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "200000"}),
        ("wav", "pcm_s16le", {}),
        ("ogg", "libopus", {}),
        ("adts", "aac", {}),
    ],
)
def test_reads_http_stream_and_reconnects(tmp_path, container, codec, options):
    body = media.encode_media(tmp_path, ROOM_NOISE, container, codec, RATE_HZ, **options)
    with HttpCamera(body) as camera, open_camera(f"{camera.origin}/live?token=1") as source:
        assert_reads_room_noise(source)
        assert read_fault(source).cause.endswith("it closed the connection")
        source._last_attempt_at -= source.retry_delay_s  # skip the wait
        assert_reads_room_noise(source)
        assert camera.count_requests("GET /live?token=1") == 2


@pytest.mark.parametrize(
    ("status", "state", "delay_s"),
    [(401, "denied", 60), (404, "absent", 2), (503, "busy", 1), (200, "absent", 2)],
)
def test_names_http_failure(status, state, delay_s):
    with HttpCamera(b"<html>login failed</html>") as camera, open_camera(camera.origin) as source:
        camera.status = status
        assert (read_fault(source).state, source.retry_delay_s) == (state, delay_s)


def test_finds_audio_track_that_starts_late(tmp_path):
    audio = np.tile(ROOM_NOISE, 2)
    options = {"video_codec": "libx264", "delay_s": 4}
    body = media.encode_media(tmp_path, audio, "flv", "pcm_s16le", 22_050, **options)
    with HttpCamera(body) as camera, open_camera(camera.origin) as source:
        assert "no audio track" in read_fault(source).cause
        assert_reads_room_noise(source)


def test_http_file_is_not_replayed(tmp_path):
    audio = np.tile(ROOM_NOISE, 20)
    with HttpCamera(media.encode_media(tmp_path, audio, "wav", "pcm_s16le", RATE_HZ)) as camera:
        camera.headers["Content-Length"] = len(camera.body)
        with open_camera(camera.origin) as source, pytest.raises(EndOfInput) as raised:
            read_samples(source, 200)
    assert "shoutwatch scan" in str(raised.value.fault)


@pytest.mark.parametrize(
    ("location", "body"),
    [
        (None, "ffconcat version 1.0\nfile {url}\n"),
        (None, "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{url}\n#EXT-X-ENDLIST\n"),
        ("{url}", ""),
    ],
    ids=["concat", "playlist", "redirect"],
)
def test_http_stream_cannot_open_file(tmp_path, location, body):
    path = media.write_media(tmp_path / "private.wav", ROOM_NOISE, "wav", "pcm_s16le", RATE_HZ)
    with HttpCamera(body.format(url=path.as_uri()).encode()) as camera:
        if location:
            camera.status = 302
            camera.headers["Location"] = path.as_uri()
        with open_camera(f"{camera.origin}/live.m3u8") as source, pytest.raises(MicrophoneFault):
            next(source.iter_blocks())


def test_reads_rtmp_stream(tmp_path):
    audio = np.tile(ROOM_NOISE, 3)
    path = media.write_media(tmp_path / "a", audio, "flv", "aac", RATE_HZ, video_codec="libx264")
    url = f"rtmp://127.0.0.1:{find_free_port()}/live/garden"
    command = ["ffmpeg", "-re", "-i", path, "-c", "copy", "-f", "flv", "-listen", "1", url]
    with open_camera(url) as source:
        assert "refused" in read_fault(source).cause and source.retry_delay_s == 1

        def try_reading():
            with contextlib.suppress(MicrophoneFault):
                return read_samples(source).any()

        with BackgroundProcess(command):
            wait_until(try_reading)
        assert "16000 Hz, 1 ch, aac" in str(source)
