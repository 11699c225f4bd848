"""Loss terms. Each is a skorch callback, which the built-in networks take as well."""

import copy
from typing import Any, Self

import numpy as np
from skorch import NeuralNet
from skorch.callbacks import Callback
from skorch.dataset import get_len
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sklaplace._checks import check_count, check_positive
from sklaplace.datasets import uniform_noise
from sklaplace.nets import _terms
from sklaplace.nets._attachment import Attachment, as_matrix, classifies, training_rows
from sklaplace.nets._buffers import keeping_buffers
from sklaplace.nets._terms import Outliers, Step


class Penalty(Callback):
    """Adds the gradient of a loss term to that of the net's own loss, at every step."""

    weight: float
    # skorch takes any attribute without the last underscore for a parameter.
    _dataset_: Any = None
    _attached_: tuple[Attachment, Outliers | None] | None = None

    def _check(self, classifier: bool) -> None:
        """Refuse bad parameters, and a task that the term does not apply to."""
        check_positive(f"{type(self).__name__}'s weight", self.weight, zero=True)

    def _outliers(self, X: Any) -> Any:
        """Return the rows that the term trains on, given the training rows; or ``None``."""

    def _pool(self, net: NeuralNet, sample: Any) -> Outliers | None:
        """Return those rows in the form that a user's net takes."""
        return None

    def _loss(self, step: Step, pool: Any) -> Tensor:
        """Return the weighted term."""
        raise NotImplementedError

    def initialize(self) -> Self:
        """Forget the last training."""
        self.__dict__ = self.__getstate__()
        return self

    def on_train_begin(self, net: NeuralNet, **kwargs: Any) -> None:
        """Check the parameters."""
        self.initialize()._check(classifies(net))

    def on_epoch_begin(self, net: NeuralNet, dataset_train: Any = None, **kwargs: Any) -> None:
        """Keep a reference to the training rows."""
        self._dataset_ = dataset_train

    def on_grad_computed(
        self, net: NeuralNet, named_parameters: Any = None, batch: Any = None, **kwargs: Any
    ) -> None:
        """Add the term's gradient."""
        if not self.weight:
            return
        if self._attached_ is None:
            attachment = Attachment(net, batch)
            self._attached_ = attachment, self._pool(net, attachment.sample)
        attachment, pool = self._attached_
        # Only the MATH backend of attention has second derivatives.
        with keeping_buffers(net.module_.modules()), sdpa_kernel(SDPBackend.MATH):
            loss = self._loss(attachment.describe(batch, get_len(batch[0])), pool)
            if loss.requires_grad:  # A linear regressor's Fisher information is constant.
                loss.backward()

    def on_train_end(self, net: NeuralNet, **kwargs: Any) -> None:
        """Drop the references to the training rows."""
        self.initialize()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


class FisherPenalty(Penalty):
    """Penalise the Fisher information, so that the weights matter less to the predictions.

    The term is the norm of the batch's mean gradient, at targets drawn from the network's own
    predictions. Its expected square is the trace of one row's Fisher matrix, over the batch size.
    A regressor's targets are drawn with Gaussian noise: of variance one for your own net, and of
    the held-out error's for the built-in one.

    Parameters
    ----------
    weight : float, default=0.1
        Multiplies the term, which is added to the mean loss. Zero turns it off.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace.nets import FisherPenalty, TabularNetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> net = TabularNetClassifier(max_epochs=20, callbacks=[FisherPenalty()])
    >>> net.fit(X, y).score(X, y) > 0.9
    True
    """

    def __init__(self, *, weight: float = 0.1) -> None:
        self.weight = weight

    def _loss(self, step: Step, pool: Any) -> Tensor:
        return self.weight * _terms.fisher_norm(step)


class OutlierExposure(Penalty):
    """Train a classifier to give uniform probabilities on outliers.

    Each step draws as many outliers as the batch has rows. The term is their mean cross-entropy
    to the uniform distribution. An outlier that lies r times as far from the centre of the
    training rows as the furthest of those counts 1/r times.

    Parameters
    ----------
    outliers : table or callable
        Rows in the form that the net takes, which is raw for a built-in one. Or a function that
        makes them from the training rows, once a fit, such as those in ``sklaplace.datasets``.
    weight : float, default=0.5
        Multiplies the term, which is added to the mean loss. Zero turns it off.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace.datasets import far_away
    >>> from sklaplace.nets import OutlierExposure, TabularNetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> outliers = far_away(X, scale=5)
    >>> net = TabularNetClassifier(max_epochs=40, callbacks=[OutlierExposure(outliers)]).fit(X, y)
    >>> bool(net.predict_proba(outliers).max(axis=1).mean() < 0.6)
    True
    """

    def __init__(self, outliers: Any, *, weight: float = 0.5) -> None:
        self.outliers = outliers
        self.weight = weight

    def _check(self, classifier: bool) -> None:
        super()._check(classifier)
        if not classifier:
            raise ValueError(
                f"{type(self).__name__} trains class probabilities towards uniform, and a "
                "regressor has none. To widen its intervals on outliers, use "
                "RGPRRegressor(outliers=...)."
            )

    def _outliers(self, X: Any) -> Any:
        # A copy, since a generator may write to the rows that it is given.
        rows = self.outliers(copy.deepcopy(X)) if callable(self.outliers) else self.outliers
        shape = rows.shape if hasattr(rows, "shape") else np.asarray(rows, dtype=object).shape
        if not shape or not shape[0]:
            raise ValueError(
                "outliers must be one or more rows, or a function that makes them from the "
                f"training rows; got {type(rows).__name__} of shape {tuple(shape)}."
            )
        return rows

    def _pool(self, net: NeuralNet, sample: Any) -> Outliers:
        X = training_rows(self._dataset_, sample)
        rows = as_matrix(self._outliers(X), "outliers")
        if rows.shape[1:] != X.shape[1:]:
            raise ValueError(
                f"outliers has rows of shape {rows.shape[1:]}, but the net receives rows of shape "
                f"{X.shape[1:]}. In a Pipeline, transform them first, or pass a generator."
            )
        _terms.require_finite(rows, sample.dtype)
        return Outliers.of(rows, X, sample.to(next(net.module_.parameters()).device))

    def _loss(self, step: Step, pool: Outliers) -> Tensor:
        rows, shares = pool.draw(step.weights.shape)
        logits = step.outputs_at(self._moved(step, rows, pool))
        return self.weight * _terms.distance_from_uniform(logits, shares)

    def _moved(self, step: Step, rows: Tensor, pool: Outliers) -> Tensor:
        return rows


class ACET(OutlierExposure):
    """Adversarial confidence enhanced training: outlier exposure at the worst point nearby.

    Each outlier is first moved, by projected gradient steps, to where the classifier is most
    confident. The term is then that of ``OutlierExposure``.

    Parameters
    ----------
    outliers : table or callable, default=sklaplace.datasets.uniform_noise
        Where the search starts: rows, or a function that makes them from the training rows.
    weight : float, default=0.5
        Multiplies the term, which is added to the mean loss. Zero turns it off.
    radius : float, default=0.3
        How far each numeric input may move, in its standard deviations over the training rows.
    n_steps : int, default=5
        The gradient steps of each search. Each costs a forward and a backward pass.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from sklaplace.datasets import uniform_noise
    >>> from sklaplace.nets import ACET, TabularNetClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> net = TabularNetClassifier(max_epochs=20, callbacks=[ACET(n_steps=2)]).fit(X, y)
    >>> bool(net.predict_proba(uniform_noise(X, random_state=1)).max(axis=1).mean() < 0.6)
    True
    """

    def __init__(
        self,
        outliers: Any = uniform_noise,
        *,
        weight: float = 0.5,
        radius: float = 0.3,
        n_steps: int = 5,
    ) -> None:
        super().__init__(outliers, weight=weight)
        self.radius = radius
        self.n_steps = n_steps

    def _check(self, classifier: bool) -> None:
        super()._check(classifier)
        check_positive("radius", self.radius, zero=True)
        check_count("n_steps", self.n_steps)

    def _pool(self, net: NeuralNet, sample: Any) -> Outliers:
        if isinstance(sample, Tensor) and not sample.is_floating_point():
            raise ValueError("ACET cannot move integer codes by gradient. Use OutlierExposure.")
        return super()._pool(net, sample)

    def _moved(self, step: Step, rows: Tensor, pool: Outliers) -> Tensor:
        return _terms.most_confident(step, rows, self.radius * pool.deviation, self.n_steps)
