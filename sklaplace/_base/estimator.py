"""The skeleton that every estimator shares: validate, get a trained network, fit a method to it."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from torch import Tensor

from sklaplace._base.fit_data import Data, check_data
from sklaplace._base.inputs import numeric_rows, warn_if_rescaled
from sklaplace._base.problem import Problem
from sklaplace._base.targets import Labels, Values
from sklaplace._base.wrapper import Wrapper
from sklaplace._checks import resolve_seed
from sklaplace._data.fields import Fields
from sklaplace._data.partitions import Partitioned, applied, computed, is_dask
from sklaplace._data.rows import Examples, Rows
from sklaplace._likelihoods.base import Likelihood, LikelihoodModel
from sklaplace._likelihoods.gaussian import Gaussian, View
from sklaplace._training.adapter import Adapter, adapt
from sklaplace._training.builtin import BuiltinNet
from sklaplace._training.cache import Cache, Memo, open_cache
from sklaplace._training.fitting import train
from sklaplace._training.reuse import Trained
from sklaplace._training.supervision import Split


class Latent(NamedTuple):
    """The Gaussian over the outputs: ``mean`` and ``variance``, each ``(n, k)``."""

    mean: np.ndarray
    variance: np.ndarray


class Uncertainty(NamedTuple):
    """``total`` uncertainty: the noise in the data, plus what the model does not know."""

    total: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray


@dataclass(frozen=True)
class Unseen:
    """What an estimator predicts for examples as if it had not trained on them."""

    examples: Examples
    latent: Gaussian
    likelihood: Likelihood


class GaussianEstimator(Wrapper):
    """An estimator that puts a Gaussian on a network's outputs.

    A task supplies ``_target_type``, ``_builtin_type``, ``_start`` and the public predictions.
    A method supplies ``_infer``, ``_latents`` and ``_unseen``, which is all that RGPR asks of it.
    One that has no skorch net also replaces ``_takes_raw``, ``_build`` and ``_rows``.
    """

    _target_type: ClassVar[type[Labels] | type[Values]]
    _builtin_type: ClassVar[type[NeuralNet]]
    _adapter: Adapter
    _likelihood: LikelihoodModel
    _targets: Any
    _fields: Fields | None = None
    _reader: BuiltinNet | None = None  # A frozen built-in net as it was: its owner may refit it.

    def _check_parameters(self) -> None:
        """Refuse bad parameters, before any work is done."""

    def _inspect(self, problem: Problem) -> None:
        """Refuse a network that cannot serve, given a problem in which it is not yet trained."""

    def _start(self, problem: Problem) -> None:
        """Set the task's fitted attributes."""
        raise NotImplementedError

    def _infer(self, problem: Problem) -> None:
        """Fit the method."""
        raise NotImplementedError

    def _latents(self, rows: Rows, view: View) -> Iterator[tuple[slice, Gaussian]]:
        """Yield each batch's place and its Gaussian, in the units of the network's outputs."""
        raise NotImplementedError

    def _unseen(self, problem: Problem) -> Unseen:
        """Return out-of-sample predictions, for a method on top to tune on."""
        raise NotImplementedError

    def _means(self, rows: Rows) -> Tensor:
        """Return the means of ``_latents``, without the cost of their variances."""
        return self._adapter.network.outputs(rows)

    def _takes_raw(self) -> bool:
        """Tell whether ``X`` may be a raw table, which ``_build`` and ``_rows`` then encode."""
        return isinstance(self._net(), BuiltinNet)

    def _last_layer_name(self) -> Any:
        """Return the user's choice of the last layer, if there is one."""
        return None

    def _sums_rows(self) -> bool:
        """Tell whether fitting only sums over the rows, which then need not be in one place."""
        return False

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, X_val: Any, y_val: Any, classes: Any = None
    ) -> Problem:
        self._check_parameters()
        seed, repeatable = resolve_seed(self.random_state)
        cache = open_cache(self.memory)
        X, raw = self._reachable(X), self._takes_raw()
        data = check_data(self, X, y, sample_weight, X_val, y_val, raw=raw, reset=True)
        if classes is not None:
            data = replace(data, classes=Labels.check(classes, "classes"))
        problem = self._build(data, seed, cache, repeatable)
        problem.seed = seed
        self._start(problem)
        self._infer(problem)
        return problem

    def _reachable(self, X: Any) -> Any:
        """Leave Dask rows where they are if the method can work on them there."""
        return Partitioned.of(X) if is_dask(X) and self._sums_rows() else computed(X)

    def _build(self, data: Data, seed: int, cache: Cache | None, repeatable: bool) -> Problem:
        """Get the trained network, set ``_adapter`` and ``_targets``, and pose the problem.

        Nothing that depends on ``seed`` may be cached unless it is ``repeatable``.
        """
        net, frozen = self._net(), isinstance(self.estimator, FrozenEstimator)
        builtin, classifier = isinstance(net, BuiltinNet), is_classifier(self)
        targets = self._target_type.of(
            data.y if data.classes is None else data.classes, data.weights
        )

        def inspect(adapter: Adapter) -> None:
            n_outputs = adapter.network.n_outputs
            adapter.network.name_last_layer(self._last_layer_name())
            targets.matched(net, adapter.network, frozen=False)
            # The net may hold rows out, so only a need that half of them would have is certain.
            examples = data.examples(adapter.rows(data.X), targets)
            half = examples.take(np.arange((len(examples) + 1) // 2))
            self._inspect(Problem(adapter.network, classifier, half))
            adapter.network.keep_outputs(range(n_outputs))

        if frozen:
            trained = Trained(net, Split())
        else:
            targets.require_trainable()
            trained = train(
                net,
                data.kept_rows(),
                data.y if builtin else targets.encode(data.y),
                data.weights,
                classifier=classifier,
                seed=seed,
                cache=cache if repeatable else None,
                inspect=inspect,
                fields=self._fields,
            )
            if (
                isinstance(targets, Labels) and not builtin
            ):  # So that it can be frozen and used again.
                trained.net.trained_labels_ = targets.classes
        self.net_ = trained.net
        self.estimator_ = self.estimator if frozen else trained.net
        self._reader = copy.copy(trained.net) if builtin and frozen else None
        numbers = applied(self.net_._encode, data.X) if builtin else data.X
        self._adapter = adapt(self.net_, numbers, classifier=classifier, fields=self._fields)
        self._adapter.network.name_last_layer(self._last_layer_name())
        self._row_shape = numbers.shape[1:]
        self._targets = targets.matched(self.net_, self._adapter.network, frozen=frozen)

        problem = self._pose(data, self._adapter.rows(numbers), trained.split)
        if builtin:
            problem.noise_head = self.net_.noise_module_
            # A frozen net's positions may not be those of these rows.
            if not frozen and self.net_._out_of_fold is not None:
                problem.out_of_fold = *self.net_._out_of_fold, self.net_._out_of_fold_log_variance
        if (frozen and not isinstance(numbers, Partitioned)) or trained.key is not None:
            # Training is not always repeatable, so the recipe alone does not identify the weights.
            identity = [numbers, data.weights] if frozen else trained.key
            identity = [identity, problem.network if frozen else self.net_.module_.state_dict()]
            scope = [identity, data.kept, problem.training.targets, self._adapter.device]
            scope.append(self._last_layer_name())
            problem.memo = Memo(cache, [*scope, data.X_val is not None and problem.held_out])
        return problem

    def _revisit(self, X: Any, y: Any, sample_weight: Any, X_val: Any, y_val: Any) -> Problem:
        """Pose a problem to this fitted estimator, taking ``X`` to be its training rows."""
        X, raw = self._reachable(X), self._takes_raw()
        data = check_data(self, X, y, sample_weight, X_val, y_val, raw=raw, reset=False)
        return self._pose(data, self._rows(X), Split())

    def _pose(self, data: Data, rows: Rows, split: Split) -> Problem:
        examples = data.examples(rows, self._targets)
        training = examples if split.train is None else examples.take(split.train)
        held_out = None if split.held_out is None else examples.take(split.held_out)
        if data.X_val is not None:
            validation = Data(data.X_val, data.y_val)
            held_out = validation.examples(self._rows(data.X_val, "X_val"), self._targets, "y_val")
            warn_if_rescaled(training.rows, held_out.rows)
        return Problem(self._adapter.network, is_classifier(self), training, held_out)

    def _net(self) -> NeuralNet:
        """Return the skorch net that ``estimator`` stands for."""
        if self.estimator is None:
            return self._builtin_type()
        net = thaw(self.estimator)
        if not isinstance(net, NeuralNet):
            raise ValueError(
                "estimator must be a skorch net, a FrozenEstimator of a trained one, or None; got "
                f"{type(net).__name__}. Wrap a torch module in skorch's NeuralNetClassifier or "
                "NeuralNetRegressor, and put preprocessing before this estimator in a Pipeline."
            )
        self._require_same_task(net)
        if net is not self.estimator and not net.initialized_:
            raise ValueError(
                "estimator is a FrozenEstimator of a net that is not trained. Fit the net first, "
                "or pass it without FrozenEstimator."
            )
        return net

    def _rows(self, X: Any, name: str = "X") -> Rows:
        """Validate rows against those of ``fit``, and wrap them for the network."""
        self._require_fitted()
        if isinstance(self.net_, BuiltinNet):
            return self._adapter.rows(applied((self._reader or self.net_)._encode, X))
        numbers = numeric_rows(self, X, reset=False, name=name)
        if numbers.shape[1:] != self._row_shape:
            raise ValueError(
                f"{name} has rows of shape {numbers.shape[1:]}, but {type(self).__name__} was "
                f"fitted on rows of shape {self._row_shape}."
            )
        return self._adapter.rows(numbers)

    def _collect(self, rows: Rows, view: View, reduce: Callable[[Gaussian], Tensor]) -> np.ndarray:
        """Reduce each batch's Gaussian on the device, and gather the results."""
        results = np.empty(0)
        with self._working():
            for part, latent in self._latents(rows, view):
                values = reduce(latent).cpu().numpy()
                if part.start == 0:
                    results = np.empty((len(rows), *values.shape[1:]))
                results[part] = values
        return results

    def _moments(self, rows: Rows) -> Latent:
        both = self._collect(rows, "marginal", lambda g: torch.stack([g.mean, g.variance], 1))
        return Latent(both[:, 0].copy(), both[:, 1].copy())

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check takes longer than a prediction.
            check_is_fitted(self)

    def __sklearn_is_fitted__(self) -> bool:
        return "_targets" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags: Tags = super().__sklearn_tags__()
        inner = self._builtin_type() if self.estimator is None else thaw(self.estimator)
        if isinstance(inner, BuiltinNet | GaussianEstimator):
            tags.input_tags = get_tags(inner).input_tags
        else:
            tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags


def thaw(estimator: Any) -> Any:
    """Return what a ``FrozenEstimator`` holds, or anything else as it is."""
    while isinstance(estimator, FrozenEstimator):
        estimator = estimator.estimator
    return estimator
