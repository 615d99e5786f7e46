"""The site model's arithmetic and its bounds, on the features that `default` carries."""

from dataclasses import replace

import numpy as np
import pytest

from shoutwatch.detection import site_model
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.events import BlockFeatures
from shoutwatch.detection.site_model import fit_site_model, select_exemplars
from shoutwatch.detection.site_reference import load_site_reference

REFERENCE = load_site_reference(load_bundle("default"))


def make_resident(seed, block_count=12, noise_seed=0):
    """Return blocks around one point that is far from the shouts and screams."""
    center = np.random.default_rng(seed).normal(size=len(REFERENCE.mean))
    noise = np.random.default_rng([seed, noise_seed]).normal(0, 0.5, (block_count, len(center)))
    return BlockFeatures(REFERENCE.mean + center + noise, np.ones(block_count))


def list_held_out_episodes(label, count):
    scenes = REFERENCE.held_out[label]
    margins = scenes.scores - REFERENCE.thresholds[3]
    indices = np.flatnonzero(margins.max(axis=1) >= 0)[:count]
    return [BlockFeatures(scenes.vectors[index], margins[index]) for index in indices]


def compute_recall_losses(model, label):
    """Return the loss at each sensitivity, with and without evidence from loudness."""
    scenes = REFERENCE.held_out[label]
    losses = []
    for sensitivity, threshold in REFERENCE.thresholds.items():
        penalties = model.compute_penalties(np.concatenate(scenes.vectors), sensitivity)
        for evidence in range(4):
            before = scenes.scores + evidence
            after = before - penalties.reshape(before.shape)
            recalls = [(scores.max(axis=1) >= threshold).mean() for scores in (before, after)]
            losses.append(recalls[0] - recalls[1])
    return np.array(losses)


def test_lowers_similar_blocks_and_few_unrelated_ones():
    model = fit_site_model(REFERENCE, [make_resident(1)])
    assert model.compute_penalties(make_resident(1, noise_seed=1).vectors, 3).min() > 1
    # Some random points resemble the resident by chance.
    unrelated = np.concatenate([make_resident(seed, 1).vectors for seed in range(2, 502)])
    assert (model.compute_penalties(unrelated, 3) > 0).mean() < 0.15
    assert not model.limited_sensitivities


def test_learns_several_residents_together():
    model = fit_site_model(REFERENCE, [make_resident(1, 900), make_resident(2), make_resident(3)])
    for seed in (1, 2, 3):
        assert np.median(model.compute_penalties(make_resident(seed, 12, 1).vectors, 3)) > 1


@pytest.mark.parametrize(
    ("marked_label", "count"), [("scream", 3), ("scream", 200), ("shout", 200)]
)
def test_bounds_recall_loss_over_all_marks(marked_label, count):
    """Marking the very scenes that the bound is computed on is the worst case."""
    model = fit_site_model(REFERENCE, list_held_out_episodes(marked_label, count))
    for label, scenes in REFERENCE.held_out.items():
        assert compute_recall_losses(model, label).max() <= scenes.max_recall_loss + 1e-9 <= 0.0251
    assert 3 in model.limited_sensitivities or count < 200


def test_bound_covers_marks_of_adapt_and_of_sensor_together():
    episodes = list_held_out_episodes("scream", 200)
    adapted_reference = replace(REFERENCE, marks={"false": BlockFeatures.join(episodes[:100])})
    model = fit_site_model(adapted_reference, episodes[100:])
    max_loss = REFERENCE.held_out["scream"].max_recall_loss
    assert 0 < compute_recall_losses(model, "scream").max() <= max_loss + 1e-9


@pytest.mark.parametrize("sensitivity", REFERENCE.thresholds)
def test_penalty_leaves_clear_block_at_threshold(sensitivity):
    resident = make_resident(1)
    exaggerated = REFERENCE.mean + 10 * (resident.vectors - REFERENCE.mean)
    penalties = fit_site_model(REFERENCE, [resident]).compute_penalties(exaggerated, sensitivity)
    threshold = REFERENCE.thresholds[sensitivity]
    clear_score = max(threshold, REFERENCE.thresholds[3]) + site_model.CLEAR_MARGIN
    np.testing.assert_allclose(clear_score - penalties, threshold, atol=1e-5)


def test_real_mark_protects_similar_blocks():
    resident = make_resident(1)
    voice = replace(
        resident, vectors=resident.vectors + 0.8 * make_resident(2).vectors - 0.8 * REFERENCE.mean
    )
    assert fit_site_model(REFERENCE, [resident]).compute_penalties(voice.vectors[6:], 3).min() > 1
    model = fit_site_model(REFERENCE, [resident[:6]], [voice[:6]])
    assert not model.compute_penalties(voice.vectors[6:], 3).any()
    assert model.compute_penalties(resident.vectors[6:], 3).min() > 1


def test_real_marks_alone_lower_nothing():
    model = fit_site_model(REFERENCE, [], [make_resident(1)])
    assert not model.compute_penalties(make_resident(1).vectors, 3).any()


def test_exemplar_limit_keeps_best_blocks_of_every_episode():
    episodes = [BlockFeatures(np.zeros((3, 2)), np.array(x)) for x in ([7, 9, 8], [1, 0, 2])]
    assert select_exemplars(episodes, 3).margins.tolist() == [9, 2, 8]
