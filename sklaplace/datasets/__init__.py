"""The UCI regression benchmark, and generators of outliers."""

from ._images import smoothed_noise
from ._outliers import far_away, permuted_columns, scaled_columns, uniform_noise
from ._uci import UCI_NAMES, load_uci

__all__ = [
    "UCI_NAMES",
    "far_away",
    "load_uci",
    "permuted_columns",
    "scaled_columns",
    "smoothed_noise",
    "uniform_noise",
]
