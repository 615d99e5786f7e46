"""The sizes and constants that the training network and the exported graph share."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from shoutwatch.detection.bundle import DetectorFraming
from shoutwatch_tools.models.mel import build_mel_filters

CALL_SAMPLES = 3840  # 0.24 s: half of it adds to the delay, and each call has a fixed cost
WINDOW_SAMPLES = 512
WINDOW = np.hanning(WINDOW_SAMPLES + 1)[:-1]  # periodic, so a DC offset stays under 60 Hz
FULL_SCALE_POWER = float((WINDOW**2).sum()) * WINDOW_SAMPLES / 2  # the mel power of 0 dBFS
MEL_EPS = 1e-8  # the rounding noise of 16-bit audio in one bin

# Levels are natural logs of power: 1 is 4.3 dB.
SILENCE_LOG_ENERGY = -14.0  # the energy of digital silence
INITIAL_NOISE_FLOOR = 12.0  # above any band, so that the first call sets the floor
NOISE_FLOOR_RISE_PER_CALL = 0.12  # the floor rises by 2 dB a second, and falls at once
MAX_NOISE_FLOOR_DEPTH = (
    7.0  # the floor is never further under the sound, even after digital silence
)
LEVEL_OVER_FLOOR_RANGE = (-3.0, 9.0)  # of a band over its floor
SPECTRAL_SHAPE_RANGE = (-15.0, 0.0)  # of a band against the whole frame
SPECTRAL_SHAPE_CENTER = -6.0


class ConvSpec(NamedTuple):
    channels: int
    kernel: tuple[int, int]  # frames, bands
    stride: tuple[int, int]


@dataclass(frozen=True)
class NetworkLayout:
    """The architecture. Its fields are the keys of `front_end` in a manifest."""

    bands: int = 64
    spectrum_hop: int = 320  # samples
    convs: tuple[ConvSpec, ...] = (
        ConvSpec(32, (4, 4), (2, 2)),
        ConvSpec(48, (3, 3), (2, 1)),
        ConvSpec(64, (2, 3), (1, 2)),
        ConvSpec(96, (2, 4), (1, 2)),
    )
    width: int = 176
    dilations: tuple[int, ...] = (1, 2, 4, 8)
    features: int = 64
    components: int = 4
    block_frames: int = 6
    lag_frames: int = 3  # the network needs this long to judge a sound, so its energy waits too

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        convs = tuple(
            ConvSpec(n, tuple(kernel), tuple(stride)) for n, kernel, stride in fields["convs"]
        )
        return replace(cls(**fields), convs=convs, dilations=tuple(fields["dilations"]))

    @property
    def framing(self) -> DetectorFraming:
        hop = self.hop_samples
        return DetectorFraming(
            CALL_SAMPLES, hop, self.block_frames, CALL_SAMPLES // hop, self.lag_frames * hop
        )

    @property
    def hop_samples(self) -> int:
        """The number of samples from one frame of features to the next."""
        return self.spectrum_hop * prod(conv.stride[0] for conv in self.convs)

    def build_filterbank(self) -> np.ndarray:
        """Return triangular mel filters from 60 Hz to 7.6 kHz, `[bins, bands]`."""
        return build_mel_filters(self.bands, WINDOW_SAMPLES, 60, 7600)
