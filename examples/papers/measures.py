"""The papers' measures of a classifier. All but the NLL and the Brier score are in percent."""

from typing import Any

import numpy as np
from images import Images

from sklaplace import metrics

#: Each measure of calibration, with its format.
CALIBRATION = {"accuracy": ".1f", "MMC": ".1f", "ECE": ".1f", "NLL": ".3f", "Brier": ".3f"}


def calibration(model: Any, images: Images) -> dict[str, float]:
    proba, labels = model.predict_proba(images.X), model.classes_
    return {
        "accuracy": 100 * np.mean(labels[proba.argmax(axis=1)] == images.y),
        "MMC": 100 * metrics.mean_confidence(proba),
        "ECE": 100 * metrics.expected_calibration_error(images.y, proba, labels=labels),
        "NLL": metrics.negative_log_likelihood(images.y, proba, labels=labels),
        "Brier": metrics.brier_score(images.y, proba, labels=labels),
    }


def detection(inlier_scores: np.ndarray, outlier_scores: np.ndarray) -> dict[str, float]:
    return {
        "AUROC": 100 * metrics.ood_auroc_score(inlier_scores, outlier_scores),
        "AUPRC": 100 * metrics.ood_auprc_score(inlier_scores, outlier_scores),
        "FPR@95": 100 * metrics.fpr_at_tpr(inlier_scores, outlier_scores),
    }
