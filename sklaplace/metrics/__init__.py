"""Measures of calibration and of outlier detection, as plain functions of arrays."""

from ._calibration import expected_calibration_error
from ._classification import brier_score, mean_confidence, negative_log_likelihood
from ._detection import fpr_at_tpr, ood_auprc_score, ood_auroc_score
from ._quantiles import interval_score, quantile_crps
from ._regression import (
    gaussian_crps,
    gaussian_interval,
    gaussian_nll,
    interval_coverage,
    interval_width,
    regression_calibration_error,
)

__all__ = [
    "brier_score",
    "expected_calibration_error",
    "fpr_at_tpr",
    "gaussian_crps",
    "gaussian_interval",
    "gaussian_nll",
    "interval_coverage",
    "interval_score",
    "interval_width",
    "mean_confidence",
    "negative_log_likelihood",
    "ood_auprc_score",
    "ood_auroc_score",
    "quantile_crps",
    "regression_calibration_error",
]
