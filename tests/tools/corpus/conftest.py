import numpy as np
import pytest
import soundfile


@pytest.fixture
def write_recording(tmp_path):
    """Return a function that writes `audio` under tmp_path: samples, or seconds of noise."""

    def write_file(name, audio=1.0):
        if np.isscalar(audio):
            audio = np.random.default_rng(0).normal(0, 0.05, round(audio * 16_000))
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, audio, 16_000)
        return path

    return write_file
