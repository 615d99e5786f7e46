"""Exports trained models as bundles, and verifies their graphs."""
