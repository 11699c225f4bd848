"""Builds the manual, with an API reference from the docstrings: see architecture.md."""

import inspect
import re
import shutil
from pathlib import Path
from typing import Any

import sklaplace

project, release = "sklaplace", sklaplace.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", "sklaplace", False
myst_heading_anchors = 3
autodoc_typehints = "none"
napoleon_use_param = False
napoleon_custom_sections = [("Attributes", "params_style")]  # One entry may name several.

# What scikit-learn and skorch document themselves.
_THEIRS = "BaseEstimator, NeuralNet, Optimizer, Callback, Kernel, TransformerMixin, tuple"
_ROUTING = ", ".join(
    ["get_metadata_routing"]
    + [f"set_{name}_request" for name in ("fit", "partial_fit", "predict", "score", "transform")]
)


def _entry(module: str, name: str, value: object) -> str:
    if inspect.isclass(value):
        options = f"   :members:\n   :inherited-members: {_THEIRS}\n   :exclude-members: {_ROUTING}"
        return f".. autoclass:: {module}.{name}\n{options}\n"
    if inspect.isfunction(value):
        return f".. autofunction:: {module}.{name}\n"
    return f".. py:data:: {name}\n\n   {'A scorer.' if callable(value) else value}\n"


def _write_reference(folder: Path) -> None:
    """Write a page for each public estimator, and one for each public module."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name in sklaplace.__all__:
        value = getattr(sklaplace, name)
        body = _entry("sklaplace", name, value)
        if inspect.ismodule(value):
            name = value.__name__
            entries = [_entry(name, item, getattr(value, item)) for item in value.__all__]
            body = "\n".join([f".. automodule:: {name}\n", *entries])
        (folder / f"{name}.rst").write_text(f"{name}\n{'=' * len(name)}\n\n{body}", "utf-8")


def _tidy(app: Any, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """Keep |x| and ``name_`` from being read as markup, and cut scikit-learn's own docstrings."""
    if what == "method" and value.__module__.startswith("sklearn."):
        lines[:] = [f"As in scikit-learn's ``{value.__qualname__}``."]
    marks = re.compile(r"``.*?``|(\||(?<=\w)_\b)")
    for number, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            lines[number] = marks.sub(lambda found: "\\" * bool(found[1]) + found[0], line)


def setup(app: Any) -> None:
    _write_reference(Path(__file__).parent / "api")
    app.connect("autodoc-process-docstring", _tidy, priority=100)
