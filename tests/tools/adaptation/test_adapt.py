import json
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import soundfile
from scipy.optimize import approx_fprime

from rigs.false_alarm import synthesize_false_alarm
from rigs.real_audio import add_noise, collect_scores, detect_alerts, load_recordings, make_segments
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.loudness import MAX_PENALTY
from shoutwatch.detection.runtime import RUNTIMES
from shoutwatch_tools.adaptation.false_negatives import ConstraintLoss, ScoreConstraint
from shoutwatch_tools.cli import main
from shoutwatch_tools.models.families import load_model
from shoutwatch_tools.models.learned.held_out import PeakBlocks

# `adapt` allows 2.5 percentage points on its own scenes, and one of these shouts is nearly 1.
MAX_RECALL_LOSS = 0.04

# `adapted_bundle` comes from a process of its own, which keeps the full amounts of audio.
pytestmark = pytest.mark.usefixtures("fast_adapt")


def add_background(sound, seed=0):
    audio = synthesis.synthesize_room_noise(5, seed)
    audio[2 * RATE_HZ :][: len(sound)] += sound
    return audio


def write_site_clips(directory, label, sounds):
    (directory / label).mkdir(parents=True)
    for seed, sound in enumerate(sounds):
        soundfile.write(directory / label / f"{seed}.wav", add_background(sound, seed), RATE_HZ)
    return str(directory)


def compute_margin(model, sound):
    detector = Detector(load_bundle(model))
    return collect_scores(detector, [add_background(sound, 99)]).max() - detector.threshold


@cache
def compute_recalls(model, corpus):
    """Return the fractions of real shouts and screams that alert, by sensitivity."""
    detector = Detector(load_bundle(model), loudness=False)
    sounds = (
        load_recordings(corpus, 118, label="shout"),
        load_recordings(corpus, 150, label="scream"),
    )
    peaks = [
        [collect_scores(detector, [x]).max() for x in make_segments(values, 0, 1.5)]
        for values in sounds
    ]
    thresholds = np.array(list(detector.bundle.thresholds.values()))[:, None]
    return np.array([(values >= thresholds).mean(1) for values in peaks])


def compute_recall_loss(model, corpus):
    return (compute_recalls("default", corpus) - compute_recalls(model, corpus)).max()


@pytest.fixture(scope="module")
def adapted_bundle(tmp_path_factory):
    """The directory of `default`, adapted without torch to four variants of the false alarm."""
    directory = tmp_path_factory.mktemp("adapted")
    data = write_site_clips(directory / "site", "other", map(synthesize_false_alarm, range(4)))
    script = "import sys; from shoutwatch_tools.cli import main; "
    script += "assert main() == 0 and 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "adapt", data, "--out", directory / "model"]
    assert "before" in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return directory / "model"


def test_suppresses_false_alarm_without_torch(adapted_bundle, corpus):
    unseen = synthesize_false_alarm(9)
    assert compute_margin("default", unseen) > 0 > compute_margin(adapted_bundle, unseen)
    assert compute_margin(adapted_bundle, synthesis.synthesize_scream()) > 0
    assert compute_recall_loss(adapted_bundle, corpus) <= MAX_RECALL_LOSS


def test_evaluate_applies_marks_at_chosen_sensitivity(adapted_bundle, tmp_path, capsys):
    data_directory = write_site_clips(tmp_path, "other", [synthesize_false_alarm(9)])
    command = ["evaluate", "--json", data_directory, f"--model={adapted_bundle}"]
    highest_scores = []
    for sensitivity in 3, 5:
        assert main([*command, f"--sensitivity={sensitivity}"]) == 0
        (model,) = json.loads(capsys.readouterr().out)["models"]
        highest_scores.append(model["false_alerts"]["highest_score"])
    assert highest_scores[1] < highest_scores[0]


def test_marks_leave_graphs_unchanged(adapted_bundle):
    original, adapted = (load_bundle(model).graphs for model in ("default", adapted_bundle))
    assert set(adapted) == set(RUNTIMES)
    assert all(adapted[x].read_bytes() == original[x].read_bytes() for x in RUNTIMES)


def test_second_adaptation_keeps_first_and_recall_limit(adapted_bundle, tmp_path, corpus):
    second = tmp_path / "second"
    data_directory = write_site_clips(tmp_path / "two", "other", [synthesis.synthesize_beeps()])
    assert main(["adapt", data_directory, f"--model={adapted_bundle}", f"--out={second}"]) == 0
    assert (
        compute_margin(second, synthesize_false_alarm(9))
        < 0
        < compute_margin(second, synthesis.synthesize_scream())
    )
    assert compute_recall_loss(second, corpus) <= MAX_RECALL_LOSS


def test_raises_missed_score_without_more_false_alerts(tmp_path):
    data_directory, output_directory = (
        write_site_clips(tmp_path / "site", "shout", map(synthesis.synthesize_speech, range(3))),
        tmp_path / "model",
    )
    assert main(["adapt", data_directory, "--out", str(output_directory)]) == 0
    assert (
        compute_margin(output_directory, synthesis.synthesize_speech(9))
        > compute_margin("default", synthesis.synthesize_speech(9)) + 1
    )
    before, after = (
        (model.held_out.negatives.score_scenes(model.mixtures) >= model.thresholds[3]).sum()
        for model in map(load_model, map(load_bundle, ("default", output_directory)))
    )
    assert after <= before


def test_suppression_preserves_site_screams(tmp_path):
    write_site_clips(tmp_path / "site", "other", map(synthesize_false_alarm, range(2)))
    data_directory, output_directory = (
        write_site_clips(tmp_path / "site", "scream", [synthesis.synthesize_scream()]),
        tmp_path / "model",
    )
    assert main(["adapt", data_directory, "--out", str(output_directory)]) == 0
    assert (
        compute_margin(output_directory, synthesize_false_alarm(9))
        < 0
        < compute_margin(output_directory, synthesis.synthesize_scream(seed=9))
    )


def test_adapting_to_speech_changes_no_score(tmp_path):
    data_directory, output_directory = (
        write_site_clips(tmp_path / "site", "speech", map(synthesis.synthesize_speech, range(2))),
        tmp_path / "model",
    )
    assert main(["adapt", data_directory, "--out", str(output_directory)]) == 0
    original, adapted = map(load_bundle, ("default", output_directory))
    assert not adapted.has_marks and adapted.thresholds == original.thresholds
    assert adapted.graphs["tflite"].read_bytes() == original.graphs["tflite"].read_bytes()


def test_rejects_adaptation_that_loses_recall(tmp_path, corpus, capsys):
    """The false alarms are real screams, as from a TV."""
    screams = [
        x[: 3 * RATE_HZ] for x in make_segments(load_recordings(corpus, 12, label="scream"), 20, 0)
    ]
    data_directory = write_site_clips(tmp_path / "site", "other", screams)
    assert main(["adapt", data_directory, "--out", str(tmp_path / "model")]) == 1
    stderr = capsys.readouterr().err
    assert "refused: silencing these sounds would lose" in stderr and "from a TV" in stderr
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(("model", "message"), [("paper", "retrain"), ("default", "only silence")])
def test_rejects_paper_model_and_silent_data(tmp_path, capsys, model, message):
    (tmp_path / "other").mkdir()
    soundfile.write(tmp_path / "other" / "muted.wav", np.zeros(RATE_HZ), RATE_HZ)
    assert main(["adapt", str(tmp_path), "--model", model, "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("is_lower_bound", [True, False])
def test_gradient_matches_finite_differences(is_lower_bound):
    rng = np.random.default_rng(0)
    peaks = PeakBlocks(rng.normal(size=(20, 3, 6, 4)), rng.normal(size=(20, 3, 6)), np.zeros(20))
    constraint = ScoreConstraint(peaks, rng.normal(size=20), is_lower_bound, 2, 0.7)
    loss, planes = (
        ConstraintLoss(constraint, np.array([True, True, False, False])),
        rng.normal(size=(4, 2, 5)),
    )
    numeric_gradient = approx_fprime(
        planes.ravel(), lambda parameters: loss(parameters.reshape(4, 2, 5))[0], 1e-3
    )
    np.testing.assert_allclose(loss(planes)[1].ravel(), numeric_gradient, atol=5e-3)


@cache
def make_room_context(corpus):
    """Return chunks of talk and then of quiet, from which a detector learns the room's levels."""
    speech = make_segments(load_recordings(corpus, 40, kind="conversation"))
    return [*speech, add_noise(np.zeros(40 * RATE_HZ))]


def is_alerted_in_room(corpus, model, chunk, loudness=True):
    detector = Detector(load_bundle(model), loudness=loudness)
    return detect_alerts(detector, [*make_room_context(corpus), chunk])[-1]


@pytest.fixture(scope="module")
def cry(corpus):
    """A cry that alerts only because it is loud."""
    detector = Detector(load_bundle("default"))
    for chunk in make_segments(load_recordings(corpus, 50, kind="baby"), 30, 2):
        chunk = chunk.clip(-1, 1)
        detector.reset()
        margin = collect_scores(detector, [chunk]).max() - detector.threshold
        if -3.4 < margin < -1.9 and is_alerted_in_room(corpus, "default", chunk):
            assert not is_alerted_in_room(corpus, "default", chunk, loudness=False)
            return chunk
    raise AssertionError("loudness makes none of the cries alert")


@pytest.mark.parametrize("is_long_recording", [False, True])
def test_suppresses_false_alarm_caused_by_loudness(tmp_path, corpus, cry, is_long_recording):
    """From the sensor's short clip of it, or from a long recording."""
    context_chunks = make_room_context(corpus)
    (tmp_path / "other").mkdir()
    preceding_chunks = context_chunks if is_long_recording else [context_chunks[-1][: 2 * RATE_HZ]]
    soundfile.write(
        tmp_path / "other" / "cry.wav", np.concatenate([*preceding_chunks, cry]), RATE_HZ
    )
    assert main(["adapt", str(tmp_path), "--out", str(tmp_path / ".model")]) == 0
    assert not is_alerted_in_room(corpus, tmp_path / ".model", cry)


def test_voice_rejected_by_loudness_is_not_false_alarm(tmp_path, corpus, capsys):
    """An evening of TV: its shouts would alert by their sound, but are no louder than its talk."""
    speech = make_segments(load_recordings(corpus, 60, kind="conversation"))
    shouts = make_segments(load_recordings(corpus, 6, kind="shouted-speech"))
    bundle = load_bundle("default")
    max_score = bundle.thresholds[3] + MAX_PENALTY  # a clearer shout alerts at any level
    shouts = [x for x in shouts if collect_scores(Detector(bundle), [x]).max() < max_score - 1]
    loud_noise = make_segments([np.random.default_rng(0).standard_normal(6 * RATE_HZ)], 32)
    context_chunks = [
        *loud_noise,  # level lowers no score until the microphone has shown headroom
        *speech[:30],
        *(x for n, s in enumerate(shouts) for x in (s, *speech[30 + 5 * n :][:5])),
    ]
    weighted_alert_count, acoustic_alert_count = (
        detect_alerts(Detector(load_bundle("default"), loudness=use_loudness), context_chunks).sum()
        for use_loudness in (True, False)
    )
    assert weighted_alert_count == 0 < acoustic_alert_count
    (tmp_path / "other").mkdir()
    soundfile.write(tmp_path / "other" / "tv.wav", np.concatenate(context_chunks), RATE_HZ)
    assert main(["adapt", str(tmp_path), "--out", str(tmp_path / ".model")]) == 0
    row = next(line for line in capsys.readouterr().out.splitlines() if "site's sounds" in line)
    assert row.split()[-4] == "0"
