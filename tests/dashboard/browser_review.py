"""The Review page in a browser: keys, double taps and two reviewers."""

import pytest
from playwright.sync_api import expect

from rigs.dashboard import (
    make_wav_clip,
)
from rigs.dashboard_page import CLICK_AFTER_CHANGE_SCRIPT
from rigs.waiting import wait_until
from shoutwatch_tools.deployment.collection import ClipCollection


@pytest.fixture
def collection(tmp_path):
    collection = ClipCollection(tmp_path / "site")
    for day, room in enumerate(["Hall", "Yard"], 1):
        collection.add_clip(room, f"2027010{day}T120000Z-scream-{day}.wav", make_wav_clip())
    return collection


def press_review_key(page, key, expected_text):
    if key.isdigit():
        wait_until(lambda: page.locator("audio").evaluate("audio => audio.played.length"))
    expect(page.locator("#review [aria-disabled]")).to_have_count(0)
    page.keyboard.press(key)
    expect(page.locator("#review")).to_contain_text(expected_text, use_inner_text=True)


def test_review_skip_discard_and_undo(page, dashboard, collection):
    collection.list_unsorted()[1].path.write_bytes(b"not audio")
    page.goto(f"{dashboard.url}/review")
    for selector in "#pause", "#position":  # the keys must still work afterwards
        page.locator(selector).click()
    press_review_key(page, "s", "cannot be played")
    press_review_key(page, "d", "1 clip to label")
    press_review_key(page, "3", "Every clip has a label")
    press_review_key(page, "u", "1 clip to label")
    press_review_key(page, "u", "2 clips to label")
    assert len(collection.list_unsorted()) == 2


def test_review_ignores_double_tap_and_reports_conflict(page, dashboard, collection):
    first_clip, second_clip = collection.list_unsorted()
    page.goto(f"{dashboard.url}/review")
    page.evaluate(CLICK_AFTER_CHANGE_SCRIPT, [f'[data-name="{first_clip.name}"]', "#label-other"])
    page.keyboard.press("p")
    press_review_key(page, "1", "1 clip to label")
    expect(page.locator("#label-other")).to_be_enabled()
    assert page.evaluate("wasClicked") and collection.list_unsorted() == [second_clip]
    collection.set_label(second_clip.name, "shout")  # by another reviewer
    press_review_key(page, "1", "Correct this label")
    expect(page.locator("#toast")).to_contain_text("Not saved. Someone else")
    expect(page.locator("#label-shout")).to_have_attribute("aria-pressed", "true")
    press_review_key(page, "u", "1 clip to label")
    assert collection.list_unsorted() == [first_clip]
