"""Adds speakers to a speakers directory, and removes them."""

import fcntl
import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from shoutwatch.atomic_io import sync_directory, write_file_atomically
from shoutwatch.errors import ShoutwatchError, UsageError
from shoutwatch.speakers.background import BACKGROUND_DIRECTORY_NAME, BackgroundModel
from shoutwatch.speakers.matcher import MAX_SPEAKERS, check_model_compatibility
from shoutwatch.speakers.voices import (
    SUFFIX,
    EnrolledVoice,
    SpeakerEmbedding,
    list_voice_files,
    normalize_name,
    read_voice,
    serialize_voice,
)
from shoutwatch_tools.corpus.paths import is_recording

MAX_NAME_LENGTH = 64
MIN_ENROLLMENT_S = 0.5  # minimum total duration of a speaker's voice frames


def sanitize_name(raw_name: str) -> str:
    """Return `raw_name` in NFC with single spaces. Raises UsageError if it is not a valid name."""
    name = unicodedata.normalize("NFC", " ".join(raw_name.split()))
    if not 0 < len(name) <= MAX_NAME_LENGTH or {"Cc", "Cs"} & set(map(unicodedata.category, name)):
        raise UsageError(
            f"NAME must be 1 to {MAX_NAME_LENGTH} printable characters, not {raw_name[:80]!r}"
        )
    if is_recording(Path(name)):
        raise UsageError(f"NAME is {name}, an audio file name; give the person's name first")
    return name


def add_speaker(
    directory: Path,
    name: str,
    recordings: Mapping[str, list[SpeakerEmbedding]],
    background: BackgroundModel,
) -> EnrolledVoice:
    """Enrol `name` in `directory`, or extend their enrolment, and return the stored voice.

    `recordings` maps audio hashes to embeddings that `background` computed. A hash that is
    already stored is replaced.
    """
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with _lock_directory(directory):
        if existing_paths := _find_voice_files(directory, name):
            path = existing_paths[0]
            voice = read_voice(path)
            check_model_compatibility(voice, background, path)
        elif len(list_voice_files(directory)) >= MAX_SPEAKERS:
            raise ShoutwatchError(
                f"{directory}: the limit of {MAX_SPEAKERS} speakers is reached; remove one first"
            )
        else:
            path = _get_voice_path(directory, name)
            voice = EnrolledVoice(name, background.hash, {})
        voice.recordings.update(recordings)
        total_s = sum(profile.seconds for profile in voice.compute_profiles())
        if total_s < MIN_ENROLLMENT_S:
            raise ShoutwatchError(
                f"too little audio to enrol {name}: {total_s:.1f} s of voice; "
                "give recordings with 5 s or more of them shouting"
            )
        if _contains_only_voices(directory):
            directory.chmod(0o700)  # the file names are personal data too
        # Under sudo, the file gets the directory's owner, such as the sensor's user.
        owner = (directory.stat().st_uid, directory.stat().st_gid) if os.geteuid() == 0 else None
        write_file_atomically(path, serialize_voice(voice), owner=owner)
    return voice


def remove_speaker(directory: Path, name: str) -> None:
    """Delete every file of `name` in `directory`. Raises ShoutwatchError if there is none."""
    with _lock_directory(directory):
        existing_paths = _find_voice_files(directory, name)
        for path in {*existing_paths, _get_voice_path(directory, name)}:
            path.unlink(missing_ok=True)
            # An interrupted write leaves this temporary file.
            path.with_name(f".{path.name}.partial").unlink(missing_ok=True)
        sync_directory(directory)
    if not existing_paths:
        raise ShoutwatchError(f"{directory}: no speaker named {name!r}; see `speakers list`")


def _contains_only_voices(directory: Path) -> bool:
    return all(
        path.suffix == SUFFIX or path.name == BACKGROUND_DIRECTORY_NAME
        for path in directory.glob("[!.]*")
    )


def _get_voice_path(directory: Path, name: str) -> Path:
    """Return the file path for `name`: readable, unique, and valid on any file system."""
    key = normalize_name(name)
    slug = re.sub(r"[^a-z0-9]+", "", unicodedata.normalize("NFKD", key))[:24] or "voice"
    digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()
    return directory / f"{slug}-{digest[:8]}{SUFFIX}"


def _find_voice_files(directory: Path, name: str) -> list[Path]:
    """Find the file of `name`, even if it is damaged, and any renamed copy of it."""
    canonical_path = _get_voice_path(directory, name)
    key = normalize_name(name)
    paths = []
    for path in list_voice_files(directory):
        with suppress(ShoutwatchError):
            if path == canonical_path or normalize_name(read_voice(path).name) == key:
                paths.append(path)
    return paths


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
