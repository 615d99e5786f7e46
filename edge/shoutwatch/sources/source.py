"""The interface of an audio source: an ALSA device, a camera or a pipe."""

import hashlib
from collections.abc import Iterator
from typing import Protocol

from shoutwatch.addresses import CameraAddress
from shoutwatch.config import Settings
from shoutwatch.sources.faults import MicrophoneFault
from shoutwatch.sources.pcm import AudioBlock


class AudioSource(Protocol):
    """`str(source)` is `device`, followed by the audio format once that is known."""

    device: str

    @property
    def is_persistent(self) -> bool:
        """Whether to keep reading after a fault, instead of closing and reopening the source."""

    @property
    def fault(self) -> MicrophoneFault | None:
        """A fault that does not interrupt `iter_blocks`. Any thread may read it."""

    @property
    def read_timeout_s(self) -> float:
        """A read that takes longer than this has hung."""

    def iter_blocks(self) -> Iterator[AudioBlock]:
        """Yield one continuous segment, then raise Overrun, MicrophoneFault or EndOfInput."""

    def cancel_read(self) -> None:
        """Make a read that is waiting for audio raise now. Call it from another thread."""

    def close(self) -> None: ...


def open_source(settings: Settings) -> AudioSource:
    """Open the source of `settings`. Call it in the main thread.

    The imports are lazy, so that a sensor loads either FFmpeg or ALSA, never both.
    """
    if isinstance(settings.source, CameraAddress):
        from shoutwatch.sources.camera import CameraSource

        return CameraSource(settings.source, settings)
    if settings.source:
        from shoutwatch.sources.pipe import PipeSource

        return PipeSource(settings.microphone)
    from shoutwatch.sources.alsa import AlsaSource

    return AlsaSource(settings.microphone)


def compute_source_key(settings: Settings) -> str:
    """Return a hash of the settings whose change invalidates stored levels."""
    source = settings.source
    microphone = settings.microphone
    address = (source.origin, source.path) if isinstance(source, CameraAddress) else source
    key_fields = address, microphone.device, microphone.card, microphone.channel, microphone.gain_db
    return hashlib.sha256(repr(key_fields).encode()).hexdigest()[:16]
