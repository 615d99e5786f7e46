import re

import pytest

from rigs.dashboard import make_alert
from shoutwatch_tools.dashboard.access import MAX_FAILURES_PER_ADDRESS, MAX_FAILURES_PER_CLIENT
from shoutwatch_tools.dashboard.logins import LoginStore
from shoutwatch_tools.dashboard.server import MAX_CONCURRENT_EXPORTS

PASSWORD = "pässword one"


def test_every_route_requires_login(create_harness):
    client = create_harness(password=PASSWORD).client
    for rule in client.application.url_map.iter_rules():
        if rule.endpoint not in ("login", "static"):
            for method in rule.methods & {"GET", "POST"}:
                assert client.open(rule.rule, method=method).status_code == 401, rule
    assert client.get("/", headers={"Accept": "text/html"}).location == "/login"
    assert client.get("/alerts.csv", auth=("", PASSWORD)).status_code == 200
    assert client.post("/login", data={"password": "wrong"}).status_code == 401
    assert client.get("/").status_code == 401
    cookie = client.post("/login", data={"password": PASSWORD}).headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "SameSite=Lax" in cookie
    assert client.get("/").status_code == 200
    client.post("/logout")
    assert client.get("/").status_code == 401


def test_session_survives_restart_until_password_changes(create_harness):
    response = create_harness(password=PASSWORD).client.post("/login", data={"password": PASSWORD})
    cookie = response.headers["Set-Cookie"].partition(";")[0].split("=")
    for password, status in (PASSWORD, 200), ("another one", 401):
        client = create_harness(password=password).client
        client.set_cookie(*cookie)
        assert client.get("/").status_code == status


def test_logout_and_password_change_revoke_cookie_for_good(create_harness):
    def log_in(client):
        response = client.post("/login", data={"password": PASSWORD})
        return response.headers["Set-Cookie"].partition(";")[0].split("=")

    def get_status(cookie, client):
        client.set_cookie(*cookie)
        return client.get("/").status_code

    client = create_harness(password=PASSWORD).client
    other_cookie = log_in(client.application.test_client())
    cookie = log_in(client)
    client.post("/logout")
    assert get_status(cookie, client) == 401
    assert get_status(cookie, create_harness(password=PASSWORD).client) == 401
    assert get_status(other_cookie, create_harness(password=PASSWORD).client) == 200
    create_harness(password="another one")
    assert get_status(other_cookie, create_harness(password=PASSWORD).client) == 401


def test_login_expires_only_when_unused(harness):
    logins = LoginStore(harness.database, PASSWORD, "secret")
    token = logins.create_token(0)
    assert [logins.validate_token(token, days * 86_400) for days in (29, 58, 89)] == [1, 1, 0]


def test_rate_limits_failed_logins_per_client(create_harness):
    client = create_harness(password=PASSWORD).client
    for _ in range(MAX_FAILURES_PER_CLIENT):
        assert client.get("/", auth=("", "wrong")).status_code == 401
    assert client.get("/", auth=("", PASSWORD)).status_code == 429
    browser = client.application.test_client()  # behind the same proxy
    browser.get("/login")
    assert browser.post("/login", data={"password": PASSWORD}).status_code == 303
    for other_script in (
        {"environ_base": {"REMOTE_ADDR": "127.0.0.2"}},
        {"headers": {"X-Forwarded-For": "192.0.2.1"}},
    ):
        script = client.application.test_client()
        assert script.get("/", auth=("", PASSWORD), **other_script).status_code == 200


def test_address_limit_spares_known_browser(create_harness):
    browser = create_harness(password=PASSWORD).client
    browser.post("/login", data={"password": PASSWORD})
    browser.post("/logout")
    script = browser.application.test_client()
    statuses = [
        script.get("/", auth=("", "wrong"), headers={"X-Forwarded-For": str(index)}).status_code
        for index in range(MAX_FAILURES_PER_ADDRESS + 1)
    ]
    assert statuses == [401] * MAX_FAILURES_PER_ADDRESS + [429]
    assert browser.post("/login", data={"password": PASSWORD}).status_code == 303


def test_accepts_own_requests_when_proxy_rewrites_host(create_harness):
    client = create_harness(password=PASSWORD).client
    headers = {"Origin": "http://care.example"}
    token = re.search(r'name="form_token" value="(.*?)"', client.get("/login").text)[1]
    for form_token, status in ("wrong", 403), (token, 303):
        form = {"password": PASSWORD, "form_token": form_token}
        assert client.post("/login", data=form, headers=headers).status_code == status
    assert client.post("/acknowledge", data={"through": 1}, headers=headers).status_code == 403
    headers["X-Requested-With"] = "shoutwatch"
    assert client.post("/acknowledge", data={"through": 1}, headers=headers).status_code == 204


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "http://localhost:9000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
    ],
)
def test_rejects_cross_origin_post(harness, headers):
    harness.recorder.handle_message("alert", make_alert())
    assert (
        harness.client.post("/acknowledge", data={"through": 1}, headers=headers).status_code == 403
    )
    assert harness.history.index.count_pending() == 1
    harness.client.post("/acknowledge", data={"through": 1}, headers={"Origin": "http://localhost"})
    assert harness.history.index.count_pending() == 0


def test_blocks_cross_origin_reads_and_framing(harness):
    assert harness.client.get("/alerts.csv", headers={"Host": "rebound.example"}).status_code == 403
    headers = harness.client.get("/", headers={"Host": "[::1]:8080"}).headers
    assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]
    assert headers["Cross-Origin-Resource-Policy"] == "same-origin"


def test_limits_concurrent_exports(harness):
    open_exports = [harness.client.get("/alerts.csv") for _ in range(MAX_CONCURRENT_EXPORTS)]
    assert harness.client.get("/alerts.csv").status_code == 503
    open_exports.pop().close()
    assert harness.client.get("/alerts.csv").status_code == 200
