"""The package imports nothing private from scikit-learn."""

import ast
from pathlib import Path

import sklaplace


def imported_names():
    for path in Path(sklaplace.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (prefix + alias.name for alias in node.names)


def test_no_private_name_is_imported_from_scikit_learn():
    names = {name for name in imported_names() if name.startswith("sklearn.")}
    assert "sklearn.base.clone" in names
    assert not {name for name in names if "._" in name}
