"""Axes, colours and legends. A display gets its axes here before it touches matplotlib."""

from typing import Any

import numpy as np

from sklaplace._extras import import_extra

#: Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "*", "<", ">", "p")
GREY, INK = "0.45", "0.15"

_SHADE = 0.2
_SECOND_PANEL = "_sklaplace_second_panel"


def one_panel(ax: Any, size: tuple[float, float] = (5.6, 4.2)) -> Any:
    """Return the given axes, or those of a new figure."""
    axes = import_extra("matplotlib.axes", "plot", "Plots")
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, axes.Axes):
        raise TypeError(f"ax must be one matplotlib Axes, or None; got {type(ax).__name__}.")
    return ax


def two_panels(ax: Any, *, stacked: bool) -> tuple[Any, Any]:
    """Return two axes: a given pair, or one split in two. A later call reuses the split."""
    if isinstance(ax, list | tuple | np.ndarray):
        if np.size(ax) != 2:
            raise ValueError(f"ax must be one matplotlib Axes or two; got {np.size(ax)}.")
        first, second = map(one_panel, np.ravel(ax))
    else:
        first = one_panel(ax, (5.2, 5.4) if stacked else (9.6, 4.2))
        second = getattr(first, _SECOND_PANEL, None)
        if second not in first.figure.axes:
            second = _cut(first, stacked)
    setattr(first, _SECOND_PANEL, second)
    return first, second


def _cut(ax: Any, stacked: bool) -> Any:
    if (cell := ax.get_subplotspec()) is None:
        raise ValueError("These axes are not in a grid, so they cannot be cut. Pass two as ax.")
    if stacked:
        grid = cell.subgridspec(2, 1, height_ratios=(4, 1))
    else:
        grid = cell.subgridspec(1, 2, wspace=None if ax.figure.get_constrained_layout() else 0.3)
    ax.set_subplotspec(grid[0])
    if not stacked:
        return ax.figure.add_subplot(grid[1])
    ax.tick_params(labelbottom=False)
    return ax.figure.add_subplot(grid[1], sharex=ax)


def draw_line(
    ax: Any, x: Any, y: Any, label: str, style: dict[str, Any], *, marked: bool = False
) -> Any:
    """Draw a model's line in the first colour that is free, unless ``style`` says otherwise."""
    from matplotlib.cbook import normalize_kwargs
    from matplotlib.lines import Line2D

    used = [str(line.get_color()) for line in ax.lines]
    turn = int(np.argmin([used.count(color) for color in COLORS]))
    defaults = {"color": COLORS[turn], "label": label, "linewidth": 1.8, "markersize": 4.5}
    if marked:
        defaults["marker"] = MARKERS[turn]
    return ax.plot(x, y, **{**defaults, **normalize_kwargs(style, Line2D)})[0]


def draw_guide(ax: Any, x: Any, y: Any, label: str, linestyle: str = "--") -> None:
    """Draw a grey reference line, once per axes. With no points, add only its legend entry."""
    if not has_label(ax, label):
        ax.plot(x, y, color=GREY, linestyle=linestyle, linewidth=1, label=label, zorder=1)


def draw_band(line: Any, low: Any, high: Any, label: str, layers: int = 1) -> None:
    """Shade a band around a line, and give it a legend entry as dark as ``layers`` bands.

    The entry turns grey once several models share it.
    """
    ax, color = line.axes, line.get_color()
    ax.fill_between(line.get_xdata(), low, high, color=color, alpha=_SHADE, lw=0)
    if keys := [key for key in ax.collections if key.get_label() == label]:
        keys[0].set_color(GREY)
    else:
        ax.fill_between([], [], color=color, alpha=1 - (1 - _SHADE) ** layers, lw=0, label=label)


def draw_note(ax: Any, text: str, x: float = 0.97, y: float = 0.03) -> None:
    """Write a note in a corner, unless the axes have it already."""
    if text not in [note.get_text() for note in ax.texts]:
        align = {"ha": "right" if x > 0.5 else "left", "va": "top" if y > 0.5 else "bottom"}
        ax.text(x, y, text, transform=ax.transAxes, size="small", style="italic", **align)


def has_label(ax: Any, label: str) -> bool:
    """Tell whether the legend has this entry already."""
    return label in ax.get_legend_handles_labels()[1]


def finish(ax: Any, xlabel: str, ylabel: str, legend: str = "best") -> None:
    """Label the axes, and list the models in the legend before the other entries."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    entries = list(zip(*ax.get_legend_handles_labels(), strict=True))
    models = [line for line in ax.lines if str(line.get_color()) not in (GREY, INK)]
    entries.sort(key=lambda entry: entry[0] not in models)
    if entries:
        ax.legend(*zip(*entries, strict=True), loc=legend, fontsize="small", framealpha=0.85)


def as_percent(*axes: Any) -> None:
    """Format each axis's ticks as percentages, without their signs."""
    for axis in axes:
        axis.set_major_formatter(_percent)


def _percent(value: float, position: int | None) -> str:
    return f"{round(100 * abs(value), 8):g}%"


def captioned(name: str | None, figures: str) -> str:
    """Return a legend entry: the model's name, if it has one, and its figures."""
    return f"{name} ({figures})" if name else figures
