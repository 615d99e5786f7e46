import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.detection.bundle import SHIPPED_MODELS, load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Ended, Score, Started
from shoutwatch.scanning import run_detector


@pytest.fixture(scope="module", params=SHIPPED_MODELS)
def detector(request):
    return Detector(load_bundle(request.param))


def make_scream_audio(start_s, duration_s):
    audio, scream = synthesis.synthesize_room_noise(duration_s), synthesis.synthesize_scream()
    span = audio[round(start_s * RATE_HZ) :][: len(scream)]
    span += scream[: len(span)]
    return audio


def filter_by_type(output_type, outputs):
    return [output for output in outputs if isinstance(output, output_type)]


def list_numbers(score):
    return [score.time_s, score.level_dbfs, score.start_s, score.end_s, *score.values()]


AUDIO = make_scream_audio(2, 7.1)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, len(AUDIO)), max_size=40))
def test_output_is_independent_of_chunking(detector, split_indices):
    expected = list(run_detector(detector, [AUDIO]))
    assert len(filter_by_type(Started, expected)) == 1
    assert list(run_detector(detector, np.split(AUDIO, sorted(split_indices)))) == expected


def test_alert_time_is_sample_exact(detector):
    alert_samples = round(
        filter_by_type(Started, run_detector(detector, [AUDIO]))[0].event.alert_s * RATE_HZ
    )
    detector.reset()
    assert not filter_by_type(Started, detector.feed(AUDIO[: alert_samples - 1]))
    assert filter_by_type(Started, detector.feed(AUDIO[alert_samples - 1 : alert_samples]))


def test_scores_cover_audio_every_second(detector):
    times = [score.time_s for score in filter_by_type(Score, run_detector(detector, [AUDIO]))]
    assert 0 <= np.diff([0, *times]).min() <= np.diff([0, *times]).max() <= 1
    assert times[-1] == len(AUDIO) / RATE_HZ


@pytest.mark.parametrize("sample_count", [1, 100, 3840, 4000])
def test_scores_audio_shorter_than_block(detector, sample_count):
    scores = filter_by_type(
        Score, run_detector(detector, [synthesis.synthesize_room_noise(1)[:sample_count]])
    )
    assert scores[-1].time_s == sample_count / RATE_HZ
    assert np.isfinite([list_numbers(score) for score in scores]).all()


def test_truncated_scream_ends_event(detector):
    (ended,) = filter_by_type(Ended, run_detector(detector, [make_scream_audio(3, 3.9)]))
    assert ended.event.start_s < ended.event.end_s <= 3.9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, 1e-4, 0.3, -1.0])
def test_constant_input_gives_finite_scores_and_no_event(detector, value):
    outputs = list(run_detector(detector, [np.full(5 * RATE_HZ + 77, value, np.float32)]))
    assert outputs == filter_by_type(Score, outputs)
    assert np.isfinite([list_numbers(score) for score in outputs]).all()


def test_gap_ends_event_and_advances_time(detector):
    (first,) = filter_by_type(Ended, run_detector(detector, [AUDIO]))
    detector.reset()
    assert filter_by_type(Started, detector.feed(AUDIO[: 4 * RATE_HZ]))
    assert filter_by_type(Ended, detector.handle_gap(6 * RATE_HZ))
    (second,) = filter_by_type(Started, detector.feed(AUDIO))
    assert second.event.alert_s == pytest.approx(first.event.alert_s + 10)
    assert second.event.score == first.event.score


def test_thresholds_decrease_with_sensitivity(detector):
    thresholds = list(detector.bundle.thresholds.values())
    assert thresholds == sorted(thresholds, reverse=True)
