"""The plain network: a Gaussian of zero variance."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sklaplace._base.classifier import GaussianClassifier
from sklaplace._base.estimator import GaussianEstimator, Inference
from sklaplace._base.posterior import Posterior
from sklaplace._base.regressor import GaussianRegressor
from sklaplace._base.shared_error import StandIn
from sklaplace._base.unseen_values import UnseenValueVariance
from sklaplace._data.rows import Rows
from sklaplace._likelihoods.base import LikelihoodModel
from sklaplace._likelihoods.gaussian import Gaussian, Normals, View
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved
from sklaplace._training.context import FitContext


@saved("posterior.point")
@dataclass(frozen=True, eq=False)
class PointMass(Posterior):
    """All the mass is on the trained weights."""

    surprise: UnseenValueVariance = field(default=UnseenValueVariance())

    @property
    def surprise_variance(self) -> float:
        return self.surprise.variance

    def marginals(self, batch: Batch, view: View) -> Gaussian:
        outputs = batch.require_finite(batch.recording.outputs().double())
        return self.surprise.widen(Gaussian.certain(outputs, view), batch)

    def covariance(self, rows: Rows) -> Tensor:
        shape = self.network.n_outputs, len(rows), len(rows)
        return torch.zeros(shape, dtype=torch.float64, device=rows.device)

    def deviations(self, rows: Rows, normals: Normals) -> Tensor:
        shape = normals.count, len(rows), self.network.n_outputs
        return torch.zeros(shape, dtype=torch.float64, device=rows.device)

    def held_out(self, context: FitContext, likelihood: LikelihoodModel) -> HeldOut:
        latent = Gaussian.certain(context.held_out.outputs, likelihood.without_sampling().view)
        return replace(context.held_out, latent=latent)


class _MAP(GaussianEstimator):
    def _infer(self, context: FitContext) -> Inference:
        likelihood, _, cross_validated = self._estimate_likelihood(context)
        if cross_validated is not None:
            # The noise was fitted to these errors, so understates them.
            examples, outputs = context.held_out.examples, context.held_out.outputs
            misfit = cross_validated.misfit(outputs, examples.targets)
            likelihood = likelihood.scaled(examples.average(misfit).clamp_min(1))
        return Inference(context, PointMass(context.network), likelihood)

    def _stand_in(self) -> StandIn:
        return "leave-one-out" if isinstance(getattr(self, "noise", 0), str) else "training rows"

    def _expect_surprises(self, X: Any, weights: np.ndarray) -> None:
        """From now on, add variance for values that the encoder has not seen, given a few rows.

        An ensemble's members need this: they all blank such a cell, and so agree about it.
        """
        trained = self._model.trained
        if trained.encoding.raw:
            latent = self._model.posterior.latent(trained.encode(X))
            most = trained.encoding.most_surprises
            surprise = UnseenValueVariance.of(latent, latent.mean.new_tensor(weights), most)
            self._model = replace(self._model, posterior=PointMass(trained.network, surprise))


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
    ood_score, class_weight, cv, random_state, memory, verbose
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
        class_weight: Any = None,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.link = link
        self.n_mc_samples = n_mc_samples
        self.ood_score = ood_score
        self.class_weight = class_weight
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose


class MAPRegressor(_MAP, GaussianRegressor):
    """The plain network's predictions, with noise as large as its out-of-sample errors.

    All its uncertainty counts as aleatoric, but for any bias that a mixture finds in your own net.
    Its intervals do not widen far from the data unless :class:`RGPRRegressor` is put on top.

    Parameters
    ----------
    estimator : skorch net, FrozenEstimator or None, default=None
        A net to clone and train, a frozen one to use as it is, or ``None`` for
        :class:`~sklaplace.nets.TabularNetRegressor`.
    noise : float, array of shape (n_targets,) or str, default="auto"
        The noise's standard deviation, in the target's units; or how to estimate it from the
        out-of-sample errors: ``"constant"``, ``"heteroscedastic"`` or ``"auto"``.
    cv, random_state, memory, verbose
        As for :class:`LaplaceClassifier`.
    distribution, target_bounds, drop_wild_targets
        As for :class:`LaplaceRegressor`.

    Attributes
    ----------
    estimator_, net_ : object
        The fitted form of ``estimator``, and the skorch net in it.
    noise_ : ndarray of shape (n_targets,)
        The noise's standard deviation. If it varies, its root mean square over the training rows
        or, under a mixture, over the held-out rows.
    noise_model_ : {"constant", "heteroscedastic"}
        Whether it does.
    distribution_, target_bounds_
        As for :class:`LaplaceRegressor`.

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
        distribution: str = "auto",
        target_bounds: Any = "auto",
        drop_wild_targets: bool = True,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.noise = noise
        self.distribution = distribution
        self.target_bounds = target_bounds
        self.drop_wild_targets = drop_wild_targets
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose
