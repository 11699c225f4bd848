"""The base of all estimators: an atomic ``fit``, a versioned pickle, and a search's tokens."""

import copy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNet

from sklaplace._checks import check_verbose
from sklaplace._data.notices import one_call
from sklaplace._modes import ordinary_mode
from sklaplace._progress import showing
from sklaplace._saving.plain import Saved
from sklaplace._training import search
from sklaplace._training.reuse import cloneable


class RequestsWhenFrozen:
    """Shows a fitted estimator's default requests for metadata to a ``FrozenEstimator``.

    That sees only requests that were set by hand, which it finds under ``_metadata_request``.
    Setting some by hand hides this, as it would any attribute of the class.
    """

    def __get__(self, estimator: Any, kind: Any) -> Any:
        if estimator is None or not estimator.__sklearn_is_fitted__():
            raise AttributeError("_metadata_request")
        return object.__new__(kind).get_metadata_routing()


def _called_by_a_search() -> bool:
    """Tell a search from a loop that clones as it does, between whose turns code may be edited.

    It goes by the module, since joblib may draw candidates in a thread that is not inside ``fit``.
    """
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return GridSearchCV.__module__ in callers  # The other searches' base is there too.


class DurableEstimator(Saved, BaseEstimator):
    """The base of every estimator that fits a model."""

    verbose: Any

    def __sklearn_clone__(self) -> Self:
        with search.belonging_to(search.CURRENT.get()):  # Estimators inside this one get no tokens.
            clone: Self = BaseEstimator.__sklearn_clone__(self._for_cloning())
        if _called_by_a_search():
            search.hand_down(self, clone)
        return clone

    def _for_cloning(self) -> Self:
        """Return an unfitted twin, with any net in a form that can be cloned."""
        twin = self._unfitted()
        if isinstance(net := vars(self).get("estimator"), NeuralNet):
            twin.__dict__["estimator"] = cloneable(net)
        return twin

    def _unfitted(self) -> Self:
        twin = self._copy()
        fitted = ("_model", "_correction")
        twin.__dict__ = {k: v for k, v in vars(self).items() if k[-1] != "_" and k not in fitted}
        return twin

    def set_params(self, **params: Any) -> Self:
        """Set parameters, and return the estimator."""
        search.activate(self)
        return super().set_params(**params)

    def __getstate__(self) -> dict[str, Any]:
        state, token = super().__getstate__(), search.export_token(self)
        return state if token is None else {**state, "_search": token}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_search"})
        search.import_token(self, state.get("_search"))

    def _copy(self) -> Self:
        """Return a shallow copy, which a later ``fit`` of this estimator leaves alone."""
        return copy.copy(self)

    @contextmanager
    def _draft(self, *, resume: bool = False) -> Iterator[Self]:
        """Yield a copy to fit, and take its attributes unless the fit fails or is interrupted.

        The copy is not fitted, unless ``resume`` is set. The fit belongs to the search of any
        estimator that is being fitted around this one, or else to this one's own.
        """
        own = search.use_up(self)
        check_verbose(self.verbose)
        draft = self._copy() if resume else self._unfitted()
        with self._working(), search.belonging_to(search.CURRENT.get() or own):
            yield draft
        self.__dict__ = draft.__dict__

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Leave whatever mode of torch the caller is in, and show progress if asked to."""
        with ordinary_mode(), showing(self.verbose), one_call():
            yield
