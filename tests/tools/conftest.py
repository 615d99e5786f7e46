import pytest

from shoutwatch_tools.export.signals import generate_calibration_audio


@pytest.fixture
def fast_adapt(monkeypatch):
    """Make `adapt` augment fewer scenes, and fit the integer graphs to less audio."""
    recordings = "shoutwatch_tools.adaptation.recordings"
    monkeypatch.setattr(f"{recordings}.MAX_AUGMENTATIONS", 120)
    monkeypatch.setattr(f"{recordings}.MAX_AUGMENTATIONS_PER_CHUNK", 16)
    monkeypatch.setattr(
        "shoutwatch_tools.export.bundle.generate_typical_audio", generate_calibration_audio
    )
