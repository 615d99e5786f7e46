import re
import time

from shoutwatch.reporting.clock import format_rfc3339
from shoutwatch_tools.dashboard.publishing import RETRY_INTERVAL_S


def get_card_keys(harness):
    return [int(key) for key in re.findall(r'id="alarm-(\d+)"', harness.get_html("/"))]


def test_alert_stays_pending_until_acknowledged(harness, create_harness):
    harness.send_alert(episode="a", event_type="shout")
    harness = create_harness()
    assert "Shout · hall" in harness.get_visible_text("/history")
    harness.send_alert(episode="a")
    harness.post_form("/acknowledge", through=1, episode=1)
    assert "Scream · hall" in harness.get_visible_text("/")
    harness.post_form("/acknowledge", through=2, episode=1)
    assert get_card_keys(harness) == []
    harness.send_alert(episode="a")
    assert "3 alerts until" in harness.get_visible_text("/")
    assert get_card_keys(harness) == [1]


def test_acknowledges_one_or_all_episodes(harness):
    for _ in range(20):
        harness.send_alert()
    harness.post_form("/acknowledge", through=20, episode=20)
    assert "Acknowledge all 19" in harness.get_visible_text("/")
    harness.post_form("/acknowledge", through=19)
    assert get_card_keys(harness) == []
    assert len(harness.collect_published() + harness.collect_published()) == 20


def test_shout_after_acknowledged_scream_is_titled_shout(harness):
    harness.send_alert(episode="a")
    harness.post_form("/acknowledge", through=1)
    harness.send_alert(episode="a", event_type="shout")
    assert harness.get_visible_text("/", "about-1").startswith("Shout · hall")
    assert "Shout" in harness.get_visible_text("/", "room-hall")
    assert harness.get_visible_text("/", "episode-1").startswith("Scream")


def test_cards_are_ordered_by_severity_then_age(harness):
    now_s = int(time.time())
    for age_s, kind in (30, "shout"), (10, "scream"), (20, "scream"), (5, "test"):
        harness.send_alert(time_s=now_s - age_s, event_type=kind)
    assert get_card_keys(harness) == [3, 2, 1, 4]
    assert "First" in harness.get_visible_text("/", "about-1")
    assert "10 s later" in harness.get_visible_text("/", "about-3")


def test_oldest_and_newest_always_have_a_card(harness):
    for _ in range(60):
        harness.send_alert()
    assert {1, 60} <= set(get_card_keys(harness))
    assert "60 waiting, 40 shown" in harness.get_visible_text("/", "alarm-summary")


def test_late_alert_from_unset_clock_is_marked_late(harness):
    harness.send_alert(time="1970-01-01T00:00:00.000Z", late=True, episode="a")
    harness.send_alert(episode="a")
    for element_id in "about-1", "episode-1":
        text = harness.get_visible_text("/", element_id)
        assert "arrived late" in text and "clock is not set" in text


def test_shows_speakers_when_they_arrive(harness):
    alerts = [harness.send_alert(episode="a") for _ in range(4)]
    assert "probably" not in harness.get_visible_text("/")
    for alert, speaker in zip(alerts, ["Ana", "Ana", "Ben", None], strict=True):
        harness.send_message("ended", id=alert["id"], duration_s=1, speaker=speaker)
    assert harness.get_visible_text("/", "about-1").endswith("probably Ana and Ben")


def test_publishes_acknowledgement_once_after_restart(harness, create_harness):
    seen_alert = harness.send_alert(episode="a")
    harness.send_alert(episode="a")
    harness.post_form("/acknowledge", through=1, episode=1)
    harness = create_harness()
    ((topic, payload),) = harness.collect_published()
    assert topic == "hall/acknowledge"
    assert {"episode": "a", "alert": seen_alert["id"], "by": "dashboard"}.items() <= payload.items()
    harness.send_message("acknowledge", **payload)
    assert get_card_keys(harness) == [1]
    assert harness.collect_published(RETRY_INTERVAL_S) == []


def test_obeys_acknowledgement_from_other_consumer(harness):
    first_alert = harness.send_alert(episode="a")
    harness.send_alert(episode="a")
    harness.send_message("acknowledge", "yard", episode="a")
    harness.send_message("acknowledge", episode="b")
    harness.send_message("acknowledge", episode="a", alert="unknown")
    harness.send_message("acknowledge", episode="a", alert=first_alert["id"])
    assert get_card_keys(harness) == [1]
    harness.send_message("acknowledge", episode="a", alert=None, time=None)
    assert get_card_keys(harness) == []
    harness.send_alert(episode="a")
    assert get_card_keys(harness) == [1]
    assert harness.collect_published() == []


def test_acknowledgement_from_backlog_keeps_its_wait(harness):
    alert_s = int(time.time()) - 7_200
    harness.send_alert(episode="a", time_s=alert_s)
    harness.send_message("acknowledge", episode="a", time=format_rfc3339(alert_s + 40))
    assert "acknowledged after 40 s" in harness.get_visible_text("/history")


def test_shows_and_retries_refused_acknowledgement(harness):
    harness.send_alert()
    harness.post_form("/acknowledge", through=1)
    assert harness.collect_published(refusal="Not authorized")
    assert "shoutwatch/+/acknowledge (Not authorized)" in harness.get_visible_text("/")
    assert harness.collect_published(1) == []
    assert len(harness.collect_published(RETRY_INTERVAL_S)) == 1
    assert "refuses" not in harness.get_visible_text("/")
