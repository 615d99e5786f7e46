"""Screenshots of a synthetic home: desktop and phone, light and dark, and printed.

Usage: screenshots.py OUTPUT_DIRECTORY
"""

import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from rigs.broker import MosquittoBroker
from rigs.dashboard import (
    DashboardProcess,
    launch_chromium,
    make_alert,
    make_history,
    make_wav_clip,
    publish_online_status,
)
from shoutwatch_tools.deployment.collection import ClipCollection

NAMES = ["Dining room", "Front hall", "Garden", "Lounge", *(f"Room {n}" for n in range(1, 15))]
ROOMS = {name.lower().replace(" ", "-"): name for name in NAMES}
PRINT_MARGINS = dict.fromkeys(("top", "right", "bottom", "left"), "15mm")
VIEWPORTS = {"desktop": {"width": 1200, "height": 760}, "phone": {"width": 380, "height": 760}}


def create_sample_data(directory, broker):
    make_history(directory / "state", ROOMS, alert_count=600, days=40, outage_count=200)
    rows = [f"{sensor},{name}" for sensor, name in ROOMS.items()]
    (directory / "fleet.csv").write_text("\n".join(["id,location", *rows, "attic,Attic"]))
    for sensor in ROOMS:
        publish_online_status(broker, sensor)
    for day in range(1, 8):
        timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() - day * 86_400))
        name = ClipCollection(directory / "site").add_clip(
            "Lounge", f"{timestamp}-scream-{day}.wav", make_wav_clip()
        )
        if day > 4:
            ClipCollection(directory / "site").set_label(name, "other")


def publish_recent_events(broker, dashboard):
    """Publish a week of sounds, a suppressed event, and an alert that the sensor has learned."""
    for age_h in range(3, 160, 7):
        sensor, label = (("room-2", "baby_cry"), ("garden", "dog_bark"))[age_h % 3 == 0]
        sound = make_alert(sensor, time.time() - 3_600 * age_h, event_type=label)
        broker.publish(f"shoutwatch/{sensor}/sound_ended", sound | {"duration_s": 9 * age_h})
    broker.publish("shoutwatch/room-2/sound", make_alert("room-2", event_type="baby_cry"))
    broker.publish("shoutwatch/room-2/alert", alert := make_alert("room-2"))
    broker.publish("shoutwatch/room-2/acknowledge", {"episode": alert["id"]})
    broker.publish("shoutwatch/room-2/set/feedback", {"episode": alert["id"], "verdict": "false"})
    feedback = {"time": alert["time"], "enabled": True, "state": "active", "rejected": {}}
    broker.publish("shoutwatch/room-2/feedback", feedback | {"marks": {alert["id"]: "false"}})
    broker.publish("shoutwatch/room-2/suppressed", make_alert("room-2", suppressed=True))
    dashboard.fetch_text("/note", episode=600, note="The television was on in the lounge. " * 3)


def main(output_directory, directory):
    def capture_screenshots(name, dashboard, *paths, ready_selector="footer", after_load=None):
        for path in paths:
            page.goto(dashboard.url + path)
            page.keyboard.press("x")
            if after_load:
                after_load()
            page.wait_for_selector(ready_selector)
            for viewport_name, size in VIEWPORTS.items():
                page.set_viewport_size(size)
                for scheme in "light", "dark":
                    page.emulate_media(color_scheme=scheme)
                    stem = f"{name}-{path[1:].partition('?')[0] or 'now'}-{viewport_name}-{scheme}"
                    page.screenshot(
                        path=output_directory / f"{stem}.png", full_page=True, animations="disabled"
                    )
                assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], stem
            if name == "full":
                page.pdf(
                    path=output_directory / f"{stem}.pdf".replace("-phone-dark", ""),
                    format="A4",
                    margin=PRINT_MARGINS,
                )

    with MosquittoBroker(directory / "broker") as broker, launch_chromium() as browser:
        page = browser.new_page()
        flags = "--broker", broker.url, "--clips", directory / "site"
        with DashboardProcess(directory / "empty", *flags) as dashboard:
            capture_screenshots("empty", dashboard, "/", "/history", "/report", "/review")
        create_sample_data(directory, broker)
        with DashboardProcess(
            directory / "state", *flags, "--fleet", directory / "fleet.csv"
        ) as dashboard:
            page.goto(dashboard.url)
            page.wait_for_selector(".tile.never_seen")
            publish_online_status(broker, "room-9", microphone="absent")
            publish_online_status(broker, "lounge", armed=False)
            broker.publish("shoutwatch/garden/status", "offline", retain=True)
            publish_recent_events(broker, dashboard)
            paths = "/history?range=30", "/report?range=7", "/sounds", "/review"
            capture_screenshots("full", dashboard, *paths)
            for sensor in set(ROOMS) - {"room-9", "lounge", "garden"}:  # a heartbeat is due
                publish_online_status(broker, sensor)
            broker.publish("shoutwatch/room-4/alert", alert := make_alert("room-4"))
            broker.publish("shoutwatch/room-4/ended", alert | {"duration_s": 1.4, "speaker": "Ana"})
            capture_screenshots("alert", dashboard, "/", ready_selector=".alarm")
            for sensor in "room-5", "room-6":
                broker.publish(f"shoutwatch/{sensor}/alert", make_alert(sensor))
            capture_screenshots("alerts", dashboard, "/", ready_selector="#alarm-summary")
            broker.stop()
            capture_screenshots("broker", dashboard, "/", ready_selector="#problem")
            capture_screenshots(
                "lost", dashboard, "/", ready_selector=".lost", after_load=dashboard.process.kill
            )
    image = Image.open(output_directory / "alert-now-desktop-light.png").convert("RGB")
    image.crop((0, 0, 1200, 760)).save(output_directory / "dashboard.png", optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1]), Path(temporary_directory))
