"""Deploys sensors and models: SD card images, fleet configs, roll-outs and clip collection."""
