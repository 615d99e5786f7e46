"""The Flask application, with the routes that poll, acknowledge, mark and annotate."""

import json
import shlex
import sqlite3
import time
from dataclasses import asdict
from typing import Any

from flask import Flask, Response, abort, jsonify, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.terminal import escape_text
from shoutwatch_tools.dashboard import periods
from shoutwatch_tools.dashboard.access import install_access_control
from shoutwatch_tools.dashboard.index import ALARM_KINDS, EPISODE_TYPES
from shoutwatch_tools.dashboard.live import FRAGMENT_NAMES, FragmentCache
from shoutwatch_tools.dashboard.notes import MAX_NOTE_LENGTH, save_note
from shoutwatch_tools.dashboard.pages import create_history_blueprint
from shoutwatch_tools.dashboard.recorder import Recorder
from shoutwatch_tools.dashboard.review import create_review_blueprint
from shoutwatch_tools.dashboard.schema import KINDS, VERDICTS
from shoutwatch_tools.dashboard.server import MAX_REQUEST_BYTES, SlowRequestQueue
from shoutwatch_tools.deployment.collection import ClipCollection

CONDITION_NAMES = {
    "ok": "Listening",
    "trouble": "Has a fault",
    "deaf": "Deaf",
    "offline": "Offline",
    "disarmed": "Disarmed",
    "never_seen": "Never seen",
    "unknown": "Unknown",
}
_EXPIRED_MESSAGE = "That episode is no longer in the history."


def create_app(
    recorder: Recorder, collection: ClipCollection, password: str | None = None
) -> Flask:
    """Return the application for `recorder`'s history and the clips in `collection`."""
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    fragment_cache = FragmentCache(recorder)
    slow_queue = SlowRequestQueue()
    _configure_templates(app, recorder, fragment_cache, has_login=password is not None)
    install_access_control(app, recorder.database, password)
    app.register_blueprint(create_history_blueprint(recorder, slow_queue))
    app.register_blueprint(create_review_blueprint(collection, recorder.history, slow_queue))
    for error_type in HTTPException, ShoutwatchError, OSError, sqlite3.Error:
        app.register_error_handler(error_type, _render_error)

    @app.get("/")
    def show_rooms() -> str:
        return render_template("now.html")

    @app.get("/live")
    def get_changed_fragments() -> Response:
        """Return the fragments whose digest differs from the one in the query string."""
        changed_fragments = {}
        for name in FRAGMENT_NAMES:
            if name in request.args:
                fragment = fragment_cache.get_fragment(name)
                if fragment.digest != request.args[name]:
                    changed_fragments[name] = asdict(fragment)
        return jsonify(changed_fragments)

    @app.post("/acknowledge")
    def acknowledge_alerts() -> ResponseReturnValue:
        episode_key = _parse_form_key("episode") if "episode" in request.form else None
        recorder.history.acknowledge(_parse_form_key("through"), time.time(), episode_key)
        return "", 204

    @app.post("/mark")
    def mark_episode() -> ResponseReturnValue:
        verdict = request.form.get("verdict", "")
        if verdict not in VERDICTS:
            abort(400, f"A verdict is one of {', '.join(VERDICTS)}, not {verdict!r:.40}.")
        if not recorder.marks.set_verdict(_parse_form_key("episode"), verdict):
            abort(404, _EXPIRED_MESSAGE)
        return "", 204

    @app.post("/note")
    def annotate_episode() -> Response:
        previous_note = request.form.get("previous_note", "")
        episode_key = _parse_form_key("episode")
        saved_note = save_note(recorder.database, episode_key, request.form["note"], previous_note)
        if not saved_note:
            abort(404, _EXPIRED_MESSAGE)
        return jsonify(asdict(saved_note))

    return app


def _configure_templates(
    app: Flask, recorder: Recorder, fragment_cache: FragmentCache, has_login: bool
) -> None:
    app.jinja_options = {"trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.filters |= {
        "escape_text": escape_text,
        "format_clock_time": periods.format_clock_time,
        "format_duration": periods.format_duration,
        "format_label": lambda label: escape_text(label.replace("_", " ").capitalize()),
        "format_number": "{:,}".format,
        "format_short_time": periods.format_short_time,
        "parse_json": json.loads,
        "quote_path": lambda path: escape_text(shlex.quote(str(path))),
        "zip": zip,
    }
    app.jinja_env.globals |= {
        "ALARM_KINDS": ALARM_KINDS,
        "CONDITION_NAMES": CONDITION_NAMES,
        "EPISODE_TYPES": EPISODE_TYPES,
        "KINDS": KINDS,
        "MAX_NOTE_LENGTH": MAX_NOTE_LENGTH,
        "PRESETS": periods.PRESETS,
        "VERDICTS": VERDICTS,
        "format_time_zone": _format_time_zone,
        "get_fragment": fragment_cache.get_fragment,
        "get_mark_status": recorder.marks.get_status,
        "has_login": has_login,
        "keep_days": recorder.keep_days,
    }


def _format_time_zone() -> str:
    return time.strftime("%Z, UTC%z").removeprefix("UTC, ").removesuffix("+0000")


def _parse_form_key(name: str) -> int:
    key = request.form.get(name, 0, int)
    if not 0 < key < 2**63:
        abort(400, f"{name} must be a number from 1, not {request.form.get(name)!r:.40}.")
    return key


def _render_error(error: Any) -> ResponseReturnValue:
    """Return `error` as a page for a browser, or as plain text for a script."""
    if isinstance(error, HTTPException):
        status = error.code or 500
        message = error.description or ""
    else:
        status = 400 if isinstance(error, UsageError) else 500
        message = str(error)
    if "text/html" in request.headers.get("Accept", ""):
        return render_template("error.html", message=message), status
    return Response(escape_text(message), status, mimetype="text/plain")
