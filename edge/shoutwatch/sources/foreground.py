"""Capture for interactive commands, which stop at the first fault."""

import math
from collections.abc import Iterator

from shoutwatch.config import Settings
from shoutwatch.sources.faults import EndOfInput, Overrun
from shoutwatch.sources.pcm import AudioBlock
from shoutwatch.sources.source import open_source


class ForegroundCapture:
    """A context manager. The constructor and `iter_blocks` raise MicrophoneFault."""

    def __init__(self, settings: Settings) -> None:
        self.source = open_source(settings)
        self.captured_s = 0.0
        self.overrun_count = 0

    def __enter__(self) -> "ForegroundCapture":
        return self

    def __exit__(self, *_: object) -> None:
        self.source.close()

    def iter_blocks(self, duration_s: float = math.inf) -> Iterator[AudioBlock]:
        """Yield blocks until `duration_s` has been captured in total, or a pipe ends."""
        while True:
            try:
                for block in self.source.iter_blocks():
                    self.captured_s += block.duration_s
                    yield block
                    if self.captured_s >= duration_s:
                        return
            except Overrun as overrun:
                self.overrun_count += overrun.lost_s != 0
            except EndOfInput as end:
                if end.fault:
                    raise end.fault from None
                return
