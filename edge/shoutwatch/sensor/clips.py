"""Saves audio clips of events, if the user has enabled them."""

import contextlib
import errno
import os
import shutil
import time
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shoutwatch.audio import RATE_HZ
from shoutwatch.config import ClipSettings
from shoutwatch.detection.bundle import TARGETS

LABELS = (*TARGETS, "speech", "other")
UNSORTED = "unsorted"
MIN_FREE_BYTES = 16_000_000  # the outbox needs 5 MB by default, and as much again to compact


@contextlib.contextmanager
def create_private_wav(path: Path) -> Iterator[wave.Wave_write]:
    """Create a 16 kHz mono WAV file with mode 0600. Its header is valid after each write."""
    with (
        open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
        wave.open(file, "wb") as writer,
    ):
        writer.setparams((1, 2, RATE_HZ, 0, "NONE", ""))
        yield writer


def encode_pcm16(samples: np.ndarray) -> bytes:
    """Convert float `samples` in [-1, 1] to little-endian 16-bit PCM."""
    return np.rint(samples * 32768).clip(-32768, 32767).astype("<i2").tobytes()


def format_utc_timestamp() -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())


class ClipStore:
    """Saves clips in `unsorted/`. The size and age limits apply only to that directory.

    Unsorted clips are also deleted when the disk is nearly full, to leave space for the outbox.
    """

    def __init__(self, directory: Path, settings: ClipSettings) -> None:
        self._directory, self._settings = directory, settings

    def save(self, label: str, alert_id: str, samples: np.ndarray) -> str:
        """Save 16 kHz mono `samples` and return the file name. Raises OSError."""
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        for name in (UNSORTED, *LABELS):
            (self._directory / name).mkdir(exist_ok=True)
        size_bytes = 2 * len(samples) + 44
        self.prune(reserved_bytes=size_bytes)
        if self._get_available_bytes() < size_bytes:
            raise OSError(errno.ENOSPC, "no clip was saved, to leave disk space for alerts")
        path = self._directory / UNSORTED / f"{format_utc_timestamp()}-{label}-{alert_id}.wav"
        try:
            with create_private_wav(path) as writer:
                writer.writeframes(encode_pcm16(samples))
        except OSError:
            path.unlink(missing_ok=True)
            raise
        return path.name

    def prune(self, reserved_bytes: int = 0) -> None:
        """Delete the oldest unsorted clips until the limits hold, with `reserved_bytes` spare."""
        clips = []
        for path in (self._directory / UNSORTED).glob("*.wav"):
            with contextlib.suppress(FileNotFoundError):  # a user may be moving files
                file_stat = path.stat()
                clips.append((file_stat.st_mtime, file_stat.st_size, path))
        if not clips:
            return
        available_bytes = (
            sum(size_bytes for _, size_bytes, _ in clips) + self._get_available_bytes()
        )
        remaining_bytes = min(self._settings.max_mb * 1e6, available_bytes) - reserved_bytes
        for mtime_s, size_bytes, path in sorted(clips, reverse=True):
            remaining_bytes -= size_bytes
            if remaining_bytes < 0 or time.time() - mtime_s > self._settings.max_days * 86_400:
                path.unlink(missing_ok=True)

    def _get_available_bytes(self) -> int:
        return shutil.disk_usage(self._directory).free - MIN_FREE_BYTES
