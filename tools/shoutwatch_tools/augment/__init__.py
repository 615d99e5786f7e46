"""Rooms, microphones, noise and speed: for the detector, adaptation and speakers alike."""
