"""Six public data sets: their file name patterns, and the label for each of their classes."""

import logging
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tqdm import tqdm

from shoutwatch.audio.files import read_audio
from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.corpus.sources import DatasetSource
from shoutwatch_tools.corpus.vocal_effort import compute_active_level_dbfs, is_scream_like

log = logging.getLogger(__name__)

MatchedFiles = Sequence[tuple[Path, re.Match[str]]]  # files, with the fields of their names

_ESC_CREDIT = "Karol Piczak and Freesound contributors"
SOURCES = (
    DatasetSource(
        "ravdess", "RAVDESS", "Livingstone and Russo", "CC BY-NC-SA 4.0", "non-commercial"
    ),
    DatasetSource(
        "emodb",
        "Berlin EmoDB",
        "Burkhardt, Paeschke, Rolfes, Sendlmeier and Weiss",
        "CC0 1.0 (as republished by audEERING)",
        "open",
    ),
    DatasetSource("emogator", "EmoGator", "Fred Buhl", "Apache-2.0", "open"),
    DatasetSource("esc10", "ESC-10", _ESC_CREDIT, "CC BY 3.0", "open"),
    DatasetSource("esc50", "ESC-50", _ESC_CREDIT, "CC BY-NC 3.0", "non-commercial"),
    DatasetSource(
        "urbansound8k",
        "UrbanSound8K",
        "Salamon, Jacoby and Bello",
        "CC BY-NC 3.0",
        "non-commercial",
    ),
    DatasetSource(
        "librispeech", "LibriSpeech", "Panayotov, Chen, Povey and Khudanpur", "CC BY 4.0", "open"
    ),
)

# Decibels above the same actor's neutral speech. Clips between the two levels are excluded.
RAVDESS_SHOUT_DB = 18.0
RAVDESS_SPEECH_DB = 7.0
_RAVDESS_SHOUT_STYLES = {"03-02", "05-02", "06-02"}  # happy, angry and fearful, at strong intensity
_EMODB_FEMALE_ACTORS = {"08", "09", "13", "14", "16"}
_EMODB_CLASSES = {
    "W": ("shout", "angry-speech", "emotion"),
    "N": ("speech", "neutral-speech", "source"),
}
_EMOGATOR_AMUSEMENT = 2
# Anger, distress, elation, fear, pain, negative surprise and triumph.
_EMOGATOR_AROUSED = {3, 11, 13, 15, 19, 27, 30}
# Adoration, awe, confusion, contentment, disappointment, disgust, interest, neutral, realisation,
# relief, sadness and sympathy.
_EMOGATOR_CALM = {1, 4, 5, 7, 9, 10, 17, 18, 21, 22, 24, 29}
_ESC10_CLASSES = {0, 1, 10, 11, 12, 20, 21, 38, 40, 41}
_ESC_KINDS = {  # by class number; the rest is "household"
    "alarm": (37,),
    "ambience": (10, 11, 12, 13, 16, 19),
    "animal": (1, 2, 3, 4, 6, 7, 8, 9, 14),
    "baby": (20,),
    "bang": (39, 48),
    "cat": (5,),
    "cough": (21, 24),
    "dog": (0,),
    "horn": (43,),
    "laugh": (26,),
    "machine": (35, 36, 40, 44, 45, 47),
    "siren": (42,),
    "tool": (41, 49),
}
# Class 2, children playing, is excluded, because it contains unlabelled shouts and screams.
_URBANSOUND_KINDS = {  # by class number
    "bang": (6,),
    "dog": (3,),
    "horn": (1,),
    "machine": (0, 5),
    "music": (9,),
    "siren": (8,),
    "tool": (4, 7),
}


def _classify_ravdess(files: MatchedFiles) -> Iterator[Clip]:
    speech_files = [(path, match) for path, match in files if match["channel"] == "01"]
    levels_dbfs = {
        path: compute_active_level_dbfs(read_audio(path))
        for path, _ in _iter_with_progress(speech_files, "RAVDESS")
    }
    neutral_levels_dbfs = defaultdict(list)
    for path, match in speech_files:
        if match["manner"] == "01-01":
            neutral_levels_dbfs[match["actor"]].append(levels_dbfs[path])
    for actor in sorted({match["actor"] for _, match in speech_files} - set(neutral_levels_dbfs)):
        log.warning("RAVDESS: actor %s has no neutral speech as a reference level", actor)
    for path, match in files:
        actor = match["actor"]
        clip = Clip(path, "other", "singing", f"ravdess-{actor}", "fm"[int(actor) % 2], "ravdess")
        if path not in levels_dbfs:
            yield clip
        elif actor in neutral_levels_dbfs:
            relative_level_db = levels_dbfs[path] - statistics.fmean(neutral_levels_dbfs[actor])
            if relative_level_db >= RAVDESS_SHOUT_DB and match["manner"] in _RAVDESS_SHOUT_STYLES:
                yield replace(clip, label="shout", kind="shouted-speech", labelled_by="level")
            elif relative_level_db <= RAVDESS_SPEECH_DB:
                kind = "neutral-speech" if match["manner"] == "01-01" else "emotional-speech"
                yield replace(clip, label="speech", kind=kind, labelled_by="level")


def _classify_emodb(files: MatchedFiles) -> Iterator[Clip]:
    for path, match in files:
        if match["emotion"] in _EMODB_CLASSES:
            label, kind, label_method = _EMODB_CLASSES[match["emotion"]]
            sex = "f" if match["actor"] in _EMODB_FEMALE_ACTORS else "m"
            yield Clip(
                path, label, kind, f"emodb-{match['actor']}", sex, "emodb", labelled_by=label_method
            )


def _classify_emogator(files: MatchedFiles) -> Iterator[Clip]:
    for path, match in _iter_with_progress(files, "EmoGator"):
        emotion = int(match["emotion"])
        speaker = f"emogator-{match['speaker']}"
        clip = Clip(path, "other", "murmur", speaker, source="emogator", labelled_by="emotion")
        if emotion == _EMOGATOR_AMUSEMENT:
            yield replace(clip, kind="laugh")
        elif emotion in _EMOGATOR_CALM:
            yield clip
        elif emotion in _EMOGATOR_AROUSED and is_scream_like(read_audio(path)):
            yield replace(clip, label="scream", kind="vocal-burst", labelled_by="acoustics")


def _find_kind(class_ids_by_kind: Mapping[str, tuple[int, ...]], class_id: int) -> str:
    return next((kind for kind, ids in class_ids_by_kind.items() if class_id in ids), "")


def _classify_esc50(files: MatchedFiles) -> Iterator[Clip]:
    for path, match in files:
        class_id = int(match["class"])
        source = "esc10" if class_id in _ESC10_CLASSES else "esc50"
        yield Clip(path, "other", _find_kind(_ESC_KINDS, class_id) or "household", source=source)


def _classify_urbansound(files: MatchedFiles) -> Iterator[Clip]:
    for path, match in files:
        if kind := _find_kind(_URBANSOUND_KINDS, int(match["class"])):
            yield Clip(path, "other", kind, source="urbansound8k")


def _classify_librispeech(files: MatchedFiles) -> Iterator[Clip]:
    for path, match in files:
        root = path.resolve().parent.parent.parent.parent
        sex = _read_speaker_sexes(root).get(match["reader"], "")
        yield Clip(path, "speech", "read-speech", f"libri-{match['reader']}", sex, "librispeech")


@cache
def _read_speaker_sexes(root: Path) -> dict[str, str]:
    """Return the sex of each LibriSpeech reader, from SPEAKERS.TXT in `root`."""
    path = root / "SPEAKERS.TXT"
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    rows = re.findall(r"^(\d+) *\| *([FM])", text, re.MULTILINE)
    return {reader: sex.lower() for reader, sex in rows}


def _iter_with_progress(files: MatchedFiles, title: str) -> Iterator[tuple[Path, re.Match[str]]]:
    return iter(tqdm(files, title, unit="file", delay=1, disable=None))


@dataclass(frozen=True)
class PublicDataset:
    title: str
    pattern: str  # a regular expression for the end of a file's path
    classify: Callable[[MatchedFiles], Iterator[Clip]]
    has_near_duplicates: bool = False  # many near-identical clips of each speaker or recording


PUBLIC_DATASETS = (
    PublicDataset(
        "RAVDESS",
        r"/03-(?P<channel>0[12])-(?P<manner>0[1-8]-0[12])-0[12]-0[12]-(?P<actor>\d\d)\.(wav|flac)",
        _classify_ravdess,
    ),
    PublicDataset(
        "EmoDB", r"/(?P<actor>\d\d)[ab]\d\d(?P<emotion>[WLEAFTN])[a-z]\.wav", _classify_emodb
    ),
    PublicDataset(
        "EmoGator",
        r"/000(?P<speaker>\d{3})-(?P<emotion>\d\d)-[123]\.mp3",
        _classify_emogator,
        has_near_duplicates=True,
    ),
    PublicDataset("ESC-50", r"/[1-5]-\d+-[A-Z]-(?P<class>[1-4]?\d)\.wav", _classify_esc50),
    PublicDataset(
        "UrbanSound8K",
        r"/fold\d+/\d+-(?P<class>\d)-\d+-\d+\.wav",
        _classify_urbansound,
        has_near_duplicates=True,
    ),
    PublicDataset(
        "LibriSpeech",
        r"/(?P<reader>\d+)/\d+/(?P=reader)-\d+-\d{4}\.flac",
        _classify_librispeech,
        has_near_duplicates=True,
    ),
)
