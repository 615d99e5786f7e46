"""End to end: a voice is played into ALSA, and its speaker's name is read from MQTT."""

import numpy as np

from rigs.microphone import mix_with_room_noise
from rigs.site import SensorSite
from rigs.voices import enroll_screams, load_held_out_actors, run_enroll, synthesize_voice
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Ended
from shoutwatch.scanning import run_detector
from shoutwatch.speakers.matcher import SpeakerMatcher


def make_playback_audio(sound):
    return mix_with_room_noise(0.5 * sound / np.abs(sound).max(), gap_s=6)


def has_single_event(sound):
    outputs = run_detector(Detector(load_bundle("default")), [make_playback_audio(sound)])
    return sum(isinstance(output, Ended) for output in outputs) == 1


def capture_alert_and_end(site, sound, *flags):
    site.microphone.play(make_playback_audio(sound), wait=False)
    site.start_sensor(*flags)
    (ended,) = site.watcher.wait_for_payloads("ended")
    (alert,) = site.watcher.wait_for_payloads("alert")
    return alert, ended


def assert_named_without_delay(tmp_path, voices_directory, sound, name):
    with (
        SensorSite(tmp_path / "plain") as baseline_site,
        SensorSite(tmp_path / "named") as speaker_site,
    ):
        baseline_alert, baseline_ended = capture_alert_and_end(baseline_site, sound)
        alert, ended = capture_alert_and_end(speaker_site, sound, "--speakers", voices_directory)
        published = [
            (topic, str(payload)) for topic, _, payload in speaker_site.watcher.get_messages()
        ]
    assert "speaker" not in baseline_ended
    assert (ended["id"], ended["speaker"]) == (alert["id"], name)
    assert alert["alert_s"] == baseline_alert["alert_s"]
    assert alert["score"] == baseline_alert["score"]
    assert [topic for topic, text in published if repr(name) in text] == ["shoutwatch/yard/ended"]


def test_publishes_speaker_of_synthetic_scream(tmp_path):
    for name in "ana", "ben":
        enroll_screams(tmp_path / "voices", name)
    assert_named_without_delay(tmp_path, tmp_path / "voices", synthesize_voice("ana"), "ana")


def test_publishes_speaker_of_held_out_shout(tmp_path, corpus):
    actors = load_held_out_actors(corpus)
    for name in sorted(actors)[:5]:
        assert run_enroll(tmp_path / "voices", name, *actors[name].enrollment_paths) == 0
    # Not every shout is named, so this takes the highest score. docs/speaker-accuracy.md has rates.
    matcher = SpeakerMatcher(tmp_path / "voices")
    shouts = [(name, shout) for name in sorted(actors)[:5] for shout in actors[name].test_shouts]
    shouts = [(name, shout) for name, shout in shouts if has_single_event(shout)]
    name, shout = max(shouts, key=lambda pair: matcher.match(pair[1], "shout").scores[pair[0]])
    assert_named_without_delay(tmp_path, tmp_path / "voices", shout, name)
