"""Simulated homes, and the loudness weights and thresholds that are fitted to them."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.loudness import compute_score_change
from shoutwatch.detection.loudness_weights import LEVEL_INPUT_COUNT
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.augment.effects import compute_active_rms
from shoutwatch_tools.augment.homes import HomeMixer
from shoutwatch_tools.augment.signal_chains import SignalChain
from shoutwatch_tools.corpus.clip import read_clips
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.corpus.split import assign_group_folds, split_by_group
from shoutwatch_tools.models.families import load_model
from shoutwatch_tools.training.learned import loudness
from shoutwatch_tools.training.learned.dataset import TrainingSound
from shoutwatch_tools.training.learned.recipe import TrainingRecipe
from shoutwatch_tools.training.learned.scored_homes import (
    create_home_mixer,
    read_homes,
    score_homes,
    write_homes,
)
from shoutwatch_tools.training.learned.sound_labels import add_sound_labels

NO_REVERB = np.eye(1, 16, dtype="f")


@pytest.fixture(scope="module")
def validation(corpus):
    return split_by_group(read_manifest(corpus / "train.csv"), 0.15)[1]


@pytest.fixture(scope="module")
def model():
    return load_model(load_bundle("default"))


@pytest.fixture(scope="module")
def homes(validation, model):
    clips, recipe = validation[::5], TrainingRecipe(home_duration_s=800, max_home_count=3)
    return score_homes(model, clips, read_clips(clips), NO_REVERB, recipe)


def compute_level_db(audio, start_s, end_s):
    return 20 * np.log10(
        compute_active_rms(audio[round(start_s * RATE_HZ) : round(end_s * RATE_HZ)])
    )


def test_home_events_are_louder_in_the_room():
    sounds = {"speech": [synthesis.synthesize_speech()], "scream": [synthesis.synthesize_scream()]}
    backgrounds = [synthesis.synthesize_room_noise(5)]
    home, levels = HomeMixer(sounds, backgrounds, NO_REVERB, np.random.default_rng(0)).mix(1200), {}
    for event in home.target_events:
        level_db = compute_level_db(home.audio, event.start_s, event.end_s)
        levels.setdefault(event.location, []).append(level_db)
    assert np.median(levels["room"]) > max(np.median(levels["next"]), np.median(levels["tv"])) + 10
    assert len(home.audio) == home.segments[-1].end_s * RATE_HZ


@pytest.mark.parametrize(
    ("dynamics", "min_db", "max_db"),
    [("plain", 29, 31), ("compressor", 4, 20), ("levelling", -1, 8)],
)
def test_chain_compresses_a_30_db_step(dynamics, min_db, max_db):
    rng = np.random.default_rng(0)
    audio = rng.standard_normal(40 * RATE_HZ, "f") * np.float32([0.005, 0.158]).repeat(20 * RATE_HZ)
    output = SignalChain(dynamics).apply(audio, rng)
    assert min_db < compute_level_db(output, 38, 40) - compute_level_db(output, 18, 20) < max_db


def test_homes_use_weak_labels_if_there_are_no_others():
    sounds = [
        TrainingSound(synthesis.synthesize_scream(), "scream", "", 1, 0, has_weak_label=True),
        TrainingSound(synthesis.synthesize_speech(), "speech", "", 1, 0),
    ]
    assert create_home_mixer(sounds, NO_REVERB, np.random.default_rng(0)).mix(200).target_events


def test_validation_folds_are_disjoint_and_have_shouts(validation):
    pairs = list(zip(validation, assign_group_folds(validation, 3), strict=True))
    assert len({(clip.group, fold) for clip, fold in pairs}) == len({c.group for c in validation})
    assert {clip.sex for clip in validation if clip.label == "shout"} >= {"f", "m"}
    assert min(np.bincount([fold for clip, fold in pairs if clip.label == "shout"])) >= 15


def test_stored_homes_are_read_for_their_own_model_only(homes, model, tmp_path):
    write_homes(tmp_path / "homes.npz", homes, model)
    restored = read_homes(tmp_path / "homes.npz", model)[1]
    np.testing.assert_allclose(restored.margins, homes[1].margins, atol=1 / 32)
    assert (restored.target_events, restored.chain) == (homes[1].target_events, homes[1].chain)
    with pytest.raises(ShoutwatchError, match="not scored by open"):
        read_homes(tmp_path / "homes.npz", load_model(load_bundle("open")))


def test_gradient_matches_finite_differences(homes, model):
    groups, weights = loudness._group_blocks(loudness.replay_homes(model, homes)), model.loudness
    groups = groups._replace(evidence=type(groups.evidence)(*map(np.float64, groups.evidence)))
    prior = replace(weights, rows=weights.rows / 2)

    def compute_loss(biases):
        rows = np.column_stack([weights.rows[:, :-1], biases])
        return loudness._compute_loss(groups, replace(weights, rows=rows), prior, 4.0)

    expected = approx_fprime(weights.rows[:, -1], lambda biases: compute_loss(biases)[0], 1e-6)
    gradient = compute_loss(weights.rows[:, -1])[1][:-1].reshape(weights.rows.shape)
    np.testing.assert_allclose(gradient[:, -1], expected, rtol=0.02, atol=0.02)


def test_new_class_starts_with_the_loudness_weights_of_other(model):
    extended = replace(model, mixtures={**model.mixtures, "new": model.mixtures["other"]})
    old, prior = model.loudness, loudness.create_prior_weights(extended)
    assert prior.classes == (*old.classes, "new")
    np.testing.assert_equal(prior.rows[-2], prior.rows[old.classes.index("other")])
    np.testing.assert_equal(np.delete(np.delete(prior.rows, -2, 0), -2, 1), old.rows)


def test_fit_rewards_level_and_orders_thresholds(homes, model):
    unfitted = replace(model, sounds={}, loudness=None)
    fitted = add_sound_labels(loudness.fit_loudness(unfitted, homes), homes)
    assert fitted.loudness.rows[:, :LEVEL_INPUT_COUNT].min() >= 0
    changes = {"room": [], "tv": []}
    for trial in loudness.replay_homes(model, homes):
        change = compute_score_change(fitted.loudness, trial.evidence)
        for event in trial.scored_events:
            changes.get(event.location, []).extend(change[trial.get_blocks(event)])
    assert np.mean(changes["room"]) > np.mean(changes["tv"]) + 1
    for thresholds in fitted.thresholds, fitted.sounds["baby_cry"].thresholds:
        assert list(thresholds.values()) == sorted(thresholds.values(), reverse=True)
