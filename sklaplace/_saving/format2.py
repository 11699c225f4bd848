"""The migration from format 2, and so from format 1, which is first read into that one.

Both hold today's classes, some without attributes that came later. The values here are those that
such a model was predicting with, so they are frozen. Classes are found by their tags.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from torch import nn

from sklaplace._saving.tags import BY_TAG, TAGS

#: Parameters that came later, with the values that stand for what such a model did.
_PARAMETERS = {
    **dict.fromkeys(("cv", "class_weight", "encoder", "n_jobs", "read_as")),
    **dict.fromkeys(("parse_text", "calendar", "robust", "target_encoding"), False),
    "distribution": "normal",
    "target_bounds": "auto",
    "lr": "auto",
    "partners": True,
    "drop_wild_targets": True,
}
_MIXTURE_NETWORK = {"n_components": 5, "width": 32, "bias_gain": 4, "slope_gain": 2, "widest": 0.5}
#: Attributes that have been removed. No prediction read them.
_GONE = ("_out_of_fold_log_variance", "_shrinkage", "downdated", "auto_structure")


def migrate(estimator: Any) -> None:
    """Bring an estimator that has just been read, and all that it holds, to the present format."""
    for tag, item in _tagged(estimator, set()):
        state = vars(item)
        for name in _GONE:
            state.pop(name, None)
        if tag.startswith("sklaplace.") and isinstance(item, BaseEstimator):
            for name in _PARAMETERS.keys() & inspect.signature(BY_TAG[tag]).parameters:
                state.setdefault(name, _PARAMETERS[name])
        if isinstance(state.get("_out_of_fold"), tuple):
            state["_out_of_fold"] = None
        if step := _STEPS.get(tag):
            step(item)


def _tagged(value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield each object of a tagged class, or of a subclass, after those that it holds."""
    if id(value) in seen:
        return
    seen.add(id(value))
    tag = next((TAGS[kind] for kind in type(value).__mro__ if kind in TAGS), None)
    parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    holds = hasattr(value, "__dict__") and (tag or isinstance(value, nn.Module | BaseEstimator))
    if isinstance(value, nn.Module):
        parts = [*value.children(), *vars(value).values()]
    elif holds:
        parts = vars(value).values()
    for part in list(parts):
        yield from _tagged(part, seen)
    if tag and holds:
        yield tag, value


def _add_link(item: Any) -> None:
    vars(item).setdefault("link", BY_TAG["link.identity"]())


def _noise_head(head: Any) -> None:
    if "bound" not in vars(head):
        head.bound = 4.0
        head.register_buffer("power", head.offset.new_zeros(head.offset.shape))


def _embedding(embedding: Any) -> None:
    if not hasattr(embedding, "held"):
        embedding.register_buffer("held", embedding.column.new_zeros(0))
        embedding.register_buffer("ends", embedding.start.new_zeros((2, 0)))


def _model(model: Any) -> None:
    """Give a regressor's model its own class. Its ``shape`` was ``None`` if it was Gaussian."""
    state, targets = vars(model), model.trained.targets
    shape, atoms = state.pop("shape", None), state.pop("atoms", None)
    if isinstance(targets, BY_TAG["values"]):
        ends = np.full(len(targets.scale), np.inf)
        support = BY_TAG["support"](-ends, ends, np.zeros(len(ends), bool))
        state.update(noise=shape or BY_TAG["noise_distribution"].gaussian(support), atoms=atoms)
        kind = BY_TAG["format2.model" if shape else "model.regression"]
        object.__setattr__(model, "__class__", kind)


def _ensemble(ensemble: Any) -> None:
    if members := tuple(member._model for member in getattr(ensemble, "estimators_", ())):
        ensemble._model = BY_TAG["format2.ensemble"](members)


_STEPS: dict[str, Callable[[Any], None]] = {
    "tabular.members": _add_link,
    "likelihood.noise": _add_link,
    "trained_network": _add_link,
    "tabular.noise_head": _noise_head,
    "flexible.network": lambda network: vars(network).update(_MIXTURE_NETWORK),
    "encoder.layout": lambda layout: vars(layout).update(
        zones={}, ranks={}, drifts={}, rare_gaps={}
    ),
    "tabular.encoding": _embedding,
    "model": _model,
    "sklaplace.DeepEnsembleRegressor": _ensemble,
}
