"""Speaker trials: disjoint sets of enrolment and test clips."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from shoutwatch.errors import ShoutwatchError
from shoutwatch.speakers.voices import KINDS
from shoutwatch_tools.corpus.clip import Clip

FOLD_COUNT = 2
PARTITION_COUNT = 3  # a speaker's clips are partitioned by sentence, if known, or else by index
# The range of the number of speakers that are held out of one source.
MIN_SPEAKERS = 4
MAX_SPEAKERS = 36
MAX_UNSPLIT_SPEAKERS = 7  # so few speakers stay in one fold, since half would be too few to compare
MULTI_STYLE = "multi"

# The sentence id in the file names of RAVDESS (group 1) and EmoDB (group 2).
_SENTENCE_PATTERN = re.compile(r"(?:\d\d-){4}(\d\d)-\d\d-\d\d\.|\d\d([ab]\d\d)[A-Z][a-z]\.")


@dataclass(frozen=True)
class TrialRound:
    """Test clips to score against every enrolled speaker, all from one source and fold."""

    source: str
    fold: int
    enrollment_kind: str  # one of KINDS, or MULTI_STYLE for speech and a raised voice together
    test_kind: str
    enrollments: dict[str, list[Clip]]  # by speaker
    tests: list[Clip]


def parse_sentence_id(clip: Clip) -> str | None:
    """Return the id of the sentence in `clip`, or None if its file name has none."""
    match = _SENTENCE_PATTERN.match(clip.original or clip.path.name)
    return match and (match[1] or match[2])


def assign_folds(
    clips: Sequence[Clip], max_unsplit_speakers: int = MAX_UNSPLIT_SPEAKERS
) -> dict[str, int]:
    """Assign a fold to each speaker with enough clips for trials, stratified by source and sex."""
    sources: dict[str, dict[str, str]] = defaultdict(dict)
    for (source, _, speaker), speaker_clips in group_clips(clips).items():
        if len(speaker_clips) >= PARTITION_COUNT:
            sources[source][speaker] = speaker_clips[0].sex
    folds: dict[str, int] = {}
    small_source_count = 0
    for _, sexes in sorted(sources.items()):
        names = sorted(sorted(sexes)[:MAX_SPEAKERS], key=sexes.__getitem__)
        if len(names) > max_unsplit_speakers:
            folds |= {name: index % FOLD_COUNT for index, name in enumerate(names)}
        elif len(names) >= MIN_SPEAKERS:
            folds |= dict.fromkeys(names, small_source_count % FOLD_COUNT)
            small_source_count += 1
    return folds


def make_rounds(clips: Sequence[Clip], folds: Mapping[str, int]) -> list[TrialRound]:
    """Make a round for each source, fold, enrolment kind, test kind and test partition.

    `folds` maps speakers to folds. Clips of other speakers are ignored.
    """
    partitions_by_group: dict[tuple[str, int], dict[Clip, int]] = defaultdict(dict)
    sentence_ids = sorted(
        {sentence_id for clip in clips if (sentence_id := parse_sentence_id(clip))}
    )
    for (source, _, speaker), speaker_clips in group_clips(clips).items():
        for index, clip in enumerate(speaker_clips):
            sentence_id = parse_sentence_id(clip)
            if speaker in folds and (sentence_id or len(speaker_clips) >= PARTITION_COUNT):
                position = sentence_ids.index(sentence_id) if sentence_id else index
                partitions_by_group[source, folds[speaker]][clip] = position % PARTITION_COUNT
    return [
        trial_round
        for key, partitions in sorted(partitions_by_group.items())
        for trial_round in _iter_rounds(*key, partitions)
    ]


def require_rounds(rounds: Sequence[TrialRound]) -> None:
    """Raise a ShoutwatchError that says what data trials need, if `rounds` is empty."""
    if not rounds:
        raise ShoutwatchError(
            f"trials need {MIN_SPEAKERS} speakers from one source, with {PARTITION_COUNT} clips of "
            "one label each; name them in a `speaker` column"
        )


def _iter_rounds(source: str, fold: int, partitions: Mapping[Clip, int]) -> Iterator[TrialRound]:
    kinds = [kind for kind in KINDS if any(clip.label == kind for clip in partitions)]
    styles = [*kinds, MULTI_STYLE] if "speech" in kinds and len(kinds) > 1 else kinds
    for enrollment_kind, test_kind, partition in product(styles, kinds, range(PARTITION_COUNT)):
        raised_kind = kinds[-1] if test_kind == "speech" else test_kind
        required_labels = (
            ("speech", raised_kind) if enrollment_kind == MULTI_STYLE else (enrollment_kind,)
        )
        clips_by_speaker = defaultdict(list)
        for clip in partitions:
            if clip.label in required_labels and partitions[clip] != partition:
                clips_by_speaker[clip.speaker].append(clip)
        complete_enrollments = {
            speaker: speaker_clips
            for speaker, speaker_clips in clips_by_speaker.items()
            if len({clip.label for clip in speaker_clips}) == len(required_labels)
        }
        tests = [
            clip for clip in partitions if clip.label == test_kind and partitions[clip] == partition
        ]
        if len(complete_enrollments) > 1 and tests:
            yield TrialRound(source, fold, enrollment_kind, test_kind, complete_enrollments, tests)


def group_clips(clips: Sequence[Clip]) -> dict[tuple[str, str, str], list[Clip]]:
    """Group the voice clips that have a speaker by (source, label, speaker), in file name order."""
    groups = defaultdict(list)
    for clip in sorted(clips, key=lambda clip: clip.original or clip.path.name):
        if clip.speaker and clip.label in KINDS:
            groups[clip.source, clip.label, clip.speaker].append(clip)
    return groups
