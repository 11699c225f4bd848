"""The built-in network for class labels."""

from typing import Any, Self

import numpy as np
import torch
from scipy.special import softmax
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from sklaplace._checks import check_weights
from sklaplace._data.class_weights import class_factors, row_factors
from sklaplace._data.containers import require_complete, require_training_rows
from sklaplace._data.doubtful_classes import warn_of_doubtful_classes
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._scoring import ClassifierMixin
from sklaplace._training.class_weights import remember_factors
from sklaplace.nets._tabular.calibration import sharpen
from sklaplace.nets._tabular.losses import CrossEntropy
from sklaplace.nets._tabular.net import TabularNet
from sklaplace.preprocessing import TabularEncoder


class TabularNetClassifier(ClassifierMixin, TabularNet):
    """A neural classifier for raw tables that sizes and regularises itself.

    Several small networks are trained side by side, and their logits averaged. Randomness comes
    from torch's global generator: call ``torch.manual_seed`` to repeat a fit.

    Parameters
    ----------
    encoder : TabularEncoder or None, default=None
        Overrides how columns are read. A clone is fitted, with any switch left at ``None`` on.
    n_members : int or "auto", default="auto"
        How many networks are trained side by side and averaged.
    width : int or "auto", default="auto"
        The units in each hidden layer of one member.
    max_epochs : int or "auto", default="auto"
        The passes over the rows while each member holds some out. A quarter as many follow, on all
        the rows, and are not in ``history``.
    lr : float or "auto", default="auto"
        Adam's learning rate at its peak. It then falls to zero, unless there is an ``LRScheduler``.
    partners : bool, default=True
        Average the network with extra trees and boosted trees, in the shares that held-out
        rows give them, and recall the targets of rows that recur. ``False`` is the network alone.
    monotonic_cst : dict, array-like of shape (d,) or None, default=None
        For two classes: 1 for a column that the second's probability must not fall with, and -1 for
        one that it must not rise with, at any row and beyond the training range too. A dict takes
        names or positions, and an array has 1, 0 or -1 for each column of ``X``.
    callbacks : list, default=None
        Objects, or ``(name, object)`` pairs: skorch's callbacks for epochs, such as
        ``EarlyStopping``, ``EpochScoring`` and the loggers;
        and ``FisherPenalty``, ``OutlierExposure`` or ``ACET``.
    optimizer : SAM or None, default=None
        The class ``SAM`` makes the steps, which are always Adam's, sharpness-aware.
    optimizer__rho : float or "auto", default="auto"
        ``SAM``'s ``rho``.
    optimizer__adaptive : bool, default=False
        ``SAM``'s ``adaptive``.
    class_weight : dict, "balanced" or None, default=None
        As for :class:`~sklaplace.LaplaceClassifier`. An estimator around this net follows it too,
        unless it has a ``class_weight`` of its own, which then replaces it.
    cv : int, splitter, list of splits or None, default=None
        The rows that the members hold out, to set their regularisation. An estimator around this
        net follows it too, unless it has a ``cv`` of its own.
    n_jobs : int or None, default=None
        The CPU threads that train: one by default, and all with -1. They pay from some thousands
        of rows on. The result can differ with their number, by chance alone.
    verbose : int, default=0
        Whether ``fit`` shows a progress bar.
    device : str or torch.device, default="auto"
        ``"cpu"`` or a CUDA device. ``"auto"`` takes CUDA, if there is one, for a table of at
        least 10,000 rows or a million cells.

    Attributes
    ----------
    classes_ : ndarray of shape (k,)
        The labels, sorted.
    module_ : torch.nn.Module
        A float64 network from encoded rows to logits.
    partners_ : callable or None
        From encoded rows to what trees and recall add to the network's outputs.
    history : skorch.history.History
        Each epoch's ``train_loss``, ``valid_loss`` and ``dur``. The losses are lone members' mean
        log loss on a fixed sample of rows.
    encoder_ : TabularEncoder
        Turns raw rows into the input of ``module_``.
    readings_ : dict
        How each column is read, in words.
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, where they had names.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace.nets import TabularNetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> net = TabularNetClassifier().fit(X, y)
    >>> net.predict_proba(X[:2]).shape
    (2, 3)
    >>> net.score(X, y) > 0.9
    True
    """

    def __init__(
        self,
        *,
        encoder: TabularEncoder | None = None,
        n_members: int | str = "auto",
        width: int | str = "auto",
        max_epochs: int | str = "auto",
        lr: float | str = "auto",
        partners: bool = True,
        monotonic_cst: Any = None,
        callbacks: list[Any] | None = None,
        optimizer: type | None = None,
        optimizer__rho: float | str = "auto",
        optimizer__adaptive: bool = False,
        class_weight: Any = None,
        cv: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        device: str | torch.device = "auto",
    ) -> None:
        super().__init__(
            encoder=encoder,
            n_members=n_members,
            width=width,
            max_epochs=max_epochs,
            lr=lr,
            partners=partners,
            monotonic_cst=monotonic_cst,
            callbacks=callbacks,
            optimizer=optimizer,
            optimizer__rho=optimizer__rho,
            optimizer__adaptive=optimizer__adaptive,
            cv=cv,
            n_jobs=n_jobs,
            verbose=verbose,
            device=device,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Train a new network.

        Parameters
        ----------
        X : table of shape (n, d)
            Raw rows: anything that ``TabularEncoder`` reads.
        y : array-like of shape (n,)
            Labels of at least two classes.
        sample_weight : array-like of shape (n,), default=None
            The rows' relative weights in the loss. A row of weight zero is dropped.
        groups : array-like of shape (n,), default=None
            Each row's group. The members then hold out whole groups.

        Returns
        -------
        self
        """
        require_training_rows("fit", X, y)
        X, y, sample_weight, groups = map(computed, paired(X, y, sample_weight, groups))
        require_complete(y, "y")
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        weights = check_weights(sample_weight, len(y))
        classes, indices = np.unique(y, return_inverse=True)
        n_present = len(np.unique(indices[weights > 0]))
        if n_present < 2:
            raise ValueError(
                f"y needs at least two classes of positive weight; got {n_present} class."
            )
        counts, factors = weights, None
        if self._counts is None:  # Or an estimator around this net has done both.
            warn_of_doubtful_classes(X, y)
            factors = class_factors(self.class_weight, y, weights)
        weights = weights if factors is None else weights * row_factors(factors, y)
        with self._all_or_nothing():
            remember_factors(self, factors)
            self.classes_, self._out_of_fold = classes, None
            trained = self._train(
                X, y, indices, weights, counts, groups, CrossEntropy(len(classes))
            )
            self._out_of_fold, self.partners_ = sharpen(
                trained, trees=self._takes_trees(), rates=not self._learns_from_outliers()
            )
            self._weigh_surprises(trained)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return float64 probabilities of shape ``(n, k)``, in the order of ``classes_``."""
        return softmax(self._finite_outputs(X), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable label of each row."""
        best = self._finite_outputs(X).argmax(axis=1)
        return self.classes_[best]
