"""Splits audio into chunks of equal length."""

import numpy as np


def split_into_chunks(audio: np.ndarray, chunk_samples: int) -> np.ndarray:
    """Reshape `audio` to `[chunks, chunk_samples]`, dropping an incomplete last chunk."""
    return audio[: len(audio) // chunk_samples * chunk_samples].reshape(-1, chunk_samples)
