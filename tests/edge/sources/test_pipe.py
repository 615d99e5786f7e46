"""PipeSource when its writer restarts."""

import contextlib
import os
import threading

import numpy as np
import pytest

from rigs import media
from rigs.microphone import encode_pcm
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.config import MicrophoneSettings
from shoutwatch.sources.faults import EndOfInput, Overrun
from shoutwatch.sources.pipe import PipeSource

TONE_S = 1
TONE = 0.2 * np.sin(2 * np.pi * 1000 * np.arange(TONE_S * RATE_HZ) / RATE_HZ)
SCENE = np.pad(TONE, (RATE_HZ, 2 * RATE_HZ)) + synthesis.synthesize_room_noise(4)
TS_WITH_OTHER_PIDS = {"container": "mpegts", "rate_hz": 16_000} | media.TRANSPORT_STREAM_CHANGES[
    "all PIDs"
]
FORMATS = {
    "wav": {"container": "wav", "codec": "pcm_s16le", "rate_hz": 16_000},
    "wav 48 kHz": {"container": "wav", "codec": "pcm_s24le", "rate_hz": 48_000, "layout": "stereo"},
    "opus": {"container": "ogg", "codec": "libopus", "rate_hz": 48_000},
    "flac": {"container": "flac", "codec": "flac", "rate_hz": 16_000},
    "webm": {"container": "webm", "codec": "libopus", "rate_hz": 48_000},
    "flv": {"container": "flv", "codec": "aac", "rate_hz": 16_000},
    "mp3": {"container": "mp3", "codec": "libmp3lame", "rate_hz": 16_000},
    "ts": {"container": "mpegts", "codec": "aac", "rate_hz": 16_000},
    "ts, other PIDs": TS_WITH_OTHER_PIDS,
}


def read_pipe(data, rate_hz=None):
    """Return the audio of a pipe that carries `data`, and the fault that ended it or None."""
    read_descriptor, write_descriptor = os.pipe()

    def write_data():
        with contextlib.suppress(BrokenPipeError), os.fdopen(write_descriptor, "wb") as pipe:
            pipe.write(data)

    threading.Thread(target=write_data, daemon=True).start()
    source = PipeSource(MicrophoneSettings(rate_hz=rate_hz), read_descriptor)
    with os.fdopen(read_descriptor, "rb"), contextlib.closing(source):
        return read_to_end(source)


def read_to_end(source, on_block=lambda: None):
    blocks = [np.zeros(0)]
    while True:
        try:
            for block in source.iter_blocks():
                blocks.append(block.samples)
                on_block()
        except Overrun:
            pass
        except EndOfInput as end:
            return np.concatenate(blocks), end.fault


def measure_tone_s(audio):
    """Return how much of `audio` is TONE, at its own frequency and level."""
    frames = audio[: len(audio) // 160 * 160].reshape(-1, 160)
    amplitudes = np.abs(np.fft.rfft(frames))[:, 10] / 80
    return np.sum((amplitudes > 0.1) & (frames.std(axis=1) < 0.2)) / 100


@pytest.mark.parametrize("is_killed", [False, True], ids=["exits", "is killed"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        *((name, name) for name in FORMATS if name != "ts, other PIDs"),
        ("wav", "wav 48 kHz"),
        ("ts", "ts, other PIDs"),
        ("opus", "wav"),
        ("opus", "ts"),
        ("ts", "flac"),
        ("webm", "mp3"),
        *(("wav", name) for name in ("opus", "mp3", "ts")),
    ],
)
def test_follows_restarted_writer(tmp_path, first, second, is_killed):
    first_data, second_data = (
        media.encode_media(tmp_path, SCENE, **FORMATS[name]) for name in (first, second)
    )
    if is_killed:  # inside a sample, a page or a packet
        first_data = first_data[: len(first_data) * 9 // 10 | 1]
    audio, fault = read_pipe(2 * first_data + second_data)
    assert fault is None
    assert measure_tone_s(audio) == pytest.approx(3 * TONE_S, abs=0.1)


def test_skips_writer_that_sent_only_header(tmp_path):
    data = media.encode_media(tmp_path, SCENE, **FORMATS["wav"])
    other_header = media.encode_media(tmp_path, SCENE[:0], **FORMATS["wav 48 kHz"])
    audio, fault = read_pipe(other_header + data[:20] + data)
    assert fault is None and measure_tone_s(audio) == pytest.approx(TONE_S, abs=0.05)


@pytest.mark.parametrize("name", ["opus", "ts", "webm"])
def test_reports_change_to_format_without_header(tmp_path, name):
    data = media.encode_media(tmp_path, SCENE, **FORMATS[name])
    audio, fault = read_pipe(data + encode_pcm(np.tile(SCENE, 3), "S16_LE"))
    assert "its format changed" in fault.cause
    assert measure_tone_s(audio) == pytest.approx(TONE_S, abs=0.05)


@pytest.mark.parametrize("resent_bytes", [0, 1], ids=["same writer", "new writer"])
def test_keeps_raw_samples_aligned(resent_bytes):
    data = encode_pcm(SCENE, "S16_LE")
    read_descriptor, write_descriptor = os.pipe()
    source = PipeSource(MicrophoneSettings(rate_hz=RATE_HZ), read_descriptor)
    split_index = 30_001
    os.write(write_descriptor, data[:split_index])
    remainders = [data[split_index - resent_bytes : 80_000]]

    def write_remainder():
        """Runs after the first block, when the first write has been read."""
        if remainders:
            os.write(write_descriptor, remainders.pop())
            os.close(write_descriptor)

    with os.fdopen(read_descriptor, "rb"), contextlib.closing(source):
        audio, _ = read_to_end(source, write_remainder)
    np.testing.assert_allclose(audio, SCENE[:40_000], atol=1e-4)
