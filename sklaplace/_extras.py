"""Packages that only some features need."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    """Import a module, or say which extra of sklaplace brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{needed_by} cannot work without {package}. Install it with `pip install {package}`, "
            f"or install sklaplace with its extra, `sklaplace[{extra}]`."
        ) from error
