"""Seed an ensemble's members differently, and fit them through joblib."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.parallel import Parallel, delayed
from skorch import NeuralNet
from torch import nn

from sklaplace._base.durable import DurableEstimator
from sklaplace._network.copying import copy_of
from sklaplace._progress import bar
from sklaplace._saving.tags import saved
from sklaplace._training import search
from sklaplace._training.builtin import is_own_net


def make_members(base: Any, count: int, seed: int, *, repeatable: bool) -> list[Any]:
    """Return clones of ``base``, each with its own seed at every depth.

    A larger ensemble starts with the same members, so a search over the size can reuse them.
    """
    base = clone(base)
    search.use_up(base)  # The members are not the candidates of a search.
    params = base.get_params()
    if any(isinstance(value, FrozenEstimator) for value in (base, *params.values())):
        raise ValueError(
            "An ensemble's members must each train their own network, so estimator cannot be or "
            "hold a FrozenEstimator. Pass an untrained net; for uncertainty over one trained "
            "net, or a module from nets.freeze, use a Laplace or SWAG estimator."
        )
    for value in params.values():
        if isinstance(value, NeuralNet):
            _restart_instance(value)

    def named(name: str) -> list[str]:
        return [key for key in params if key.rpartition("__")[2] == name]

    if not repeatable:
        base.set_params(**dict.fromkeys(named("memory")))
    return [
        clone(base).set_params(**dict.fromkeys(named("random_state"), int(own)))
        for own in np.random.SeedSequence(seed).generate_state(count)
    ]


def _restart_instance(net: NeuralNet) -> None:
    """Have a net that holds a module instance draw new weights for it in every fit."""
    if isinstance(getattr(net, "module", None), nn.Module) and not net.get_params_for("module"):
        warnings.warn(
            "The net holds a module instance, from which all members would start alike, so each "
            "draws its trainable layers' weights anew. To keep pretrained weights, pass a "
            "function that builds the module and loads them. To use one trained module as it is, "
            "give nets.freeze(module) to a Laplace or SWAG estimator.",
            stacklevel=2,
        )
        net.module = partial(restarted, net.module)


@saved("ensemble.restarted")
def restarted(module: nn.Module) -> nn.Module:
    """Return a copy of a module, with each layer that trains initialised again."""
    module = copy_of(module)
    for part in reversed(list(module.modules())):  # A parent's own scheme has the last word.
        reset = getattr(part, "reset_parameters", getattr(part, "_reset_parameters", None))
        if reset is not None and all(weight.requires_grad for weight in part.parameters()):
            reset()
    return module


def fit_members(
    members: list[Any], n_jobs: Any, verbose: Any, *data: Any, **more: Any
) -> list[Any]:
    """Return the members fitted, in their order."""
    context = torch.get_default_dtype(), search.CURRENT.get()  # A worker inherits neither.
    tasks = (delayed(_fit)(member, *context, data, more) for member in members)
    try:
        parallel = Parallel(n_jobs, return_as="generator" if verbose else "list")
    except ValueError:  # Not every backend hands results over one by one.
        parallel = Parallel(n_jobs)
    fitted = []
    with bar(len(members), "Fitting members", "member") as done:
        for packed in parallel(tasks):
            fitted.append(_unpack(packed, {}))
            done.update()
    return fitted


def _fit(
    member: Any, dtype: torch.dtype, within: search.Search | None, data: Any, more: dict[str, Any]
) -> Any:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with search.belonging_to(within):
            return _pack(member.fit(*data, **more), {})
    finally:
        torch.set_default_dtype(before)


@dataclass
class _Packed:
    """The class and attributes of an estimator or a net, in which a worker returns it.

    skorch pickles its module by the class's name, which a class from a script or a notebook does
    not have in a worker. Left to itself, joblib sends such a class by value.
    """

    kind: type
    state: dict[str, Any]


def _pack(value: Any, seen: dict[int, _Packed]) -> Any:
    if not (isinstance(value, DurableEstimator) or is_own_net(value)):
        return value
    if id(value) not in seen:
        seen[id(value)] = _Packed(type(value), {k: _pack(v, seen) for k, v in vars(value).items()})
    return seen[id(value)]


def _unpack(value: Any, seen: dict[int, Any]) -> Any:
    if not isinstance(value, _Packed):
        return value
    if id(value) not in seen:
        seen[id(value)] = object.__new__(value.kind)
        vars(seen[id(value)]).update({k: _unpack(v, seen) for k, v in value.state.items()})
    return seen[id(value)]
