"""One tap teaches the sensor: real recordings, a sensor process, Mosquitto and Chromium."""

import csv

import numpy as np
import soundfile
from playwright.sync_api import expect

from rigs.dashboard import DashboardProcess, launch_chromium
from rigs.real_audio import add_noise, collect_scores, load_recordings, make_segments
from rigs.site import SensorSite
from rigs.waiting import wait_until
from shoutwatch import detector
from shoutwatch.audio import RATE_HZ
from shoutwatch.reporting.payloads import EPISODE_GAP_S

SENSITIVITY = 4
OVER_SPEECH_DB = 20
MIN_MARGIN, MAX_CRY_MARGIN = 0.5, 3.8  # no mark suppresses a cry that is as clear as a scream


def make_scene(sound, over_speech_db=OVER_SPEECH_DB):
    """Return `sound` in room noise, followed by enough noise to end its episode."""
    (segment,) = make_segments([sound], over_speech_db, pause_s=EPISODE_GAP_S + 2)
    return np.concatenate([add_noise(np.zeros(2 * RATE_HZ)), segment])


def find_alerting_sound(sounds, max_margin=np.inf):
    """Return the first of `sounds` that alerts, by at most `max_margin`, without a site model.

    Each is played twice, because loudness adds to its score only once the room is known.
    """

    def iter_margins(sound):
        new_detector = detector(sensitivity=SENSITIVITY)
        for over_speech_db in OVER_SPEECH_DB, OVER_SPEECH_DB + 2:
            scores = collect_scores(new_detector, [make_scene(sound, over_speech_db)])
            yield scores.max() - new_detector.threshold

    for sound in sounds:
        if all(MIN_MARGIN <= margin <= max_margin for margin in iter_margins(sound)):
            return sound
    raise AssertionError("none of these recordings alerts")


def iter_baby_cries(corpus):
    with (corpus / "residents.csv").open() as file:
        for row in csv.DictReader(file):
            if row["kind"] == "baby":
                yield soundfile.read(corpus / row["path"], dtype="float32")[0]


def test_one_tap_suppresses_cry_until_withdrawn(corpus, tmp_path):
    cry = find_alerting_sound(iter_baby_cries(corpus), MAX_CRY_MARGIN)
    scream = find_alerting_sound(load_recordings(corpus, 20, label="scream"))
    with (
        SensorSite(tmp_path) as site,
        DashboardProcess(tmp_path / "workstation", "--broker", site.broker.url) as dashboard,
        launch_chromium() as browser,
    ):

        def play_scene(scene):
            """Play `scene`, and return the kind of the first event that it causes."""
            previous_count = len(site.watcher.get_messages())
            site.microphone.play(scene)

            def list_event_topics():
                topics = (topic for topic, _, _ in site.watcher.get_messages()[previous_count:])
                return [topic for topic in topics if topic.endswith(("/alert", "/suppressed"))]

            topic = wait_until(list_event_topics, "an alert or a suppressed event")[0]
            return topic.rpartition("/")[2]

        site.start_sensor_and_wait(config=f"sensitivity = {SENSITIVITY}")
        dashboard.process.wait_for_log("following")
        page = browser.new_page()
        page.goto(f"{dashboard.url}/history")

        assert play_scene(make_scene(cry)) == "alert"
        page.locator("#acknowledge-1").click()
        # The page ignores a tap on a button that has just moved, so wait for each layout change.
        expect(page.locator(".alarm")).to_have_count(0)
        expect(page.locator("#episode-1")).to_contain_text("acknowledged after")
        page.locator("#false-1").click()
        expect(page.locator("#mark-status-1")).to_have_text("The sensor learned this")

        # The same recording at another level. residents.py measures a baby's other cries.
        assert play_scene(make_scene(cry, OVER_SPEECH_DB + 2)) == "suppressed"
        expect(page.locator("#episode-2")).to_contain_text("suppressed")
        expect(page.locator(".alarm")).to_have_count(0)

        assert play_scene(make_scene(scream)) == "alert"
        expect(page.locator(".alarm")).to_have_count(1)
        expect(page.locator("#episode-3")).to_be_visible()

        page.locator("#false-1").click()
        expect(page.locator("#mark-status-1")).to_have_text("Mark withdrawn from the sensor")
        assert play_scene(make_scene(cry, OVER_SPEECH_DB + 2)) == "alert"
        expect(page.locator(".alarm")).to_have_count(2)
