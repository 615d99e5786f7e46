"""Verification and identification accuracy of a speaker model."""
