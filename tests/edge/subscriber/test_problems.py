"""When a problem is paged, on a simulated clock."""

from shoutwatch.subscriber.fleet import Fleet, make_notice
from shoutwatch.subscriber.pager import ALL_REASONS
from shoutwatch.subscriber.problems import ProblemMonitor


def simulate_timeline(list_notices, end_s):
    """Return each (second, condition) that is paged. `list_notices` gives a second's notices."""
    monitor = ProblemMonitor(ALL_REASONS, 60, {})
    pages = []
    for now_s in range(end_s):
        notices = [
            page for notice in list_notices(now_s) for page in monitor.handle_notice(notice, now_s)
        ]
        pages += [(now_s, page["notice"]) for page in notices + monitor.pop_due_notices(now_s)]
    return pages


def replay_conditions(conditions_by_second, end_s):
    def list_notices(now_s):
        if not (condition := conditions_by_second.get(now_s)):
            return []
        sensor = None if condition.startswith("broker") else "hall"
        return [make_notice(condition, "unknown") | {"sensor": sensor}]

    return simulate_timeline(list_notices, end_s)


def test_grace_period_suppresses_transient_problem():
    conditions = {0: "offline", 59: "ok", 100: "deaf", 130: "offline", 200: "silent", 300: "ok"}
    assert replay_conditions(conditions, 400) == [(160, "offline"), (300, "ok")]


def test_one_second_of_audio_in_forty_pages_once():
    fleet = Fleet()

    def list_notices(now_s):
        health = {"microphone": "stalled" if now_s % 40 else "ok"}
        return fleet.process_message("camera", "health", health, now_s)

    ((paged_s, condition),) = simulate_timeline(list_notices, 3600)
    assert condition == "deaf" and paged_s <= 300


def test_flapping_broker_pages_once():
    conditions = dict.fromkeys(range(0, 1200, 40), "broker_lost")
    conditions |= dict.fromkeys(range(39, 1200, 40), "broker_ok")
    (lost_s, lost), (recovery_s, recovery) = replay_conditions(conditions, 2000)
    assert (lost, recovery) == ("broker_lost", "broker_ok")
    assert lost_s <= 300 and recovery_s > 1200


def test_reconnection_does_not_restart_a_sensors_grace_period():
    conditions = {0: "deaf", 50: "broker_lost", 51: "broker_ok", 52: "deaf"}
    assert replay_conditions(conditions, 200) == [(60, "deaf")]
