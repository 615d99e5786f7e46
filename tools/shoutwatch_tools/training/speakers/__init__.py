"""Trains the background model that voices are enrolled against."""
