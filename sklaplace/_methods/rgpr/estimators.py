"""ReLU-GP residuals (Kristiadi, Hein and Hennig, arXiv 2010.02709), over any Gaussian base."""

from dataclasses import replace
from typing import Any, ClassVar, cast

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNet

from sklaplace._base.base_rates import keeping_base_rates
from sklaplace._base.classifier import GaussianClassifier
from sklaplace._base.estimator import GaussianEstimator
from sklaplace._base.incremental import IncrementalEstimator
from sklaplace._base.model import Model
from sklaplace._base.regressor import GaussianRegressor
from sklaplace._checks import broadcast, check_numbers_or
from sklaplace._data.encoding import COUNTS
from sklaplace._data.fit_data import FitData
from sklaplace._data.partitions import Partitioned, computed, is_dask
from sklaplace._data.tables import is_named
from sklaplace._methods.laplace.estimators import LaplaceClassifier, LaplaceRegressor
from sklaplace._methods.rgpr.edges import Edges, fit_edges
from sklaplace._methods.rgpr.posterior import RGPRPosterior, best_kernel_variance
from sklaplace._methods.rgpr.spline import SplineFeatures, fit_spline_features
from sklaplace._network.layers import code_columns, hidden_layers
from sklaplace._network.recording import INPUT_SUFFIX
from sklaplace._training.class_weights import refuse_reweighting
from sklaplace._training.context import FitContext
from sklaplace._training.frozen import without_splits
from sklaplace._training.known_splits import KnownSplits
from sklaplace._unwrap import thaw


class _RGPR(IncrementalEstimator):
    _default_base: ClassVar[type[GaussianEstimator]]
    _correction: Any

    @property
    def kernel_variance_(self) -> np.ndarray:
        """The σ² in use."""
        return cast(RGPRPosterior, self._model.posterior).kernel_variance

    def _check_parameters(self) -> None:
        check_numbers_or("kernel_variance", self.kernel_variance, ("auto", "nll", "ood"), zero=True)
        if self._objective() == "ood" and self.outliers is None:
            raise ValueError(
                "kernel_variance='ood' needs outliers: pass rows, or a function that makes them "
                "from the training rows, such as sklaplace.datasets.uniform_noise."
            )
        given = self.outliers
        if not (given is None or callable(given) or is_named(given) or np.ndim(given)):
            raise ValueError(f"outliers must be rows, a function or None; got {self.outliers!r}.")
        layers = self.layers
        names = isinstance(layers, list | tuple) and all(isinstance(name, str) for name in layers)
        if not (len(set(layers)) == len(layers) if names else str(layers) == "auto"):
            raise ValueError(
                f"layers must be 'auto' or a list of distinct module names; got {layers!r}."
            )

    def _objective(self) -> str | None:
        if not isinstance(self.kernel_variance, str):
            return None
        has_outliers = self.kernel_variance == "auto" and self.outliers is not None
        return "ood" if has_outliers else self.kernel_variance

    def _overrides(self) -> dict[str, Any]:
        """Return the parameters that replace the base's."""
        own = {name: getattr(self, name) for name in ("prior_precision", "class_weight", "cv")}
        return {name: value for name, value in own.items() if value is not None}

    def _make_base(self) -> GaussianEstimator:
        """Return the base: fitted if it was given frozen, and otherwise a clone to be fitted."""
        given, overrides = thaw(self.estimator), self._overrides()
        if given is None or isinstance(given, NeuralNet):
            base = self._default_base()
            base.set_params(
                estimator=self.estimator, random_state=self.random_state, memory=self.memory
            )
        elif not isinstance(given, GaussianEstimator):
            raise ValueError(
                "estimator must be one of sklaplace's Gaussian estimators, a skorch net, a "
                f"FrozenEstimator of either, or None; got {type(given).__name__}."
            )
        elif given is self.estimator:
            base = clone(given)
        elif overrides:
            refuse_reweighting(self.class_weight)
            raise ValueError(
                f"{next(iter(overrides))} cannot be set on a frozen base. Leave it at its default, "
                "or freeze only the skorch net inside the base."
            )
        elif not given.__sklearn_is_fitted__():
            raise ValueError("estimator is frozen but not fitted. Fit it before freezing it.")
        else:
            base = given
        self._require_same_task(given if given is not None else base)
        for name, value in overrides.items():
            if name not in base.get_params(deep=False):
                raise ValueError(
                    f"{type(base).__name__} has no {name} to override. Leave it at its default."
                )
            base.set_params(**{name: value})
        return base

    def _sums_rows(self) -> bool:
        base = self.estimator
        return base._sums_rows() if isinstance(base, GaussianEstimator) else super()._sums_rows()

    def _known_splits(self) -> KnownSplits | None:
        return cast(GaussianEstimator, thaw(self.estimator_))._known_splits()

    def _fit(self, data: FitData) -> FitContext:
        self._check_parameters()
        base = self._make_base()
        if base.__sklearn_is_fitted__():
            self.estimator_ = FrozenEstimator(base._copy())
            splits = base._known_splits()
            context = base._context_for(without_splits(data, self.cv, splits), splits)
            self._correction = vars(base).get("_correction")
        else:
            self.estimator_ = base
            context = base._fit(data)
        features = context.memo(("spline", self.layers), lambda: self._fit_features(context))
        self._tune(context, features, data)
        return context

    def _keeps_prior(self) -> bool:
        return cast(IncrementalEstimator, self.estimator_)._keeps_prior()

    def _update(self, data: FitData) -> FitContext:
        self._check_parameters()
        earlier: Any = self._model.posterior
        self.estimator_ = base = self.estimator_._copy()
        base.prior_precision = self._make_base().get_params()["prior_precision"]
        context = base._update(data)
        names, numeric = earlier.features.layer_names, earlier.features.numeric
        features = fit_spline_features(
            context.network, context.training, names, numeric, earlier.features
        )
        if context.validation is None and self._objective() is not None:
            self._warn_if_tuned_on_few("the kernel variance")
            edges = earlier.edges and earlier.edges.moved(features)
            self._extend_base(context, features, earlier.kernel_variance, edges)
        else:
            self._tune(context, features, data)
        return context

    def _tune(self, context: FitContext, features: SplineFeatures, data: FitData) -> None:
        edges = None
        if self._objective() == "auto" and not context.classifier:
            edges = fit_edges(thaw(self.estimator_)._model.posterior, features, context)
        self._extend_base(context, features, self._kernel_variance(context, features, data), edges)

    def _extend_base(
        self,
        context: FitContext,
        features: SplineFeatures,
        variance: np.ndarray,
        edges: Edges | None,
    ) -> None:
        """Store the fitted base's model, with its posterior wrapped."""
        base = thaw(self.estimator_)
        posterior = RGPRPosterior(context.network, base._model.posterior, features, variance, edges)
        typical = base._model.typical or self._reference_row(context)
        model = replace(base._model, posterior=posterior, typical=typical)
        self._store(context, self._with_base_rates(model, context))
        self.layers_ = list(features.layer_names)
        self._inherit(base, "net_", "prior_precision_", "log_marginal_likelihood_")

    def _with_base_rates(self, model: Model, context: FitContext) -> Model:
        """Allow for the kernels' doubt in the base's intercepts, unless the user has sized it."""
        tuned = self._objective() in ("auto", "nll")
        if not tuned or getattr(model.likelihood, "intercepts", None) is None:
            return model
        if self.__sklearn_is_fitted__() and context.validation is None:  # In partial_fit.
            return replace(model, likelihood=self._model.likelihood)
        return keeping_base_rates(model, context)

    def _fit_features(self, context: FitContext) -> SplineFeatures:
        network, numeric = context.network, context.own_columns
        if isinstance(self.layers, str):
            names = hidden_layers(network, context.sample)
        else:
            names, known = self.layers, [name for name, _ in network.module.named_modules() if name]
            if unknown := [name for name in names if name.removesuffix(INPUT_SUFFIX) not in known]:
                raise ValueError(
                    f"layers names {unknown}, which the module does not have. Its submodules are "
                    f"{known[:40]}{' and more' if len(known) > 40 else ''}."
                )
        if numeric is None:
            numeric = ~code_columns(network, context.training.rows)
        if context.trained.encoding.raw:  # The counts of surprises are the base's to weigh.
            numeric = numeric.clone()
            numeric[COUNTS] = False
        return fit_spline_features(network, context.training, tuple(names), numeric)

    def _kernel_variance(self, context: FitContext, features: SplineFeatures, data: FitData) -> Any:
        """Return the σ² that were given, or tune them."""
        if (objective := self._objective()) is None:
            names = list(features.layer_names)
            unit = f"the input, and one for each of {names}"
            return broadcast("kernel_variance", self.kernel_variance, 1 + len(names), unit)
        base, rows = thaw(self.estimator_)._model, None
        if objective == "ood":
            outliers = self.outliers
            if callable(outliers):  # Of Dask data, it gets the first partition.
                X = Partitioned.of(data.X).head if is_dask(data.X) else data.positive().X
                outliers = outliers(X)
            rows = context.trained.encode(computed(outliers), "outliers")
        return best_kernel_variance(base, features, context, rows, auto=objective == "auto")


class RGPRClassifier(_RGPR, GaussianClassifier):
    """A Gaussian classifier whose confidence falls to uniform far from the training data.

    It leaves the base's logits alone, and adds to each one's variance Σₗ σₗ² mean(|zₗ|³)/3, where
    z₀ is the standardised input and the other zₗ are standardised hidden activations. The link and
    the score are the base's.

    Parameters
    ----------
    estimator : Gaussian classifier, skorch net, FrozenEstimator of either, or None, default=None
        The base. A net, or ``None``, gets a default :class:`LaplaceClassifier`.
    kernel_variance : float, list of float or {"auto", "nll", "ood"}, default="auto"
        σ² for all layers, or for the input and then each layer. ``"nll"`` minimises the
        out-of-sample negative log-likelihood. ``"ood"`` also rewards uncertainty on ``outliers``.
        ``"auto"`` is ``"ood"`` if there are ``outliers``. Otherwise it is as large as
        ordinary rows can bear: doubt costs them about 1% of their loss, and others gain more.
    layers : "auto" or list of str, default="auto"
        Names of submodules whose outputs to use; ``"name:input"`` means what that submodule
        receives. ``[]`` uses the input alone. ``"auto"`` finds up to eight hidden layers.
    outliers : array-like, callable or None, default=None
        Rows in the same space as ``X``, or a function that makes them from ``X``.
    prior_precision : float, str or None, default=None
        If set, it replaces the base's, on a clone.
    class_weight, cv
        As for :class:`LaplaceClassifier`. If set, they too replace the base's. The kernel variance
        is tuned under the base's class weights, whoever set them.
    random_state, memory
        Passed to the default base. A base that is given keeps its own.
    verbose : int, default=0
        Whether long work shows progress bars.

    Attributes
    ----------
    kernel_variance_ : ndarray of shape (1 + len(layers_),)
        The σ² in use, the input's first.
    layers_ : list of str
        The hidden layers in use.
    estimator_, net_ : object
        The fitted base, and the skorch net in it.
    classes_, link_, prior_precision_, log_marginal_likelihood_
        The base's.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import RGPRClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> RGPRClassifier().fit(X, y).predict_proba(1e12 * X[:1]).round(2)
    array([[0.33, 0.33, 0.33]])
    """

    _default_base = LaplaceClassifier

    def __init__(
        self,
        estimator: Any = None,
        *,
        kernel_variance: Any = "auto",
        layers: Any = "auto",
        outliers: Any = None,
        prior_precision: float | str | None = None,
        class_weight: Any = None,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.kernel_variance = kernel_variance
        self.layers = layers
        self.outliers = outliers
        self.prior_precision = prior_precision
        self.class_weight = class_weight
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _score_name(self) -> str:
        return str(thaw(self.estimator_)._score_name())


class RGPRRegressor(_RGPR, GaussianRegressor):
    """A Gaussian regressor whose variance grows cubically with the distance from the data.

    It leaves the base's outputs and noise alone, and adds to each target's latent variance
    Σₗ σₗ² mean(|zₗ|³)/3, where z₀ is the standardised input and the other zₗ are standardised
    hidden activations. By default, each end of each column's training range also gets a kernel
    variance of its own, from the network's slope there. That is what covers a column's tails.

    Parameters
    ----------
    estimator : Gaussian regressor, skorch net, FrozenEstimator of either, or None, default=None
        The base. A net, or ``None``, gets a default :class:`LaplaceRegressor`.
    kernel_variance : float, list of float or {"auto", "nll", "ood"}, default="auto"
        As for :class:`RGPRClassifier`, but without ``outliers``, ``"auto"`` is ``"nll"`` with the
        ends' own variances added. Any other value gives the paper's kernel alone. σ² is in the
        squared units of the network's outputs. Those of the built-in one are standardised, and for
        a target that cannot be negative come before its link.
    layers, outliers, prior_precision, cv, random_state, memory, verbose
        As for :class:`RGPRClassifier`.
    distribution, target_bounds, drop_wild_targets
        As for :class:`LaplaceRegressor`. Any value but ``"auto"`` replaces the base's, on a clone.

    Attributes
    ----------
    kernel_variance_ : ndarray of shape (1 + len(layers_),)
        The σ² in use, the input's first. The ends' own variances are not among them.
    layers_ : list of str
        The hidden layers in use.
    estimator_, net_ : object
        The fitted base, and the skorch net in it.
    noise_, noise_model_, prior_precision_, log_marginal_likelihood_
        The base's.
    distribution_, target_bounds_
        As for :class:`LaplaceRegressor`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklaplace import RGPRRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = RGPRRegressor().fit(X, y)
    >>> _, near = model.predict(X[:1], return_std=True)
    >>> _, far = model.predict(1000 * X[:1], return_std=True)
    >>> bool(far > 100 * near)
    True
    """

    _default_base = LaplaceRegressor

    def __init__(
        self,
        estimator: Any = None,
        *,
        kernel_variance: Any = "auto",
        layers: Any = "auto",
        outliers: Any = None,
        prior_precision: float | str | None = None,
        distribution: str = "auto",
        target_bounds: Any = "auto",
        drop_wild_targets: bool = True,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.kernel_variance = kernel_variance
        self.layers = layers
        self.outliers = outliers
        self.prior_precision = prior_precision
        self.distribution = distribution
        self.target_bounds = target_bounds
        self.drop_wild_targets = drop_wild_targets
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._check_distribution()

    def _overrides(self) -> dict[str, Any]:
        return super()._overrides() | self._distribution_overrides(thaw(self.estimator))
