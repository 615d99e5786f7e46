"""Imports point one way, so that a newcomer can read the stages in order."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import shoutwatch
import shoutwatch_tools

STAGES = [
    *("corpus", "graph", "augment", "models", "export", "evaluation", "training", "adaptation"),
    *("enrolment", "analysis", "reproduce", "bench", "deployment", "dashboard", "commands"),
    *("cli", "__main__", "__init__"),
]


def collect_subpackage_imports(package):
    """Map each subpackage or top-level module of `package` to the others that it imports."""
    root = Path(package.__file__).parent
    imports = {}
    for path in root.rglob("*.py"):
        subpackage = path.relative_to(root).parts[0].removesuffix(".py")
        names = []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                names += [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
        internal_imports = {
            name.split(".")[1] for name in names if name.startswith(f"{root.name}.")
        }
        imports.setdefault(subpackage, set()).update(internal_imports - {subpackage})
    return imports


def test_stages_import_only_earlier_stages():
    imports = collect_subpackage_imports(shoutwatch_tools)
    violations = [
        (stage, imported_stage)
        for stage, imported_stages in imports.items()
        for imported_stage in imported_stages
        if STAGES.index(imported_stage) > STAGES.index(stage)
    ]
    assert imports["training"] >= {"corpus", "models"}
    assert not violations


def test_sensor_has_no_import_cycles():
    order = list(TopologicalSorter(collect_subpackage_imports(shoutwatch)).static_order())
    assert order.index("detection") < order.index("sensor")
