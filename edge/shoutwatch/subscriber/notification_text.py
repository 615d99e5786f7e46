"""Words the notification of a page: where, what, when and how loud."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

from shoutwatch.reporting.payloads import EVENT_TYPES, Payload
from shoutwatch.subscriber.incidents import get_severity
from shoutwatch.subscriber.problems import REASON_BY_CONDITION

MAX_TITLE_ROOMS = 3  # the body names every room
MAX_ROOM_NAME_LENGTH = 80
# `over_talk_db` cancels the microphone's gain. `over_quiet_db` would favour the quietest room.
_LEVEL_FIELDS = ("over_talk_db", "level_dbfs")
_TITLE_BY_STAGE = {
    "first": "{event} in {rooms}",
    "update": "{event} in {rooms} (update)",
    "speaker": "probably {speakers}: {event} in {rooms}",
    "escalation": "not acknowledged: {event} in {rooms}",
    "acknowledged": "acknowledged: {event} in {rooms}",
}
_TEXT_BY_CONDITION = {
    "offline": ("Not listening: {room}", "Its sensor is offline"),
    "silent": ("Not listening: {room}", "Its sensor is unresponsive"),
    "never_seen": ("Not listening: {room}", "Its sensor has never connected"),
    "deaf": ("Not listening: {room}", "Its microphone has a fault"),
    "trouble": ("Alerts may be lost: {room}", "Its sensor cannot deliver or store messages"),
    "missing": ("Alerts were lost: {room}", "There is a gap in its alerts"),
    "disarmed": ("Disarmed: {room}", "Its sensor is working again, but is disarmed"),
    "retired": ("Retired: {room}", "Its sensor was removed from the fleet"),
    "ok": ("Listening again: {room}", "Its sensor is working"),
    "broker_lost": ("No alerts can arrive", "The connection to the MQTT broker is lost"),
    "broker_ok": ("Alerts can arrive again", "The connection to the MQTT broker is restored"),
}


@dataclass(frozen=True)
class Notification:
    title: str
    body: str
    is_urgent: bool


def compose_notification(
    page: Payload, time_zone: tzinfo | None, now: datetime | None = None
) -> Notification:
    """Word the page of an incident, a notice, an alert or a sound, as of `now`.

    Times are in `time_zone`, or in local time if that is None.
    """
    formatter = _TimeFormatter(time_zone, now or datetime.now(UTC))
    if "score" not in page:
        return _compose_notice(page, formatter)
    if "incident" in page:
        return _compose_incident(page["incident"], formatter)
    title = _capitalize(f"{_format_event(page)} in {_format_room(page)}")
    is_alert = page["event_type"] in EVENT_TYPES
    return Notification(title, _format_room_line(page, [page], formatter), is_urgent=is_alert)


@dataclass(frozen=True)
class _TimeFormatter:
    time_zone: tzinfo | None
    now: datetime

    def format_time(self, payload: Payload) -> str:
        if payload.get("time_synced") is False:
            return "at an unknown time (the sensor's clock is not set)"
        moment = datetime.fromisoformat(payload["time"]).astimezone(self.time_zone)
        text = f"at {moment:%H:%M:%S %Z}"
        if moment.date() != self.now.astimezone(self.time_zone).date():
            text = f"on {moment:%a} {moment.day} {moment:%b} {text}"
        minutes = (self.now - moment) // timedelta(minutes=1)
        if minutes >= 120:
            return f"{text} ({minutes // 60} h ago)"
        return f"{text} ({minutes} min ago)" if minutes >= 1 else text


def _compose_notice(notice: Payload, formatter: _TimeFormatter) -> Notification:
    condition = notice["notice"]
    title, sentence = _TEXT_BY_CONDITION[condition]
    is_problem = condition in (*REASON_BY_CONDITION, "missing")
    if is_problem and notice["detail"]:
        sentence += f": {notice['detail']}"
    verb = "Began" if is_problem and not notice["earlier"] else "Noticed"
    body = f"{sentence}. {verb} {formatter.format_time(notice)}."
    return Notification(title.format(room=_format_room(notice)), body, is_problem)


def _compose_incident(incident: Payload, formatter: _TimeFormatter) -> Notification:
    alerts = incident["alerts"]
    stage = incident["stage"]
    alerts_by_sensor = defaultdict(list)
    for alert in _sort_loudest_first(alerts):
        alerts_by_sensor[alert["sensor"]].append(alert)
    rooms = list(dict.fromkeys(_format_room(group[0]) for group in alerts_by_sensor.values()))
    if len(rooms) > MAX_TITLE_ROOMS + 1:
        rooms[MAX_TITLE_ROOMS:] = [f"{len(rooms) - MAX_TITLE_ROOMS} more rooms"]
    title = _TITLE_BY_STAGE[stage].format(
        event=_format_event(max(alerts, key=get_severity)),
        rooms=_join_words(rooms),
        speakers=_format_speakers(alerts),
    )
    lines = [
        _format_room_line(max(group, key=get_severity), group, formatter)
        for group in alerts_by_sensor.values()
    ]
    if incident["acknowledged"]:
        lines.append("Someone has acknowledged it.")
    is_urgent = stage != "speaker" and not incident["acknowledged"]
    return Notification(_capitalize(title), "\n".join(lines), is_urgent)


def _format_room_line(alert: Payload, room_alerts: list[Payload], formatter: _TimeFormatter) -> str:
    """Describe `alert`, and count the room's alerts if there are several."""
    parts = [f"{_format_event(alert)} {formatter.format_time(alert)}"]
    for name, reference in ("over_talk_db", "normal talk"), ("over_quiet_db", "the quiet room"):
        if (level_db := _get_level_db(alert, name)) is not None:
            direction = "above" if level_db >= 0 else "below"
            parts.append(f"{abs(level_db):.0f} dB {direction} {reference}")
            break
    if speakers := _format_speakers(room_alerts):
        parts.append(f"probably {speakers}")
    line = f"{_format_room(alert)}: {', '.join(parts)}."
    if len(room_alerts) > 1:
        latest = max(room_alerts, key=lambda other: datetime.fromisoformat(other["time"]))
        line += f" Repeated; the latest was {formatter.format_time(latest)}."
    return line


def _sort_loudest_first(alerts: list[Payload]) -> list[Payload]:
    """Sort by the first of `_LEVEL_FIELDS` that every alert has."""
    for name in _LEVEL_FIELDS:
        if all(_get_level_db(alert, name) is not None for alert in alerts):
            return sorted(alerts, key=lambda alert: -alert[name])
    return alerts


def _get_level_db(alert: Payload, name: str) -> float | None:
    """Return the field `name` of `alert`, or None unless it is a plausible level in dB."""
    value = alert.get(name)
    return value if isinstance(value, int | float) and abs(value) < 1000 else None


def _format_event(alert: Payload) -> str:
    event_type = alert["event_type"]
    return "test alert" if event_type == "test" else event_type.replace("_", " ")


def _format_room(payload: Payload) -> str:
    return (payload.get("location") or payload["sensor"] or "")[:MAX_ROOM_NAME_LENGTH]


def _format_speakers(alerts: list[Payload]) -> str:
    names = dict.fromkeys(name for alert in alerts for name in alert.get("speakers", ()))
    return _join_words([_capitalize(name) for name in names])


def _join_words(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _capitalize(text: str) -> str:
    return text[:1].upper() + text[1:]
