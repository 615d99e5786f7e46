from shoutwatch.detection.events import Ended, EventTracker, Score, Started


def collect_event_changes(shouts, screams=None):
    tracker, changes = EventTracker(threshold=1.0), []
    for second, (shout, scream) in enumerate(
        zip(shouts, screams or [-9] * len(shouts), strict=True), 1
    ):
        score = Score(second, {"shout": shout, "scream": scream}, -30 + shout, second - 1, second)
        changes += [(second, type(change), change.event) for change in tracker.update(score)]
    return changes


def test_event_starts_immediately_and_ends_after_hold():
    (time_s, change_type, started), (end_time_s, last_change_type, ended) = collect_event_changes(
        [0, 2, 5, 3, 0, 0, 0]
    )
    assert (time_s, change_type, end_time_s, last_change_type) == (2, Started, 6, Ended)
    assert (started.label, started.score) == ("shout", 2)
    assert (ended.start_s, ended.end_s, ended.peak_score, ended.level_dbfs) == (1, 4, 5, -25)


def test_short_pause_does_not_split_event():
    assert [change_type for _, change_type, _ in collect_event_changes([2, 0, 2, 0, 2, 0, 0])] == [
        Started,
        Ended,
    ]


def test_event_restarts_after_max_duration():
    changes = collect_event_changes([2] * 33, [0] * 30 + [8] * 3)
    assert [(time_s, change_type, event.label) for time_s, change_type, event in changes] == [
        (1, Started, "shout"),
        (31, Ended, "shout"),
        (31, Started, "scream"),
    ]
