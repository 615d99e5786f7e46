"""`learn` and `scan --site`, on real babies and screams."""

import json

import numpy as np
import pytest
import soundfile

from rigs.real_audio import collect_scores, load_recordings, make_segments
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.cli import main
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import BlockFeatures, Ended, Score
from shoutwatch.detection.site_model import CLEAR_MARGIN, compute_max_penalty, fit_site_model
from shoutwatch.detection.site_reference import load_site_reference
from shoutwatch.learning import mark_recording
from shoutwatch.site.store import SiteStore

FLAGS = ["--no-loudness", "--sensitivity", "5"]
MAX_PENALTY = compute_max_penalty(load_bundle("default").thresholds, 5)


def find_segment(corpus, min_margin, max_margin, **filters):
    """Return the first recording whose peak score is that far over the threshold."""
    detector = Detector(load_bundle("default"), sensitivity=5, loudness=False)
    for segment in make_segments(load_recordings(corpus, 50, **filters), 20, 0.5):
        audio = np.concatenate([synthesis.synthesize_room_noise(1.92) / 4, segment.clip(-1, 1)])
        detector.reset()
        if min_margin < collect_scores(detector, [audio]).max() - detector.threshold < max_margin:
            return audio
    raise AssertionError(f"no recording of {filters} scores in that range")


def scan(capsys, path, *flags):
    capsys.readouterr()
    assert main(["scan", "--json", *FLAGS, *flags, str(path)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def learn(path, records, *flags):
    times = [str(record["alert_s"]) for record in records]
    assert main(["learn", str(path), *FLAGS, *flags, "--at", *times]) == 0


def test_marked_cry_is_suppressed_and_scream_after_it_alerts(tmp_path, corpus, capsys):
    cry = find_segment(corpus, 1, MAX_PENALTY - 0.5, kind="baby")
    scream = find_segment(corpus, 4, 99, label="scream")[round(1.9 * RATE_HZ) :]
    cry_path, both_path = tmp_path / "cry.wav", tmp_path / "both.wav"
    soundfile.write(cry_path, cry, RATE_HZ)
    soundfile.write(both_path, np.concatenate([cry, scream]), RATE_HZ)
    site = ["--site", str(tmp_path / "site")]
    alerts = scan(capsys, cry_path)
    learn(cry_path, alerts, *site)
    assert scan(capsys, cry_path, *site) == []
    suppressed = [record | {"suppressed": True} for record in alerts]
    assert scan(capsys, cry_path, *site, "--show-suppressed") == suppressed
    assert scan(capsys, both_path, *site)[0]["alert_s"] > len(cry) / RATE_HZ
    learn(cry_path, alerts, *site, "--real")
    assert scan(capsys, cry_path, *site) == alerts


def test_clear_scream_alerts_even_when_marked_false(tmp_path, corpus, capsys):
    path = tmp_path / "scream.wav"
    soundfile.write(path, find_segment(corpus, MAX_PENALTY + 0.5, 99, label="scream"), RATE_HZ)
    site = ["--site", str(tmp_path / "site")]
    learn(path, scan(capsys, path), *site)
    assert "reached its limit" in capsys.readouterr().err
    assert scan(capsys, path, *site)


def test_loud_screams_alert_after_200_screams_are_marked_false(corpus):
    """The marks are on the bundle's held-out screams, and on the very screams that are replayed."""
    bundle = load_bundle("default")
    talk = make_segments(load_recordings(corpus, 20, kind="conversation"))
    recordings = [x[: 2 * RATE_HZ] for x in load_recordings(corpus, 40, label="scream")]
    screams = [x.clip(-1, 1) for x in make_segments(recordings, over_speech_db=30, pause_s=1)]

    def play_screams(site_model):
        """Return the margin of each scream, and the features of each alert."""
        detector = Detector(bundle, site_model=site_model)
        collect_scores(detector, talk)
        outputs = [[*detector.feed(scream), *detector.finish()] for scream in screams]
        peaks = [max(x.best for x in values if isinstance(x, Score)) for values in outputs]
        features = [x.features for values in outputs for x in values if isinstance(x, Ended)]
        return np.array(peaks) - detector.threshold, features

    before, episodes = play_screams(None)
    reference = load_site_reference(bundle)
    scenes = reference.held_out["scream"]
    held_out = map(BlockFeatures, scenes.vectors, scenes.scores - bundle.thresholds[3])
    episodes = [*episodes, *(x for x in held_out if x.margins.max() >= 0)][:200]
    site_model = fit_site_model(reference, episodes)
    assert len(episodes) == 200 and 3 in site_model.limited_sensitivities
    after, _ = play_screams(site_model)
    is_clear = before >= CLEAR_MARGIN
    assert (after[is_clear] >= 0).all()
    assert is_clear.sum() >= 0.4 * (before >= 0).sum() > 10  # or the guarantee would cover few
    assert (after >= 0).sum() >= 0.9 * (before >= 0).sum()


def test_time_without_alert_marks_nothing(tmp_path, capsys):
    path = tmp_path / "demo.wav"
    soundfile.write(path, synthesis.synthesize_demo_scene()[0], RATE_HZ)
    assert main(["learn", str(path), "--at", "0:16.9", "1", "--site", str(tmp_path / "site")]) == 2
    assert "no alert at 1 s; the nearest are at" in capsys.readouterr().err
    assert not (tmp_path / "site").exists()


def test_stops_scanning_after_last_marked_event(tmp_path):
    path = tmp_path / "demo.wav"
    audio = np.pad(synthesis.synthesize_demo_scene()[0], (0, 600 * RATE_HZ))
    soundfile.write(path, audio, RATE_HZ)
    detector = Detector(load_bundle("default"))
    store = SiteStore(tmp_path / "site", detector.bundle)
    assert len(mark_recording(path, [16.9], "false", detector, store)) == len(store.marks) == 1
    assert detector.time_s < 200


@pytest.mark.parametrize("command", [[], ["run"], ["scan", "--scores", "out"], ["learn"]])
def test_url_as_argument_shows_no_password(command, capsys):
    with pytest.raises(SystemExit):
        main([*command, "rtsp://admin:se cret@camera.invalid/stream"])
    message = capsys.readouterr().err
    assert "cret" not in message and "--source URL" in message
