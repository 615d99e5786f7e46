"""Reading files from phones, cameras and interrupted recorders."""

import os
import re
import socket
import struct
from functools import partial

import numpy as np
import pytest
import soundfile
from scipy.signal import correlate

from rigs import media
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.audio.files import estimate_duration_s, read_audio, read_blocks
from shoutwatch.errors import ShoutwatchError
from shoutwatch.scanning import ScanSettings, scan_file

SCENE_DURATION_S, SCREAM_ONSETS_S = 12, (2, 9)
SCREAM = synthesis.synthesize_scream()


def synthesize_scene():
    audio = synthesis.synthesize_room_noise(SCENE_DURATION_S)
    for onset_s in SCREAM_ONSETS_S:
        audio[onset_s * RATE_HZ :][: len(SCREAM)] += SCREAM
    return audio


SCENE_AUDIO = synthesize_scene()


def make_av_writer(container, codec, rate_hz, **options):
    return partial(media.write_media, container=container, codec=codec, rate_hz=rate_hz, **options)


def make_soundfile_writer(container, subtype=None):
    return lambda path, audio: soundfile.write(path, audio, RATE_HZ, subtype, format=container)


WRITERS = {
    "wav": make_soundfile_writer("WAV"),
    "wav 24": make_soundfile_writer("WAV", "PCM_24"),
    "wav adpcm": make_soundfile_writer("WAV", "IMA_ADPCM"),
    "rf64": make_soundfile_writer("RF64"),
    "aiff": make_soundfile_writer("AIFF"),
    "w64": make_soundfile_writer("W64"),
    "caf": make_soundfile_writer("CAF"),
    "vorbis": make_soundfile_writer("OGG"),
    "flac": make_soundfile_writer("FLAC"),
    "flac 12": partial(media.write_flac, bit_depth=12),
    "flac 20": partial(media.write_flac, bit_depth=20),
    "ogg flac": make_av_writer("ogg", "flac", 16_000),
    "opus": make_av_writer("ogg", "libopus", 48_000),
    "g722": make_av_writer("wav", "g722", 16_000),
    "g726": make_av_writer("wav", "g726", 8_000, bit_rate=32_000),
    "mp3": make_av_writer("mp3", "libmp3lame", 44_100),
    "aac": make_av_writer("adts", "aac", 16_000),
    "m4a": make_av_writer("ipod", "aac", 22_050),
    "alac": make_av_writer("ipod", "alac", 44_100, layout="stereo"),
    "amr": media.write_amr,
    "3gp": lambda path, audio: media.copy_to_container(
        path, media.write_amr(path.with_suffix(".a"), audio), "3gp"
    ),
    "wma": make_av_writer("asf", "wmav2", 44_100, bit_rate=64_000),
    "mp4": make_av_writer("mp4", "aac", 16_000, video_codec="mpeg4", layout="stereo"),
    "mov": make_av_writer("mov", "pcm_s16be", 48_000, video_codec="mpeg4"),
    "mkv": make_av_writer("matroska", "pcm_s16le", 8_000, video_codec="mpeg4"),
    "webm": make_av_writer(
        "webm", "libopus", 48_000, video_codec="libvpx", cluster_time_limit="1000"
    ),
    "avi": make_av_writer("avi", "libmp3lame", 22_050, video_codec="mpeg4"),
    "ts": make_av_writer("mpegts", "aac", 16_000, video_codec="mpeg4"),
}
NARROWBAND_FORMATS = {"g726", "amr", "3gp", "mkv"}  # what a model makes of 8 kHz is in its card


@pytest.fixture(scope="module")
def get_file_bytes(tmp_path_factory):
    """Return a function that gives the scene's bytes in one of the WRITERS' formats."""
    path = tmp_path_factory.mktemp("encoded") / "file"
    cache = {}

    def encode_scene(format_name):
        if format_name not in cache:
            WRITERS[format_name](path, SCENE_AUDIO)
            cache[format_name] = path.read_bytes()
        return cache[format_name]

    return encode_scene


@pytest.fixture
def save_bytes(tmp_path):
    def write_file(data):
        path = tmp_path / "wrong suffix.mp3"
        path.write_bytes(data)
        return path

    return write_file


def read_with_error(path):
    """Return the audio of `path`, and the error message or ""."""
    blocks = [np.zeros(0)]
    try:
        blocks.extend(read_blocks(path))
    except ShoutwatchError as error:
        return np.concatenate(blocks), str(error)
    return np.concatenate(blocks), ""


def find_scream_onsets_s(audio):
    """Locate SCREAM in `audio` by its envelope, which every codec preserves."""
    hop = RATE_HZ // 100

    def compute_envelope(samples):
        return (
            samples[: len(samples) // hop * hop].reshape(-1, hop).std(axis=1).clip(0, SCREAM.std())
        )

    correlation = correlate(compute_envelope(audio), compute_envelope(SCREAM), "valid")
    matches = []
    while correlation.max() > 0.7 * compute_envelope(SCREAM) @ compute_envelope(SCREAM):
        matches.append(index := int(correlation.argmax()))
        correlation[max(index - 200, 0) : index + 200] = 0
    return [index / 100 for index in sorted(matches)]


def scan_events(path):
    result = scan_file(str(path), ScanSettings())
    assert result.error is None
    return [(x.event.label, x.event.alert_s) for x in result.events]


@pytest.mark.parametrize("format_name", WRITERS)
def test_each_format_matches_wav_events(get_file_bytes, save_bytes, format_name):
    expected_events = scan_events(save_bytes(get_file_bytes("wav")))
    path = save_bytes(get_file_bytes(format_name))
    audio = read_audio(path)
    assert find_scream_onsets_s(audio) == pytest.approx(SCREAM_ONSETS_S, abs=0.1)
    assert [len(audio) / RATE_HZ, estimate_duration_s(path)] == pytest.approx(
        [SCENE_DURATION_S] * 2, abs=0.2
    )
    assert len(expected_events) == 2
    if format_name not in NARROWBAND_FORMATS:
        # Scores come every half second, so a codec's delay can move an alert by one of them.
        assert scan_events(path) == [
            (label, pytest.approx(onset_s, abs=0.5)) for label, onset_s in expected_events
        ]


@pytest.mark.parametrize("format_name", ["wav", "wav 24", "rf64", "aiff", "flac", "flac 20"])
def test_lossless_formats_preserve_samples(get_file_bytes, save_bytes, format_name):
    assert (
        np.abs(read_audio(save_bytes(get_file_bytes(format_name))) - SCENE_AUDIO).max()
        < 1.01 / 32_768
    )


@pytest.mark.parametrize(
    "format_name",
    [
        *("wav", "wav 24", "rf64", "aiff", "flac", "ogg flac", "vorbis", "opus", "mp3", "aac"),
        *("m4a", "amr", "wma", "webm", "ts"),
    ],
)
def test_reads_concatenated_files(get_file_bytes, save_bytes, format_name):
    path = save_bytes(get_file_bytes(format_name) * 2)
    expected = [*SCREAM_ONSETS_S, *(SCENE_DURATION_S + onset_s for onset_s in SCREAM_ONSETS_S)]
    assert find_scream_onsets_s(read_audio(path)) == pytest.approx(expected, abs=0.2)
    assert estimate_duration_s(path) == pytest.approx(2 * SCENE_DURATION_S, abs=0.3)


@pytest.mark.parametrize("container", ["ogg", "mp3", "wav"])
def test_concatenated_files_may_differ_in_format(save_bytes, tmp_path, container):
    codec = {"ogg": "libopus", "mp3": "libmp3lame", "wav": "pcm_s16le"}[container]
    first = media.write_media(tmp_path / "a", SCENE_AUDIO, container, codec, 16_000)
    second = media.write_media(
        tmp_path / "b", SCENE_AUDIO, container, codec, 48_000, layout="stereo"
    )
    audio = read_audio(save_bytes(first.read_bytes() + second.read_bytes()))
    assert len(audio) / RATE_HZ == pytest.approx(2 * SCENE_DURATION_S, abs=0.05)
    assert np.corrcoef(audio[-len(SCENE_AUDIO) :], SCENE_AUDIO)[0, 1] > 0.9


@pytest.mark.parametrize("video_codec", [None, "mpeg4"])
@pytest.mark.parametrize("name", media.TRANSPORT_STREAM_CHANGES)
def test_reads_transport_streams_with_different_tables(save_bytes, tmp_path, name, video_codec):
    first, second = (
        media.encode_media(
            tmp_path, SCENE_AUDIO, "mpegts", rate_hz=16_000, video_codec=video_codec, **options
        )
        for options in ({"codec": "aac"}, media.TRANSPORT_STREAM_CHANGES[name])
    )
    expected = [index * SCENE_DURATION_S + s for index in range(3) for s in SCREAM_ONSETS_S]
    audio = read_audio(save_bytes(first + second + first))
    assert find_scream_onsets_s(audio) == pytest.approx(expected, abs=0.3)


def test_reports_aiff_with_stale_size(get_file_bytes, save_bytes):
    data = bytearray(get_file_bytes("aiff"))
    struct.pack_into(">I", data, data.index(b"SSND") + 4, 48_008)
    audio, error = read_with_error(save_bytes(data))
    assert len(audio) == 24_000 and "its last 336 KB could not be read" in error


def test_error_for_url_omits_password(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, error = read_with_error(type(tmp_path)("rtsp://admin:hunter2@camera/live"))
    assert "--source" in error and "hunter2" not in error


@pytest.mark.parametrize("declared_size", [0, 48_000, 0x7FFFFFFF, 0xFFFFFFFF - 36])
@pytest.mark.parametrize("format_name", ["wav", "wav 24", "rf64"])
def test_ignores_wrong_header_size(get_file_bytes, save_bytes, format_name, declared_size):
    data = bytearray(get_file_bytes(format_name)[:-1])
    if format_name == "rf64":
        struct.pack_into("<QQQ", data, 20, declared_size + 36, declared_size, declared_size // 2)
    else:
        struct.pack_into("<I", data, 4, declared_size + 36)
        struct.pack_into("<I", data, data.index(b"data") + 4, declared_size)
    audio = read_audio(save_bytes(data))
    assert len(audio) / RATE_HZ == pytest.approx(SCENE_DURATION_S, abs=0.13)
    assert estimate_duration_s(save_bytes(data)) == pytest.approx(SCENE_DURATION_S, abs=0.13)
    assert np.abs(audio - SCENE_AUDIO[: len(audio)]).max() < 1e-4


@pytest.mark.parametrize(
    "tag", [b"id3 " + struct.pack("<I", 99_999) + b"x" * 99_999, b"TAG" * 43], ids=len
)
def test_skips_trailing_wav_tags(get_file_bytes, save_bytes, tag):
    assert len(read_audio(save_bytes(get_file_bytes("wav") + tag))) == len(SCENE_AUDIO)


def test_skips_large_leading_wav_chunk(get_file_bytes, save_bytes):
    data = get_file_bytes("wav")
    filler = b"JUNK" + struct.pack("<I", 3_000_000) + bytes(3_000_000)
    assert len(read_audio(save_bytes(data[:12] + filler + data[12:]))) == len(SCENE_AUDIO)


@pytest.mark.parametrize("format_name", ["mp3", "aac", "ts"])
def test_reads_file_starting_mid_frame(get_file_bytes, save_bytes, format_name):
    first_s, second_s = find_scream_onsets_s(
        read_audio(save_bytes(get_file_bytes(format_name)[3001:]))
    )
    assert 0.5 < first_s < 2 and second_s - first_s == pytest.approx(7, abs=0.03)


@pytest.mark.parametrize("corruption", ["zeros", "noise"])
@pytest.mark.parametrize(
    "format_name", ["opus", "vorbis", "ogg flac", "flac", "mp3", "aac", "m4a", "webm", "ts", "wma"]
)
def test_reports_corruption_and_preserves_timing(
    get_file_bytes, save_bytes, format_name, corruption
):
    data = bytearray(get_file_bytes(format_name))
    byte_count = len(data) // 12
    filler = (
        bytes(byte_count) if corruption == "zeros" else np.random.default_rng(0).bytes(byte_count)
    )
    data[len(data) * 9 // 20 : len(data) * 9 // 20 + byte_count] = filler
    audio, error = read_with_error(save_bytes(data))
    assert "wrong suffix.mp3: damaged at " in error
    onsets_s = [onset_s for onset_s in find_scream_onsets_s(audio) if not 4 < onset_s < 8]
    assert onsets_s == pytest.approx(SCREAM_ONSETS_S, abs=0.15)


def test_lost_ogg_page_shifts_only_next_page(get_file_bytes, save_bytes):
    data = bytearray(get_file_bytes("ogg flac"))
    pages = [index for index in range(len(data)) if data[index : index + 4] == b"OggS"]
    data[pages[2 + 8] + 500] ^= 1  # two pages of headers, then one a second
    audio, error = read_with_error(save_bytes(data))
    assert "damaged at 9.1 s, with 1.0 s lost" in error
    assert np.abs(audio - SCENE_AUDIO)[round(10.2 * RATE_HZ) :].max() < 1e-4


@pytest.mark.parametrize("format_name", ["opus", "vorbis", "ogg flac"])
def test_detects_lost_first_and_last_ogg_pages(get_file_bytes, save_bytes, format_name):
    pages = [matches.start() for matches in re.finditer(b"OggS", get_file_bytes(format_name))]
    for page, intact_onset_s in ((pages[2], 9), (pages[-2], 2), (pages[-1], 2)):
        data = bytearray(get_file_bytes(format_name))
        data[page + 40] ^= 1
        audio, error = read_with_error(save_bytes(data))
        assert error or len(audio) > len(SCENE_AUDIO) - RATE_HZ / 4
        assert pytest.approx(intact_onset_s, abs=0.1) in find_scream_onsets_s(audio)


def test_ogg_excerpt_starts_at_zero(tmp_path):
    path = media.write_media(tmp_path / "a", SCENE_AUDIO, "ogg", "libopus", 48_000, delay_s=10)
    assert find_scream_onsets_s(read_audio(path)) == pytest.approx(SCREAM_ONSETS_S, abs=0.05)


def test_recovers_from_multi_page_ogg_corruption(get_file_bytes, save_bytes):
    data = get_file_bytes("opus")
    audio, error = read_with_error(save_bytes(data[:50_000] + bytes(200_000) + data[58_000:]))
    assert "damaged" in error and find_scream_onsets_s(audio) == pytest.approx(
        SCREAM_ONSETS_S, abs=0.1
    )


@pytest.mark.parametrize("format_name", ["flac", "webm", "mkv"])
def test_reports_truncated_file(get_file_bytes, save_bytes, format_name):
    audio, error = read_with_error(
        save_bytes(get_file_bytes(format_name)[: len(get_file_bytes(format_name)) // 2])
    )
    assert "breaks off" in error and find_scream_onsets_s(audio) == pytest.approx([2], abs=0.1)


def test_delayed_audio_keeps_video_timeline(tmp_path):
    path = media.write_media(
        tmp_path / "a", SCENE_AUDIO, "matroska", "flac", 16_000, video_codec="mpeg4", delay_s=3
    )
    assert find_scream_onsets_s(read_audio(path)) == pytest.approx([5, 12], abs=0.05)


def test_reports_unread_audio_track(tmp_path):
    audio, error = read_with_error(
        media.write_media(tmp_path / "a", SCENE_AUDIO, "mp4", "alac", 16_000, tracks=2)
    )
    assert len(audio) == len(SCENE_AUDIO) and "only the first of its 2 sound tracks" in error


@pytest.mark.parametrize("format_name", WRITERS)
def test_random_corruption_gives_audio_or_error(get_file_bytes, save_bytes, format_name):
    rng = np.random.default_rng(0)
    for max_offset in (60, 600, len(get_file_bytes(format_name))):
        data = np.frombuffer(get_file_bytes(format_name), np.uint8).copy()
        data[rng.integers(max_offset, size=6)] = rng.integers(256, size=6)
        audio, error = read_with_error(save_bytes(data.tobytes()))
        assert np.isfinite(audio).all() and (
            error or len(audio) or not estimate_duration_s(save_bytes(data))
        )


@pytest.fixture
def canary(tmp_path, get_file_bytes):
    """Yield a FIFO and a loopback port, and assert afterwards that neither was opened."""
    os.mkfifo(fifo := tmp_path / "secret.wav")  # opening it would block, or give a reader
    writer = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)
    os.write(writer, content := get_file_bytes("wav")[:60_000])
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield fifo, server.getsockname()[1]
        with pytest.raises(BlockingIOError):
            server.accept()
    assert os.read(writer, len(content)) == content
    os.close(writer)


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile secret.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{file}\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nhttp://127.0.0.1:{port}/a.ts\n#EXT-X-ENDLIST\n",
        "v=0\nc=IN IP4 127.0.0.1\nm=audio {port} RTP/AVP 0\n",
    ],
    ids=["concat", "playlist of files", "playlist of hosts", "sdp"],
)
def test_playlist_opens_no_file_or_host(tmp_path, monkeypatch, canary, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.m3u8").write_text(text.format(file=canary[0], port=canary[1]))
    with pytest.raises(ShoutwatchError, match="not a recording"):
        read_audio(tmp_path / "a.m3u8")


@pytest.mark.parametrize("name", ["concat:secret.wav", "file:secret.wav", "tcp://127.0.0.1:{}"])
def test_filename_is_not_parsed_as_url(tmp_path, monkeypatch, canary, get_file_bytes, name):
    monkeypatch.chdir(tmp_path)
    path = type(tmp_path)(name.format(canary[1]))
    assert "No such file" in scan_file(name.format(canary[1]), ScanSettings()).error
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(get_file_bytes("flac"))
    assert len(read_audio(path)) == len(SCENE_AUDIO)
