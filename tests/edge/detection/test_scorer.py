import numpy as np

from shoutwatch.detection.scorer import NO_SCORE, compute_block_scores

CLASSES = ["shout", "scream", "speech", "other"]


def test_score_is_min_margin_over_selected_frames():
    low_energy_frames, high_energy_frames = (
        [[50, 50, 0, 0]] * 3,
        [[4, 1, 0, 3], [6, 1, 2, 1], [5, 1, 1, 2]],
    )
    scores, selected = compute_block_scores(
        np.array([low_energy_frames + high_energy_frames], float),
        np.array([[0, 0, 0, 9, 9, 9]]),
        CLASSES,
    )
    assert selected.tolist() == [[False] * 3 + [True] * 3]
    assert scores.tolist() == [[3, -1]]


def test_skipping_hmm_preserves_alerting_scores():
    rng = np.random.default_rng(0)
    frames = rng.normal(size=(500, 6, 4)) + rng.normal(size=(500, 1, 4))
    energy = rng.normal(size=(500, 6))
    exact = compute_block_scores(frames, energy, CLASSES)[0]
    skipped = compute_block_scores(frames, energy, CLASSES, select_above=1.0)[0]
    alerting = np.maximum(exact, skipped) >= 1
    assert alerting.any()
    assert (exact != skipped).any()
    assert np.array_equal(exact[alerting], skipped[alerting])


def test_missing_label_gets_no_score():
    scores, _ = compute_block_scores(
        np.array([[[3.0, 1.0]]]), np.zeros((1, 1)), ["scream", "other"]
    )
    assert scores.tolist() == [[NO_SCORE, 2]]
