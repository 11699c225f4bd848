"""What the estimators may assume of a built-in network."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from skorch import NeuralNet
from torch import nn

from sklaplace._data.fit_data import FitData
from sklaplace._data.holdout import Holdout
from sklaplace._training.held_out import OutOfFold
from sklaplace._training.known_splits import KnownSplits


class BuiltinNet:
    """Marks a skorch net that reads raw tables, sizes itself and scales its targets.

    It is trained by ``fit(X, y, sample_weight=None)`` on raw rows and raw labels or targets,
    drawing its randomness from torch's global generator. Afterwards ``module_`` is a float64
    module from encoded rows to logits, in the order of ``classes_``, or to scaled targets.

    Attributes
    ----------
    encoder_ : TabularEncoder
        Turns raw rows into the input of ``module_``.
    target_offset_, target_scale_ : ndarray of shape (k,)
        Regressors only: the target is ``target_offset_ + target_scale_ * output``.
    _out_of_fold : OutOfFold or None
        Outputs for some of the rows given to ``fit``, from members that did not train on them. A
        regressor's are those before ``module_.link``.
    _splits : KnownSplits or None
        Which rows each member left out, if ``cv`` or groups decided that.
    noise_module_ : torch.nn.Module or None
        Regressors only: from encoded rows to bounded log noise variances, in the same units.
        Its ``of_features`` gives the same from ``module_``'s activations at its ``layer_name``.
    partners_ : callable or None
        From encoded rows to a bounded offset for the outputs, before any link. It is a dataclass,
        and reads its own ``network``. ``_out_of_fold`` has the offsets in it.
    """

    encoder_: Any
    target_offset_: np.ndarray
    target_scale_: np.ndarray
    _out_of_fold: OutOfFold | None
    _splits: KnownSplits | None = None
    noise_module_: nn.Module | None = None
    partners_: Any = None

    #: The children of ``module_`` that have weights, whatever the data.
    _weighted_layers: ClassVar[tuple[str, ...]]

    cv: Any
    class_weight: Any = None  # The regressor has no such parameter.
    monotonic_cst: Any = None

    exposure: Any = None  # The classifier has no such parameter.

    # What ``_fit_and_encode`` passes to ``fit``, and sets only while that runs.
    _holdout: Holdout | None = None
    _counts: np.ndarray | None = None
    _with_trees = True
    _on_encoded: Callable[[Any, np.ndarray], None] | None = None

    def _refuse_to_move(self, method: str) -> None:
        """Raise if the outputs keep a constraint, which a method that changes them would lose."""

    def _fit_and_encode(self, data: FitData, *, trees: bool) -> np.ndarray | None:
        """Call ``fit``, and return the rows as it encoded them, unless a subclass changed them.

        A subclass's ``fit`` may take no further arguments, so the holdout and the counts go round
        it. The weights already have any class weights in them, the net's own included, and the
        targets have been looked over.
        """
        seen: dict[int, np.ndarray] = {}
        self._on_encoded = lambda rows, encoded: seen.update({id(rows): encoded})
        self._holdout, self._counts, self._with_trees = data.holdout, data.counts, trees
        try:
            self.fit(data.X, data.y, sample_weight=data.weights)  # type: ignore[attr-defined]
        finally:
            del self._on_encoded, self._holdout, self._counts, self._with_trees
        return seen.get(id(data.X))


def is_own_net(value: Any) -> bool:
    """Tell whether it is a user's skorch net, which takes numbers and trains in skorch's loop."""
    return isinstance(value, NeuralNet) and not isinstance(value, BuiltinNet)


def builtin_setting(value: Any, name: str) -> Any:
    """Return an attribute of a built-in net, or ``None`` for any other estimator."""
    return getattr(value, name) if isinstance(value, BuiltinNet) else None
