"""Delivers pages to a notification service through Apprise.

A URL holds the service's credentials, so neither it nor any text from Apprise is ever logged.
"""

import json
import logging
import re
import threading
from datetime import tzinfo
from pathlib import Path

import apprise

from shoutwatch.errors import UsageError
from shoutwatch.subscriber.notification_text import Notification, compose_notification

SEND_TIMEOUT_S = 30.0
MAX_URL_FILE_BYTES = 65_536
# By scheme, the URL option that raises a message's priority.
PRIORITY_OPTIONS = {
    **dict.fromkeys(("ntfy", "ntfys", "gotify", "gotifys"), "priority=high"),
    **dict.fromkeys(("pover", "prowl", "join", "psafer", "psafers"), "priority=high"),
    **dict.fromkeys(("opsgenie", "smseagle", "smseagles"), "priority=high"),
    **dict.fromkeys(("bark", "barks"), "level=timeSensitive"),
    **dict.fromkeys(("lametric", "lametrics"), "priority=critical"),
    "pagertree": "urgency=high",
}

for _logger_name in "apprise", "urllib3":
    logging.getLogger(_logger_name).addHandler(logging.NullHandler())
    logging.getLogger(_logger_name).propagate = False


class Notifier:
    """The destination for one Apprise `url`. `origin` says where the URL was given, for messages.

    Raises UsageError if Apprise does not accept the URL.
    """

    live_wait_s = 0.0

    def __init__(self, url: str, origin: str, time_zone: tzinfo | None = None) -> None:
        if re.search(r"\s", url) or len(apprise.Apprise(url)) > 1:
            raise UsageError(f"{origin}: give one URL, and write any space in it as %20")
        service = apprise.Apprise.instantiate(url)
        if service is None:
            raise UsageError(
                f"{origin}: not a valid Apprise URL (it is not shown, since it may hold a secret); "
                "write one such as ntfys://ntfy.sh/TOPIC or pover://USER@TOKEN"
            )
        self.name = f"{service.service_name} ({origin})"
        self._time_zone = time_zone
        # Without it, a service rejects or truncates the list of rooms of a large incident.
        self.normal_url = _add_default_option(url, "overflow=split")
        priority_option = PRIORITY_OPTIONS.get(service.url().partition(":")[0])
        self.urgent_url = self.normal_url
        if priority_option:
            self.urgent_url = _add_default_option(self.normal_url, priority_option)

    def send_page(self, payload: bytes, cancelled: threading.Event) -> str | None:
        """Word and send a page. Return None on success, else the cause of the failure."""
        return self.send_notification(compose_notification(json.loads(payload), self._time_zone))

    def send_notification(self, notification: Notification) -> str | None:
        """Send `notification` once. Return None on success, else the cause of the failure."""
        # A new instance each time, since Apprise's services are not thread-safe.
        client = apprise.Apprise(self.urgent_url if notification.is_urgent else self.normal_url)
        result = client.notify(
            notification.body,
            notification.title,
            apprise.NotifyType.FAILURE if notification.is_urgent else apprise.NotifyType.INFO,
            body_format=apprise.NotifyFormat.TEXT,
            timeout=SEND_TIMEOUT_S,
        )
        if result:
            return None
        if result.status == apprise.AppriseResultStatus.TIMEOUT:
            return "timed out"
        log_text = " ".join(entry.message for entry in result.logs())
        if match := re.search(r"error=(\d{3})\b", log_text):
            return f"HTTP status {match[1]}"
        return "no connection" if "connection" in log_text.lower() else "not accepted"


def read_url_file(flag: str, path: Path) -> dict[str, str]:
    """Read one URL per line, skipping blank lines and # comments. Return them by their origin."""
    if ":/" in str(path):
        raise UsageError(f"{flag} takes the path of a file that holds URLs, not a URL")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_URL_FILE_BYTES + 1)
        if len(data) > MAX_URL_FILE_BYTES:
            raise UsageError(f"{flag}: {path} is over {MAX_URL_FILE_BYTES // 1024} KB")
        lines = data.decode("utf-8-sig").splitlines()
    except OSError as error:
        raise UsageError(f"{flag}: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{flag}: {path} is not UTF-8 text; save it as UTF-8") from None
    urls = {}
    for line_number, line in enumerate(lines, 1):
        if url := re.sub(r"(^|\s)#(\s.*|$)|^\s*#.*", "", line).strip():
            urls[f"{path}, line {line_number}"] = url
    if not urls:
        raise UsageError(f"{flag}: {path} holds no URL; write one Apprise URL per line")
    return urls


def _add_default_option(url: str, option: str) -> str:
    """Append `option` ("name=value") to the query of `url`, unless the user has set that name."""
    if re.search(rf"[?&]{option.partition('=')[0]}=", url, re.IGNORECASE):
        return url
    return f"{url}{'&' if '?' in url else '?'}{option}"
