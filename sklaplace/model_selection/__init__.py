"""Splitters that hold out unfamiliar rows, and a grid to search around a fitted model."""

from sklaplace.model_selection._grid import search_grid
from sklaplace.model_selection._splitters import ClusterSplit, TailSplit

__all__ = ["ClusterSplit", "TailSplit", "search_grid"]
