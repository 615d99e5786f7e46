"""Every bound compares the gated detector with the one that runs the graph on all audio."""

import csv
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.audio.files import read_audio
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Score, SoundStarted, Started
from shoutwatch.detection.gate import (
    CONTEXT_CALLS,
    MAX_SKIPPED_CALLS,
    NetworkGate,
    SkippedCall,
    supports_gate,
)
from shoutwatch.detection.labels import SoundHead, SoundLabel
from shoutwatch.detection.runtime import open_graph
from shoutwatch.detection.scorer import NO_SCORE
from shoutwatch.scanning import run_detector

BUNDLE = load_bundle("default")
CALL_SAMPLES = BUNDLE.framing.call_samples
SCREAM = synthesis.synthesize_scream()  # 38 dB over the room noise
ONSET_S = 8.1


@cache
def get_detector(gate, runtime=None):
    return Detector(BUNDLE, runtime, sensitivity=5, labels=BUNDLE.labels, gate=gate)


def mix_scene(sound, gain_db=0.0, noise_gain_db=0.0, onset_s=ONSET_S):
    audio = synthesis.synthesize_room_noise(onset_s + len(sound) / RATE_HZ + 1.5)
    audio *= 10 ** (noise_gain_db / 20)
    audio[round(onset_s * RATE_HZ) :][: len(sound)] += sound * 10 ** (gain_db / 20)
    return audio


def split_into_calls(audio):
    return audio[: len(audio) // CALL_SAMPLES * CALL_SAMPLES].reshape(-1, CALL_SAMPLES)


def compute_skip_mask(audio, bundle=BUNDLE):
    gate = NetworkGate(bundle, open_graph(bundle))
    return np.array([type(gate.process_call(x)) is SkippedCall for x in split_into_calls(audio)])


def assert_same_events(audio, runtime=None):
    """Return the number of events, which start at the same times with and without the gate."""
    actual, expected = (
        [
            output.event
            for output in run_detector(get_detector(gate, runtime), [audio.astype(np.float32)])
            if isinstance(output, Started | SoundStarted)
        ]
        for gate in (True, False)
    )
    assert [(x.label, x.alert_s) for x in actual] == [(x.label, x.alert_s) for x in expected]
    assert [x.score for x in actual] == pytest.approx([x.score for x in expected], abs=0.2)
    return len(expected)


def apply_frame_gain(audio, compute_gain):
    frames = audio[: len(audio) // 400 * 400].reshape(-1, 400)
    return (frames * compute_gain(frames.std(axis=1, keepdims=True))).ravel()


def make_harmonic_hum(duration_s):
    phase = 2 * np.pi * 500 * np.arange(round(duration_s * RATE_HZ)) / RATE_HZ
    return sum(np.sin(k * phase) for k in range(1, 5)).astype(np.float32) / 20


@pytest.mark.parametrize("offset", [0.0, 0.3])
def test_skips_steady_noise_for_bounded_time(offset):
    is_skipped = compute_skip_mask(synthesis.synthesize_room_noise(40) + offset)
    assert not is_skipped[:CONTEXT_CALLS].any()
    assert is_skipped[CONTEXT_CALLS:].mean() > 0.85
    assert np.diff(np.flatnonzero(~is_skipped)).max() == MAX_SKIPPED_CALLS + 1


@pytest.mark.parametrize("runtime", ["tflite", "tflite-int", "onnx"])
def test_scream_after_skipped_calls_alerts_on_time(runtime):
    audio = mix_scene(SCREAM)
    assert compute_skip_mask(audio)[int(ONSET_S * RATE_HZ) // CALL_SAMPLES - 1]
    assert assert_same_events(audio, runtime)


@pytest.mark.parametrize(
    "make_audio",
    [
        pytest.param(lambda: mix_scene(SCREAM, onset_s=0), id="starts-with-scream"),
        pytest.param(lambda: mix_scene(SCREAM, -38), id="0-db-snr"),
        pytest.param(lambda: mix_scene(SCREAM, noise_gain_db=38), id="loud-steady-noise"),
        pytest.param(lambda: mix_scene(SCREAM)[: round((ONSET_S + 0.6) * RATE_HZ)], id="truncated"),
        pytest.param(
            lambda: apply_frame_gain(mix_scene(SCREAM), lambda rms: 0.1 / rms), id="leveling-agc"
        ),
        pytest.param(
            lambda: apply_frame_gain(mix_scene(SCREAM), lambda rms: rms > 0.01), id="noise-gate"
        ),
        pytest.param(
            lambda: np.r_[50 * synthesis.synthesize_room_noise(6), mix_scene(SCREAM, -20, 0, 0.6)],
            id="after-loud-machine",
        ),
    ],
)
def test_gate_withholds_no_alert(make_audio):
    assert assert_same_events(make_audio())


def test_long_steady_scream_stays_one_event():
    audio = mix_scene(np.tile(SCREAM[RATE_HZ // 2 : RATE_HZ * 3 // 4], 4 * 36))
    actual, expected = (
        [x.best for x in get_scores(audio, gate) if x.time_s > ONSET_S + 0.5] for gate in (1, 0)
    )
    is_alerting = np.array(expected) >= BUNDLE.thresholds[5]
    assert is_alerting.any()
    assert np.array(actual)[is_alerting] == pytest.approx(np.array(expected)[is_alerting], abs=0.2)


def get_scores(audio, gate):
    return [x for x in run_detector(get_detector(bool(gate)), [audio]) if isinstance(x, Score)]


def test_slow_fade_in_alerts_on_time():
    screams = np.tile(SCREAM, 22)
    assert assert_same_events(mix_scene(screams * np.logspace(-3, -1.5, len(screams))))  # 1 dB/s


def test_fade_slower_than_floor_is_scored_every_8_db():
    hum = make_harmonic_hum(36)
    audio = mix_scene(hum * np.logspace(-1.8, 0, len(hum)), onset_s=0)  # 1 dB/s
    scored_times_s = np.flatnonzero(~compute_skip_mask(audio)) * CALL_SAMPLES / RATE_HZ
    assert np.diff(scored_times_s).max() <= 8


@pytest.mark.parametrize("kind", ["baby", "dog"])
def test_quiet_sounds_keep_their_scores(corpus, kind):
    rows = csv.DictReader((corpus / "train.csv").read_text().splitlines())
    paths = [corpus / row["path"] for row in rows if row["kind"] == kind]
    label, compared_count = {"baby": "baby_cry", "dog": "dog_bark"}[kind], 0
    for path in paths[:: len(paths) // 4][:4]:
        sound = read_audio(path)[: 5 * RATE_HZ]
        audio = mix_scene(sound / sound.std(), -56)  # 0 dB SNR
        actual, expected = (max(x[label] for x in get_scores(audio, gate)) for gate in (1, 0))
        if expected >= BUNDLE.sounds[label].thresholds[5]:
            compared_count += 1
            assert actual == pytest.approx(expected, abs=0.3)
    assert compared_count


def make_constant_head(log_odds):
    weights = np.zeros((BUNDLE.feature_count, 1))
    return SoundHead(weights, np.zeros(1), np.zeros(1), np.array(log_odds))


@pytest.mark.parametrize(
    "sound",
    [
        SoundLabel({5: -30.0}, class_name="other"),
        SoundLabel({5: 0.0}, head=make_constant_head(-1.9)),
    ],
)
def test_steady_sound_near_any_label_is_never_skipped(sound):
    bundle = replace(BUNDLE, sounds={"fan": sound})
    assert not compute_skip_mask(synthesis.synthesize_room_noise(6), bundle).any()


@pytest.mark.parametrize("frequency_hz", [150, 5000])
@pytest.mark.parametrize(("has_own_sound", "snr_db"), [(False, 20), (True, 0)])
def test_tone_outside_voice_bands_is_scored(frequency_hz, has_own_sound, snr_db):
    sounds = {"beep": SoundLabel({5: 0.0}, head=make_constant_head(-9.0))} if has_own_sound else {}
    phase = 2 * np.pi * frequency_hz * np.arange(RATE_HZ) / RATE_HZ
    tone = 2**0.5 * np.sin(phase) * np.hanning(RATE_HZ)
    is_skipped = compute_skip_mask(mix_scene(tone, snr_db - 56 + 3), replace(BUNDLE, sounds=sounds))
    onset_index = int(ONSET_S * RATE_HZ) // CALL_SAMPLES
    assert is_skipped[onset_index - 1]
    assert not is_skipped[onset_index + 3]


def test_skipped_blocks_have_true_times_and_levels():
    # The rumble is under the gate's bands, so it is skipped, but the room must still see it.
    audio = synthesis.synthesize_room_noise(24)
    time_s = np.arange(len(audio), dtype=np.float32) / RATE_HZ
    audio += 0.003 * np.sin(2 * np.pi * 170 * time_s) * (1 - np.cos(2 * np.pi * time_s / 4))
    assert compute_skip_mask(audio).mean() > 0.7
    actual, expected = (
        np.array([(x.time_s, x.end_s, x.level_dbfs, x.over_quiet_db or 0) for x in scores])
        for scores in (get_scores(audio, True), get_scores(audio, False))
    )
    np.testing.assert_allclose(actual[:, :3], expected[:, :3], atol=1e-4)
    assert np.ptp(expected[:, 3]) > 8
    np.testing.assert_allclose(actual[:, 3], expected[:, 3], atol=1.5)


def test_microphone_that_dies_during_skipped_calls_has_no_score():
    audio = np.r_[synthesis.synthesize_room_noise(6), np.zeros(2 * RATE_HZ, np.float32)]
    assert compute_skip_mask(audio)[20:].all()
    assert {x.best for x in get_scores(audio, True) if x.time_s > 6.5} == {NO_SCORE}


CHUNKING_AUDIO = np.r_[
    mix_scene(SCREAM, onset_s=5), mix_scene(synthesis.synthesize_speech(), 0, 0, 3)
]


@cache
def get_unchunked_outputs():
    assert np.count_nonzero(np.diff(compute_skip_mask(CHUNKING_AUDIO))) >= 4
    return list(run_detector(get_detector(True), [CHUNKING_AUDIO]))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, len(CHUNKING_AUDIO)), min_size=1, max_size=80))
def test_output_is_independent_of_chunking(split_indices):
    expected = get_unchunked_outputs()
    chunks = np.split(CHUNKING_AUDIO, sorted(split_indices))
    assert list(run_detector(get_detector(True), chunks)) == expected


def test_paper_model_is_not_gated():
    assert supports_gate(load_bundle("open"))
    assert not supports_gate(load_bundle("paper"))
