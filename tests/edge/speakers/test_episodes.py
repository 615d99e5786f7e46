"""Evidence across events, in the sensor's post-processor and in a recording."""

from types import SimpleNamespace

import numpy as np
import pytest

from rigs.voices import enroll_screams, synthesize_voice
from shoutwatch.config import load_config
from shoutwatch.sensor.postprocessing import PostProcessor
from shoutwatch.speakers.episode import RecordingMatcher
from shoutwatch.speakers.matcher import SpeakerMatcher


@pytest.fixture(scope="module")
def voices_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("enrolled") / "voices"
    for name in "ana", "ben":
        enroll_screams(directory, name)
    return directory


@pytest.fixture(scope="module")
def marginal_scream(voices_directory):
    """Ana's scream, with just enough noise added that it is not named on its own."""
    matcher = SpeakerMatcher(voices_directory)
    scream = synthesize_voice("ana")
    noise = np.random.default_rng(0).normal(0, scream.std(), len(scream))
    noisy_screams = (scream + gain * noise for gain in np.geomspace(0.05, 20, 60))
    return next(sound for sound in noisy_screams if not matcher.match(sound, "scream").speaker)


def process_events(voices_directory, events):
    """Return the `speaker` of each (episode, samples) in `events`."""
    settings = load_config(
        None, {"state": str(voices_directory.parent), "speakers": str(voices_directory)}
    )
    payloads = []
    processor = PostProcessor(settings, payloads.append)
    for episode, samples in events:
        processor.submit({"event_type": "scream", "episode": episode}, samples, samples)
    processor.finish()
    processor.run()
    return [payload["speaker"] for payload in payloads]


def test_evidence_accumulates_within_one_episode_only(voices_directory, marginal_scream):
    events = [("first", marginal_scream)] * 3 + [("second", marginal_scream)]
    first, _, third, after_reset = process_events(voices_directory, events)
    assert (first, third, after_reset) == (None, "ana", None)


def test_gap_in_recording_starts_new_episode(voices_directory, marginal_scream):
    matcher = RecordingMatcher(SpeakerMatcher(voices_directory))
    events = [SimpleNamespace(label="scream", alert_s=alert_s) for alert_s in (5, 55, 105, 165)]
    speakers = [matcher.match_event(marginal_scream, event).speaker for event in events]
    assert speakers[2:] == ["ana", None]


def test_each_speaker_of_an_episode_gets_their_own_name(voices_directory):
    speakers = ["ana", "ana", "ben", "ana", "stranger", "ben"]
    events = [("episode", synthesize_voice(name)) for name in speakers]
    assert process_events(voices_directory, events) == ["ana", "ana", "ben", "ana", None, "ben"]
