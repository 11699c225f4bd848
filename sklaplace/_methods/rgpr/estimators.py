"""ReLU-GP residuals (Kristiadi, Hein and Hennig, arXiv 2010.02709), over any Gaussian base."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNet
from torch import Tensor

from sklaplace._base.classifier import GaussianClassifier
from sklaplace._base.estimator import GaussianEstimator, Unseen, thaw
from sklaplace._base.incremental import IncrementalEstimator
from sklaplace._base.problem import Problem
from sklaplace._base.regressor import GaussianRegressor
from sklaplace._checks import broadcast, check_numbers_or
from sklaplace._data.partitions import Partitioned, computed, is_dask
from sklaplace._data.rows import Rows
from sklaplace._data.tables import is_named, take_rows
from sklaplace._likelihoods.gaussian import Gaussian, View, concatenate
from sklaplace._methods.defaults import DEFAULT_CLASSIFIER, DEFAULT_REGRESSOR
from sklaplace._methods.rgpr.spline import SplineFeatures, fit_spline_features
from sklaplace._methods.rgpr.tuning import Term, tune_kernel_variance
from sklaplace._network.layers import hidden_layers
from sklaplace._network.network import INPUT_SUFFIX
from sklaplace._training.adapter import find_codes

#: What RGPR takes over from its fitted base, where the base has it.
_INHERITED = (
    "net_",
    "n_features_in_",
    "feature_names_in_",
    "classes_",
    "link_",
    "noise_",
    "noise_model_",
    "prior_precision_",
    "log_marginal_likelihood_",
    "_adapter",
    "_likelihood",
    "_targets",
)
_OUTLIER_WEIGHT = 0.5
_MOST_OUTLIERS = 5000


class _RGPR(IncrementalEstimator):
    _default_base: ClassVar[type[GaussianEstimator]]

    def __init__(
        self,
        estimator: Any = None,
        *,
        kernel_variance: Any = "auto",
        layers: Any = "auto",
        outliers: Any = None,
        prior_precision: float | str | None = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.kernel_variance = kernel_variance
        self.layers = layers
        self.outliers = outliers
        self.prior_precision = prior_precision
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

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
        if self.kernel_variance == "auto":
            return "nll" if self.outliers is None else "ood"
        return self.kernel_variance

    def _make_base(self) -> GaussianEstimator:
        """Return the base: fitted if it was given frozen, and otherwise a clone to be fitted."""
        given = thaw(self.estimator)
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
        elif self.prior_precision is not None:
            raise ValueError(
                "prior_precision cannot be set on a frozen base. Leave it as None, or freeze only "
                "the skorch net inside the base."
            )
        elif not given.__sklearn_is_fitted__():
            raise ValueError("estimator is frozen but not fitted. Fit it before freezing it.")
        else:
            base = given
        self._require_same_task(given if given is not None else base)
        if self.prior_precision is not None:
            if "prior_precision" not in base.get_params(deep=False):
                raise ValueError(
                    f"{type(base).__name__} has no prior_precision to override. Leave it as None."
                )
            base.set_params(prior_precision=self.prior_precision)
        return base

    def _sums_rows(self) -> bool:
        base = self.estimator
        return base._sums_rows() if isinstance(base, GaussianEstimator) else super()._sums_rows()

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, X_val: Any, y_val: Any, classes: Any = None
    ) -> Problem:
        self._check_parameters()
        base = self._make_base()
        if base.__sklearn_is_fitted__():
            base = base._copy()
            problem = base._revisit(X, y, sample_weight, X_val, y_val)
            self._take_base(FrozenEstimator(base))
        else:
            declared = {} if classes is None else {"classes": classes}
            problem = base._fit(X, y, sample_weight, X_val, y_val, **declared)
            self._take_base(base)
        self._features = problem.memo(("spline", self.layers), lambda: self._fit_features(problem))
        self.layers_ = list(self._features.layer_names)
        self._set_kernel_variance(problem, X, sample_weight)
        self._remember_settings()
        return problem

    def _add(self, X: Any, y: Any, sample_weight: Any, X_val: Any, y_val: Any) -> Problem:
        self._check_parameters()
        base = self.estimator_._copy()
        base.prior_precision = self._make_base().get_params()["prior_precision"]
        problem = base._add(X, y, sample_weight, X_val, y_val)
        self._take_base(base)
        earlier = self._features
        self._features = fit_spline_features(
            problem.network,
            problem.training,
            earlier.layer_names,
            earlier.numeric,
            earlier,
            encoded=self._takes_raw(),
        )
        if problem.held_out is None and self._objective() is not None:
            self._note_kept("the kernel variance")
        else:
            self._set_kernel_variance(problem, X, sample_weight)
        return problem

    def _take_base(self, base: Any) -> None:
        self.estimator_ = base
        self._inherit(thaw(base), *_INHERITED)

    def _set_kernel_variance(self, problem: Problem, X: Any, sample_weight: Any) -> None:
        if self._objective() is None:
            size, unit = 1 + len(self.layers_), f"the input, and one for each of {self.layers_}"
            self.kernel_variance_ = broadcast("kernel_variance", self.kernel_variance, size, unit)
        else:
            self.kernel_variance_ = self._tune(problem, X, sample_weight)
            self._note_tuning(problem)

    def _fit_features(self, problem: Problem) -> SplineFeatures:
        network, rows = problem.network, problem.training.rows
        if isinstance(self.layers, str):
            layer_names = hidden_layers(network, problem.sample)
        else:
            layer_names, known = self.layers, [name for name, _ in network.module.named_modules() if name]
            if unknown := [layer_name for layer_name in layer_names if layer_name.removesuffix(INPUT_SUFFIX) not in known]:
                raise ValueError(
                    f"layers names {unknown}, which the module does not have. Its submodules are "
                    f"{known[:40]}{' and more' if len(known) > 40 else ''}."
                )
        numeric = ~find_codes(network, rows) if problem.inputs is None else problem.inputs
        return fit_spline_features(
            network, problem.training, tuple(layer_names), numeric, encoded=self._takes_raw()
        )

    def _tune(self, problem: Problem, X: Any, sample_weight: Any) -> np.ndarray:
        base, network = thaw(self.estimator_), problem.network
        unseen = base._unseen(problem)
        examples, likelihood = unseen.examples, unseen.likelihood
        terms = [
            Term(
                unseen.latent,
                self._features.variances(network, examples.rows),
                examples.weights / examples.weights.sum(),
                lambda latent: likelihood.loss(latent, examples.targets),
            )
        ]
        if self._objective() == "ood":
            outliers = self.outliers
            if callable(outliers):
                outliers = outliers(_training_rows(X, sample_weight))
            rows = self._rows(computed(outliers), "outliers")
            rows = rows.take(np.random.default_rng(0).permutation(len(rows))[:_MOST_OUTLIERS])
            far = likelihood if problem.classifier else self._likelihood.at(network, rows)
            terms.append(
                Term(
                    concatenate(latent for _, latent in base._latents(rows, unseen.latent.view)),
                    self._features.variances(network, rows),
                    examples.weights.new_full((len(rows),), _OUTLIER_WEIGHT / len(rows)),
                    lambda latent: far.outlier_loss(latent, problem.training),
                )
            )
        return tune_kernel_variance(
            terms, likelihood.unit_variance(unseen.latent, examples.weights)
        )

    def _takes_raw(self) -> bool:
        return bool(thaw(self.estimator_)._takes_raw())

    def _rows(self, X: Any, name: str = "X") -> Rows:
        self._require_fitted()
        return thaw(self.estimator_)._rows(X, name)

    def _means(self, rows: Rows) -> Tensor:
        return thaw(self.estimator_)._means(rows)

    def _added(self, rows: Rows) -> Any:
        variances = self._features.variances(self._adapter.network, rows)
        added = variances @ variances.new_tensor(self.kernel_variance_)
        rows.require_finite(added, slice(None))
        return added

    def _latents(self, rows: Rows, view: View) -> Iterator[tuple[slice, Gaussian]]:
        added = self._added(rows)
        for part, latent in thaw(self.estimator_)._latents(rows, view):
            yield part, latent.widened(added[part])

    def _unseen(self, problem: Problem) -> Unseen:
        unseen = thaw(self.estimator_)._unseen(problem)
        latent = unseen.latent.widened(self._added(unseen.examples.rows))
        return Unseen(unseen.examples, latent, unseen.likelihood)


def _training_rows(X: Any, sample_weight: Any) -> Any:
    """Return the rows of positive weight; of Dask data, the first partition."""
    if is_dask(X):
        return Partitioned.of(X).head
    dropped = sample_weight is not None and not np.all(sample_weight)
    return take_rows(X, np.flatnonzero(sample_weight)) if dropped else X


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
        ``"auto"`` is ``"ood"`` if there are ``outliers``, and ``"nll"`` otherwise.
    layers : "auto" or list of str, default="auto"
        Names of submodules whose outputs to use; ``"name:input"`` means what that submodule
        receives. ``[]`` uses the input alone. ``"auto"`` finds up to eight hidden layers.
    outliers : array-like, callable or None, default=None
        Rows in the same space as ``X``, or a function that makes them from ``X``.
    prior_precision : float, str or None, default=None
        If set, it replaces the base's, on a clone.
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

    _default_base = DEFAULT_CLASSIFIER

    def _score_name(self) -> str:
        return str(thaw(self.estimator_)._score_name())


class RGPRRegressor(_RGPR, GaussianRegressor):
    """A Gaussian regressor whose variance grows cubically with the distance from the data.

    It leaves the base's mean and noise alone, and adds to each target's variance
    Σₗ σₗ² mean(|zₗ|³)/3, where z₀ is the standardised input and the other zₗ are standardised
    hidden activations.

    Parameters
    ----------
    estimator : Gaussian regressor, skorch net, FrozenEstimator of either, or None, default=None
        The base. A net, or ``None``, gets a default :class:`LaplaceRegressor`.
    kernel_variance : float, list of float or {"auto", "nll", "ood"}, default="auto"
        As for :class:`RGPRClassifier`. It is in the squared units of the network's outputs, which
        for the built-in network are standardised targets.
    layers, outliers, prior_precision, random_state, memory, verbose
        As for :class:`RGPRClassifier`.

    Attributes
    ----------
    kernel_variance_ : ndarray of shape (1 + len(layers_),)
        The σ² in use, the input's first.
    layers_ : list of str
        The hidden layers in use.
    estimator_, net_ : object
        The fitted base, and the skorch net in it.
    noise_, noise_model_, prior_precision_, log_marginal_likelihood_
        The base's.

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

    _default_base = DEFAULT_REGRESSOR
