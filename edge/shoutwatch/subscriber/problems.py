"""Decides which notices of a sensor's or the broker's condition become pages."""

from collections.abc import Collection

from shoutwatch.reporting.payloads import Payload
from shoutwatch.subscriber.outages import OutageHistory

# For each condition, the value of `--on` that selects it.
REASON_BY_CONDITION = {
    **dict.fromkeys(("offline", "silent", "never_seen"), "offline"),
    "deaf": "deaf",
    "trouble": "trouble",
    "broker_lost": "broker",
}
GRACE_S = 60.0  # longer than a reboot
_BROKER = ""  # the subject of the broker's notices; that of any other is a sensor id


class ProblemMonitor:
    """Pages a problem among `reasons` once it has lasted `grace_s`, and again when it ends.

    `paged_reasons` maps each subject to the reason of its ongoing, paged problem. It is updated
    in place, so that the caller can persist it.
    """

    def __init__(
        self, reasons: Collection[str], grace_s: float, paged_reasons: dict[str, str]
    ) -> None:
        self._reasons = reasons
        self._grace_s = grace_s
        self.paged_reasons = paged_reasons
        self._due_times_s: dict[str, float] = {}
        self._pending_notices: dict[str, Payload] = {}
        self._broker_outages = OutageHistory()
        self._deferred_broker_recovery: Payload | None = None

    def handle_notice(self, notice: Payload, now_s: float) -> list[Payload]:
        """Apply a notice. Return those to page immediately: a gap, or the end of a problem."""
        condition = notice["notice"]
        if condition == "missing":
            return [notice] if "missing" in self._reasons else []
        if condition == "broker_lost":
            self._broker_outages.start_outage(now_s)
            self._deferred_broker_recovery = None
            # Sensors are announced again after the reconnection, and keep their due times.
            self._pending_notices.clear()
        elif condition == "broker_ok":
            self._broker_outages.end_outage(now_s)
            if self._broker_outages.is_intermittent(now_s):
                self._deferred_broker_recovery = notice
                return []
        return self._update_subject(notice, now_s)

    def pop_due_notices(self, now_s: float) -> list[Payload]:
        """Return the notices that have become due by `now_s`."""
        notices = []
        recovery = self._deferred_broker_recovery
        if recovery and not self._broker_outages.is_intermittent(now_s):
            self._deferred_broker_recovery = None
            notices += self._update_subject(recovery, now_s)
        for subject, notice in list(self._pending_notices.items()):
            if self._due_times_s[subject] <= now_s:
                del self._pending_notices[subject], self._due_times_s[subject]
                self.paged_reasons[subject] = REASON_BY_CONDITION[notice["notice"]]
                notices.append(notice)
        return notices

    def _update_subject(self, notice: Payload, now_s: float) -> list[Payload]:
        """Start or cancel the grace period for `notice`. Return it if it ends a paged problem."""
        subject = notice["sensor"] or _BROKER
        reason = REASON_BY_CONDITION.get(notice["notice"])
        self._pending_notices.pop(subject, None)
        due_s = self._due_times_s.pop(subject, now_s + self._grace_s)
        if reason not in self._reasons:
            return [notice] if self.paged_reasons.pop(subject, None) else []
        if self.paged_reasons.get(subject) != reason:
            self._pending_notices[subject] = notice
            self._due_times_s[subject] = due_s
        return []
