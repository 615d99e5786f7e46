"""`adapt`: fewer false alerts at one site at a bounded cost in recall, and sounds of its own."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.adaptation.false_alarms import AlertCounter, add_marks
from shoutwatch_tools.adaptation.false_negatives import fit_false_negatives
from shoutwatch_tools.adaptation.own_sounds import add_sounds, list_trainable_sounds
from shoutwatch_tools.adaptation.recordings import SiteReader
from shoutwatch_tools.corpus.clip import ALERT_LABELS, Clip, list_sound_labels
from shoutwatch_tools.corpus.fingerprints import compute_fingerprints
from shoutwatch_tools.models.learned.held_out import PeakBlocks
from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.models.learned.recall import UNADAPTED_RECALLS_KEY, get_unadapted_recalls

log = logging.getLogger(__name__)

# Suppression has failed if more than this fraction of the augmented scenes' alerts remain.
MAX_REMAINING_FRACTION = 0.75
MIN_ALERT_COUNT = 30  # fewer alerts than this give no reliable fraction
# A scene this far over the threshold, by its sound alone, is as clear as a typical real scream.
TYPICAL_SCREAM_MARGIN = 2.0
MIN_CLEAR_SCENE_COUNT = 6
REFUSAL_MESSAGE = (
    "refused: silencing these sounds would lose too many detections. They sound like real "
    "shouts or screams: listen to them, and relabel any that are. If they come from a TV "
    "or a game, no model can tell them by their sound. It helps to move the microphone "
    "away from the loudspeaker, to leave `loudness` on and the microphone's automatic gain "
    "off, or to lower the sensitivity for those hours with a schedule."
)


@dataclass(frozen=True)
class AlertCountChange:
    description: str
    scene_count: int
    alerts_before: int  # the number of those scenes that alert
    alerts_after: int


def adapt_model(
    model: LearnedModel, clips: Sequence[Clip], name: str, sensitivity: int = DEFAULT_SENSITIVITY
) -> tuple[LearnedModel, list[AlertCountChange]]:
    """Return `model` adapted to `clips` under `name`, and the changes at `sensitivity`.

    Clips of an alert label should start to alert, and clips of a new label become a sound.
    All other clips should stop alerting.
    """
    _check_adaptable(model, clips)
    own_labels = list_trainable_sounds(model, clips)
    for label in sorted({*list_sound_labels(clips)} - {*own_labels}):
        log.warning(
            "%s already has %s, which stays as it is; its clips count as other", model.name, label
        )
    trained_on = model.trained_on | {
        UNADAPTED_RECALLS_KEY: get_unadapted_recalls(model),
        "adapted_on": [*model.trained_on.get("adapted_on", []), len(clips)],
        "fingerprints": compute_fingerprints(clips, model.trained_on.get("fingerprints")),
    }
    adapted = add_sounds(replace(model, name=name, trained_on=trained_on), clips)

    reader = SiteReader(model, model.thresholds[sensitivity], seed=0)
    negatives = positives = None
    if negative_clips := [x for x in clips if x.label not in (*ALERT_LABELS, *own_labels)]:
        negatives = reader.read_scenes(negative_clips, "site's sounds")
        if _has_varied_voices(model, negatives.recorded, sensitivity):
            raise ShoutwatchError(REFUSAL_MESSAGE)
        augmented_negatives = reader.augment_scenes(negatives)
    if positive_clips := [x for x in clips if x.label in ALERT_LABELS]:
        positives = reader.read_scenes(positive_clips, "site's shouts and screams")
        augmented_positives = reader.augment_scenes(positives)
        peaks = PeakBlocks.join([positives.recorded, augmented_positives])
        adapted = fit_false_negatives(adapted, peaks, model.thresholds[sensitivity])
    threshold = adapted.thresholds[sensitivity]
    if negatives:
        # The other half of the augmented scenes shows whether suppression generalizes.
        marked, unseen = augmented_negatives[::2], augmented_negatives[1::2]
        adapted = add_marks(adapted, "false", negatives.recorded, marked, threshold)
    if positives:
        adapted = add_marks(adapted, "real", positives.recorded, augmented_positives, threshold)

    before = AlertCounter(model, sensitivity)
    after = AlertCounter(adapted, sensitivity)
    if negatives and _is_ineffective(negatives.recorded, unseen, before, after):
        raise ShoutwatchError(REFUSAL_MESSAGE)
    held_out = model.held_out
    rows = [(f"held-out {label}s", peaks, len(peaks)) for label, peaks in held_out.targets.items()]
    rows.append(("held-out other sounds", held_out.negatives, held_out.negative_scene_count))
    if negatives:
        rows.append(("this site's sounds", negatives.recorded, negatives.chunk_count))
    if positives:
        rows.append(("this site's shouts and screams", positives.recorded, positives.chunk_count))
    return adapted, [
        AlertCountChange(description, count, before.count_alerts(peaks), after.count_alerts(peaks))
        for description, peaks, count in rows
    ]


def _is_ineffective(
    recorded: PeakBlocks, unseen: PeakBlocks, before: AlertCounter, after: AlertCounter
) -> bool:
    """Return whether no alert of the `recorded` scenes has stopped, or too few of `unseen` have."""
    is_unchanged = after.count_alerts(recorded) >= before.count_alerts(recorded) > 0
    max_alert_count = MAX_REMAINING_FRACTION * max(before.count_alerts(unseen), MIN_ALERT_COUNT)
    return is_unchanged or after.count_alerts(unseen) > max_alert_count


def _has_varied_voices(model: LearnedModel, recorded: PeakBlocks, sensitivity: int) -> bool:
    """Return whether `recorded` holds many clear shouts or screams that are unlike each other.

    Marks would only memorize those. It is true if, on a copy of `model` with every second clear
    scene marked false, most of the others still alert at `sensitivity`.
    """
    threshold = model.thresholds[sensitivity]
    scenes = recorded.replace_evidence(0)
    clear = scenes[scenes.score_scenes(model.mixtures) >= threshold + TYPICAL_SCREAM_MARGIN]
    if len(clear) < MIN_CLEAR_SCENE_COUNT:
        return False
    marked = add_marks(model, "false", clear[::2], clear[::2], threshold)
    unseen = clear[1::2]
    return AlertCounter(marked, sensitivity).count_alerts(unseen) > len(unseen) / 2


def _check_adaptable(model: LearnedModel, clips: Sequence[Clip]) -> None:
    if not len(model.held_out.examples):
        raise ShoutwatchError(f"{model.name} carries no examples to adapt with; train it again")
    if not model.held_out.targets:
        raise ShoutwatchError(
            f"{model.name} carries no held-out shouts or screams, so adapting it cannot be "
            "checked; train it on recordings of at least two voices"
        )
    for clip in clips:
        if clip.label in ALERT_LABELS and clip.label not in model.mixtures:
            raise ShoutwatchError(f"{clip.path}: {model.name} was trained without {clip.label}s")
