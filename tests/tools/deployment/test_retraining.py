"""The workflow of docs/retraining.md, against one sensor process that is never restarted."""

import json
import sys
from functools import partial

from rigs.broker import MosquittoBroker
from rigs.false_alarm import synthesize_false_alarm
from rigs.microphone import VirtualMicrophone, mix_with_room_noise
from rigs.process import start_shoutwatch
from rigs.sshd import serve_ssh_sensors
from rigs.waiting import wait_until
from shoutwatch.audio import synthesis
from shoutwatch.detection.bundle import load_bundle
from shoutwatch_tools.cli import main


def run_tools(*arguments):
    assert main([*map(str, arguments)]) == 0


def collect_alert_models(microphone, broker, watcher, audio):
    """Play `audio`, and return the model of each alert. A test alert marks the end of the list."""
    start_index = len(watcher.get_payloads("alert"))
    microphone.play(mix_with_room_noise(audio))
    end_index = len(watcher.get_payloads("alert"))

    # The request is repeated, because the sensor rate-limits test alerts.
    def poll_for_test_alert():
        alerts = watcher.get_payloads("alert")[start_index:]
        if any(alert["event_type"] == "test" for alert in alerts[end_index - start_index :]):
            return alerts
        return broker.publish("shoutwatch/yard/set/test", "now")

    return [
        alert["model"] for alert in wait_until(poll_for_test_alert) if alert["event_type"] != "test"
    ]


def test_adapt_evaluate_rollout_and_rollback(fast_adapt, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = tmp_path / "sensor.toml"
    unsorted_directory = tmp_path / "state/clips/unsorted"
    config.write_text(
        'id = "yard"\nstate = "state"\nclips.enabled = true\nmicrophone.device = "virtual"\n'
        "loudness = false"
    )
    microphone = VirtualMicrophone(tmp_path / "microphone")
    old_version = load_bundle("default").version
    parrot_call = synthesize_false_alarm()
    scream = synthesis.synthesize_scream()
    held_out_call = 0.9 * parrot_call
    with (
        MosquittoBroker(tmp_path / "broker") as broker,
        serve_ssh_sensors(tmp_path / "ssh", {"yard": tmp_path / "state"}) as ssh_config,
        start_shoutwatch("run", "--config", config, "--broker", broker.url, env=microphone.env),
    ):
        watcher = broker.watch()
        play_and_collect = partial(collect_alert_models, microphone, broker, watcher)
        watcher.wait_for_health(microphone="ok")
        for directory, audio in (
            ("site/other", parrot_call),
            ("site/scream", scream),
            ("check/other", held_out_call),
        ):
            assert play_and_collect(audio) == [old_version]
            (tmp_path / directory).mkdir(parents=True)
            (clip,) = wait_until(lambda: list(unsorted_directory.glob("*.wav")), "the alert's clip")
            clip.rename(tmp_path / directory / clip.name)

        run_tools("adapt", "site", "--out", "yard-model")
        new_version = load_bundle("yard-model").version
        capsys.readouterr()
        model_options = ["--model", "default", "--model", "yard-model"]
        run_tools("evaluate", "check", *model_options, "--out", "report.html", "--json")
        metrics = json.loads(capsys.readouterr().out)["models"]
        assert [model["false_alerts"]["alerts"] for model in metrics] == [1, 0]
        assert "<audio" in (tmp_path / "report.html").read_text()

        ssh_options = [
            "--ssh-config",
            ssh_config,
            "--remote-command",
            f"{sys.executable} -m shoutwatch",
        ]
        run_tools("rollout", *ssh_options, "--model", "yard-model", "yard")
        watcher.wait_for_health(model=new_version)
        assert play_and_collect(held_out_call) == []
        assert play_and_collect(scream) == [new_version]

        run_tools("rollout", *ssh_options, "--back", "yard")
        watcher.wait_for_health(model=old_version)
        assert play_and_collect(held_out_call) == [old_version]
