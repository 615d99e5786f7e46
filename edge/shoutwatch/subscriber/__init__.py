"""Receives the alerts and health of many sensors."""
