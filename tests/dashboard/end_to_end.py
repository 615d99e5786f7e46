"""From a scream to a better model: Chromium, Mosquitto, sshd and two sensors, all real.

The commands are read from docs/retraining.md, with only this test's ports and paths added.
"""

import contextlib
import csv
import io
import re
import shlex
import subprocess
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path

from playwright.sync_api import expect

from rigs.broker import MosquittoBroker
from rigs.dashboard import DashboardProcess, launch_chromium
from rigs.false_alarm import synthesize_false_alarm
from rigs.microphone import VirtualMicrophone, mix_with_room_noise
from rigs.process import start_shoutwatch
from rigs.site import make_scream_scene
from rigs.sshd import serve_ssh_sensors
from rigs.waiting import wait_until
from shoutwatch.detection.bundle import load_bundle
from shoutwatch_tools.deployment.fleet import read_passwords

RETRAINING_GUIDE = (Path(__file__).parents[2] / "docs/retraining.md").read_text()
ROOMS = {"yard": "Back yard", "hall": "Front hall"}
RECORD_ALARM_TIME_SCRIPT = """new MutationObserver(() => {
  if (document.querySelector(".alarm")) window.shown ??= Date.now();
}).observe(document.body, {subtree: true, childList: true})"""


def run_tools_command(*arguments):
    command = [sys.executable, "-m", "shoutwatch_tools", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr
    print("$", *arguments[:5], "\n" + result.stdout)
    return result.stdout


def set_up_fleet(directory):
    """Write a fleet, and return a broker that uses its passwords and ACL."""
    rows = [f"{sensor},{location},{sensor}" for sensor, location in ROOMS.items()]
    Path("fleet.csv").write_text("\n".join(["id,location,host", *rows, "attic,Attic,attic"]))

    def write_fleet(url):
        shared_config = f'microphone.device = "virtual"\nmqtt.broker = "{url}"\nloudness = false\n'
        Path("sensor.toml").write_text(
            shared_config + re.search("```toml(.*?)```", RETRAINING_GUIDE, re.DOTALL)[1]
        )
        run_tools_command(
            "fleet", "write", "fleet.csv", "--config", "sensor.toml", "--out", "fleet"
        )

    write_fleet("mqtt://127.0.0.1")
    acl = Path("fleet/broker/shoutwatch.acl").read_text()
    broker = MosquittoBroker(
        directory / "broker", read_passwords(Path("fleet")), acl, default_user="homeassistant"
    )
    write_fleet(broker.url)
    Path("fleet.csv").write_text("\n".join(["id,location,host", *rows]))  # never installed
    return broker


def test_retraining_end_to_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "workstation"))
    commands = [
        shlex.split(line) for line in re.findall("^shoutwatch-tools (.*)", RETRAINING_GUIDE, re.M)
    ]
    (
        collect_command,
        dashboard_command,
        adapt_command,
        evaluate_command,
        deploy_command,
        rollback_command,
    ) = commands
    microphones = {sensor: VirtualMicrophone(tmp_path / f"{sensor}-mic") for sensor in ROOMS}
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        broker = enter(set_up_fleet(tmp_path))
        ssh = enter(
            serve_ssh_sensors(tmp_path / "ssh", {sensor: tmp_path / sensor for sensor in ROOMS})
        )
        remote_flags = ["--ssh-config", ssh, "--remote-command", f"{sys.executable} -m shoutwatch"]
        dashboard = enter(DashboardProcess(tmp_path / "workstation", *dashboard_command[1:]))
        watcher = broker.watch("shoutwatch/#")
        browser = enter(launch_chromium())
        first_page = browser.new_page()
        second_page = browser.new_page()

        def start_sensor(sensor):
            flags = "--config", f"fleet/sensors/{sensor}/shoutwatch.toml", "--state", sensor
            process = enter(start_shoutwatch("run", *flags, env=microphones[sensor].env))
            expect(first_page.locator(f"#room-{sensor}")).to_contain_text("Listening")
            return process

        def play_and_get_alert_models(sensor, audio):
            """Play `audio`, and return each alert's model. A test alert marks the end."""
            previous_count = len(watcher.get_payloads("alert"))
            microphones[sensor].play(audio)

            def poll_for_test_alert():
                new_alerts = watcher.get_payloads("alert")[previous_count:]
                if new_alerts and new_alerts[-1]["event_type"] == "test":
                    return new_alerts
                time.sleep(1)
                return broker.publish(f"shoutwatch/{sensor}/set/test", "now")

            return [
                payload["model"]
                for payload in wait_until(poll_for_test_alert)
                if payload["event_type"] != "test"
            ]

        for page in first_page, second_page:
            page.goto(dashboard.url)
        _, hall = map(start_sensor, ROOMS)
        expect(first_page.locator("#room-attic")).to_contain_text("Never seen")

        # A scream appears on both pages, and the second acknowledges it.
        first_page.evaluate(RECORD_ALARM_TIME_SCRIPT)
        microphones["hall"].play(make_scream_scene(), wait=False)
        expect(first_page.locator(".alarm")).to_contain_text("Front hall")
        shown_s = first_page.evaluate("shown") / 1000
        (scream,) = watcher.wait_for_payloads("alert")
        delay_s = shown_s - datetime.fromisoformat(scream["time"]).timestamp()
        print(f"on the page {delay_s:.2f} s after the sensor raised it")
        time.sleep(2)
        second_page.get_by_role("button", name="Acknowledge").click()
        waited_s = time.time() - shown_s
        expect(first_page.locator(".alarm")).to_have_count(0)
        first_page.get_by_role("button", name="Real").click()
        expect(second_page.get_by_role("button", name="Real", pressed=True)).to_be_visible()
        watcher.wait_for_payloads("ended")

        # A killed sensor is offline until it is back.
        hall.kill()
        expect(first_page.locator("#room-hall")).to_contain_text("Offline")
        killed_s = time.time()
        time.sleep(3)
        start_sensor("hall")
        down_s = time.time() - killed_s

        # The same false alarm, on two days.
        parrot_audio = synthesize_false_alarm()
        default_version = load_bundle("default").version
        assert play_and_get_alert_models("yard", mix_with_room_noise(parrot_audio)) == [
            default_version
        ]
        (clip,) = wait_until(lambda: list(Path("yard/clips/unsorted").glob("*.wav")), "its clip")
        assert play_and_get_alert_models("yard", mix_with_room_noise(0.9 * parrot_audio)) == [
            default_version
        ]
        for clip_path in clip, *Path("hall/clips/unsorted").glob("*.wav"):
            day = datetime.fromisoformat(clip_path.name[:16]) - timedelta(1)
            clip_path.rename(clip_path.with_name(f"{day:%Y%m%dT%H%M%SZ}{clip_path.name[16:]}"))
        wait_until(lambda: len(list(clip.parent.glob("*.wav"))) == 2, "the second clip")

        # The report and the export agree with an independent subscriber.
        second_page.goto(f"{dashboard.url}/history?sensor=yard")
        second_page.get_by_role("button", name="False").click()
        expect(second_page.get_by_role("button", name="False", pressed=True)).to_be_visible()
        second_page.goto(f"{dashboard.url}/report?range=1")
        yard, hall = (second_page.locator(f"#room-{name} td").all_inner_texts() for name in ROOMS)
        print(f"report: {yard}, {hall}; waited {waited_s:.1f} s, down {down_s:.1f} s")
        assert yard[:4] == ["1", "2", "\N{EN DASH}", "1"] and "offline" not in yard[6]
        assert hall[:3] == ["1", "1", "1"]
        assert abs(int(hall[4].split()[0]) - waited_s) < 3
        assert abs(int(re.search(r"(\d+)\ss offline", hall[6])[1]) - down_s) < 3
        exported_rows = csv.DictReader(io.StringIO(dashboard.fetch_text("/alerts.csv")))
        assert {row["id"] for row in exported_rows} == {
            a["id"] for a in watcher.get_payloads("alert")
        }

        # The mark has taught the sensor, which would hide what the adapted model does.
        second_page.goto(f"{dashboard.url}/history?sensor=yard")
        second_page.get_by_role("button", name="False", pressed=True).click()
        expect(second_page.get_by_text("Mark withdrawn from the sensor")).to_be_visible()

        # Collect, and label by keyboard.
        run_tools_command(*collect_command, *remote_flags)
        second_page.goto(f"{dashboard.url}/review")
        for remaining_count, room, key in (
            (3, "Front hall", "4"),
            (2, "Back yard", "1"),
            (1, "Back yard", "1"),
        ):
            expect(second_page.locator("#review")).to_contain_text(f"{remaining_count} clip")
            expect(second_page.locator("#clip h2")).to_have_text(room)
            second_page.keyboard.press("p")
            wait_until(lambda: second_page.locator("audio").evaluate("audio => audio.currentTime"))
            wait_until(lambda: second_page.locator("#clip img").evaluate("img => img.naturalWidth"))
            expect(second_page.locator("#label-other")).to_be_enabled()
            second_page.keyboard.press(key)
        expect(second_page.locator("#review")).to_contain_text("Every clip has a label")
        run_tools_command(*collect_command, *remote_flags)
        directories = sorted(str(path.parent) for path in Path("site").rglob("*.wav"))
        assert directories == ["site/check/other", "site/learn/other", "site/learn/scream"]

        # Adapt, compare, roll out, and go back.
        run_tools_command(*adapt_command)
        run_tools_command(*evaluate_command)
        assert "<audio" in Path("report.html").read_text()
        run_tools_command(*deploy_command, *remote_flags)
        assert play_and_get_alert_models("yard", mix_with_room_noise(0.9 * parrot_audio)) == []
        assert play_and_get_alert_models("hall", make_scream_scene()) == [
            load_bundle("site-model").version
        ]
        run_tools_command(*rollback_command, *remote_flags)
        assert play_and_get_alert_models("yard", mix_with_room_noise(0.9 * parrot_audio)) == [
            default_version
        ]
