"""Networks that are used as they are: a plain torch module as a net, and what is refused."""

import warnings
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags, Tags
from skorch import NeuralNet
from torch import nn

from sklaplace._data.cv import check_splitter, shuffles_rows
from sklaplace._data.fit_data import FitData
from sklaplace._data.holdout import Holdout
from sklaplace._saving.plain import Saved
from sklaplace._saving.tags import saved
from sklaplace._training.known_splits import KnownSplits
from sklaplace._unwrap import thaw


@saved("frozen_module")
class FrozenModule(Saved, NeuralNet):
    """A trained module where a skorch net is expected. It has no loss and no optimizer.

    Without ``classes`` it has no task either: the estimator around it says what the outputs are.
    """

    initialized_, history_ = True, ()

    def __init__(self, module: nn.Module, classes: np.ndarray | None = None) -> None:
        self.module = module
        self.classes = classes

    @property
    def module_(self) -> nn.Module:
        return self.module

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A module from nets.freeze neither trains nor predicts by itself. Pass it, frozen as "
            "it is, to an estimator: MAPClassifier and MAPRegressor give its plain predictions."
        )

    fit = partial_fit = initialize = set_params = predict = predict_proba = forward_iter = _refuse

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {"module": self.module, "classes": self.classes}

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        tags: Tags = super().__sklearn_tags__()
        if self.classes is not None:
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        return tags

    def __repr__(self) -> str:
        classes = "" if self.classes is None else f", classes={self.classes.tolist()}"
        return f"FrozenModule({type(self.module).__name__}{classes})"

    # skorch's versions look after attributes that this net does not have.
    __setattr__ = object.__setattr__
    __delattr__ = object.__delattr__
    get_metadata_routing = BaseEstimator.get_metadata_routing


def refuse_unwrapped(estimator: Any) -> None:
    """Refuse a module that is not frozen, and a frozen net that skorch has not initialised."""
    given = thaw(estimator)
    if isinstance(given, nn.Module) or (isinstance(given, type) and issubclass(given, nn.Module)):
        raise ValueError(
            "estimator is a bare torch module. If it is trained, pass "
            "sklaplace.nets.freeze(module), which any estimator but an ensemble uses as it is. The "
            "class of an untrained one goes into skorch's NeuralNetClassifier or "
            "NeuralNetRegressor."
        )
    if isinstance(estimator, FrozenModule):
        raise ValueError(
            "estimator has been taken out of the FrozenEstimator that nets.freeze put it in. Pass "
            "FrozenEstimator(estimator)."
        )
    if isinstance(given, NeuralNet) and given is not estimator and not given.initialized_:
        raise ValueError(
            "estimator is a FrozenEstimator of a net that is not initialised, and so has no "
            "weights to use. For a module that is already trained, pass "
            "sklaplace.nets.freeze(module). An untrained net goes in without FrozenEstimator."
        )


def without_splits(data: FitData, cv: Any, known: KnownSplits | None = None) -> FitData:
    """Return the data for a frozen model, which has trained on every row that might be held out.

    One whose own splits are ``known`` has no need of the groups.
    """
    check_splitter(cv)
    if known and data.X_val is None:
        data = replace(data, groups=None)
    if cv is None and data.groups is None:
        return data
    if data.X_val is None:
        message = (
            "A frozen model has already trained on all of X, so {} cannot hold any of it out{}. "
            "Pass other groups, or later rows, as X_val and y_val; or pass the model untrained."
        )
        if cv is not None:
            raise ValueError(message.format("cv", ""))
        # No error, since metadata routing also brings groups that are meant for a search alone.
        warnings.warn(
            message.format("groups", ", and new groups get too little uncertainty"), stacklevel=2
        )
        return data
    if data.groups is None and shuffles_rows(cv):
        return data
    return replace(data, holdout=Holdout.unsplit(len(data.y)))
