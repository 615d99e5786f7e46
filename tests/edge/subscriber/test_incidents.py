"""Grouping, acknowledgement and escalation, on a simulated clock."""

import pytest

from shoutwatch.subscriber import incidents
from shoutwatch.subscriber.incidents import IncidentTracker

START_S = 1_900_000_000


class Simulation:
    """`reports` has one (seconds since the start, stage, sensor ids) for each notification."""

    def __init__(self, escalation_delay_s=120, **options):
        self.tracker = IncidentTracker(escalation_delay_s, **options)
        self.tick_count = 0
        self.reports = []
        self.full_reports = []

    @property
    def now_s(self):
        return START_S + self.tick_count / 10

    def advance_to(self, elapsed_s):
        while self.tick_count < round(elapsed_s * 10):
            self.tick_count += 1
            self._record(self.tracker.pop_due_reports(self.now_s + 0.001))
        return self.reports

    def add_alert(self, elapsed_s, alert_id, event_type="scream", episode="e", age_s=0):
        """The first letter of `alert_id` is the sensor."""
        self.advance_to(elapsed_s)
        alert = {"sensor": alert_id[0], "id": alert_id, "episode": episode}
        self.tracker.add_alert(alert | {"event_type": event_type}, self.now_s, age_s)

    def add_speaker(self, elapsed_s, sensor, name):
        self.advance_to(elapsed_s)
        self.tracker.add_speaker({"sensor": sensor, "episode": "e", "speaker": name}, self.now_s)

    def acknowledge(self, elapsed_s, sensor, alert_id=None, episode="e"):
        self.advance_to(elapsed_s)
        payload = {"sensor": sensor, "episode": episode, "alert": alert_id}
        self._record(self.tracker.acknowledge(payload, self.now_s))

    def _record(self, reports):
        for report in reports:
            sensors = "".join(sorted({alert["sensor"] for alert in report.alerts}))
            self.reports.append((self.tick_count / 10, report.stage, sensors))
            self.full_reports.append(report)


@pytest.fixture
def simulation():
    """A scream that sensors a, b and c report within 0.5 s."""
    simulation = Simulation()
    for elapsed_s, alert_id in (0, "a1"), (0.2, "b1"), (0.5, "c1"), (0.6, "c1"):
        simulation.add_alert(elapsed_s, alert_id)
    return simulation


FIRST = (0.8, "first", "abc")


def test_three_rooms_notify_once_and_escalate_once(simulation):
    assert simulation.advance_to(4000) == [FIRST, (120.8, "escalation", "abc")]
    assert not simulation.tracker.incidents


def test_later_rooms_cause_one_update(simulation):
    simulation.add_alert(2, "d1")
    simulation.add_alert(4, "e1")
    assert simulation.advance_to(100) == [FIRST, (4.8, "update", "abcde")]


def test_unrelated_room_is_a_separate_incident(simulation):
    simulation.add_alert(30, "d1")
    simulation.acknowledge(40, "a")
    assert simulation.advance_to(300) == [FIRST, (30.8, "first", "d"), (150.8, "escalation", "d")]


@pytest.mark.parametrize("alert_id", [None, "b2"])
def test_acknowledging_any_room_stops_escalation(simulation, alert_id):
    for repeat_id in "a2", "b2", "c2":
        simulation.add_alert(20, repeat_id)
    simulation.acknowledge(60, "b", alert_id)
    assert simulation.advance_to(300) == [FIRST]


def test_alert_after_acknowledgement_needs_a_new_one(simulation):
    simulation.acknowledge(10, "a", "a1")
    simulation.add_alert(20, "a2", "shout")
    simulation.acknowledge(30, "a", "a1")
    simulation.acknowledge(30, "b")
    assert simulation.advance_to(300) == [FIRST, (20.8, "first", "a"), (140.8, "escalation", "a")]


def test_acknowledgement_does_not_cover_unseen_alerts(simulation):
    simulation.add_alert(20, "a2")
    simulation.add_alert(20, "b2")
    simulation.acknowledge(30, "a", "a1")
    assert simulation.advance_to(300) == [FIRST, (30.8, "first", "ab"), (150.8, "escalation", "ab")]


def test_acknowledgement_does_not_cover_unnotified_room(simulation):
    simulation.add_alert(2, "d1")
    simulation.acknowledge(3, "a")
    assert simulation.advance_to(300) == [FIRST, (4.8, "first", "d"), (124.8, "escalation", "d")]


@pytest.mark.parametrize(
    ("sensor", "alert_id", "episode"), [("z", None, "e"), ("a", None, "other"), ("a", "a9", "e")]
)
def test_unrelated_acknowledgement_has_no_effect(simulation, sensor, alert_id, episode):
    simulation.acknowledge(10, sensor, alert_id, episode)
    assert simulation.advance_to(300) == [FIRST, (120.8, "escalation", "abc")]


def test_acknowledgement_in_backlog_notifies_without_escalation(simulation):
    simulation.acknowledge(0.7, "a")
    assert simulation.advance_to(300) == [FIRST]
    assert simulation.full_reports[0].is_acknowledged


def test_new_episode_of_a_room_joins_the_pending_escalation(simulation):
    simulation.add_alert(90, "a2", episode="next")
    simulation.acknowledge(100, "a", episode="next")
    assert simulation.advance_to(300) == [FIRST, (90.8, "update", "abc")]


def test_escalation_contacts_receive_acknowledgement(simulation):
    simulation.acknowledge(1000, "c")
    simulation.acknowledge(1000, "a")
    assert simulation.reports[2:] == [(1000, "acknowledged", "abc")]
    assert [report.is_escalated for report in simulation.full_reports] == [False, True, True]


def test_only_a_more_severe_alert_updates_an_episode():
    simulation = Simulation(None)
    for elapsed_s, event_type in (0, "shout"), (10, "shout"), (20, "scream"), (30, "shout"):
        simulation.add_alert(elapsed_s, f"a{elapsed_s}", event_type)
    assert simulation.advance_to(900) == [(0.8, "first", "a"), (20.8, "update", "a")]


def test_long_episode_notifies_every_five_minutes():
    simulation = Simulation(None)
    for elapsed_s in range(0, 700, 10):
        simulation.add_alert(elapsed_s, f"a{elapsed_s}")
    assert [elapsed_s for elapsed_s, *_ in simulation.reports] == [0.8, 310.8, 620.8]
    assert len(simulation.full_reports[-1].alerts) == incidents.MAX_ALERTS_PER_EPISODE


def test_notify_repeats():
    simulation = Simulation(None, notify_repeats=True)
    simulation.add_alert(0, "a1")
    simulation.add_alert(10, "a2")
    assert len(simulation.advance_to(20)) == 2


def test_test_alert_is_separate_and_never_escalates(simulation):
    simulation.add_alert(0.7, "t1", "test")
    simulation.acknowledge(10, "t")
    simulation.add_alert(20, "u1", "test")
    assert simulation.advance_to(300)[1:] == [
        (1.5, "first", "t"),
        (20.8, "first", "u"),
        (120.8, "escalation", "abc"),
    ]


def test_old_backlog_is_one_notification_apart_from_live_alerts():
    simulation = Simulation()
    simulation.add_alert(0, "a1", age_s=90_000)
    simulation.add_alert(0, "b1", age_s=5_000)
    simulation.acknowledge(0, "b")
    simulation.add_alert(0, "c1")
    simulation.acknowledge(10, "c")
    assert simulation.advance_to(300) == [
        (0.8, "first", "ab"),
        (0.8, "first", "c"),
        (120.8, "escalation", "a"),
    ]


def test_each_speaker_is_notified_once_without_delaying_the_alert(simulation):
    for elapsed_s, sensor, name in (3, "a", "ana"), (9, "b", "ana"), (10, "a", None):
        simulation.add_speaker(elapsed_s, sensor, name)
    assert simulation.advance_to(300) == [
        FIRST,
        (4.8, "speaker", "abc"),
        (120.8, "escalation", "abc"),
    ]
    speakers = [alert["speakers"] for alert in simulation.full_reports[-1].alerts]
    assert speakers == [["ana"], ["ana"], []]


@pytest.mark.parametrize(("clock_step_s", "expected_delay_s"), [(60, 70.8), (900, 5), (-9e6, 120)])
def test_restart_keeps_the_escalation_deadline(simulation, clock_step_s, expected_delay_s):
    simulation.advance_to(10)
    (incident,) = simulation.tracker.incidents
    restart_s = START_S + clock_step_s - 10
    IncidentTracker(120).restore_incident(incident, restart_s)
    assert incident.escalation_due_s - restart_s == pytest.approx(expected_delay_s, abs=0.01)
