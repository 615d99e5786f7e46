import json

import pytest

from shoutwatch.reporting.messages import parse_message

EVENT = {"id": "a", "sensor": "yard", "time": "2026-01-01T00:00:00Z", "score": 1, "duration_s": 2}


def parse_payload(kind, payload):
    return parse_message(f"shoutwatch/yard/{kind}", json.dumps(payload).encode())


@pytest.mark.parametrize(
    ("kind", "payload"),
    [
        ("suppressed", EVENT | {"event_type": "scream", "suppressed": True}),
        ("sound", EVENT | {"event_type": "doorbell"}),
        ("sound_ended", EVENT | {"event_type": "doorbell"}),
        ("acknowledge", {"episode": "a"}),
        ("acknowledge", {"episode": "a", "alert": None, "by": "dashboard"}),
        ("feedback", {"marks": {"a": "false"}, "rejected": {}}),
        ("set/feedback", {"episode": "a", "verdict": "none"}),
    ],
)
def test_accepts_valid_message(kind, payload):
    assert parse_payload(kind, payload) == ("yard", kind, payload)


@pytest.mark.parametrize(
    ("kind", "payload", "message"),
    [
        ("alert", EVENT | {"event_type": "doorbell"}, "unknown event_type"),
        ("sound", EVENT | {"event_type": "<b>"}, "event_type"),
        ("ended", EVENT | {"speaker": ["ana"]}, "speaker"),
        ("acknowledge", {}, "episode"),
        ("acknowledge", {"episode": "a", "alert": 7}, "alert"),
        ("feedback", {"marks": {"a": 1}, "rejected": {}}, "marks"),
        ("set/feedback", {"episode": "a", "verdict": False}, "verdict"),
        ("set/test", {}, "topic"),
    ],
)
def test_rejects_invalid_message(kind, payload, message):
    with pytest.raises(ValueError, match=message):
        parse_payload(kind, payload)
