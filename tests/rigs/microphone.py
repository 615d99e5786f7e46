"""A virtual microphone behind real libasound. microphone.c is the plugin."""

import atexit
import functools
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import soxr

from rigs.waiting import wait_until
from shoutwatch.audio import RATE_HZ, synthesis

FAULTS = (None, "unplugged", "busy", "stalled", "hanging", "zeros", "stuck at zero", "overrun")
ALSA_FORMATS = {"S16_LE": 2, "S24_LE": 6, "S32_LE": 10, "FLOAT_LE": 14, "S24_3LE": 32, "U8": 1}
# Indexes into the int32 array that is shared with microphone.c.
FAULT_INDEX = 0
REQUESTED_INDEX = 1
PLAYED_INDEX = 2
UNPACED_INDEX = 3
OPEN_COUNT_INDEX = 4
SECONDS_READ_INDEX = 5
LOCKED_INDEX = 10
SWITCHES_SLICE = slice(11, 15)


@functools.cache
def build_plugin():
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory)
    source = Path(__file__).with_suffix(".c")
    library_path = directory / "virtualmic.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-DPIC", "-o", library_path, source, "-lasound"], check=True
    )
    return library_path


def mix_with_room_noise(*sounds, gap_s=4.0):
    """Return room noise with the first sound at 2 s, and `gap_s` after each sound."""
    segments = [
        segment for sound in sounds for segment in (sound, np.zeros(round(gap_s * RATE_HZ)))
    ]
    audio = np.concatenate([np.zeros(2 * RATE_HZ), *segments])
    return (
        audio + synthesis.synthesize_room_noise(len(audio) // RATE_HZ + 1)[: len(audio)]
    ).astype(np.float32)


def encode_pcm(frames, sample_format):
    if sample_format == "FLOAT_LE":
        return frames.astype("<f4").tobytes()
    bit_depth = 16 if sample_format == "S16_LE" else 32 if sample_format == "S32_LE" else 24
    full_scale = 2 ** (bit_depth - 1)
    values = (
        np.rint(frames.astype(float) * full_scale)
        .clip(-full_scale, full_scale - 1)
        .astype("<i4")
        .reshape(-1, 1)
    )
    if sample_format == "S24_LE":
        return (values & 0xFFFFFF).tobytes()  # some drivers do not extend the sign
    return values.view(np.uint8)[:, : bit_depth // 8].tobytes()


class VirtualMicrophone:
    """Run a program with `env` added to its environment, and have it open `device`.

    Audio is given as 16 kHz mono. `gains` has one value per channel, and `offset` is DC.
    `background` is looped when nothing is playing: in real time, or with `unpaced` as fast as it
    is read.
    """

    device = "virtual"

    def __init__(
        self,
        directory,
        rate_hz=RATE_HZ,
        sample_format="S16_LE",
        gains=(1.0,),
        offset=0.0,
        background=None,
        unpaced=False,
        lower_rate_hz=0,
    ):
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._rate_hz = rate_hz
        self._format = sample_format
        self._gains = np.array(gains)
        self._offset = offset
        self._shared_state = np.memmap(directory / "shared_state", np.int32, "w+", shape=18)
        self._shared_state[6:10] = rate_hz, len(gains), ALSA_FORMATS[sample_format], lower_rate_hz
        self._shared_state[UNPACED_INDEX] = 2 * unpaced
        self._write_audio(
            "room.raw", synthesis.synthesize_room_noise(4) if background is None else background
        )
        (directory / "asound.conf").write_text(
            f'pcm_type.virtualmic {{ lib "{build_plugin()}" }}\n'
            f'pcm.{self.device} {{ type virtualmic; directory "{directory}" }}\n'
            f'ctl_type.virtualmic {{ lib "{build_plugin()}" }}\n'
            f'ctl.{self.device} {{ type virtualmic; directory "{directory}" }}\n'
        )
        self.env = {"ALSA_CONFIG_PATH": str(directory / "asound.conf")}

    @property
    def open_count(self):
        return int(self._shared_state[OPEN_COUNT_INDEX])

    @property
    def seconds_read(self):
        return int(self._shared_state[SECONDS_READ_INDEX])

    @property
    def capture_started_at(self):
        """When capture last started, in seconds since the epoch."""
        return float(self._shared_state[16:].view(float)[0]) + time.time() - time.monotonic()

    @property
    def switches(self):
        """Whether each of the mixer's three AGC controls is on, and then its noise gate."""
        return [bool(value) for value in self._shared_state[SWITCHES_SLICE]]

    def enable_all_switches(self, locked=False):
        self._shared_state[SWITCHES_SLICE] = 1
        self._shared_state[LOCKED_INDEX] = locked

    def set_fault(self, fault):
        """Inject one of FAULTS. "stuck at zero" lasts until reopening; "overrun" occurs once."""
        self._shared_state[FAULT_INDEX] = FAULTS.index(fault)

    def play(self, audio, unpaced=True, wait=True):
        """Play `audio` once: with `unpaced` as fast as it is read. `wait` blocks until the end."""
        self._write_audio("sound.raw", audio)
        self._shared_state[UNPACED_INDEX] = unpaced
        self._shared_state[REQUESTED_INDEX] += 1
        if wait:
            self.wait_until_played()

    def wait_until_played(self):
        wait_until(
            lambda: self._shared_state[PLAYED_INDEX] == self._shared_state[REQUESTED_INDEX],
            "the sound being read",
        )

    def _write_audio(self, name, audio):
        if self._rate_hz != RATE_HZ:
            audio = soxr.resample(audio, RATE_HZ, self._rate_hz)
        temporary_path = self._directory / "temporary.raw"
        temporary_path.write_bytes(
            encode_pcm(audio[:, None] * self._gains + self._offset, self._format)
        )
        temporary_path.replace(self._directory / name)


def configure_file_device(directory, input_path):
    """Return an environment in which device "raw" is ALSA's `file` plugin on `input_path`."""
    config = directory / "file.conf"
    config.write_text(
        'pcm.raw { type file; slave.pcm { type null }; file "/dev/null"; '
        f'infile "{input_path}"; format "raw" }}\npcm.nothing {{ type null }}\n'
    )
    return {"ALSA_CONFIG_PATH": str(config)}
