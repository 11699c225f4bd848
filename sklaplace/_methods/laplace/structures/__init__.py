"""The structures of the curvature. A new one is a file here and a line in ``STRUCTURES``."""

from sklaplace._methods.laplace.structures.base import Structure
from sklaplace._methods.laplace.structures.diagonal import Diagonal, Flat
from sklaplace._methods.laplace.structures.full import Full
from sklaplace._methods.laplace.structures.kernel import FunctionSpace
from sklaplace._methods.laplace.structures.kronecker import Kronecker
from sklaplace._methods.laplace.structures.low_rank import LowRank
from sklaplace._network.jacobians import WeightLayout

__all__ = ["STRUCTURES", "Flat", "Structure", "cheapest"]

#: From the richest to the cheapest, each with the classes that compute it.
STRUCTURES: dict[str, tuple[type[Structure], ...]] = {
    "full": (Full, FunctionSpace),
    "lowrank": (LowRank,),
    "kron": (Kronecker,),
    "diag": (Diagonal,),
}


def cheapest(
    name: str, layout: WeightLayout, n_vectors: int, may_keep_rows: bool = True
) -> type[Structure]:
    """Return the class that holds the named structure in the fewest numbers."""
    kinds = [kind for kind in STRUCTURES[name] if may_keep_rows or not kind.keeps_rows]
    return min(kinds, key=lambda kind: kind.memory_cost(layout, n_vectors))
