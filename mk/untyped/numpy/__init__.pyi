"""Replaces numpy's stubs in `make lint`. Resolving their overloads takes most of mypy's time."""

from typing import Any, TypeAlias

from . import random as random

# Names that the source uses in type aliases must be declared as types.
ndarray: TypeAlias = Any

def __getattr__(name: str) -> Any: ...
