"""Whose class weights hold in a fit: the estimator's, its net's, or those a frozen net learnt."""

from typing import Any

from sklearn.frozen import FrozenEstimator

from sklaplace._data.class_weights import ClassFactors, class_factors
from sklaplace._data.fit_data import FitData
from sklaplace._training.builtin import builtin_setting
from sklaplace._unwrap import thaw


def weigh_classes(data: FitData, class_weight: Any, estimator: Any) -> FitData:
    """Apply ``class_weight``, or without one follow the net in ``estimator``. Never do both."""
    if not data.classifier or data.factors is not None:
        return data
    if class_weight is None and isinstance(estimator, FrozenEstimator):
        return data.weighted_by(getattr(thaw(estimator), "_class_factors_", None))
    if class_weight is None:
        class_weight = builtin_setting(estimator, "class_weight")
    return data.weighted_by(class_factors(class_weight, data.y, data.weights))


def remember_factors(net: Any, factors: ClassFactors | None) -> None:
    """Note on a net what it was trained under, so that it can be frozen and used again."""
    if factors is None:
        vars(net).pop("_class_factors_", None)
    else:
        net._class_factors_ = factors


def refuse_reweighting(class_weight: Any, where: str = "over a frozen model") -> None:
    """Refuse ``class_weight`` where a frozen net's outputs are the predictions.

    Weighting the curvature alone would leave them as they are. Shifting the logits would count the
    weights twice if the net's own loss had them, which nothing shows.
    """
    if class_weight is not None:
        raise ValueError(
            f"class_weight {class_weight!r} is not supported {where}: it acts in training, and a "
            "frozen net keeps the class weights that it was trained with. Leave it as None. To "
            "favour a class, multiply predict_proba by its weight, or put "
            "TunedThresholdClassifierCV or FixedThresholdClassifier around this estimator. If a "
            "loss of your own weighed the classes, pass its weights as sample_weight."
        )
