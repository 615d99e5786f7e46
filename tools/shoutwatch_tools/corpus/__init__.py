"""Labelled recordings: manifests, labels, splits and acoustic measures."""
