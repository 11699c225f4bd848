"""The code in the README and the manual runs."""

import doctest
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def code_of(page):
    return re.findall(r"```(?:python|pycon)\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def write_the_tutorials_file(data_home):
    """The benchmarks have the same table, with the logarithm of the wage."""
    table = pd.read_csv(data_home / "field" / "wages.csv.gz").rename(columns={"group": "id"})
    table["wage"] = np.exp(table.pop("target")).round().astype(int)
    table.to_csv("PSID7682.csv", index=False)


@pytest.mark.thorough
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)])
def test_the_code_runs(page, request, tmp_path, monkeypatch):
    if page == "tutorial.md":
        monkeypatch.chdir(tmp_path)
        write_the_tutorials_file(request.getfixturevalue("data_home"))
    if any("load_uci" in block for block in code_of(page)):
        request.getfixturevalue("data_home")
    names = {"__name__": "__main__"}
    for block in code_of(page):
        if block.startswith(">>>"):
            example = doctest.DocTestParser().get_doctest(block, names, page, page, 0)
            assert not doctest.DocTestRunner().run(example, clear_globs=False).failed
            names = example.globs
        else:
            exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[page].read_text())
    assert [link for link in links if not (PAGES[page].parent / link).exists()] == []
