"""The History, Report and Sounds pages, and the CSV export."""

import threading
import time
from collections import Counter
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any

from flask import Blueprint, Response, abort, render_template, request

from shoutwatch_tools.dashboard import aggregation, periods
from shoutwatch_tools.dashboard.export import iter_csv_chunks
from shoutwatch_tools.dashboard.gaps import list_gaps
from shoutwatch_tools.dashboard.index import (
    ALARM_KINDS,
    SUPPRESSED,
    EpisodeFilter,
    extract_episode_key,
)
from shoutwatch_tools.dashboard.recorder import Recorder
from shoutwatch_tools.dashboard.rooms import Room, list_rooms
from shoutwatch_tools.dashboard.schema import KINDS
from shoutwatch_tools.dashboard.selection import Selection, parse_selection
from shoutwatch_tools.dashboard.server import MAX_CONCURRENT_EXPORTS, SlowRequestQueue
from shoutwatch_tools.dashboard.uptime import DASHBOARD_ROOM_NUMBER

_PAGE_SIZE = 50
_MAX_HEATMAP_ROOMS = 30
_MAX_OUTAGES = 20
_SOUND_DAY_COUNT = 7


@dataclass(frozen=True)
class ReportRow:
    room: Room
    totals: aggregation.EpisodeTotals
    availability: aggregation.Availability
    lost_count: int  # alerts of this period that never arrived


def create_history_blueprint(recorder: Recorder, slow_queue: SlowRequestQueue) -> Blueprint:
    """Return the routes that show what `recorder` has stored."""
    blueprint = Blueprint("pages", __name__)
    export_semaphore = threading.Semaphore(MAX_CONCURRENT_EXPORTS)

    def parse_request(default_range: str | None, default_types: tuple[str, ...]) -> Selection:
        rooms = list_rooms(recorder.database)
        return parse_selection(request.args, rooms, default_range, default_types)

    @blueprint.get("/history")
    @slow_queue.acquire_slot()
    def show_history() -> str:
        selection = parse_request("7", (*ALARM_KINDS, SUPPRESSED))
        return render_template(
            "history.html",
            selection=selection,
            **_get_activity_context(recorder, selection),
            **_get_episode_list_context(recorder, selection),
            **_get_coverage_context(recorder, selection.episode_filter, time.time()),
        )

    @blueprint.get("/report")
    @slow_queue.acquire_slot()
    def show_report() -> str:
        selection = parse_request("night", ALARM_KINDS)
        context = _get_report_context(recorder, selection, time.time())
        return render_template("report.html", selection=selection, **context)

    @blueprint.get("/sounds")
    @slow_queue.acquire_slot()
    def show_sounds() -> str:
        return render_template("sounds.html", **_get_sounds_context(recorder))

    @blueprint.get("/alerts.csv")
    def export_csv() -> Response:
        episode_filter = parse_request(None, KINDS).episode_filter
        if not export_semaphore.acquire(blocking=False):
            abort(503, "Other exports are running. Try again when they have finished.")
        chunks = iter_csv_chunks(recorder.history, episode_filter, "bom" in request.args)
        response = Response(chunks, mimetype="text/csv")
        response.headers["Content-Disposition"] = "attachment; filename=alerts.csv"
        response.call_on_close(export_semaphore.release)
        return response

    return blueprint


def _get_activity_context(recorder: Recorder, selection: Selection) -> dict[str, Any]:
    """The charts leave out suppressed events, unless the query asks for them."""
    assert selection.period
    chart_filter = selection.episode_filter
    if "type" not in selection.filters:
        chart_filter = replace(chart_filter, types=ALARM_KINDS)
    activity = aggregation.compute_activity(recorder.history.index, chart_filter, selection.period)
    episode_counts = activity.by_hour.sum(axis=1)
    active_rooms = [room for room in selection.rooms if episode_counts[room.number]]
    active_rooms.sort(key=lambda room: -episode_counts[room.number])
    return {
        "activity": activity,
        "episode_count": int(episode_counts.sum()),
        "active_room_count": len(active_rooms),
        "top_rooms": [
            (room, activity.by_hour[room.number].tolist())
            for room in active_rooms[:_MAX_HEATMAP_ROOMS]
        ],
    }


def _get_episode_list_context(recorder: Recorder, selection: Selection) -> dict[str, Any]:
    """`keep` names episodes that the user has edited, which stay listed whatever the filter."""
    history = recorder.history
    before_sort_key = min(max(request.args.get("before", 0, int), 0), 2**64 - 1)
    sort_keys = history.index.find_latest(selection.episode_filter, _PAGE_SIZE + 1, before_sort_key)
    keys = {extract_episode_key(sort_key) for sort_key in sort_keys[:_PAGE_SIZE]}
    keys.update(request.args.getlist("keep", int)[-_PAGE_SIZE:])
    episodes = history.get_episodes(list(keys))
    return {
        "episodes": sorted(episodes, key=lambda row: (-int(row["start_s"]), -row["key"])),
        "next_page_sort_key": sort_keys[_PAGE_SIZE - 1] if len(sort_keys) > _PAGE_SIZE else None,
    }


def _get_coverage_context(
    recorder: Recorder, episode_filter: EpisodeFilter, now_s: float
) -> dict[str, Any]:
    """Return what the figures lack: missing alerts, and time without a broker connection."""
    start_s, end_s = episode_filter.start_s, episode_filter.end_s
    elapsed_s = max(0, min(now_s, end_s) - start_s)
    durations_s = recorder.uptime.aggregate_durations(start_s, end_s, now_s, DASHBOARD_ROOM_NUMBER)
    gaps = list_gaps(recorder.database, start_s, end_s)
    return {
        "gaps": [gap for gap in gaps if episode_filter.matches_room(gap.room)],
        "elapsed_s": elapsed_s,
        "disconnected_s": max(0, elapsed_s - sum(durations_s[DASHBOARD_ROOM_NUMBER].values())),
    }


def _get_report_context(recorder: Recorder, selection: Selection, now_s: float) -> dict[str, Any]:
    episode_filter = selection.episode_filter
    start_s, end_s = episode_filter.start_s, episode_filter.end_s
    coverage = _get_coverage_context(recorder, episode_filter, now_s)
    totals = aggregation.RoomTotals(recorder.history.index, episode_filter)
    durations_s = recorder.uptime.aggregate_durations(start_s, end_s, now_s)
    observed_s: Counter[str] = Counter()  # by sensor, under all its names
    for room in selection.all_rooms:
        observed_s[room.sensor] += round(sum(durations_s[room.number].values()))
    lost_counts: Counter[int] = Counter()
    for gap in coverage["gaps"]:
        lost_counts[gap.room] += gap.alert_count if gap.is_certain else 0
    rows = []
    for room in selection.rooms:
        room_totals = totals.get_totals(room.number)
        room_durations_s = durations_s[room.number]
        is_expected = room.is_current and room.sensor in recorder.get_expected_sensors()
        is_unobserved = is_expected and not observed_s[room.sensor]
        if room_durations_s or room_totals.episode_count or is_unobserved:
            other_names_s = observed_s[room.sensor] - round(sum(room_durations_s.values()))
            availability = aggregation.compute_availability(
                room_durations_s, coverage["elapsed_s"] - other_names_s
            )
            rows.append(ReportRow(room, room_totals, availability, lost_counts[room.number]))
    outages = recorder.uptime.list_outages(
        start_s, end_s, now_s, episode_filter.rooms, _MAX_OUTAGES
    )
    return coverage | {
        "rows": rows,
        "overall": totals.get_totals(),
        "median_wait_s": totals.median_wait_s,
        "outages": outages,
        "sound_totals": recorder.sounds.compute_totals(start_s, end_s),
        "is_unfinished": now_s + periods.HOUR_S < end_s,
    }


def _get_sounds_context(recorder: Recorder) -> dict[str, Any]:
    """`last` is the date of the last column, and `part=day` selects days instead of nights."""
    shows_days = request.args.get("part") == "day"
    get_period = periods.get_day_period if shows_days else periods.get_night_period
    last_date = date.today()
    if get_period(last_date).start_s > time.time():
        last_date -= timedelta(1)
    if "last" in request.args:
        try:
            last_date = periods.parse_local_time(request.args["last"]).date()
        except ValueError as error:
            abort(400, str(error))
    columns = [get_period(last_date - timedelta(age)) for age in range(_SOUND_DAY_COUNT)][::-1]
    column_totals = [
        recorder.sounds.compute_totals(period.start_s, period.end_s) for period in columns
    ]
    rooms = list_rooms(recorder.database)
    rows_by_label = {}
    for label in sorted({label for totals in column_totals for label in totals}):
        rows = [
            (room, [totals.get(label, {}).get(room.number) for totals in column_totals])
            for room in rooms
        ]
        rows_by_label[label] = [(room, cells) for room, cells in rows if any(cells)]
    return {
        "part": "day" if shows_days else "night",
        "columns": columns,
        "rows_by_label": rows_by_label,
        "earlier_date": last_date - timedelta(_SOUND_DAY_COUNT),
        "later_date": last_date + timedelta(_SOUND_DAY_COUNT),
    }
