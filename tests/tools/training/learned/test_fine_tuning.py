"""`train --from` learns new data and keeps the base model's behavior on other sounds."""

from dataclasses import replace

import pytest

from shoutwatch.detection.bundle import load_bundle
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.models.families import load_model
from shoutwatch_tools.training.learned.data import TrainingData
from shoutwatch_tools.training.learned.fine_tuning import fine_tune_model
from shoutwatch_tools.training.learned.recipe import TrainingRecipe

RECIPE = TrainingRecipe(step_count=60, fine_tuning_scene_count=250)


@pytest.fixture(scope="module")
def base():
    return load_model(load_bundle("default"))


def load_data(corpus, label_by_kind):
    """Return 20 clips of each kind of the dev split, with the given label."""
    all_clips, clips = read_manifest(corpus / "dev.csv"), []
    for kind, label in label_by_kind.items():
        matching = [
            clip for clip in all_clips if clip.kind == kind and clip.path.stat().st_size < 2e4
        ]
        clips += [replace(c, label=label) for c in matching[:: len(matching) // 20 + 1]]
    return TrainingData.load(clips, [], RECIPE)


def test_learns_new_data_and_reports_the_change(corpus, base, caplog):
    caplog.set_level("INFO")
    data = load_data(corpus, {"siren": "scream", "household": "other"})
    model = fine_tune_model(base, data, RECIPE, "sirens")
    (misses,) = (r.args for r in caplog.records if r.args[:2] == ("your held-out clips", "misses"))
    assert misses[3] < misses[2]
    false_alerts = model.trained_on["base_comparison"]["false_alerts"]
    assert false_alerts["model"] <= 1.5 * false_alerts["base"] + 5
    assert (model.front_end, model.loudness) == (base.front_end, base.loudness)
    assert not model.trained_on["open_terms_only"]


def test_swapped_labels_do_little_harm_or_are_refused(corpus, base):
    data = load_data(corpus, {"curated-scream": "other", "baby": "scream"})
    misses = fine_tune_model(base, data, RECIPE, "swapped").trained_on["base_comparison"]["misses"]
    assert misses["model"] < 1.25 * misses["base"]
    with pytest.raises(ShoutwatchError, match="was not written: it has"):
        fine_tune_model(base, data, replace(RECIPE, replay_weight=0, anchor_weight=0), "swapped")
