"""Faulty inputs that still deliver samples, and healthy signals that resemble them."""

import csv

import numpy as np
import pytest

from rigs.microphone import encode_pcm
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.audio.files import read_audio
from shoutwatch.config import MicrophoneSettings
from shoutwatch.sources.pcm import PcmConverter, PcmFormat
from shoutwatch.sources.signal_faults import MonitorStateStore, SignalFaultMonitor

SAMPLE_COUNT = 20 * RATE_HZ
TIME_S = np.arange(SAMPLE_COUNT) / RATE_HZ
ROOM_NOISE = synthesis.synthesize_room_noise(20)
LSB = 2**-15


def generate_white_noise(level_dbfs, seed=0):
    return np.random.default_rng(seed).standard_normal(SAMPLE_COUNT) * 10 ** (level_dbfs / 20)


def generate_hum(mains_hz, harmonic_count=5):
    sinusoids = (
        np.sin(2 * np.pi * k * mains_hz * TIME_S + k) / k for k in range(1, harmonic_count + 1)
    )
    return 0.03 * sum(sinusoids)


def add_speech(audio):
    return audio + np.pad(synthesis.synthesize_speech(), (6 * RATE_HZ, SAMPLE_COUNT))[:SAMPLE_COUNT]


def feed_audio(monitor, audio, duration_s, sample_format="S16_LE"):
    """Loop `audio` for `duration_s`, and return the sequence of distinct states."""
    converter = PcmConverter(PcmFormat(RATE_HZ, 1, sample_format), MicrophoneSettings())
    chunks = np.array_split(audio, len(audio) // 4000)
    blocks = [converter.convert(encode_pcm(chunk, sample_format)) for chunk in chunks]
    states = []
    for index in range(4 * duration_s):
        monitor.process_block(blocks[index % len(blocks)])
        state = monitor.fault.state if monitor.fault else "ok"
        states += [state] * (states[-1:] != [state])
    return states


@pytest.fixture
def monitor():
    return SignalFaultMonitor(MicrophoneSettings())


FAULTY_SIGNALS = {
    "one period": ("looping", np.resize(ROOM_NOISE[:1024], 1024 * 250)),
    "the whole ring buffer": ("looping", np.tile(add_speech(ROOM_NOISE)[80_000:112_000], 4)),
    "50 Hz hum": ("hum", generate_hum(50.05) + generate_white_noise(-70)),
    "60 Hz buzz": ("hum", generate_hum(59.9, 40) + generate_white_noise(-70)),
    "a rectifier's 100 Hz": ("hum", generate_hum(100, 1) + generate_white_noise(-80)),
    "least significant bit": ("silent", (generate_white_noise(0) > 0) * LSB),
    "dither on an offset": ("silent", np.rint(generate_white_noise(-6)).clip(-1, 1) * LSB + 0.25),
    "zeros and clicks": ("silent", 0.5 * (np.arange(SAMPLE_COUNT) % 12_345 < 8)),
    "random bits": ("noise", np.random.default_rng(0).uniform(-1, 1, SAMPLE_COUNT)),
    "hiss up to full scale": ("noise", generate_white_noise(-13)),
    "rail to rail": ("noise", np.sign(ROOM_NOISE)),
}


@pytest.mark.parametrize("healthy_s", [0, 92], ids=["from boot", "later"])
@pytest.mark.parametrize("name", FAULTY_SIGNALS)
def test_reports_and_clears_signal_fault(monitor, name, healthy_s):
    state, audio = FAULTY_SIGNALS[name]
    feed_audio(monitor, add_speech(ROOM_NOISE), healthy_s)
    assert feed_audio(monitor, audio, 110)[-1] == state
    assert feed_audio(monitor, audio, 100) == [state]
    assert feed_audio(monitor, ROOM_NOISE, 100) == [state, "ok"]


@pytest.mark.parametrize(
    ("audio", "sample_format"),
    [
        (ROOM_NOISE / 35, "S32_LE"),
        (ROOM_NOISE / 35 + 0.05, "S24_LE"),
        (generate_white_noise(-90), "S16_LE"),
        (ROOM_NOISE * 40 + generate_hum(50), "S16_LE"),
        (ROOM_NOISE * 3 + generate_hum(60), "S16_LE"),
        (generate_white_noise(-22), "S16_LE"),
        (np.sin(2 * np.pi * 3100 * TIME_S) / 4 + ROOM_NOISE, "S16_LE"),
    ],
    ids=["I2S at -87", "with an offset", "bedroom", "fan", "fridge", "sleep machine", "alarm"],
)
def test_steady_background_is_ok(monitor, audio, sample_format):
    assert feed_audio(monitor, audio, 200, sample_format) == ["ok"]


def test_recorded_steady_sounds_are_ok(corpus):
    with (corpus / "dev.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["kind"] in ("machine", "ambience")]
    assert len(rows) > 20
    for row in rows[:: len(rows) // 20]:
        recording = np.resize(read_audio(corpus / row["path"]), SAMPLE_COUNT)
        audio = recording / 30 + generate_white_noise(-80)
        states = feed_audio(SignalFaultMonitor(MicrophoneSettings()), audio, 90)
        assert states == ["ok"], row["path"]


def test_suppresses_hum_fault_until_floor_drops(monitor):
    hum_audio = generate_hum(50) + ROOM_NOISE / 5
    assert (
        feed_audio(monitor, add_speech(hum_audio), 100)
        == feed_audio(monitor, hum_audio, 600)
        == ["ok"]
    )
    assert feed_audio(monitor, generate_hum(50) + generate_white_noise(-90), 110) == ["ok", "hum"]


def test_reports_recurring_fault(monitor):
    for _ in range(5):
        feed_audio(monitor, add_speech(ROOM_NOISE), 28)
        assert feed_audio(monitor, FAULTY_SIGNALS["50 Hz hum"][1], 110) == ["ok", "hum"]


def feed_segments(monitor, *segments):
    """Return the state after each (duration_s, gain_db) segment of room noise at -56 dBFS."""
    room_noise = ROOM_NOISE[: 4 * RATE_HZ]
    return [
        feed_audio(monitor, room_noise * 10 ** (gain_db / 20), duration_s, "S32_LE")[-1]
        for duration_s, gain_db in segments
    ]


def test_reports_muffled_until_level_recovers(monitor):
    segments = (60, 0), (40, -30), (30, -30), (5, 10), (3 * 3600, -30), (15, 0)
    assert feed_segments(monitor, *segments) == ["ok", "ok", "muffled", "muffled", "muffled", "ok"]


@pytest.mark.parametrize("gains_db", [(0, 30, -12), (35, 5)])
def test_normal_level_drop_is_ok(monitor, gains_db):
    assert set(feed_segments(monitor, *((600, gain_db) for gain_db in gains_db))) == {"ok"}


def test_learns_lower_noise_floor_after_speech(monitor):
    speech_segments = [(1, 30), (4, -25)] * 7
    states = feed_segments(monitor, (60, 0), (90, -25), *speech_segments, (60, 0), (600, -25))
    assert (states[1], states[-1]) == ("muffled", "ok")


@pytest.mark.parametrize(
    ("source_key", "truncated_size", "state"),
    [("usb", 999, "muffled"), ("other", 999, "ok"), ("usb", 30, "ok")],
)
def test_detects_muffling_from_stored_state(monitor, tmp_path, source_key, truncated_size, state):
    path = tmp_path / "memory.json"
    state_store = MonitorStateStore(path, "usb", monitor)
    feed_segments(monitor, (60, 0))
    state_store.save(include_noise_floor=True)
    path.write_bytes(path.read_bytes()[:truncated_size])
    restarted_monitor = SignalFaultMonitor(MicrophoneSettings())
    MonitorStateStore(path, source_key, restarted_monitor)
    assert feed_segments(restarted_monitor, (70, -30)) == [state]
