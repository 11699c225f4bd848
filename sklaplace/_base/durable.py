"""What keeps an estimator whole: a fit that takes effect at once, and a versioned saved form."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from sklearn.base import BaseEstimator

from sklaplace._checks import check_verbose
from sklaplace._progress import showing
from sklaplace._saving.state import Saved


class DurableEstimator(Saved, BaseEstimator):
    """The base of every estimator that fits a model."""

    verbose: Any

    def _copy(self) -> Self:
        """Return a shallow copy, which a later ``fit`` of this estimator leaves alone."""
        return copy.copy(self)

    @contextmanager
    def _draft(self, *, resume: bool = False) -> Iterator[Self]:
        """Yield a copy to fit, and become it unless the fit fails or is interrupted.

        The copy has no fitted public attribute, unless ``resume`` is set.
        """
        check_verbose(self.verbose)
        draft = self._copy()
        if not resume:
            draft.__dict__ = {k: v for k, v in vars(self).items() if not k.endswith("_")}
        with self._working():
            yield draft
        self.__dict__ = draft.__dict__

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Allow gradients, whatever mode the caller is in, and show progress if asked to."""
        with torch.inference_mode(False), showing(self.verbose):
            yield
