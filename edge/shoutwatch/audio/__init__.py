"""Decoding of audio and its conversion to 16 kHz mono."""

RATE_HZ = 16_000
MIN_RATE_HZ = 8_000
# Samples in one block of a recording, summed over its channels: 2 MB, or 33 s of 16 kHz mono.
MAX_BLOCK_VALUES = 1 << 19
