"""The built-in network for real-valued targets."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import Tags, check_array, check_consistent_length

from sklaplace._checks import check_weights
from sklaplace._data.containers import require_complete, require_training_rows
from sklaplace._data.examples import as_rates
from sklaplace._data.frames import Table
from sklaplace._data.moments import Moments
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._data.time_units import in_ticks, remember_unit, time_unit
from sklaplace._data.wild_targets import drops_wild_targets, tame_weights
from sklaplace._likelihoods.regression.support import Support
from sklaplace._scoring import RegressorMixin
from sklaplace.nets._tabular.calibration import calibrate
from sklaplace.nets._tabular.losses import GaussianLoss, TweedieLoss
from sklaplace.nets._tabular.net import TabularNet
from sklaplace.nets._tabular.rates import RateLoss
from sklaplace.preprocessing import TabularEncoder
from sklaplace.preprocessing._exposure import Exposure


class TabularNetRegressor(RegressorMixin, TabularNet):
    """A neural regressor for raw tables that sizes and regularises itself.

    Several small networks are trained side by side on scaled targets, and averaged. A target that
    cannot be negative is learnt on a log link, so that its means are positive. The means of the
    training rows add up to their targets.

    Randomness comes from torch's global generator: call ``torch.manual_seed`` to repeat a fit.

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
    exposure : str, int or None, default=None
        The name or position of a column of ``X``, such as the years that a policy was in force. The
        mean is that column times a rate that the other columns set. An estimator around this net
        then gives a count or a cost the distribution that it has over that exposure.
    partners : bool, default=True
        Average the network with a ridge, extra trees and boosted trees, in the shares that held-out
        rows give them, and recall the targets of rows that recur. ``False`` is the network alone.
    monotonic_cst : dict, array-like of shape (d,) or None, default=None
        1 for a column that the prediction must not fall with, and -1 for one that it must not rise
        with, at any row and beyond the training range too. A dict takes names or positions, and an
        array has 1, 0 or -1 for each column of ``X``. It binds every target.
    callbacks : list, default=None
        Objects, or ``(name, object)`` pairs: skorch's callbacks for epochs, such as
        ``EarlyStopping``, ``EpochScoring`` and the loggers; and ``FisherPenalty``.
    optimizer : SAM or None, default=None
        The class ``SAM`` makes the steps, which are always Adam's, sharpness-aware.
    optimizer__rho : float or "auto", default="auto"
        ``SAM``'s ``rho``.
    optimizer__adaptive : bool, default=False
        ``SAM``'s ``adaptive``.
    drop_wild_targets : bool, default=True
        As for :class:`~sklaplace.LaplaceRegressor`.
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
    module_ : torch.nn.Module
        A float64 network from encoded rows to the scaled targets' means.
    noise_module_ : torch.nn.Module or None
        From encoded rows to the log variance of the scaled targets' noise. ``None`` where
        there were too few rows to hold any out.
    target_offset_, target_scale_ : ndarray of shape (k,)
        The prediction is ``target_offset_ + target_scale_ * output``, times any exposure.
    partners_ : callable or None
        From encoded rows to what trees and recall add to the network's outputs, before the link.
    history : skorch.history.History
        Each epoch's ``train_loss``, ``valid_loss`` and ``dur``. The losses are lone members' mean
        deviance, as a share of a constant's, on a fixed sample of rows.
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
    >>> import numpy as np
    >>> from sklaplace.nets import TabularNetRegressor
    >>> X = np.linspace(-3, 3, 100).reshape(-1, 1)
    >>> y = 1e6 + np.sin(X[:, 0])
    >>> TabularNetRegressor().fit(X, y).score(X, y) > 0.95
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
        exposure: str | int | None = None,
        partners: bool = True,
        monotonic_cst: Any = None,
        callbacks: list[Any] | None = None,
        optimizer: type | None = None,
        optimizer__rho: float | str = "auto",
        optimizer__adaptive: bool = False,
        drop_wild_targets: bool = True,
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
        self.exposure = exposure
        self.drop_wild_targets = drop_wild_targets

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Train a new network.

        Parameters
        ----------
        X : table of shape (n, d)
            Raw rows: anything that ``TabularEncoder`` reads.
        y : array-like of shape (n,) or (n, k)
            One target or several, in any units.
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
        y = in_ticks(y, unit := time_unit(y), "y")
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        targets = y.reshape(len(y), -1)
        weights = check_weights(sample_weight, len(y))
        exposure, lengths = self._read_exposure(X, targets, weights, fitted=False)
        if self._counts is None and drops_wild_targets(self):  # Or an estimator around it has.
            weights = tame_weights(X, targets, weights, lengths)
        counts = weights
        if exposure is not None:
            usual = np.average(
                lengths, weights=weights * (lengths > 0)
            )  # The weights keep their sum.
            exposure = replace(exposure, usual=float(usual))
            targets, weights = as_rates(targets, weights, lengths, exposure.usual)
        values, shares = targets[weights > 0], weights[weights > 0] / weights.max()
        offset, scale = _location_and_scale(values, shares)
        if exposure is None:
            support = Support.of_atoms(values, weights[weights > 0]).with_natural_zero(values)
            positive = (support.low == 0) & (support.high == np.inf) & (offset > 0)
        else:
            positive = (values.min(axis=0) >= 0) & (offset > 0)
        offset = np.where(positive, 0.0, offset)
        targets, loss = (targets - offset) / scale, GaussianLoss(len(scale))
        if positive.any():
            kind = TweedieLoss if exposure is None else RateLoss
            loss = kind(targets[weights > 0], shares, positive, np.zeros_like(positive))
        with self._all_or_nothing():
            self.target_offset_, self.target_scale_, self._target_shape = offset, scale, y.shape[1:]
            self.noise_module_ = self._out_of_fold = None
            remember_unit(self, unit)
            trained = self._train(X, y, targets, weights, counts, groups, loss, exposure)
            found = calibrate(trained, ridge=bool(self.partners), trees=self._takes_trees())
            self._out_of_fold, self.noise_module_, self.partners_ = found
            self._weigh_surprises(trained)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted targets in their own units, shaped as ``y`` was in ``fit``."""
        targets = self._finite_outputs(X) * self.target_scale_
        if self.encoder_._layout.exposure is None:
            targets += self.target_offset_
        return targets.reshape(len(targets), *self._target_shape)

    def _finisher(self, X: Any) -> Callable[[torch.Tensor, slice], torch.Tensor]:
        """Under an exposure, ``forward`` gives the targets over ``target_scale_``, not rates."""
        if (exposure := self.encoder_._layout.exposure) is None:
            return super()._finisher(X)
        lengths = exposure.read(self.encoder_._table(X))[:, None]
        shift = self.target_offset_ / self.target_scale_
        return lambda rates, part: (
            (rates + rates.new_tensor(shift)) * rates.new_tensor(lengths[part])
        )

    def _read_exposure(
        self, X: Any, y: np.ndarray, weights: np.ndarray, *, fitted: bool, name: str = "y"
    ) -> tuple[Exposure | None, Any]:
        """Return what reads any exposure, as ``fitted`` or else anew, and each row's value."""
        exposure = self.encoder_._layout.exposure if fitted else None
        if (exposure if fitted else self.exposure) is None:
            return None, None
        table = self.encoder_._table(X) if fitted else Table(X, type(self).__name__)
        check_consistent_length(table.data, y)
        exposure = exposure or Exposure.of(
            self.exposure, table, getattr(self.encoder, "read_as", None)
        )
        return exposure, exposure.to_learn_from(table, y, weights, name)

    @property
    def predict_proba(self) -> Any:
        """Absent, although skorch gives it to every net."""
        raise AttributeError("A regressor has no predict_proba.")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _location_and_scale(targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's weighted mean and standard deviation, or its value and 1 if constant."""
    shifted = targets - targets[0]
    # Squares are taken in units of the range, where they neither overflow nor vanish.
    reach = np.abs(shifted).max(axis=0)
    shifted /= np.where(reach > 0, reach, 1.0)
    moments = Moments.of_arrays(shifted, weights)
    mean, scale = moments.mean.numpy(), reach * moments.deviation.numpy()
    return targets[0] + reach * mean, np.where(scale > 0, scale, 1.0)
