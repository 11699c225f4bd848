"""Experiments to run on any table. ``python -m sklaplace.experiments`` runs them on files."""

from ._outliers import regression_outliers
from ._report import OutlierReport

__all__ = ["OutlierReport", "regression_outliers"]
