"""Pictures of uncertainty, as scikit-learn style displays. Drawing them needs matplotlib.

Each display is made by ``from_estimator``, or by ``from_predictions`` or ``from_report``. It keeps
its numbers as attributes, and ``plot`` draws them again. To compare models, pass the first
display's ``ax_`` as the next one's ``ax``.
"""

from ._bands import BandDisplay
from ._coverage import CoverageDisplay
from ._detection import DetectionDisplay
from ._embedding import EmbeddingDisplay
from ._pit import PITDisplay
from ._ray import RayDisplay
from ._rejection import RejectionDisplay
from ._reliability import ReliabilityDisplay
from ._reports import CalibrationReportDisplay, DriftReportDisplay
from ._search import SearchDisplay

__all__ = [
    "BandDisplay",
    "CalibrationReportDisplay",
    "CoverageDisplay",
    "DetectionDisplay",
    "DriftReportDisplay",
    "EmbeddingDisplay",
    "PITDisplay",
    "RayDisplay",
    "RejectionDisplay",
    "ReliabilityDisplay",
    "SearchDisplay",
]
