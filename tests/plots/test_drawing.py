"""What all displays share: axes, comparison, and life without matplotlib."""

import ast
import io
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from sklaplace import plots

CURVES = {
    plots.ReliabilityDisplay: (([0, 1, 1], [0.2, 0.4, 0.9]), {}),
    plots.CoverageDisplay: (([0, 1, 2], [0, 0, 0], 1.0), {}),
    plots.PITDisplay: (([0.1, 0.5, 0.6],), {}),
    plots.DetectionDisplay: (([1, 2, 3], [0, 2]), {}),
    plots.RejectionDisplay: (([0, 1, 2], [0, 0, 0], [3, 2, 1]), {"metric": "mae"}),
    plots.RayDisplay: (
        ([1, 10], [[1, 0.9], [0.6, 0.5]]),
        {"quantity": "confidence", "n_classes": 2},
    ),
    plots.BandDisplay: (([0, 1], [0, 1], [2, 2]), {"latent_std": [1, 1]}),
}
RESULTS = {"params": [{"a": 1, "b": 1}], "mean_test_score": [1.0]}
ALL = CURVES | {
    plots.SearchDisplay: ((RESULTS,), {}),
    plots.EmbeddingDisplay: (([[0, 1]] * 2,), {}),
}


def draw(kind, **options):
    arguments, keywords = ALL[kind]
    return kind.from_predictions(*arguments, **keywords, **options)


@pytest.mark.parametrize("kind", CURVES)
def test_models_on_one_axes_get_their_own_colours_and_share_the_keys(kind):
    first = draw(kind, name="first")
    panels = list(first.figure_.axes)
    second = draw(kind, name="second", ax=first.ax_)
    third = draw(kind, name="third", ax=first.ax_, c="purple", lw=3)
    assert first.figure_.axes == panels
    assert first.line_.get_color() != second.line_.get_color()
    assert (third.line_.get_color(), third.line_.get_linewidth()) == ("purple", 3)
    entries = [text.get_text() for text in first.line_.axes.get_legend().get_texts()]
    assert [entry.split()[0] for entry in entries[:3]] == ["first", "second", "third"]
    assert len(set(entries)) == len(entries) > 3
    first.figure_.savefig(io.BytesIO(), format="raw", dpi=20)


def test_a_band_s_key_has_its_colour_until_models_share_it(ax):
    def key():
        return tuple(ax.get_legend().legend_handles[-1].get_facecolor()[:3])

    draw(plots.BandDisplay, color="red", ax=ax)
    assert key() == (1, 0, 0)
    draw(plots.BandDisplay, color="blue", ax=ax)
    assert len(set(key())) == 1


def test_a_pair_of_axes_is_used_as_given_and_one_is_cut_within_its_cell():
    left, right, other = Figure().subplots(1, 3)
    display = draw(plots.DetectionDisplay, ax=(left, right))
    assert (display.ax_, display.roc_ax_) == (left, right)
    cell = other.get_position()
    display = draw(plots.ReliabilityDisplay, ax=other)
    above, below = display.ax_.get_position(), display.counts_ax_.get_position()
    assert below.y1 < above.y0
    assert (below.x0, below.y0, above.x1, above.y1) == pytest.approx(tuple(cell.extents))
    with pytest.raises(TypeError, match="one matplotlib Axes"):
        draw(plots.CoverageDisplay, ax=(left, right))


@pytest.mark.parametrize("kind", ALL)
def test_without_matplotlib_the_error_says_what_to_install(kind, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "matplotlib"]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r"sklaplace\[plot\]"):
        draw(kind)


def test_no_module_imports_matplotlib_as_it_loads():
    statements = [
        ast.unparse(node)
        for path in Path(plots.__file__).parents[1].rglob("*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.Import | ast.ImportFrom | ast.Try)
    ]
    assert statements
    assert [line for line in statements if "matplotlib" in line] == []
