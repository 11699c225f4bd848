"""Check ``subset_of_weights``, as far as that can be done without a module."""

from itertools import permutations
from typing import Any

from sklaplace._network.layers import not_submodules
from sklaplace._training.builtin import builtin_setting

_OPTIONS = ("auto", "last_layer", "all")


def check_subset(value: Any) -> str | tuple[str, ...]:
    """Return one of the options, or the names of submodules of which none holds another."""
    if isinstance(value, str) and value in _OPTIONS:
        return value
    if not (isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value)):
        raise ValueError(
            f"subset_of_weights must be one of {', '.join(map(repr, _OPTIONS))}, or a list of one "
            f"or more submodules' names; got {value!r}."
        )
    names = tuple(map(str, value))
    for inner, outer in permutations(names, 2):
        if f"{inner}.".startswith(f"{outer}."):
            how = "twice" if inner == outer else f"and also {outer!r}, which holds it"
            raise ValueError(f"subset_of_weights names {inner!r} {how}. Leave one of them out.")
    return names


def require_builtin_layers(net: Any, names: tuple[str, ...]) -> None:
    """Refuse names that a built-in net will not have. It has no module to ask until it trains."""
    known = builtin_setting(net, "_weighted_layers")
    if known and (unknown := [name for name in names if name.partition(".")[0] not in known]):
        raise not_submodules(unknown, known)
