import pkgutil
import subprocess
import sys
import zipfile
from pathlib import Path

import shoutwatch
from shoutwatch.detection.bundle import SHIPPED_MODELS

ROOT = Path(__file__).resolve().parents[2]


def run_python(*args, **options):
    return subprocess.run(
        [sys.executable, *args], check=True, capture_output=True, text=True, **options
    ).stdout


def test_sensor_imports_no_workstation_packages():
    modules = [module.name for module in pkgutil.walk_packages(shoutwatch.__path__, "shoutwatch.")]
    loaded_modules = run_python(
        "-c", f"import sys, {', '.join(modules)}; print(*sys.modules)"
    ).split()
    assert "shoutwatch.commands.run" in loaded_modules
    assert not {"shoutwatch_tools", "scipy", "sklearn", "onnx", "torch"} & set(loaded_modules)


def test_demo_runs_from_wheel(tmp_path):
    run_python("-m", "hatchling", "build", "-t", "wheel", "-d", str(tmp_path), cwd=ROOT)
    site_packages = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site_packages)
    for name in SHIPPED_MODELS:
        assert (site_packages / "shoutwatch" / "models" / name / "README.md").is_file()
    stdout = run_python("-m", "shoutwatch", "demo", cwd=site_packages)
    assert "synthetic" in stdout
    line_fields = [
        line.split()[2:4] for line in stdout.splitlines() if "playing" in line or "ALERT" in line
    ]
    assert line_fields == [
        ["playing:", "talk"],
        ["playing:", "shout"],
        ["ALERT", "shout,"],
        ["playing:", "smoke"],
        ["playing:", "scream"],
        ["ALERT", "scream,"],
    ]
