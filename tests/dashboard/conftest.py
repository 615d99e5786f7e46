import pytest

from rigs.broker import MosquittoBroker
from rigs.dashboard import (
    DashboardProcess,
    launch_chromium,
    publish_online_status,
)
from rigs.dashboard_page import PASSWORD, log_in

RECORD_TONES_SCRIPT = """
window.tones = [];
const start = OscillatorNode.prototype.start;
OscillatorNode.prototype.start = function (time) {
  window.tones.push(this.frequency.value);
  start.call(this, time);
};
"""


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def broker(tmp_path):
    with MosquittoBroker(tmp_path / "broker") as broker:
        publish_online_status(broker, "hall")
        yield broker


@pytest.fixture
def dashboard(tmp_path, broker):
    flags = "--broker", broker.url, "--clips", tmp_path / "site"
    with DashboardProcess(
        tmp_path, *flags, env={"SHOUTWATCH_DASHBOARD_PASSWORD": PASSWORD}
    ) as dashboard:
        yield dashboard


@pytest.fixture
def page(browser, dashboard):
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "console", lambda line: "Content Security" in line.text and errors.append(line.text)
        )
        page.add_init_script(RECORD_TONES_SCRIPT)
        log_in(page, dashboard.url)
        yield page
    assert not errors
