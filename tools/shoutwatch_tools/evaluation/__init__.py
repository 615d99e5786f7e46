"""Measures how well a bundle detects its labels."""
