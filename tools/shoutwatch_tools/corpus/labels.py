"""Parses labels as users type them. The text of each ValueError is a message for the user."""

import re
import shlex
import unicodedata
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import NamedTuple

from shoutwatch.detection.labels import LABEL_PATTERN
from shoutwatch.terminal import escape_text
from shoutwatch_tools.corpus.clip import LABELS

LABEL_CHOICES_TEXT = f"{', '.join(LABELS[:-1])} or {LABELS[-1]}"
SKIP = "skip"  # a `--map` target that excludes the clip
UNLABELED = "unlabelled"  # the label of time that no clip covers, in an evaluation

_RESERVED_NAMES = {UNLABELED, "unsorted", "test", "time_s"}
# As a sound label, `yelling` would never alert, and `noise` would report the background.
_SYNONYM_PATTERN = re.compile(
    rf"(?:^|_)(?:{'|'.join(LABELS)}|yell(?!ow)|shriek|holler)"
    r"|^(?:talk|speak(?!er)|voice|conversation|noise|background|ambien|silen|quiet|normal"
    r"|negative|positive|false|not?_|non)"
)
# Directories that are often found beside recordings, and name no sound.
_GENERIC_NAME_PATTERN = re.compile(
    r"(?:(?:analysis|archived?|audio|check|clip|data|dev|discarded|download|export|file|folder"
    r"|learn|misc|model|new|original|out|output|raw|recording|sample|sound|te?mp|todo|train"
    r"|training|trash|unknown|unsure|untitled|val|validation|wav)s?[_\d]*)+"
    r"|(?:\w+_)?(?:backups?|bak|copy|old)(?:_\w+)?"
)
_MIN_SIMILARITY = 0.78  # difflib's ratio is 0.8 for five letters of which two are swapped


class LabelAndKind(NamedTuple):
    label: str
    kind: str


LabelMap = Mapping[str, LabelAndKind]  # by the user's text; "*" matches any unknown text
EMPTY_LABEL_MAP: LabelMap = {}


class LabelParser:
    """Converts the text of a cell, an Audacity label or a directory name to a label and a kind.

    `LABELS` and `sound_labels` are always accepted. With `allow_new_labels`, any other name becomes
    a new sound label and is added to `new_labels`, unless it looks like a mistake.
    """

    def __init__(
        self,
        label_map: LabelMap = EMPTY_LABEL_MAP,
        sound_labels: Collection[str] = (),
        allow_new_labels: bool = False,
    ) -> None:
        self.new_labels: list[str] = []
        self._label_map = label_map
        self._sound_labels = sound_labels
        self._allow_new_labels = allow_new_labels

    def parse(self, text: str, kind: str = "") -> LabelAndKind:
        """Parse "scream", "other: dog" or "other/dog". A `kind` overrides the kind in `text`."""
        if not text:
            raise ValueError(f"no label; write {LABEL_CHOICES_TEXT}")
        parsed = self._apply_label_map(text)
        parsed = LabelAndKind(parsed.label, kind.lower() or parsed.kind)
        if target := self._label_map.get(f"{parsed.label}:{parsed.kind}"):
            parsed = LabelAndKind(target.label, target.kind or parsed.kind)
        if parsed.label not in (*LABELS, SKIP, *self._sound_labels, *self.new_labels):
            self._validate_new_label(parsed.label, text)
            self.new_labels.append(parsed.label)
        return parsed

    def _apply_label_map(self, text: str) -> LabelAndKind:
        """Return the label and kind that `text` stands for under the user's `--map`."""
        head, kind = _split_kind(text)
        label = _normalize_label(head)
        is_known = label in LABELS or label in self._sound_labels
        if not is_known and _normalize_map_key(text) in self._label_map:
            head = text  # the user's own label contains ":" or "/"
            kind = ""
        key = _normalize_map_key(head)
        if target := self._label_map.get(key) or (not is_known and self._label_map.get("*")):
            default_kind = "" if is_known or target.label == label else key
            return LabelAndKind(target.label, kind or target.kind or default_kind)
        if label == SKIP or _normalize_label(kind) in set(LABELS) - {label}:
            raise _make_unknown_label_error(text)  # "shout/scream" is undecided
        return LabelAndKind(label, kind)

    def _validate_new_label(self, label: str, text: str) -> None:
        """Raise ValueError unless `label`, written as `text`, may name a new sound."""
        if not self._allow_new_labels:
            raise _make_unknown_label_error(text)
        if label in _RESERVED_NAMES:
            raise _make_unknown_label_error(text, f"the name {label} is reserved")
        if not LABEL_PATTERN.fullmatch(label):
            rule = "a sound of your own needs a name of 2 to 32 letters (a to z), digits or spaces"
            raise _make_unknown_label_error(text, f"{rule} that starts with a letter")
        is_confirmed = any(
            _normalize_label(key) == target.label == label
            for key, target in self._label_map.items()
        )
        if not is_confirmed and (suspicion := self._describe_suspicion(label)):
            hint = f"if it is a sound of your own, confirm it with --map {label}={label}"
            raise _make_unknown_label_error(text, f"{label} {suspicion}; {hint}")

    def _describe_suspicion(self, label: str) -> str:
        """Return why `label` is probably a mistake, or an empty string."""
        existing_labels = [*LABELS, *self._sound_labels, *self.new_labels]
        similar_labels = [
            *get_close_matches(label.removesuffix("s"), existing_labels, 1, _MIN_SIMILARITY),
            *(known for known in self._sound_labels if label in known.split("_")),
        ]
        if similar_labels:
            return f"resembles the label {similar_labels[0]}"
        if _SYNONYM_PATTERN.search(label):
            return f"may be another word for {LABEL_CHOICES_TEXT}"
        return "does not seem to name a sound" if _GENERIC_NAME_PATTERN.fullmatch(label) else ""


def parse_label_map(text: str) -> dict[str, LabelAndKind]:
    """Parse the value of `--map`, such as "yell,holler=shout,dog=other"."""
    label_map: dict[str, LabelAndKind] = {}
    pending_names = []
    for item in text.split(","):
        name, separator, target_text = item.rpartition("=")
        pending_names.append(name if separator else item)
        if not separator:
            continue
        head, kind = _split_kind(target_text)
        target = LabelAndKind(_normalize_label(head), kind)
        if not LABEL_PATTERN.fullmatch(target.label):
            raise ValueError(f"{target_text!r} is not a label, such as {LABEL_CHOICES_TEXT}")
        # One name may contain commas, as AudioSet's "Baby cry, infant cry" does.
        names = [*pending_names, ",".join(pending_names)]
        label_map |= dict.fromkeys(map(_normalize_map_key, names), target)
        pending_names = []
    if pending_names or not label_map:
        raise ValueError(f"{text!r} is not of the form YOURS=LABEL, as in yell=shout")
    return label_map


def _split_kind(text: str) -> tuple[str, str]:
    """Split "other: Dog" into ("other", "dog")."""
    head, *tail = re.split("[:/]", text, maxsplit=1)
    return head, "".join(tail).strip().lower()


def _normalize_label(text: str) -> str:
    """Convert "Screams" to "scream", and "Glass break" to "glass_break"."""
    name = re.sub(r"[\s-]+", "_", text.strip().lower())
    singular = name.removesuffix("s")
    return singular if singular in LABELS else name


def _normalize_map_key(text: str) -> str:
    key = unicodedata.normalize("NFC", " ".join(text.split()).lower())
    head, kind = _split_kind(key)
    label = _normalize_label(head)
    if label not in LABELS:
        return key
    return f"{label}:{kind}" if kind else label


def _make_unknown_label_error(text: str, cause: str = "") -> ValueError:
    example = shlex.quote(f"{escape_text(text[:60])}=other")
    explanation = f" ({cause})" if cause else ""
    return ValueError(
        f"unknown label {text!r}{explanation}; write {LABEL_CHOICES_TEXT}, or add --map {example}"
    )
