import importlib
from pathlib import Path

import pytest

PAPERS = Path(__file__).parents[2] / "examples" / "papers"


@pytest.fixture
def paper_module(monkeypatch):
    """Import a module of examples/papers, where it finds its neighbours."""
    monkeypatch.syspath_prepend(PAPERS)
    return importlib.import_module
