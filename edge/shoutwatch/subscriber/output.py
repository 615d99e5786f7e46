"""Formats messages and notices as rows of the table that `alerts` prints."""

from datetime import datetime, tzinfo

from shoutwatch.reporting.payloads import Payload
from shoutwatch.subscriber.fleet import UNKNOWN, make_notice


def _format_columns(time: str, sensor: str, location: str, label: str, detail: str) -> str:
    row = f"{time:24}  {sensor:16}  {location:18}  {label:12}  {detail}".rstrip()
    return "".join(character if character.isprintable() else "?" for character in row)


TABLE_HEADER = _format_columns("time", "sensor", "location", "what", "detail")


def is_state_change(notice: Payload) -> bool:
    """Return False for a repeated condition, a retirement or an initially normal condition."""
    condition = notice["notice"]
    previous = notice["previous"]
    normal_conditions = ("ok", "broker_ok") if previous == UNKNOWN else ()
    return condition not in (previous, "retired", *normal_conditions)


def make_acknowledgement_notice(acknowledgement: Payload) -> Payload:
    """Convert an `acknowledge` payload to a notice, which no reader mistakes for an alert."""
    origin = acknowledgement.get("by")
    notice = make_notice("acknowledged", UNKNOWN, f"by {origin}" if origin else "")
    notice["time"] = acknowledgement.get("time", notice["time"])
    return notice | {name: acknowledgement[name] for name in ("sensor", "location", "episode")}


def format_table_row(kind: str, payload: Payload, time_zone: tzinfo | None = None) -> str:
    """Format `payload` as one printable line, in `time_zone` or else in local time."""
    if kind == "notice":
        label = payload["notice"].replace("_", " ")
        details = [payload["detail"]]
    elif kind == "ended":
        label = "ended"
        details = [f"after {payload['duration_s']:.1f} s"]
        details += [f"probably {payload['speaker']}"] if payload.get("speaker") else []
    else:
        event_type = payload["event_type"]
        label = event_type.upper() if kind == "alert" else event_type.replace("_", " ")
        details = [f"score {payload['score']:.1f}"]
        if isinstance(over_talk_db := payload.get("over_talk_db"), float):
            details.append(f"{over_talk_db:+.0f} dB over talk")
    details += ["late"] * (payload.get("late") is True)
    details += ["clock not synchronised"] * (payload.get("time_synced") is False)
    time = "earlier" if kind == "notice" and payload["earlier"] else ""
    if not time and "time" in payload:
        local_time = datetime.fromisoformat(payload["time"]).astimezone(time_zone)
        time = f"{local_time:%Y-%m-%d %H:%M:%S %Z}"
    location = payload.get("location") or "-"
    return _format_columns(time, payload["sensor"] or "-", location, label, ", ".join(details))


def format_response_target(alert: Payload, time_zone: tzinfo | None) -> str:
    """Describe a result of `responses.find_alerts` in one line."""
    if "id" in alert:
        return format_table_row("alert", alert, time_zone)
    return _format_columns("-", alert["sensor"], "-", "episode", alert["episode"])
