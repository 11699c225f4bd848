"""Packages that only some features need."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    """Import a module, or say which extra of sklaplace brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module.partition(".")[0], extra, needed_by) from error


def missing_extra(package: str, extra: str, needed_by: str) -> ModuleNotFoundError:
    """Return the error that says how to install a package."""
    return ModuleNotFoundError(
        f"{needed_by} cannot work without {package}. Install it with `pip install {package}`, "
        f"or install sklaplace with its extra, `sklaplace[{extra}]`.",
        name=package,
    )
