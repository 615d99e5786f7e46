import json

import numpy as np
import soundfile

from shoutwatch.audio import synthesis
from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.corpus.fingerprints import (
    Fingerprinter,
    compute_fingerprints,
    unpack_fingerprints,
)


def compute_digest(audio, chunk_count=1):
    fingerprinter = Fingerprinter()
    for chunk in np.array_split(audio.astype(np.float32), chunk_count):
        fingerprinter.add(chunk)
    return fingerprinter.compute_digest()


def test_digest_ignores_gain_rounding_and_chunking():
    audio = synthesis.synthesize_scream()
    rounded = audio * (1 + 1e-7 * np.random.default_rng(0).normal(size=len(audio)))
    assert (
        compute_digest(audio)
        == compute_digest(0.3 * audio)
        == compute_digest(rounded)
        == compute_digest(audio, 37)
        is not None
    )


def test_padded_sounds_differ_and_silence_has_no_digest():
    noises = np.random.default_rng(0).normal(size=(100, 2400))
    assert len({compute_digest(np.pad(noise, (0, 78_000))) for noise in noises}) == 100
    assert compute_digest(np.zeros(16_000)) is compute_digest(np.zeros(0)) is None


def test_fingerprints_are_deduplicated_and_extensible(tmp_path):
    for name, seed in (("ana.wav", 1), ("copy.flac", 1), ("bo.wav", 2)):
        pcm = (synthesis.synthesize_room_noise(1, seed=seed) * 1e6).astype("i2")
        soundfile.write(tmp_path / name, pcm, 16_000)
    initial = compute_fingerprints(
        [Clip(tmp_path / name, "other") for name in ("ana.wav", "copy.flac")]
    )
    extended = compute_fingerprints(
        [Clip(tmp_path / "bo.wav", "other", start_s=0, end_s=0.5)], initial
    )
    assert len(unpack_fingerprints(initial)) == 1
    assert unpack_fingerprints(initial) < unpack_fingerprints(extended)
    assert len(json.dumps(extended)) < 50
