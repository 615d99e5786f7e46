"""Measures the sensor's CPU time and memory, and YAMNet's on the same input."""
