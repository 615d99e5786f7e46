"""Splits clips into parts that have no speaker and no recording in common."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence

from shoutwatch_tools.corpus.clip import Clip


def split_by_group(
    clips: Sequence[Clip], validation_fraction: float = 0.2, seed: int = 0
) -> tuple[list[Clip], list[Clip]]:
    """Return (train, validation), with about `validation_fraction` of each stratum held out.

    A stratum is a combination of source, label and sex. No `Clip.group` is divided. Every label
    keeps training clips, so a label with one group has no validation clips. A label with more
    groups has some, unless another label needs those groups for training.
    """
    groups = [clip.group for clip in clips]
    strata: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    labels: dict[str, Counter[str]] = defaultdict(Counter)
    for clip, group in zip(clips, groups, strict=True):
        strata[clip.source, clip.label, clip.sex][group] += 1
        labels[clip.label][group] += 1
    held_out = _HeldOutGroups(labels)
    assigned: set[str] = set()
    rng = random.Random(seed)
    # Strata with few groups come first, since larger ones can compensate for their choices.
    for key in sorted(strata, key=lambda key: (len(strata[key]), key)):
        sizes = strata[key]
        held_out_count = sum(sizes[group] for group in held_out.groups & set(sizes))
        remaining_count = validation_fraction * sizes.total() - held_out_count
        unassigned = sorted(set(sizes) - assigned)
        for group in rng.sample(unassigned, len(unassigned)):
            if sizes[group] / 2 < remaining_count and held_out.try_add(group):
                remaining_count -= sizes[group]
        assigned.update(unassigned)
    for _, sizes in sorted(labels.items()):
        if validation_fraction > 0 and held_out.groups.isdisjoint(sizes):
            for _, group in sorted((size, group) for group, size in sizes.items()):
                if held_out.try_add(group):
                    break
    return (
        [clip for clip, group in zip(clips, groups, strict=True) if group not in held_out.groups],
        [clip for clip, group in zip(clips, groups, strict=True) if group in held_out.groups],
    )


def assign_group_folds(clips: Sequence[Clip], fold_count: int) -> list[int]:
    """Return a fold index for each clip, balancing labels and kinds without dividing a group."""
    clips_by_group: dict[str, list[Clip]] = defaultdict(list)
    for clip in clips:
        clips_by_group[clip.group].append(clip)
    fold_class_counts: list[Counter[str]] = [Counter() for _ in range(fold_count)]
    class_counts = Counter(map(_get_class_name, clips))
    folds = {}
    for group in sorted(clips_by_group, key=lambda group: (-len(clips_by_group[group]), group)):
        group_class_counts = Counter(map(_get_class_name, clips_by_group[group]))
        rarest_class = min(group_class_counts, key=class_counts.__getitem__)
        loads = [(counts[rarest_class], counts.total()) for counts in fold_class_counts]
        folds[group] = loads.index(min(loads))
        fold_class_counts[folds[group]] += group_class_counts
    return [folds[clip.group] for clip in clips]


def _get_class_name(clip: Clip) -> str:
    return clip.kind if clip.label == "other" else clip.label


class _HeldOutGroups:
    """The validation groups, which never include the last training group of a label."""

    def __init__(self, labels: dict[str, Counter[str]]) -> None:
        self.groups: set[str] = set()
        self._training_groups = [set(groups) for groups in labels.values()]

    def try_add(self, group: str) -> bool:
        """Hold out `group` and return True, unless it is the last training group of some class."""
        if any(training_groups == {group} for training_groups in self._training_groups):
            return False
        for training_groups in self._training_groups:
            training_groups.discard(group)
        self.groups.add(group)
        return True
