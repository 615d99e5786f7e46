"""Alerts that Home Assistant may have missed are sent again, and few others."""

import pytest

from shoutwatch.reporting.replay import MAX_REPLAYED_ALERTS, REPLAY_DELAY_S, ReplayBuffer


def run_scenario(path, steps):
    """Return the replayed ids. A step is a wait in seconds, `+ID`, "restart" or a handler."""
    now_s = 0.0
    buffer = ReplayBuffer(path, lambda: now_s)
    replayed_ids = []
    for step in [*steps.split(), str(REPLAY_DELAY_S)]:
        if step == "restart":
            buffer = ReplayBuffer(path, lambda: now_s)  # noqa: B023
        elif step.startswith("+"):
            alert = {"id": step[1:], "episode": step[1], "event_type": "scream", "score": 1}
            buffer.add(alert | {"sensor": "yard", "time": "2026-01-01T00:00:00Z"})
        elif step[0].isdigit():
            now_s += float(step)
            while buffer.replay_next(lambda alert: not replayed_ids.append(alert["id"])):
                pass
        else:
            getattr(buffer, f"handle_{step}")()
        buffer.save()
    return " ".join(replayed_ids)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("connect +a 3600 disconnect connect +b +c 10 birth", "b c"),
        ("connect +a 3600 +b 60 will 7200 +c 7200 birth", "b c"),
        ("connect +a 3600 birth", "a"),
        ("connect birth 5 +a 3600 birth", ""),
        ("connect +a 5 disconnect 900 connect 5 disconnect connect birth", "a"),
        ("connect will +a 900 birth will 900 birth", "a"),
        ("connect will +a 900 disconnect connect", "a"),
        ("connect +a 30 restart connect birth", "a"),
        ("connect will 900 +a 900 restart connect", "a"),
        ("connect +a 900 restart connect birth", ""),
        ("connect will +a 90000 +b birth", "b"),
        ("connect +a 3600 disconnect connect 3600", ""),
    ],
    ids=[
        "broker restart",
        "home assistant restart",
        "home assistant starts late",
        "integration reload",
        "flapping broker",
        "crash before replay",
        "birth missed",
        "sensor killed after power cut",
        "sensor killed during absence",
        "sensor killed during presence",
        "older than a day",
        "no home assistant",
    ],
)
def test_replays_possibly_missed_alerts(tmp_path, steps, expected):
    assert run_scenario(tmp_path / "replay", steps) == expected


def test_full_buffer_keeps_first_alert_of_each_episode(tmp_path):
    repeats = " ".join(f"+b{index}" for index in range(2 * MAX_REPLAYED_ALERTS))
    replayed_ids = run_scenario(tmp_path / "replay", f"connect +a {repeats} +c birth").split()
    assert len(replayed_ids) == MAX_REPLAYED_ALERTS and {"a", "b0", "c"} < set(replayed_ids)


@pytest.mark.parametrize("data", [b"\0", b"[]", b'{"format":2}', b'{"format":1,"alerts":[{}]}'])
def test_ignores_unreadable_file(tmp_path, data):
    (tmp_path / "replay").write_bytes(data)
    assert run_scenario(tmp_path / "replay", "connect +a birth") == "a"


def test_sensor_replays_alert_after_birth_message(site):
    site.start_sensor_and_wait()
    site.broker.publish("homeassistant/status", "offline")
    site.broker.publish("shoutwatch/yard/set/test", "")
    site.watcher.wait_for_payloads("ended")
    site.broker.publish("homeassistant/status", "online")
    first, second = site.watcher.wait_for_payloads("alert", 2)
    assert second == first | {"late": True, "replayed": True}
    assert site.watcher.get_payloads("last_alert") == [first]
