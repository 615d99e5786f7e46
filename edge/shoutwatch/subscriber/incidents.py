"""Groups the alerts of many sensors into incidents, and decides when to notify and escalate.

Nothing here reads a clock or a file: each call takes `now_s`, in seconds since the epoch.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from shoutwatch.reporting.payloads import EVENT_TYPES, Payload

COLLECTION_DELAY_S = 0.8  # before the first notification, for the alerts of other rooms
JOIN_WINDOW_S = 5.0  # alerts of different rooms that are this close belong to one incident
UPDATE_INTERVAL_S = 4.0  # the minimum time between two notifications of one incident
REMINDER_INTERVAL_S = 300.0  # an alert this long after the last notification is never a repeat
BACKLOG_AGE_S = 600.0  # older alerts that arrive together share one notification
ESCALATED_RETENTION_S = 3600.0  # how long an acknowledgement is passed on after an escalation
RESTART_DELAY_S = 5.0  # before escalating, to read acknowledgements from the broker's backlog
MAX_EPISODES_PER_INCIDENT = 50
MAX_ALERTS_PER_EPISODE = 10

Category = Literal["live", "backlog", "test"]
Stage = Literal["first", "update", "speaker", "escalation", "acknowledged"]


@dataclass
class IncidentAlert:
    payload: Payload
    occurred_s: float
    is_notified: bool = False
    is_acknowledged: bool = False

    @property
    def episode_key(self) -> str:
        return make_episode_key(self.payload)


@dataclass
class Incident:
    """`alerts` holds those that are not yet both notified and acknowledged, oldest first."""

    category: Category
    first_occurred_s: float
    last_occurred_s: float
    last_received_s: float
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    revision: int = 0  # incremented at each change
    alerts: list[IncidentAlert] = field(default_factory=list)
    speakers_by_episode: dict[str, list[str]] = field(default_factory=dict)  # has every episode
    notified_speakers: list[str] = field(default_factory=list)
    last_notified_s: float | None = None
    notification_due_s: float | None = None
    escalation_due_s: float | None = None
    is_escalated: bool = False

    def list_unacknowledged_alerts(self) -> list[IncidentAlert]:
        return [alert for alert in self.alerts if not alert.is_acknowledged]

    def schedule_notification(self, now_s: float) -> None:
        """Set when the next notification is due, unless one is due already."""
        if self.notification_due_s is None:
            earliest_s = (self.last_notified_s or 0) + UPDATE_INTERVAL_S
            self.notification_due_s = max(now_s + COLLECTION_DELAY_S, earliest_s)

    def remove_finished_alerts(self) -> None:
        self.alerts = [a for a in self.alerts if not (a.is_notified and a.is_acknowledged)]


@dataclass(frozen=True)
class IncidentReport:
    """One notification. `alerts` are payloads, each with the `speakers` of its episode."""

    incident_id: str
    stage: Stage
    alerts: list[Payload]
    is_acknowledged: bool
    is_escalated: bool  # whether the escalation contacts receive it


def make_episode_key(payload: Payload) -> str:
    """Identify the episode of an alert, `ended` or acknowledgement across sensors."""
    return f"{payload['sensor']} {payload.get('episode') or payload['id']}"


def get_severity(alert: Payload) -> int:
    """Rank an alert's event type: a higher value is more urgent."""
    return EVENT_TYPES.index(alert["event_type"])


class IncidentTracker:
    """The open incidents. Nothing escalates if `escalation_delay_s` is None.

    Unless `notify_repeats` is set, an alert does not notify while an alert of its episode that
    is at least as severe is unacknowledged and was notified in the last `REMINDER_INTERVAL_S`.
    """

    def __init__(self, escalation_delay_s: float | None, notify_repeats: bool = False) -> None:
        self._escalation_delay_s = escalation_delay_s
        self._notify_repeats = notify_repeats
        self.incidents: list[Incident] = []

    def restore_incident(self, incident: Incident, now_s: float) -> None:
        """Add a stored incident. Its deadlines are limited, since the clock may have been reset."""
        incident.last_received_s = min(incident.last_received_s, now_s)
        if incident.last_notified_s is not None:
            incident.last_notified_s = min(incident.last_notified_s, now_s)
        if incident.notification_due_s is not None:
            incident.notification_due_s = now_s
        if self._escalation_delay_s is None:
            incident.escalation_due_s = None
        elif incident.escalation_due_s is not None:
            due_s = min(incident.escalation_due_s, now_s + self._escalation_delay_s)
            incident.escalation_due_s = max(due_s, now_s + RESTART_DELAY_S)
        self.incidents.append(incident)

    def add_alert(self, payload: Payload, now_s: float, age_s: float = 0.0) -> None:
        """Add an alert that was raised `age_s` ago."""
        alert = IncidentAlert(payload, now_s - age_s)
        category: Category = "backlog" if age_s > BACKLOG_AGE_S else "live"
        if payload["event_type"] == "test":
            category = "test"
        incident = self._find_incident(alert, category)
        if not incident:
            incident = Incident(category, alert.occurred_s, alert.occurred_s, now_s)
            self.incidents.append(incident)
        episode_alerts = [a for a in incident.alerts if a.episode_key == alert.episode_key]
        if any(earlier.payload["id"] == payload["id"] for earlier in episode_alerts):
            return
        is_recent = now_s - (incident.last_notified_s or 0) < REMINDER_INTERVAL_S
        alert.is_notified = (is_recent and not self._notify_repeats) and any(
            earlier.is_notified and get_severity(earlier.payload) >= get_severity(payload)
            for earlier in episode_alerts
        )
        if not alert.is_notified:
            incident.schedule_notification(now_s)
        if len(episode_alerts) >= MAX_ALERTS_PER_EPISODE:
            evicted = min(episode_alerts[1:], key=lambda earlier: get_severity(earlier.payload))
            incident.alerts.remove(evicted)
        incident.alerts.append(alert)
        incident.speakers_by_episode.setdefault(alert.episode_key, [])
        incident.first_occurred_s = min(incident.first_occurred_s, alert.occurred_s)
        incident.last_occurred_s = max(incident.last_occurred_s, alert.occurred_s)
        incident.last_received_s = now_s
        incident.revision += 1

    def add_speaker(self, ended: Payload, now_s: float) -> None:
        """Record the `speaker` of an `ended` payload. A new name causes a notification."""
        if not (name := ended.get("speaker")):
            return
        episode_key = make_episode_key(ended)
        for incident in self.incidents:
            names = incident.speakers_by_episode.get(episode_key)
            if names is not None and name not in names:
                names.append(name)
                incident.revision += 1
                if name not in incident.notified_speakers:
                    incident.schedule_notification(now_s)

    def acknowledge(self, acknowledgement: Payload, now_s: float) -> list[IncidentReport]:
        """Apply an `acknowledge` payload. Return a report for each escalation that it ends."""
        episode_key = make_episode_key(acknowledgement)
        reports = []
        for incident in self.incidents:
            if episode_key not in incident.speakers_by_episode:
                continue
            covered = _select_covered_alerts(incident, episode_key, acknowledgement.get("alert"))
            if not covered:
                continue
            for alert in covered:
                alert.is_acknowledged = True
            remaining = incident.list_unacknowledged_alerts()
            for alert in remaining:
                alert.is_notified = False  # the person has not seen it
                incident.schedule_notification(now_s)
            if incident.is_escalated and not remaining:
                reports.append(_build_report(incident, "acknowledged"))
                incident.is_escalated = False
            incident.escalation_due_s = None
            incident.remove_finished_alerts()
            incident.revision += 1
        return reports

    def pop_due_reports(self, now_s: float) -> list[IncidentReport]:
        """Return the notifications that are due, and discard expired incidents."""
        reports: list[IncidentReport] = []
        for incident in self.incidents:
            if incident.notification_due_s is not None and incident.notification_due_s <= now_s:
                reports += self._notify_incident(incident, now_s)
            if incident.escalation_due_s is not None and incident.escalation_due_s <= now_s:
                incident.escalation_due_s = None
                incident.is_escalated = True
                incident.last_notified_s = now_s
                incident.revision += 1
                reports.append(_build_report(incident, "escalation"))
        self.incidents = [i for i in self.incidents if not _is_expired(i, now_s)]
        return reports

    def _notify_incident(self, incident: Incident, now_s: float) -> Iterator[IncidentReport]:
        incident.notification_due_s = None
        incident.revision += 1
        if not incident.alerts:
            return  # a speaker's name, after the acknowledgement
        stage: Stage = "speaker"
        if not any(alert.is_notified for alert in incident.alerts):
            stage = "first"
        elif not all(alert.is_notified for alert in incident.alerts):
            stage = "update"
        report = _build_report(incident, stage)
        for alert in incident.alerts:
            alert.is_notified = True
        incident.remove_finished_alerts()
        names = {name for alert in report.alerts for name in alert["speakers"]}
        incident.notified_speakers = sorted(names)
        incident.last_notified_s = now_s
        can_escalate = incident.alerts and incident.category != "test" and not incident.is_escalated
        if can_escalate and self._escalation_delay_s and incident.escalation_due_s is None:
            incident.escalation_due_s = now_s + self._escalation_delay_s
        yield report

    def _find_incident(self, alert: IncidentAlert, category: Category) -> Incident | None:
        """Return the incident of `category` that `alert` joins, or None if it starts a new one."""
        candidates = [i for i in reversed(self.incidents) if i.category == category]
        if category == "backlog":
            candidates = [incident for incident in candidates if incident.last_notified_s is None]
        episode_key = alert.episode_key
        for incident in candidates:
            if episode_key in incident.speakers_by_episode:
                return incident
        for incident in candidates:
            if len(incident.speakers_by_episode) >= MAX_EPISODES_PER_INCIDENT:
                continue
            start_s = incident.first_occurred_s - JOIN_WINDOW_S
            end_s = incident.last_occurred_s + JOIN_WINDOW_S
            if category == "backlog" or start_s <= alert.occurred_s <= end_s:
                return incident
            # Otherwise, acknowledging a room's new episode would let its previous one escalate.
            if incident.escalation_due_s is not None and any(
                earlier.payload["sensor"] == alert.payload["sensor"] for earlier in incident.alerts
            ):
                return incident
        return None


def _select_covered_alerts(
    incident: Incident, episode_key: str, alert_id: str | None
) -> list[IncidentAlert]:
    """Return the alerts that an acknowledgement of `episode_key` up to `alert_id` answers."""
    unacknowledged = incident.list_unacknowledged_alerts()
    covered = [alert for alert in unacknowledged if alert.episode_key == episode_key]
    alert_ids = [alert.payload["id"] for alert in covered]
    if not covered or (alert_id and alert_id not in alert_ids):
        return []
    is_outdated = bool(alert_id) and alert_id != alert_ids[-1]
    if alert_id:
        covered = covered[: alert_ids.index(alert_id) + 1]
    others = [alert for alert in unacknowledged if alert.episode_key != episode_key]
    if is_outdated or incident.last_notified_s is None or incident.category == "backlog":
        # There is no notification that the person is answering; cover only the same sounds.
        others = [
            alert
            for alert in others
            if any(abs(alert.occurred_s - seen.occurred_s) <= JOIN_WINDOW_S for seen in covered)
        ]
    return covered + [a for a in others if a.is_notified or incident.last_notified_s is None]


def _build_report(incident: Incident, stage: Stage) -> IncidentReport:
    alerts = [
        alert.payload | {"speakers": list(incident.speakers_by_episode[alert.episode_key])}
        for alert in incident.alerts
    ]
    is_acknowledged = not incident.list_unacknowledged_alerts()
    return IncidentReport(incident.id, stage, alerts, is_acknowledged, incident.is_escalated)


def _is_expired(incident: Incident, now_s: float) -> bool:
    """Return whether `incident` has nothing due, and has been idle long enough to be dropped."""
    if incident.notification_due_s is not None or incident.escalation_due_s is not None:
        return False
    last_activity_s = max(incident.last_received_s, incident.last_notified_s or 0)
    retention_s = ESCALATED_RETENTION_S if incident.is_escalated else REMINDER_INTERVAL_S
    return now_s - last_activity_s > retention_s
