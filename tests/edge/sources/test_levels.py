import numpy as np
import pytest

from shoutwatch.audio import RATE_HZ
from shoutwatch.sources.levels import LevelMeter
from shoutwatch.sources.pcm import AudioBlock


def add_square_wave(meter, level_dbfs, duration_s, block_s):
    samples = np.resize([1, -1], round(block_s * RATE_HZ)) * 10 ** (level_dbfs / 20)
    for _ in range(round(duration_s / block_s)):
        meter.add_block(AudioBlock(samples, False, samples[:, None], 1))


@pytest.mark.parametrize("block_s", [0.04, 0.25])
def test_summary_covers_audio_since_last_call(block_s):
    meter = LevelMeter()
    for level_dbfs, duration_s in (-60, 20), (-17, 15), (-60, 25):
        add_square_wave(meter, level_dbfs, duration_s, block_s)
    summary = meter.take_summary()
    assert summary.peak_dbfs == pytest.approx(-17, abs=0.01)
    assert summary.mean_dbfs == pytest.approx(-17 + 10 * np.log10(15 / 60), abs=0.01)
    assert meter.take_summary() is None
    add_square_wave(meter, -60, 1, block_s)
    assert meter.take_summary() == pytest.approx((-60, -60), abs=0.01)
