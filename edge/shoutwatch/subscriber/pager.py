"""Turns a subscriber's messages into pages for `--exec`, `--notify` and `--escalate`."""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch.reporting.payloads import Payload, encode_payload
from shoutwatch.subscriber.incidents import IncidentReport, IncidentTracker, get_severity
from shoutwatch.subscriber.page_queue import (
    SLOW_ATTEMPT_S,
    SOUND_PREFIX,
    Destination,
    PageQueue,
    mark_late,
)
from shoutwatch.subscriber.pager_store import PagerState, PagerStore, StoredPage
from shoutwatch.subscriber.problems import GRACE_S, REASON_BY_CONDITION, ProblemMonitor

REASONS = ("alert", "episode", *dict.fromkeys(REASON_BY_CONDITION.values()), "missing")
ALL_REASONS = frozenset(REASONS) - {"alert"}  # the meaning of `--on all`
ESCALATION_DELAY_S = 120.0
MAX_LIVE_AGE_S = 60.0  # an older alert is part of a backlog
_TICK_S = 0.05  # while a page or a notification is pending
_IDLE_TICK_S = 0.5
_STALL_S = 0.1  # a tick that is this late means that the process was stalled
DRAIN_DELAY_S = 0.1
_MAX_DRAIN_COUNT = 3
_INCIDENT_FIELDS = (
    *("id", "sensor", "location", "episode", "event_type", "time", "time_synced", "score"),
    *("level_dbfs", "over_talk_db", "over_quiet_db"),
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PagingPolicy:
    """Who is paged, and about what. Reasons are values of `REASONS`."""

    command: Destination | None = None
    notifiers: Sequence[Destination] = ()
    escalation_notifiers: Sequence[Destination] = ()
    command_reasons: Collection[str] = ("alert",)
    notify_reasons: Collection[str] = ALL_REASONS
    grace_s: float = GRACE_S
    escalation_delay_s: float = ESCALATION_DELAY_S


def create_steady_clock() -> Callable[[], float]:
    """Return a clock in seconds since the epoch that ignores later steps of the system time."""
    offset_s = time.time() - time.monotonic()
    return lambda: time.monotonic() + offset_s


class Pager:
    """A context manager. Pages and incidents are stored at `path`, or only in memory if None."""

    def __init__(
        self, policy: PagingPolicy, path: Path | None, clock: Callable[[], float] | None = None
    ) -> None:
        self._policy = policy
        self._clock = clock or create_steady_clock()
        self._condition = threading.Condition()
        self._is_closing = False
        destinations_by_role = {
            "exec": [policy.command] if policy.command else [],
            "notify": policy.notifiers,
            "escalate": policy.escalation_notifiers,
        }
        self._queues = {
            role: [PageQueue(each, self._condition, self._clock, self._save) for each in members]
            for role, members in destinations_by_role.items()
        }
        self._all_queues = [queue for queues in self._queues.values() for queue in queues]
        self._tracks_incidents = bool(
            (policy.notifiers or policy.escalation_notifiers)
            and {"alert", "episode"} & {*policy.notify_reasons}
        )
        self._tracker = IncidentTracker(
            policy.escalation_delay_s if policy.escalation_notifiers else None,
            notify_repeats="alert" in policy.notify_reasons,
        )
        self._store = PagerStore(path)
        self._restore(self._store.load())

    def __enter__(self) -> "Pager":
        threading.Thread(target=self._run_scheduler, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        """Allow running attempts a moment to finish. An interrupted page stays in the queue."""

        def is_idle() -> bool:
            if not self._is_closing:
                self._start_due_pages()
            return not any(queue.is_running for queue in self._all_queues)

        with self._condition:
            self._condition.wait_for(is_idle, SLOW_ATTEMPT_S)
            self._is_closing = True
            for queue in self._all_queues:
                queue.cancelled.set()
            self._condition.notify_all()
            self._condition.wait_for(is_idle, SLOW_ATTEMPT_S)

    def submit(self, kind: str, payload: Payload) -> None:
        """Take a subscriber's message. Whatever it pages is on the disk when this returns."""
        with self._condition:
            now_s = self._clock()
            if kind == "notice":
                notices_by_role = {
                    role: monitor.handle_notice(payload, now_s)
                    for role, monitor in self._monitors.items()
                }
                if self._enqueue_notices(notices_by_role):
                    self._save()
                return
            if kind == "alert":
                self._handle_alert(payload, now_s)
            elif kind == "acknowledge":
                self._handle_acknowledgement(payload, now_s)
            elif kind == "ended" and payload.get("speaker"):
                self._tracker.add_speaker(payload, now_s)
            elif kind == "sound":
                page_id = f"{SOUND_PREFIX}{payload['sensor']} {payload['id']}"
                self._enqueue_page(["exec", "notify"], page_id, payload)
            else:
                return
            self._save()
            self._condition.notify_all()

    def _handle_alert(self, alert: Payload, now_s: float) -> None:
        """Queue the command for `alert` if the policy asks for it, and add it to an incident."""
        age_s = time.time() - datetime.fromisoformat(alert["time"]).timestamp()
        if self._should_run_command(alert):
            is_recent = age_s < MAX_LIVE_AGE_S or alert.get("time_synced") is not True
            is_live = is_recent and not alert.get("late")
            self._enqueue_page(["exec"], f"{alert['sensor']} {alert['id']}", alert, is_live)
        if self._tracks_incidents:
            summary = {name: alert[name] for name in _INCIDENT_FIELDS if name in alert}
            if alert.get("time_synced") is False:
                age_s = 0.0
                if not alert.get("late"):  # the time of receipt is then accurate
                    summary |= {"time": format_rfc3339(time.time()), "time_synced": True}
            self._tracker.add_alert(summary, now_s, age_s)

    def _should_run_command(self, alert: Payload) -> bool:
        """Return whether `--exec` runs for `alert`, and record its episode as paged."""
        reasons = self._policy.command_reasons
        if "alert" in reasons or "episode" not in reasons or alert["event_type"] == "test":
            return "alert" in reasons or "episode" in reasons
        episode = alert.get("episode")
        is_new_episode = not episode or self._paged_episodes.get(alert["sensor"]) != episode
        self._paged_episodes[alert["sensor"]] = episode
        return is_new_episode

    def _handle_acknowledgement(self, acknowledgement: Payload, now_s: float) -> None:
        """Cancel the incident's waiting escalations, or tell their receivers of the answer."""
        sensor_id = acknowledgement["sensor"]
        if self._paged_episodes.get(sensor_id) == acknowledgement["episode"]:
            del self._paged_episodes[sensor_id]  # its next alert needs a new acknowledgement
        for report in self._tracker.acknowledge(acknowledgement, now_s):
            payload = encode_payload(_make_incident_payload(report))
            prefix = f"incident:{report.incident_id} "
            for queue in self._queues["escalate"]:
                cancelled_ids = queue.cancel_pages(prefix)
                if not any(key.startswith(f"{prefix}escalation") for key in cancelled_ids):
                    queue.add_page(_make_page_id(f"acknowledged:{report.incident_id}"), payload)

    def _enqueue_notices(self, notices_by_role: dict[str, list[Payload]]) -> bool:
        """Return whether there was any notice to enqueue."""
        for role, notices in notices_by_role.items():
            for notice in notices:
                subject = notice["sensor"] or ""
                prefix = f"{notice['notice']}:{subject}"
                if notice["notice"] in REASON_BY_CONDITION:
                    # Retried later, a stale recovery would contradict this page.
                    for queue in self._queues[role]:
                        queue.cancel_pages(f"{'ok' if subject else 'broker_ok'}:{subject} ")
                self._enqueue_page([role], _make_page_id(prefix), notice)
                self._condition.notify_all()
        return any(notices_by_role.values())

    def _enqueue_page(
        self, roles: list[str], page_id: str, payload: Payload, is_live: bool = False
    ) -> None:
        """Queue `payload` for each destination of `roles`. A live page overtakes the backlog."""
        for role in roles:
            for queue in self._queues[role]:
                queue.add_page(page_id, encode_payload(payload), is_live)

    def _run_scheduler(self) -> None:
        with self._condition:
            while not self._is_closing:
                now_s = self._clock()
                reports = self._tracker.pop_due_reports(now_s)
                for report in reports:
                    roles = ["notify"] * (report.stage != "escalation")
                    roles += ["escalate"] * report.is_escalated
                    page_id = _make_page_id(f"incident:{report.incident_id} {report.stage}")
                    self._enqueue_page(roles, page_id, _make_incident_payload(report), is_live=True)
                notices_by_role = {
                    role: monitor.pop_due_notices(now_s) for role, monitor in self._monitors.items()
                }
                if self._enqueue_notices(notices_by_role) or reports:
                    self._save()
                self._start_due_pages()
                is_pending = any(queue.is_running for queue in self._all_queues) or any(
                    incident.notification_due_s is not None for incident in self._tracker.incidents
                )
                self._wait_for_tick(_TICK_S if is_pending else _IDLE_TICK_S)

    def _wait_for_tick(self, timeout_s: float) -> None:
        """After a stall, such as a slow write, let the subscriber submit the alerts that it holds.

        Otherwise a notification that fell due meanwhile would omit rooms that alerted in time.
        """
        deadline_s = time.monotonic() + timeout_s
        self._condition.wait(timeout_s)
        for _ in range(_MAX_DRAIN_COUNT):
            if time.monotonic() < deadline_s + _STALL_S:
                break
            deadline_s = time.monotonic() + DRAIN_DELAY_S
            self._condition.wait_for(lambda: self._is_closing, DRAIN_DELAY_S)

    def _start_due_pages(self) -> None:
        for queue in self._all_queues:
            queue.start_due_pages()

    def _restore(self, state: PagerState) -> None:
        metadata = state.metadata
        policy = self._policy
        self._paged_episodes: dict[str, str | None] = metadata.get("episodes", {})  # by sensor
        self._monitors = {
            role: ProblemMonitor(reasons, policy.grace_s, metadata.get(key, {}))
            for role, reasons, key in (
                ("exec", policy.command_reasons, "paged"),
                ("notify", policy.notify_reasons, "notified"),
            )
        }
        for incident in state.incidents:
            self._tracker.restore_incident(incident, self._clock())
        stored_counts = metadata.get("destination_counts", {"exec": 1})
        for page in state.pages:
            queues = self._queues[page.role]
            if len(queues) == stored_counts.get(page.role):
                queues = queues[page.destination_index : page.destination_index + 1]
            # If the destinations have changed, an index no longer identifies the recipient.
            for queue in queues or self._all_queues:
                queue.add_page(page.page_id, mark_late(page.payload))
        if state.pages:
            log.info("resuming %d waiting pages", len(state.pages))

    def _save(self) -> None:
        pages = (
            StoredPage(role, index, page_id, payload)
            for role, queues in self._queues.items()
            for index, queue in enumerate(queues)
            for page_id, payload in queue.get_payloads().items()
        )
        metadata = {
            "episodes": self._paged_episodes,
            "paged": self._monitors["exec"].paged_reasons,
            "notified": self._monitors["notify"].paged_reasons,
            "destination_counts": {role: len(queues) for role, queues in self._queues.items()},
        }
        self._store.save(pages, self._tracker.incidents, metadata)


def _make_page_id(prefix: str) -> str:
    return f"{prefix} {os.urandom(4).hex()}"


def _make_incident_payload(report: IncidentReport) -> Payload:
    """It is also a valid alert, in case `--exec` replaces `--notify` while the page waits."""
    incident = {
        "stage": report.stage,
        "acknowledged": report.is_acknowledged,
        "alerts": report.alerts,
    }
    return max(report.alerts, key=get_severity) | {"incident": incident}
