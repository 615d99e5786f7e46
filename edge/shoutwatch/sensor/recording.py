"""Records the site's audio to a WAV file, as the detector receives it."""

import contextlib
import logging
import os
import shutil
from pathlib import Path

from shoutwatch.audio import RATE_HZ
from shoutwatch.errors import ShoutwatchError
from shoutwatch.sensor.clips import (
    MIN_FREE_BYTES,
    create_private_wav,
    encode_pcm16,
    format_utc_timestamp,
)
from shoutwatch.sources.faults import MicrophoneFault
from shoutwatch.sources.foreground import ForegroundCapture
from shoutwatch.sources.signal_faults import FLAT_FAULT

PROGRESS_INTERVAL_S = 10

log = logging.getLogger(__name__)


def record_wav(capture: ForegroundCapture, duration_s: float, output_directory: Path) -> Path:
    """Record `duration_s` to a new WAV file in `output_directory`, and return its path.

    After Ctrl-C or a fault, the partial recording is kept unless it is flat.
    """
    output_directory.parent.mkdir(0o700, parents=True, exist_ok=True)
    output_directory.mkdir(exist_ok=True)
    max_duration_s = (shutil.disk_usage(output_directory).free - MIN_FREE_BYTES) / (2 * RATE_HZ)
    if duration_s > max_duration_s:  # the outbox needs the remaining space
        raise ShoutwatchError(
            f"{output_directory} has room for {max(max_duration_s, 0):.0f} s; give fewer --seconds"
        )
    path = output_directory / f"{format_utc_timestamp()}-site-{os.urandom(2).hex()}.wav"
    has_signal = False
    last_logged_s = 0.0
    try:
        with create_private_wav(path) as writer, contextlib.suppress(KeyboardInterrupt):
            for block in capture.iter_blocks(duration_s):
                remaining_samples = round(duration_s * RATE_HZ) - writer.tell()
                writer.writeframes(encode_pcm16(block.samples[:remaining_samples]))
                has_signal |= not block.flat
                if capture.captured_s >= last_logged_s + PROGRESS_INTERVAL_S:
                    last_logged_s += PROGRESS_INTERVAL_S
                    log.info(
                        "%.0f of %.0f s, %.0f dBFS", last_logged_s, duration_s, block.level_dbfs
                    )
    except MicrophoneFault:
        if has_signal:
            log.warning("the first %.0f s are in %s", capture.captured_s, path)
        raise
    finally:
        if not has_signal:
            path.unlink(missing_ok=True)
    if not has_signal:
        raise MicrophoneFault(FLAT_FAULT.state, FLAT_FAULT.cause)
    if capture.overrun_count:
        log.warning("audio was lost %d times, to CPU load or the network", capture.overrun_count)
    return path
