"""Teaches a trained bundle one site's sounds, by its GMMs alone."""
