from typing import Any, TypeAlias

Generator: TypeAlias = Any

def __getattr__(name: str) -> Any: ...
