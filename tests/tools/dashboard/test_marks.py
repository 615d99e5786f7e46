import pytest

from shoutwatch_tools.dashboard.publishing import RETRY_INTERVAL_S


@pytest.fixture
def harness(create_harness):
    harness = create_harness()
    harness.send_alert(episode="a")
    return harness


def get_status(harness):
    return harness.get_visible_text("/history", "mark-status-1")


def collect_verdicts(harness, *arguments):
    messages = harness.collect_published(*arguments)
    assert all(topic == "hall/set/feedback" for topic, _ in messages)
    return [payload["verdict"] for _, payload in messages]


def test_mark_is_published_changed_and_withdrawn(harness):
    for verdict, mark, status in [
        ("false", "false", "The sensor learned this"),
        ("real", "real", "The sensor learned this"),
        ("unmarked", "none", "Mark withdrawn from the sensor"),
    ]:
        harness.post_form("/mark", episode=1, verdict=verdict)
        assert get_status(harness) == "Waiting to be sent to the sensor"
        expected = {"schema": 1, "episode": "a", "verdict": mark}
        assert harness.collect_published() == [("hall/set/feedback", expected)]
        assert get_status(harness) == "Waiting for the sensor to answer"
        harness.send_message("feedback", marks={} if mark == "none" else {"a": mark})
        assert get_status(harness) == status


@pytest.mark.parametrize(
    ("feedback", "status"),
    [
        ({"marks": {"a": "false"}, "state": "limited"}, "reached its limit"),
        ({"marks": {"a": "false"}, "state": "inactive"}, "model that is not running"),
        ({"rejected": {"a": "<b>unknown episode"}}, "refused it: <b>unknown episode"),
        ({"enabled": False, "marks": []}, "accepts no marks"),
    ],
)
def test_shows_answer_and_does_not_resend(harness, create_harness, feedback, status):
    harness.post_form("/mark", episode=1, verdict="false")
    harness.collect_published()
    harness.send_message("feedback", **feedback)
    harness = create_harness()
    assert status in get_status(harness)
    assert collect_verdicts(harness, RETRY_INTERVAL_S) == []


def test_resends_unanswered_mark_when_sensor_is_online(harness, create_harness):
    harness.send_message("feedback", marks={})
    harness.post_form("/mark", episode=1, verdict="false")
    harness = create_harness()
    assert collect_verdicts(harness, 0, []) == ["false"]
    assert collect_verdicts(harness, RETRY_INTERVAL_S, []) == []
    assert collect_verdicts(harness, RETRY_INTERVAL_S, ["hall"]) == ["false"]
    assert collect_verdicts(harness, 1, ["hall"]) == []


def test_mark_that_sensor_forgot_is_kept_but_not_resent(harness):
    harness.post_form("/mark", episode=1, verdict="false")
    harness.collect_published()
    harness.send_message("feedback", marks={"a": "false"})
    harness.send_message("feedback", marks={})
    assert collect_verdicts(harness, RETRY_INTERVAL_S) == []
    assert get_status(harness) == "The sensor no longer has this mark"
    assert harness.get_exported_rows()[0]["verdict"] == "false"


def test_records_marks_from_phone(harness):
    for mark, verdict in ("false", "false"), ("none", ""):
        harness.send_message("set/feedback", episode="a", verdict=mark)
        assert harness.get_exported_rows()[0]["verdict"] == verdict
    assert collect_verdicts(harness) == []


def test_own_echo_does_not_undo_newer_verdict(harness):
    harness.post_form("/mark", episode=1, verdict="false")
    ((_, echo),) = harness.collect_published()
    harness.post_form("/mark", episode=1, verdict="unmarked")
    harness.send_message("set/feedback", **echo)
    assert collect_verdicts(harness) == ["none"]


def test_verdict_on_test_is_not_published(harness):
    harness.send_alert(event_type="test")
    harness.post_form("/mark", episode=2, verdict="false")
    assert collect_verdicts(harness) == []


def test_suppressed_event_is_quiet_and_can_be_marked_real(harness):
    harness.post_form("/acknowledge", through=1)
    harness.collect_published()
    event = harness.send_alert("suppressed", suppressed=True)
    assert "Acknowledge" not in harness.get_visible_text("/")
    assert "suppressed" in harness.get_visible_text("/history", "episode-2")
    assert "1 episode, by" in harness.get_visible_text("/history")
    assert harness.get_visible_text("/report?range=1", "episodes").startswith("Episodes 1 ")
    assert len(harness.get_exported_rows()) == 1
    (export_link,) = harness.get_links("/history", "/alerts.csv")
    assert [row["suppressed"] for row in harness.get_exported_rows(export_link)] == ["no", "yes"]
    harness.post_form("/mark", episode=2, verdict="real")
    ((_, payload),) = harness.collect_published()
    assert (payload["episode"], payload["verdict"]) == (event["episode"], "real")
