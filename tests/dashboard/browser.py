"""Behaviour that needs a browser: sound, focus, layout, lost connections and escaping."""

import signal

import pytest
from playwright.sync_api import expect

from rigs.dashboard import (
    DashboardProcess,
    make_alert,
    publish_online_status,
)
from rigs.dashboard_page import CLICK_AFTER_CHANGE_SCRIPT, log_in
from rigs.waiting import wait_until

MARKUP = '"><img src=x onerror="window.ran=1"><script>window.ran=1</script>=1+1'
PHONE_VIEWPORT = {"width": 360, "height": 700}
ALARM_HZ = 1319  # these occur once in their tone sequence, and in no other
FAULT_HZ = 392
# The text of the cells and notes that are cut off, by the page's edge or by their own box.
FIND_CLIPPED_SCRIPT = """() => [...document.querySelectorAll("td, tbody th, textarea")]
  .filter((element) => element.checkVisibility() && (
    element.getBoundingClientRect().right > innerWidth ||
    element.scrollWidth > element.clientWidth + 1 ||
    element.matches("textarea") && element.scrollHeight > element.clientHeight + 1
  )).map((element) => element.outerHTML)"""


def publish_alert(broker, sensor="hall", **fields):
    broker.publish(f"shoutwatch/{sensor}/alert", alert := make_alert(sensor, **fields))
    return alert


def wait_for_tone(page, frequency_hz, count=1):
    wait_until(lambda: page.evaluate("tones").count(frequency_hz) >= count, f"{frequency_hz} Hz")


def test_alarm_sounds_until_acknowledged(page, broker):
    watcher = broker.watch("shoutwatch/#")
    assert page.evaluate("tones") == []
    alert = publish_alert(broker)
    wait_for_tone(page, ALARM_HZ, 2)
    assert page.title().startswith("(1) Scream")
    page.keyboard.press("a")
    publish_online_status(broker, "yard", armed=False)
    expect(page.locator("#room-yard")).to_contain_text("Disarmed")
    expect(page.locator("#acknowledge-1")).to_be_enabled()
    page.keyboard.press("Enter")
    expect(page.locator(".alarm")).to_have_count(0)
    assert watcher.wait_for_payloads("acknowledge")[0]["alert"] == alert["id"]


def test_alarms_and_lost_server_stay_on_screen(page, broker, dashboard):
    page.set_viewport_size(PHONE_VIEWPORT)
    for number in range(30):
        publish_online_status(broker, f"room-{number}")
    expect(page.locator(".tile")).to_have_count(31)
    page.locator("footer").scroll_into_view_if_needed()
    for number in range(3):
        publish_alert(broker, f"room-{number}")
    for key in 1, 2, 3:
        expect(page.locator(f"#acknowledge-{key}")).to_be_in_viewport(ratio=1)
    for number in range(3, 14):
        publish_alert(broker, f"room-{number}")
    expect(page.locator("#alarm-summary")).to_contain_text("Latest: scream in room-13")
    page.locator("#alarm-14").scroll_into_view_if_needed()
    page.locator("footer").scroll_into_view_if_needed()
    dashboard.kill()
    for selector in "#lost", "#alarm-summary":
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)


def test_room_fault_is_announced_during_alarm(page, broker):
    publish_alert(broker)
    wait_for_tone(page, ALARM_HZ)
    publish_online_status(broker, "yard", microphone="absent")
    wait_for_tone(page, FAULT_HZ)
    assert page.title().startswith("(1) Scream · hall · yard deaf")


def test_double_tap_does_not_acknowledge_next_room(page, broker):
    for sensor in "hall", "yard":
        publish_alert(broker, sensor)
    expect(page.locator("#acknowledge-2")).to_be_enabled()
    requests = []
    page.on("request", lambda request: request.method == "POST" and requests.append(request))
    page.evaluate(CLICK_AFTER_CHANGE_SCRIPT, ["#alarm-1", ".alarm button"])
    page.locator("#acknowledge-1").dblclick()
    wait_until(lambda: page.evaluate("window.wasClicked"))
    expect(page.locator("#acknowledge-2")).to_be_enabled()
    assert len(requests) == 1


def test_history_and_report_update_without_reload(page, broker, dashboard):
    page.goto(f"{dashboard.url}/history?verdict=unmarked")
    alert = publish_alert(broker)
    expect(page.locator("#episode-1")).to_contain_text("not acknowledged")
    broker.publish("shoutwatch/hall/acknowledge", {"episode": alert["episode"]})
    expect(page.locator("#episode-1")).to_contain_text("acknowledged after")
    expect(page.locator(".alarm")).to_have_count(0)
    expect(page.locator("#timeline h2")).to_contain_text("1 episode")
    page.locator("#false-1").click()
    expect(page.locator("#timeline")).to_have_count(0)
    expect(page.locator("#mark-status-1")).to_contain_text("Waiting for the sensor")
    feedback = {"time": alert["time"], "enabled": True, "state": "active", "rejected": {}}
    broker.publish("shoutwatch/hall/feedback", feedback | {"marks": {alert["episode"]: "false"}})
    expect(page.locator("#mark-status-1")).to_have_text("The sensor learned this")
    page.goto(f"{dashboard.url}/report?range=1")
    publish_alert(broker)
    expect(page.locator("#episodes b")).to_have_text("2")


def test_failed_note_is_flagged_retried_and_merged(page, broker, dashboard):
    publish_alert(broker)
    page.locator("#note-1").fill("called a nurse")
    page.route("**/note", lambda route: route.abort())
    page.keyboard.press("Enter")
    expect(page.locator(".note.failed")).to_contain_text("Not saved")
    page.request.post(f"{dashboard.url}/note", form={"episode": 1, "note": "fell"})
    publish_alert(broker)
    expect(page.locator("#note-2")).to_be_visible()
    expect(page.locator(".note.failed textarea")).to_have_value("called a nurse")
    page.unroute("**/note")
    expect(page.locator("#note-1")).to_have_value("fell | called a nurse")
    expect(page.locator(".note.failed")).to_have_count(0)


@pytest.mark.parametrize(("media", "width"), [("screen", 360), ("print", 680)])
def test_phone_and_print_hide_no_content(page, broker, dashboard, media, width):
    publish_alert(broker, location="The long corridor behind the kitchen")
    page.locator("#note-1").fill("She called out because the window had blown open. " * 4)
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_have_text("Note saved")
    error = "the camera answered but sent nothing that could be decoded; check its audio settings"
    publish_online_status(broker, "hall", microphone="absent", microphone_error=error)
    expect(page.locator("#faults")).to_be_visible()
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": 700})
    for path in "/history", "/report?range=1":
        page.goto(dashboard.url + path)
        assert page.evaluate(FIND_CLIPPED_SCRIPT) == []
    expect(page.locator("[data-label=Downtime].bad")).to_be_visible()
    expect(page.locator("#outages")).to_contain_text(error)


def test_note_keeps_focus_and_is_escaped(page, broker, dashboard):
    publish_alert(broker, location=MARKUP + "\x1b\u202e" * 200)
    page.locator("#note-1").press_sequentially(MARKUP[:9])
    for _ in range(6):  # which push its episode off the list
        publish_alert(broker)
    expect(page.locator(".alarm")).to_have_count(7)
    expect(page.locator("#note-7")).to_be_visible()
    page.keyboard.type(MARKUP[9:] + "\n")
    expect(page.locator("#toast")).to_have_text("Note saved")
    page.set_viewport_size(PHONE_VIEWPORT)
    for path in "/", "/review", "/report?range=1", "/history":
        page.goto(dashboard.url + path)
        expect(page.locator("#alarm-1")).to_contain_text(MARKUP)
        assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 360]
        expect(page.locator("img[src=x]")).to_have_count(0)
    expect(page.locator("#note-1")).to_have_value(MARKUP)


def test_warns_when_script_fails_to_load(page):
    page.route("**/patch.js", lambda route: route.abort())
    page.reload()
    expect(page.locator("#not-live")).to_be_visible()


def test_shows_lost_server_or_broker(page, broker, dashboard):
    for send_signal, banner in (
        (dashboard.process.popen.send_signal, "#lost"),
        (broker.send_signal, "#problem"),
    ):
        send_signal(signal.SIGSTOP)
        expect(page.locator(banner)).to_contain_text("No alert can reach this page")
        expect(page.locator("#room-hall")).not_to_contain_text("Listening", use_inner_text=True)
        assert page.title().startswith("NOT CONNECTED") and page.evaluate("tones")
        send_signal(signal.SIGCONT)
        expect(page.locator(banner)).to_be_hidden()
        publish_online_status(broker, "hall")
        expect(page.locator("#room-hall")).to_contain_text("Listening", use_inner_text=True)
    publish_alert(broker)
    expect(page.locator(".alarm")).to_be_visible()
    dashboard.kill()
    page.get_by_role("button", name="Acknowledge").click()
    expect(page.locator("#toast")).to_contain_text("Not saved")
    expect(page.locator("#lost")).to_be_visible()
    dashboard.start()
    expect(page.locator("#lost")).to_be_hidden()
    expect(page.locator(".alarm")).to_be_visible()
    page.context.clear_cookies()
    expect(page.locator("#lost")).to_contain_text("logged out")


def test_rejects_cross_origin_acknowledgement(page, broker, dashboard, tmp_path):
    publish_alert(broker)
    expect(page.locator(".alarm")).to_be_visible()
    with DashboardProcess(tmp_path / "other", "--broker", broker.url) as other_dashboard:
        page.route(
            f"{other_dashboard.url}/form",
            lambda route: route.fulfill(
                content_type="text/html",
                body=(
                    f'<form method="post" action="{dashboard.url}/acknowledge">'
                    '<button name="through" value="1">Go</button></form>'
                ),
            ),
        )
        page.goto(f"{other_dashboard.url}/form")
        page.get_by_text("Go").click()
        expect(page.locator("main")).to_contain_text("another web site")
    page.goto(dashboard.url)
    expect(page.locator(".alarm")).to_be_visible()


def test_works_behind_proxy_that_rewrites_host(browser, broker, dashboard):
    def forward_request(route):
        headers = {
            name: value
            for name, value in route.request.all_headers().items()
            if name != "host" and not name.startswith("sec-fetch")  # as on plain HTTP
        }
        url = route.request.url.replace(proxy_url, dashboard.url)
        route.fulfill(response=route.fetch(url=url, headers=headers, max_redirects=0))

    proxy_url = dashboard.url.replace("127.0.0.1", "localhost")
    with browser.new_context() as context:
        page = context.new_page()
        context.route(lambda url: url.endswith(("/login", "/acknowledge")), forward_request)
        log_in(page, f"{proxy_url}/login")
        publish_alert(broker)
        page.locator("#acknowledge-1").click()
        expect(page.locator(".alarm")).to_have_count(0)
