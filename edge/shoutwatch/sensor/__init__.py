"""The running sensor, which connects the audio source, the detector and the publisher."""
