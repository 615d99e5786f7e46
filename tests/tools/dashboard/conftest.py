import csv
import html
import io
import re
import time

import pytest

from rigs.dashboard import make_alert
from shoutwatch.subscriber.fleet import make_notice
from shoutwatch_tools.dashboard.app import create_app
from shoutwatch_tools.dashboard.database import Database
from shoutwatch_tools.dashboard.recorder import Recorder
from shoutwatch_tools.deployment.collection import ClipCollection


class DashboardHarness:
    """The dashboard without a broker or a server. A second one on `directory` is a restart."""

    def __init__(self, directory, password=None, keep_days=None, roster=None):
        self.database = Database(directory / "history.sqlite")
        self.database.read("PRAGMA synchronous = OFF")  # these tests simulate no power failure
        self.recorder = Recorder(self.database, roster or {}, keep_days)
        self.history = self.recorder.history
        self.collection = ClipCollection(directory / "site")
        self.client = create_app(self.recorder, self.collection, password).test_client()
        self._monotonic_s = 0

    def send_message(self, kind, sensor="hall", **fields):
        self.recorder.handle_message(kind, {"sensor": sensor} | fields)

    def send_alert(self, kind="alert", **fields):
        self.recorder.handle_message(kind, alert := make_alert(**fields))
        return alert

    def add_past_alert(self, time_s, delay_s=0, **fields):
        self.history.add_alert(make_alert(time_s=time_s, **fields), time_s + delay_s)

    def send_notice(self, notice_name, sensor=None, **fields):
        self.send_message(
            "notice", **make_notice(notice_name, "unknown") | {"sensor": sensor} | fields
        )

    def run_ticks(self, start_s, end_s):
        for time_s in range(int(start_s), int(end_s) + 1, 20):
            self.recorder.run_periodic_tasks(time_s)

    def collect_published(self, elapsed_s=0, online_sensors=("hall",), refusal=None):
        """Advance the publisher's clock, and return the topics and payloads that it publishes."""
        messages = []

        def publish(sensor, leaf, payload):
            messages.append((f"{sensor}/{leaf}", payload))
            return refusal

        self._monotonic_s += elapsed_s
        self.recorder.publisher.publish_queued(publish, online_sensors, self._monotonic_s)
        return messages

    def post_form(self, path, **form):
        response = self.client.post(path, data=form)
        assert response.status_code in (200, 204), response.text
        return response

    def get_html(self, path):
        response = self.client.get(path, buffered=True)
        assert response.status_code == 200, response.text
        return response.text

    def get_visible_text(self, path, element_id=None):
        """Return the text of a page, or of its element `element_id`."""
        page = self.get_html(path)
        if element_id:
            tag, page = re.search(rf'<(\w+)[^<>]* id="{element_id}"[^>]*>(.*)', page, re.S).groups()
            end_tag = "dd" if path.startswith("/report") and tag == "div" else tag
            page = page.partition(f"</{end_tag}>")[0]
        page = re.sub(r"</?(bdi|b|strong)>", "", page)
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())

    def get_links(self, path, prefix):
        """Return the link targets on the page `path` that start with `prefix`."""
        targets = map(html.unescape, re.findall(r'href="([^"]*)"', self.get_html(path)))
        return [target for target in targets if target.startswith(prefix)]

    def get_exported_rows(self, path="/alerts.csv"):
        return list(csv.DictReader(io.StringIO(self.get_html(path).removeprefix("\ufeff"))))


@pytest.fixture
def create_harness(tmp_path):
    return lambda **options: DashboardHarness(tmp_path, **options)


@pytest.fixture
def harness(create_harness):
    return create_harness()


@pytest.fixture
def berlin_time_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Europe/Berlin")
        time.tzset()
        yield
    time.tzset()
