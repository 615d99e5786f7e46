"""Access control: the login, and the checks on where a request comes from."""

import hmac
import ipaddress
import secrets
import time
from collections.abc import Hashable
from datetime import timedelta
from urllib.parse import urlsplit

from flask import Flask, Response, abort, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue

from shoutwatch_tools.dashboard.database import Database
from shoutwatch_tools.dashboard.logins import LOGIN_LIFETIME_DAYS, FailureLimiter, LoginStore
from shoutwatch_tools.dashboard.periods import DAY_S

MIN_PASSWORD_LENGTH = 8  # characters
# Wrong passwords a minute. Behind a proxy, all clients share one address.
MAX_FAILURES_PER_CLIENT = 10
MAX_FAILURES_PER_ADDRESS = 50
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def install_access_control(app: Flask, database: Database, password: str | None) -> None:
    """Require `password` on every route of `app`. If it is None, require a loopback host name."""
    secret = database.get_or_set_setting("secret", secrets.token_hex(32))
    logins = LoginStore(database, password, secret)
    app.before_request(_reject_cross_origin_request)
    app.after_request(_add_security_headers)
    if password is None:
        app.before_request(_reject_non_loopback_host)
        return
    app.secret_key = hmac.digest(secret.encode(), password.encode(), "sha256")
    # Cookies ignore the port, so each database gets its own cookie name.
    cookie_suffix = hmac.digest(secret.encode(), b"", "sha256")[:4].hex()
    app.config.update(
        SESSION_COOKIE_NAME=f"shoutwatch-{cookie_suffix}",
        SESSION_COOKIE_SAMESITE="Lax",
        PERMANENT_SESSION_LIFETIME=timedelta(LOGIN_LIFETIME_DAYS),
        SESSION_REFRESH_EACH_REQUEST=False,
    )
    authenticator = _PasswordAuthenticator(password, logins)
    app.jinja_env.globals["get_form_token"] = _get_or_create_browser_id
    app.before_request(authenticator.require_login)
    app.add_url_rule("/login", "login", authenticator.handle_login, methods=["GET", "POST"])
    app.add_url_rule("/logout", "logout", authenticator.handle_logout, methods=["POST"])


def _get_or_create_browser_id() -> str:
    """Return the random id in this browser's signed cookie. Forms send it as their CSRF token."""
    return session.setdefault("browser_id", secrets.token_urlsafe(16))


def _reject_cross_origin_request() -> None:
    if request.method not in ("GET", "HEAD") and not _is_same_origin():
        abort(403, "This request came from another web site.")


def _is_same_origin() -> bool:
    """Browsers send Sec-Fetch-Site only to secure origins, but Origin with every POST."""
    if fetch_site := request.headers.get("Sec-Fetch-Site"):
        return fetch_site == "same-origin"
    if request.origin is None or request.origin.partition("://")[2] == request.host:
        return True
    # A proxy may have rewritten Host. Another site cannot know the form token, and cannot set a
    # header without a CORS preflight, which this server never grants.
    form_token = request.form.get("form_token")
    return request.headers.get("X-Requested-With") == "shoutwatch" or (
        form_token is not None and form_token == session.get("browser_id")
    )


def _reject_non_loopback_host() -> None:
    """Prevent DNS rebinding, in which another site resolves its own name to 127.0.0.1."""
    if not is_loopback(urlsplit(f"//{request.host}").hostname or ""):
        abort(403, "Without a password, the dashboard answers only as localhost or 127.0.0.1.")


def _add_security_headers(response: Response) -> Response:
    response.headers.update(_SECURITY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


class _PasswordAuthenticator:
    def __init__(self, password: str, logins: LoginStore) -> None:
        self._password = password.encode()
        self._logins = logins
        self._limiter = FailureLimiter()

    def require_login(self) -> ResponseReturnValue | None:
        """Return None if the request may proceed, or else the response that refuses it."""
        if request.endpoint in ("login", "static"):
            return None
        if self._logins.validate_token(session.get("token", ""), time.time()):
            # Renew the cookie once a day, so that a wall display stays logged in.
            if session.get("day") != (today := int(time.time() // DAY_S)):
                session["day"] = today
            return None
        basic_auth = request.authorization  # for scripts, such as `curl -u :PASSWORD`
        if basic_auth and self._verify_password(basic_auth.password or ""):
            return None
        if request.method == "GET" and "text/html" in request.headers.get("Accept", ""):
            return redirect(url_for("login"))
        abort(401, "Log in first.")

    def handle_login(self) -> ResponseReturnValue:
        if request.method == "GET":
            return render_template("login.html")
        if not self._verify_password(request.form.get("password", "")):
            return render_template("login.html", is_password_wrong=True), 401
        _get_or_create_browser_id()
        session.permanent = True
        session.update(token=self._logins.create_token(time.time()), has_logged_in=True)
        return redirect("/", 303)

    def handle_logout(self) -> ResponseReturnValue:
        self._logins.revoke_token(session.pop("token", ""))
        return redirect(url_for("login"), 303)

    def _verify_password(self, password: str) -> bool:
        """Return whether `password` is correct, or abort with status 429 at a rate limit."""
        limits: dict[Hashable, int]
        if session.get("has_logged_in"):  # no other client's failures can lock this browser out
            limits = {session["browser_id"]: MAX_FAILURES_PER_CLIENT}
        else:
            # A client can forge this identity, so the limit for its address applies too.
            client = session.get("browser_id") or request.headers.get("X-Forwarded-For", "")[-100:]
            limits = {
                (request.remote_addr, client): MAX_FAILURES_PER_CLIENT,
                request.remote_addr: MAX_FAILURES_PER_ADDRESS,
            }
        is_correct = hmac.compare_digest(password.encode(), self._password)
        if not self._limiter.allow_attempt(limits, not is_correct, time.monotonic()):
            abort(429, "Too many wrong passwords. Wait a minute.")
        return is_correct
