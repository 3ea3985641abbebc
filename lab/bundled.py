"""Finds the folders that ship with the lab: inside it in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def images_dir() -> Path:
    return _root() / "images"


def experiments_dir() -> Path:
    return _root() / "experiments"


def _root() -> Path:
    installed = _PACKAGE / "_bundled"
    return installed if installed.is_dir() else _PACKAGE.parent
