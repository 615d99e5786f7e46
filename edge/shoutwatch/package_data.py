"""Locates the data directories that ship with the code."""

from pathlib import Path


def get_data_directory(name: str) -> Path:
    """Return the directory `name`, which is `models` or `deploy`.

    It is inside the package in a wheel, and at the top level in a checkout.
    """
    package_directory = Path(__file__).resolve().parent
    packaged_path = package_directory / name
    return packaged_path if packaged_path.is_dir() else package_directory.parents[1] / name
