import numpy as np

from shoutwatch.detection.alerts import AlertTracker
from shoutwatch.detection.events import Ended, Score, Started, Suppressed


def track(scores, penalties):
    """Each second has one block, whose feature is its time. The threshold is 0."""
    tracker = AlertTracker(["scream"])
    outputs = []
    for time_s, (value, penalty) in enumerate(zip(scores, penalties, strict=True), 1):
        score, unsuppressed = (
            Score(time_s, {"scream": x}, -20, time_s - 1, time_s) for x in (value - penalty, value)
        )
        outputs += tracker.update(
            score, unsuppressed, 0, np.array([time_s]) if value > -5 else None
        )
    return outputs + tracker.close()


def summarize(outputs):
    return [(type(x), x.event.alert_s, x.features.vectors.ravel().tolist()) for x in outputs]


def test_each_event_gets_its_own_blocks_and_context():
    outputs = track([-1, -9, 2, 3, -9, -9, -2, 4], [0] * 8)
    assert summarize(outputs) == [
        (Started, 3, [1, 3]),
        (Ended, 3, [1, 3, 4]),
        (Started, 8, [7, 8]),
        (Ended, 8, [7, 8]),
    ]


def test_context_is_bounded():
    started, _ = track([-1] * 100 + [1], [0] * 101)
    assert started.features.vectors.min() == 81


def test_suppressed_event_is_reported_with_its_own_score():
    (suppressed,) = track([2, 3, -9, -9], [9, 9, 0, 0])
    assert summarize([suppressed]) == [(Suppressed, 1, [1, 2])]
    assert (suppressed.event.peak_score, suppressed.features.margins.tolist()) == (3, [2, 3])


def test_scream_during_suppressed_event_alerts_at_once():
    started, ended = track([2, 2, 6, 2, 2, 2, 2], [9, 9, 0, 9, 9, 9, 9])
    assert (type(started), started.event.alert_s, type(ended)) == (Started, 3, Ended)
    assert (ended.features.margins >= 0).sum() == 1


def test_suppression_is_reported_again_after_alert():
    outputs = track([6, -9, -9, 2], [0, 0, 0, 9])
    assert list(map(type, outputs)) == [Started, Ended, Suppressed]
