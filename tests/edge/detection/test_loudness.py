"""The loudness stage and the shipped weights are safe, on real voices."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies

from rigs.real_audio import add_noise, collect_scores, detect_alerts, load_recordings, make_segments
from shoutwatch.audio import RATE_HZ
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Started
from shoutwatch.detection.loudness import MAX_PENALTY, Evidence, compute_score_change
from shoutwatch.detection.loudness_weights import LoudnessWeights
from shoutwatch_tools.augment.effects import LEVEL_FRAME_SAMPLES
from shoutwatch_tools.augment.signal_chains import DYNAMICS_PROBABILITIES, Compressor, SignalChain

BUNDLE = load_bundle("default")
BACKGROUND = [add_noise(np.zeros(40 * RATE_HZ))]
LOUD_NOISE = make_segments([np.random.default_rng(0).standard_normal(6 * RATE_HZ)], 32)


@pytest.fixture(scope="module")
def speech(corpus):
    return make_segments(load_recordings(corpus, 70, kind="conversation read-speech"))


@pytest.fixture(scope="module")
def shouts(corpus):
    return load_recordings(corpus, 30, label="shout")


@pytest.fixture(scope="module")
def clear_screams(corpus):
    """The third of some screams that score highest by their sound."""
    screams = load_recordings(corpus, 36, kind="curated-scream")
    peaks = [collect_scores(Detector(BUNDLE), make_segments([scream])).max() for scream in screams]
    return [screams[index] for index in np.argsort(peaks)[-12:]]


def create_primed_detector(*histories):
    """Return a detector that has received LOUD_NOISE, which shows headroom, and `histories`."""
    detector = Detector(BUNDLE)
    for segments in (LOUD_NOISE, *histories):
        collect_scores(detector, segments)
    return detector


def join_segments(segments):
    audio = np.concatenate(segments)
    return audio[: len(audio) // LEVEL_FRAME_SAMPLES * LEVEL_FRAME_SAMPLES]


def score_with_and_without_loudness(segments, bundle=BUNDLE):
    return [collect_scores(Detector(bundle, loudness=on), segments) for on in (True, False)]


@pytest.mark.parametrize("model", ["default", "open"])
@pytest.mark.parametrize(
    "chain",
    [
        Compressor(-20, 100, -60, 30, 0.001, 10).apply,
        Compressor(-20, 4, -60, 30, 0.001, 10).apply,
        lambda audio: np.clip(100 * audio, -1, 1),
    ],
    ids=["levelling", "compressor", "clipping"],
)
def test_level_lowers_no_score_without_headroom(speech, shouts, model, chain):
    segments = [x for shout in make_segments(shouts[:6], 24) for x in (*speech[:3], shout)]
    audio = chain(join_segments([*speech[:25], *segments]))
    weighted, unweighted = score_with_and_without_loudness([audio], load_bundle(model))
    assert (weighted >= unweighted - 1e-6).all()
    assert unweighted.max() > load_bundle(model).thresholds[5]  # or nothing was at stake


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    gain_db=strategies.floats(-15, 25),
    chain=strategies.builds(
        SignalChain,
        dynamics=strategies.sampled_from(list(DYNAMICS_PROBABILITIES)),
        has_gate=strategies.booleans(),
        has_gain_step=strategies.booleans(),
    ),
    seed=strategies.integers(0, 999),
)
def test_default_finds_nearly_all_that_the_sound_alone_finds(
    speech, shouts, clear_screams, gain_db, chain, seed
):
    voices = make_segments([*shouts[::5], *clear_screams[::2]], 25, 2.5)
    segments = [*LOUD_NOISE, *speech[:16]]
    for index, voice in enumerate(voices):
        segments += [*speech[16 + 2 * index :][:2], voice]
    audio = chain.apply(join_segments(segments) * 10 ** (gain_db / 20), np.random.default_rng(seed))
    chunks = np.split(audio, np.cumsum(list(map(len, segments)))[:-1])
    found, expected = (
        detect_alerts(Detector(BUNDLE, loudness=on), chunks)[19::3] for on in (True, False)
    )
    assert (expected & ~found).sum() <= 1 < expected.sum()


def test_penalty_is_bounded():
    weights, rng = BUNDLE.loudness, np.random.default_rng(0)
    margins = rng.normal(10, 10, (2000, len(weights.classes)))
    evidence = Evidence(margins, rng.normal(0, 3, (2000, weights.rows.shape[1])), 1.0, 1.0)
    assert compute_score_change(weights, evidence).min() == -MAX_PENALTY


def test_reads_weights_of_format_1():
    rows = np.arange(32.0).reshape(2, 16)[:, :15]  # 13 inputs, one class fraction and the bias
    fields = {"format": 1, "classes": ["other"], "full_scale_db": 46.9, "loudspeaker_slope": 0.3}
    manifest = {"name": "old", "classes": ["other"], "loudness": fields | {"rows": rows.tolist()}}
    weights = LoudnessWeights.from_manifest(manifest)
    np.testing.assert_array_equal(weights.rows, np.delete(rows, [11, 12], axis=1))
    rewritten = LoudnessWeights.from_manifest(manifest | {"loudness": weights.to_json()})
    np.testing.assert_array_equal(rewritten.rows, weights.rows)


def test_clear_scream_alerts_at_speech_level(speech, clear_screams):
    segments = [x for scream in make_segments(clear_screams, 0, 3) for x in (*BACKGROUND, scream)]
    assert detect_alerts(create_primed_detector(speech), segments)[1::2].mean() >= 0.75


def test_shouts_at_tv_level_alert_less(speech, shouts):
    def measure_alert_fraction(over_speech_db):
        played = make_segments(shouts, over_speech_db)
        segments = [x for n, shout in enumerate(played) for x in (*speech[n : n + 6], shout)]
        alerts = detect_alerts(create_primed_detector(speech), [*segments, speech[0]])
        return (alerts[6::7] | alerts[7::7]).mean()

    assert measure_alert_fraction(5) <= 0.25 < 0.7 <= measure_alert_fraction(22)


def test_sustained_shouting_keeps_scores(speech, shouts):
    detector, fight = create_primed_detector(speech), make_segments(shouts, 22, 2.5)
    initial_db, mean_peaks = detector.room.speech_dbfs, []
    while len(mean_peaks) * sum(map(len, fight)) < 660 * RATE_HZ:
        mean_peaks.append(np.mean([collect_scores(detector, [shout]).max() for shout in fight]))
    assert mean_peaks[-1] > max(mean_peaks[0] - 0.3, detector.threshold)
    assert detector.room.speech_dbfs == pytest.approx(initial_db, abs=1.5)


def test_scores_recover_after_a_party(corpus, speech, shouts):
    party = make_segments(load_recordings(corpus, 100, kind="conversation laugh"), 15, 0.1)
    peaks = []
    for history in [], party:
        detector = create_primed_detector(speech, history, BACKGROUND * 16)
        detector.handle_gap(0)  # aligns the blocks, whose position moves a score too
        played = make_segments(shouts[::4], 16, 3)
        peaks.append(np.mean([collect_scores(detector, [*BACKGROUND, x]).max() for x in played]))
    assert peaks[1] > max(peaks[0] - 0.3, detector.threshold)


def test_scores_are_gain_invariant(speech, shouts):
    segments = [*speech[:30], *make_segments(shouts[:8], 20, 3)]
    plain, louder = (collect_scores(Detector(BUNDLE), [g * x for x in segments]) for g in (1, 4))
    assert np.quantile(np.abs(plain - louder), 0.99) < 0.2


def test_scores_are_unweighted_in_warmup_or_without_weights(speech, shouts):
    segments = [*speech[:20], *make_segments(shouts[:4], 20)]
    weighted, unweighted = score_with_and_without_loudness(segments)
    without_weights = collect_scores(Detector(replace(BUNDLE, loudness=None)), segments)
    np.testing.assert_array_equal(weighted[:40], unweighted[:40])
    np.testing.assert_array_equal(without_weights, unweighted)
    assert np.abs(weighted - unweighted).max() > 2


def test_alert_levels_are_independent_of_chunking(speech, clear_screams):
    audio = np.concatenate([*speech[:30], *make_segments(clear_screams[:1], 25, 3)])
    expected, detector = Detector(BUNDLE).feed(audio), Detector(BUNDLE)
    assert [x for chunk in np.array_split(audio, 977) for x in detector.feed(chunk)] == expected
    (event,) = (output.event for output in expected if isinstance(output, Started))
    assert event.over_talk_db == pytest.approx(25, abs=10)
    assert event.over_quiet_db > event.over_talk_db + 15
