"""An HTTP server on loopback that stands in for ntfy, and records what Apprise sends to it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rigs.waiting import wait_until

SECRET_TOKEN = "tk_0123456789secret"


class NotificationReceiver(ThreadingHTTPServer):
    """A context manager. Requests for a topic in `failing_topics` get status 503."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.failing_topics = set()
        self.notifications = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def make_url(self, topic):
        return f"ntfy://{SECRET_TOKEN}@127.0.0.1:{self.server_port}/{topic}"

    def get_notifications(self, topic):
        """Return the accepted ones, each with `title`, `message` and `priority`."""
        return [entry for entry in self.notifications if entry["topic"] == topic]

    def wait_for_titles(self, topic, count=1):
        """Return all titles of `topic`, once there are at least `count`."""
        wait_until(
            lambda: len(self.get_notifications(topic)) >= count,
            lambda: f"{count} on {topic} in {self.notifications}",
        )
        return [entry["title"] for entry in self.get_notifications(topic)]


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        notification = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_failing = notification["topic"] in self.server.failing_topics
        if not is_failing:
            self.server.notifications.append(
                notification | {"priority": self.headers["X-Priority"]}
            )
        self.send_response(503 if is_failing else 200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
