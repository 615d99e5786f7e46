from dataclasses import replace

import numpy as np
import pytest
import soundfile
from scipy.special import logsumexp
from scipy.stats import norm

from rigs import paper_oracle as oracle
from shoutwatch.audio import synthesis
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Score, Started
from shoutwatch.detection.runtime import GraphRunner
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.cli import main
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.corpus.split import split_by_group
from shoutwatch_tools.export.bundle import write_bundle
from shoutwatch_tools.models.families import load_model
from shoutwatch_tools.models.paper.blocks import score_blocks, select_loud_frames
from shoutwatch_tools.models.paper.front_end import PaperFrontEnd
from shoutwatch_tools.models.paper.spectra import ESTIMATORS
from shoutwatch_tools.training.paper import FALSE_POSITIVE_RATES, train_paper
from shoutwatch_tools.training.thresholds import choose_thresholds

SYNTHESIZERS = {
    "shout": synthesis.synthesize_shout,
    "scream": synthesis.synthesize_scream,
    "speech": synthesis.synthesize_speech,
    "other": lambda seed: synthesis.synthesize_room_noise(2, seed),
}


def synthesize_clip(label, seed):
    sound = np.pad(SYNTHESIZERS[label](seed=seed), 4000)
    return sound + synthesis.synthesize_room_noise(3, seed + 100)[: len(sound)]


def run_detector(bundle, audio):
    detector = Detector(bundle)
    return detector.feed(audio) + detector.finish()


def list_alert_labels(bundle, audio):
    return [
        output.event.label for output in run_detector(bundle, audio) if isinstance(output, Started)
    ]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for label in SYNTHESIZERS:
        (directory / label).mkdir()
        for seed in range(5):
            soundfile.write(directory / label / f"{seed}.wav", synthesize_clip(label, seed), 16000)
    return directory


@pytest.fixture(scope="module")
def clips(data_directory):
    return read_manifest(data_directory)


@pytest.fixture(scope="module")
def bundle(data_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("bundles") / "yard"
    assert (
        main(["train", str(data_directory), "--preset", "paper", "--out", str(output_directory)])
        == 0
    )
    return load_bundle(output_directory)


def test_preset_matches_paper_configuration(bundle):
    model = load_model(bundle)

    assert model.front_end == PaperFrontEnd("lp-ex", 30, deltas=False)
    assert {label: gmm.means.shape for label, gmm in model.mixtures.items()} == dict.fromkeys(
        SYNTHESIZERS, (8, 30)
    )


def test_trained_bundle_classifies_unseen_clips(bundle):
    labels_by_input = {
        label: list_alert_labels(bundle, synthesize_clip(label, seed=50)) for label in SYNTHESIZERS
    }

    assert labels_by_input == {"shout": ["shout"], "scream": ["scream"], "speech": [], "other": []}


def test_training_block_scores_match_detector(bundle):
    model = load_model(bundle)
    audio = np.concatenate([synthesize_clip(label, seed=51) for label in SYNTHESIZERS])[:88000]

    sensor_scores = [
        max(s.shout, s.scream) for s in run_detector(bundle, audio) if isinstance(s, Score)
    ]
    training_scores = score_blocks(model.mixtures, *model.front_end.compute_features(audio))
    # The sensor scores one more block, after 1 s.

    np.testing.assert_allclose(training_scores, sensor_scores[1:], rtol=1e-2)


@pytest.mark.parametrize(
    "front_end", [PaperFrontEnd(name, 12, deltas=name == "wlp-ex") for name in ESTIMATORS], ids=str
)
def test_exported_log_likelihoods_match_scipy(clips, front_end, tmp_path):
    model = train_paper(clips, front_end)
    write_bundle(model, tmp_path / "bundle")
    speech = synthesize_clip("speech", seed=52)[4000:10000]
    audio = np.concatenate([np.zeros(4000, "f4"), speech, np.clip(50 * speech, -1, 1)])
    features, _ = oracle.compute_mfccs(audio, front_end.spectrum, 12)
    lookahead_frames = front_end.lookahead_samples // 160
    if front_end.deltas:
        features = oracle.append_deltas(features)[:-lookahead_frames]
    expected = [
        logsumexp(
            norm.logpdf(features[:, None], gmm.means, gmm.variances**0.5).sum(2), 1, gmm.weights
        )
        for gmm in model.mixtures.values()
    ]

    for runtime in ("tflite", "onnx"):
        runner = GraphRunner(load_bundle(tmp_path / "bundle").graphs[runtime])
        scores = runner.run(audio[None])["scores"][lookahead_frames:]
        np.testing.assert_allclose(scores.T, expected, rtol=5e-3, atol=0.05)


def test_trains_with_one_alert_class(clips, tmp_path):
    write_bundle(train_paper([clip for clip in clips if clip.label != "shout"]), tmp_path / "b")
    bundle = load_bundle(tmp_path / "b")

    assert bundle.classes == ("scream", "speech", "other")
    assert list_alert_labels(bundle, synthesize_clip("scream", seed=53)) == ["scream"]


def test_validation_clips_affect_only_thresholds(clips):
    named_clips = [replace(clip, speaker=clip.path.stem) for clip in clips]
    validation_clips = split_by_group(named_clips)[1]
    shout_path = next(clip.path for clip in validation_clips if clip.label == "shout")
    mislabeled_clips = [
        replace(c, path=shout_path) if c in validation_clips and c.label == "speech" else c
        for c in named_clips
    ]

    before, after = train_paper(named_clips), train_paper(mislabeled_clips)

    assert after.thresholds[3] > before.thresholds[3]
    np.testing.assert_array_equal(after.mixtures["speech"].means, before.mixtures["speech"].means)


@pytest.mark.parametrize(
    ("predicate", "message"),
    [
        (lambda clip: clip.label in ("speech", "other"), "nothing to alert on"),
        (lambda clip: clip.label in ("shout", "scream"), "must not alert"),
        (lambda clip: clip.path.stem == "0", "at least two speakers or files"),
    ],
)
def test_rejects_insufficient_data(clips, predicate, message):
    with pytest.raises(ShoutwatchError, match=message):
        train_paper(list(filter(predicate, clips)))


def test_rejects_silent_label(clips, tmp_path):
    soundfile.write(tmp_path / "silent.wav", np.zeros(48000), 16000)
    silenced = [
        replace(c, path=tmp_path / "silent.wav") if c.label == "shout" else c for c in clips
    ]

    with pytest.raises(ShoutwatchError, match="labelled shout are silent"):
        train_paper(silenced)


def test_selects_each_loud_frame_once():
    is_loud = np.arange(450) % 100 >= 60
    log_energy = 8.0 * is_loud + np.random.default_rng(0).normal(size=450)

    np.testing.assert_array_equal(select_loud_frames(log_energy), np.flatnonzero(is_loud))


def test_thresholds_match_false_positive_rates():
    other_scores = np.random.default_rng(0).normal(size=2000)
    thresholds = choose_thresholds(other_scores + 1, other_scores, FALSE_POSITIVE_RATES)

    false_positive_rates = [
        (other_scores >= thresholds[sensitivity]).mean() for sensitivity in range(1, 6)
    ]
    assert false_positive_rates == pytest.approx([0.005, 0.01, 0.02, 0.05, 0.1], abs=1e-3)


def test_thresholds_bisect_gap_and_are_non_negative():
    other_scores = np.array([-10.0])

    assert set(
        choose_thresholds(np.array([20.0]), other_scores, FALSE_POSITIVE_RATES).values()
    ) == {5.0}
    assert set(choose_thresholds(np.array([]), other_scores, FALSE_POSITIVE_RATES).values()) == {
        0.0
    }
