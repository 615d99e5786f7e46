"""Audio capture from ALSA, a camera or a pipe, and detection of capture faults."""
