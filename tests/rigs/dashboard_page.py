"""Actions on a dashboard page in Playwright."""

from playwright.sync_api import expect

PASSWORD = "a long password"
# Clicks whatever matches `selector` as soon as `changed` has left the page, as a double tap does.
CLICK_AFTER_CHANGE_SCRIPT = """([changed, selector]) => {
  new MutationObserver((_, observer) => {
    if (document.querySelector(changed)) return;
    observer.disconnect();
    document.querySelector(selector).click();
    window.wasClicked = true;
  }).observe(document.body, {subtree: true, childList: true});
}"""


def log_in(page, url):
    page.goto(url)
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")
    expect(page.locator("#room-hall")).to_contain_text("Listening")
    expect(page.locator("#not-live")).to_have_count(0)
    page.keyboard.press("x")  # allows audio
