"""The plain network: a Gaussian of zero variance."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._base.classifier import GaussianClassifier
from sklaplace._base.estimator import GaussianEstimator, Unseen
from sklaplace._base.held_out import out_of_sample
from sklaplace._base.noise import resolve_noise
from sklaplace._base.problem import Problem
from sklaplace._base.regressor import GaussianRegressor
from sklaplace._base.surprise import Surprise
from sklaplace._data.rows import Rows
from sklaplace._likelihoods.base import Categorical
from sklaplace._likelihoods.gaussian import Gaussian, View
from sklaplace._training.builtin import BuiltinNet


def _point(outputs: Tensor, view: View) -> Gaussian:
    shape = (*outputs.shape, outputs.shape[1]) if view == "joint" else outputs.shape
    return Gaussian(outputs, outputs.new_zeros(shape), view)


class _MAP(GaussianEstimator):
    _surprise: Surprise | None

    def _infer(self, problem: Problem) -> None:
        self._surprise = None

    def _expect_surprises(self, X: Any, weights: np.ndarray) -> None:
        """From now on, add variance for values that the encoder has not seen, given a few rows.

        An ensemble's members need this: they all blank such a cell, and so agree about it.
        """
        if isinstance(self.net_, BuiltinNet):
            outputs = self._means(self._rows(X))
            latent, n_columns = _point(outputs, "marginal"), self.n_features_in_
            self._surprise = Surprise.of(latent, outputs.new_tensor(weights), n_columns)

    def _latents(self, rows: Rows, view: View) -> Iterator[tuple[slice, Gaussian]]:
        network, surprise = self._adapter.network, self._surprise
        cost = network.memory_per_row + (view == "joint") * network.n_outputs**2
        for part, x in rows.batches(cost):
            with torch.no_grad():
                outputs = network(x).double()
            rows.require_finite(outputs, part)
            latent = _point(outputs, view)
            yield part, latent if surprise is None else surprise.widen(latent, rows, part)

    def _unseen(self, problem: Problem) -> Unseen:
        sample = out_of_sample(problem)
        likelihood = self._likelihood.at(problem.network, sample.examples.rows)
        if isinstance(likelihood, Categorical) and likelihood.link == "mc":
            # Too costly to sample at every step of tuning, and the centred probit is close.
            likelihood = replace(likelihood, link="centered_probit")
        return Unseen(sample.examples, _point(sample.outputs, likelihood.view), likelihood)


class MAPClassifier(_MAP, GaussianClassifier):
    """The plain network's probabilities, with no uncertainty about its weights.

    It is the baseline for the other estimators, and a base for :class:`RGPRClassifier`,
    :class:`DeepEnsembleClassifier` and scikit-learn's temperature scaling.

    Parameters
    ----------
    estimator : skorch net, FrozenEstimator or None, default=None
        A net to clone and train, a frozen one to use as it is, or ``None`` for
        :class:`~sklaplace.nets.TabularNetClassifier`.
    link, n_mc_samples
        As for :class:`LaplaceClassifier`. They matter only once RGPR has added variance.
    ood_score, random_state, memory, verbose
        As for :class:`LaplaceClassifier`. Without RGPR, the scores ``"mutual_information"`` and
        ``"variance"`` are zero for every row.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the probabilities.
    estimator_, net_ : object
        The fitted form of ``estimator``, and the skorch net in it.
    link_ : str
        The link in use.

    Examples
    --------
    >>> from sklearn.calibration import CalibratedClassifierCV
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import MAPClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> scaled = CalibratedClassifierCV(MAPClassifier(), method="temperature", cv=2)
    >>> scaled.fit(X, y).predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        link: str = "auto",
        n_mc_samples: int = 512,
        ood_score: str = "confidence",
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.link = link
        self.n_mc_samples = n_mc_samples
        self.ood_score = ood_score
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose


class MAPRegressor(_MAP, GaussianRegressor):
    """The plain network's predictions, with noise as large as its out-of-sample errors.

    All its uncertainty counts as aleatoric, so ``score_samples`` is zero for every row, and its
    intervals do not widen far from the data unless :class:`RGPRRegressor` is put on top.

    Parameters
    ----------
    estimator : skorch net, FrozenEstimator or None, default=None
        A net to clone and train, a frozen one to use as it is, or ``None`` for
        :class:`~sklaplace.nets.TabularNetRegressor`.
    noise : float, array of shape (n_targets,) or str, default="auto"
        The noise's standard deviation, in the target's units; or how to estimate it from the
        out-of-sample errors: ``"constant"``, ``"heteroscedastic"`` or ``"auto"``.
    random_state, memory, verbose
        As for :class:`LaplaceClassifier`.

    Attributes
    ----------
    estimator_, net_ : object
        The fitted form of ``estimator``, and the skorch net in it.
    noise_ : ndarray of shape (n_targets,)
        The noise's standard deviation; its root mean square over the training rows, if it varies.
    noise_model_ : {"constant", "heteroscedastic"}
        Whether it does.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklaplace import MAPRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = MAPRegressor(noise="constant").fit(X, y)
    >>> bool(45 < model.noise_[0] < 65)
    True
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        noise: Any = "auto",
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.noise = noise
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _infer(self, problem: Problem) -> None:
        super()._infer(problem)
        noise, crossed = resolve_noise(problem, self.noise, self._targets.scale)
        if crossed is not None:  # The shape was fitted to these errors, so it understates them.
            sample = out_of_sample(problem)
            errors = (sample.examples.targets - sample.outputs).square() / crossed.variance
            noise = noise.scaled(sample.examples.average(errors).clamp_min(1))
        self._set_noise(noise, problem)
