"""Deterministic uncertainty quantification (van Amersfoort et al., arXiv 2003.02037)."""

import copy
import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import expit, log_expit, log_softmax
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from skorch import NeuralNet, NeuralNetBinaryClassifier

from sklaplace._base.recalibration import RecalibratesClasses
from sklaplace._base.wrapper import Wrapper, prediction
from sklaplace._checks import (
    check_count,
    check_fraction,
    check_positive,
    check_positive_or,
    resolve_seed,
)
from sklaplace._data.encoding import COUNTS
from sklaplace._data.fit_data import FitData
from sklaplace._data.inputs import TableEncoding
from sklaplace._likelihoods.factor_search import best_factor
from sklaplace._methods.duq.nets import KernelHead, make_table_net, wrap_frozen_net, wrap_own_net
from sklaplace._methods.map import MAPClassifier
from sklaplace._scoring import ClassifierMixin
from sklaplace._training.arithmetic import steady_arithmetic
from sklaplace._training.class_weights import weigh_classes
from sklaplace._training.context import FitContext
from sklaplace._training.fitting import warn_if_instance, warn_if_trained
from sklaplace._training.frozen import without_splits
from sklaplace._training.reuse import cloneable
from sklaplace.nets._tabular.net import TabularNet
from sklaplace.preprocessing._encoder import TabularEncoder, fit_for_model

#: Added to each class's odds, so that a row near no centroid gets uniform probabilities.
_LEAST_ODDS = 1e-3
_TEMPERATURES = (0.25, 50.0)


def _log_probabilities(logits: np.ndarray, temperature: float) -> np.ndarray:
    return np.asarray(log_softmax(np.logaddexp(logits / temperature, math.log(_LEAST_ODDS)), 1))


def _tune_temperature(context: FitContext) -> float:
    sample = context.held_out
    examples, logits = sample.examples, sample.outputs.cpu().numpy()
    labels, weights = examples.targets.cpu().numpy(), examples.weights.cpu().numpy()

    def loss(temperature: float) -> float:
        logs = _log_probabilities(logits, temperature)
        log_likelihood = float(weights @ logs[np.arange(len(labels)), labels])
        # A weak prior decides where the rows cannot, as when none is misclassified.
        return math.log(temperature) ** 2 / 2 - log_likelihood

    return best_factor(loss, *_TEMPERATURES)


class DUQClassifier(ClassifierMixin, RecalibratesClasses, Wrapper):
    """A classifier that measures how near a row's features are to each class's centroid.

    Class c has the kernel value K_c = exp(−mean((W_c f(x) − e_c)²) / 2σ²), where f is a network
    and e_c a moving average over the class's rows. One forward pass gives both the prediction and,
    in the top kernel value, a score for outliers.

    Parameters
    ----------
    estimator : skorch net, FrozenEstimator or None, default=None
        A net whose module is f, and returns features of any size. It is cloned, and trained by its
        own settings, but with DUQ's loss. A frozen net's module is used as it is, with its
        outputs scaled to unit size, and only the W_c are trained. ``None`` is a built-in network
        for raw tables, and a :class:`~sklaplace.nets.TabularNetClassifier` sets its ``width``,
        ``max_epochs``, ``class_weight`` and ``device``.
    centroid_size : int, default=16
        The length of each e_c.
    length_scale : float, default=0.1
        σ.
    gradient_penalty : float, default=0.05
        The weight in the loss of (‖∇ₓ Σ_c K_c‖ − 1)², which keeps the features sensitive to the
        input. It must be 0 for a module that takes only integer codes.
    centroid_momentum : float, default=0.99
        The share of the moving averages that each batch leaves, from 0 up to but not including 1.
    temperature : float or "auto", default="auto"
        T. A class's probability is in proportion to (K_c / (1 − K_c))^(1/T) + 0.001. ``"auto"``
        minimises the out-of-sample negative log-likelihood.
    class_weight, cv, random_state, memory, verbose
        As for :class:`LaplaceClassifier`. Since the W_c are trained, ``class_weight`` also works
        over a frozen net.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the probabilities.
    estimator_, net_ : object
        Both the trained skorch net. Its module returns the logits of the kernel values, and has f
        as ``features``.
    centroids_ : ndarray of shape (n_classes, centroid_size)
        The e_c.
    temperature_ : float
        The T in use.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import DUQClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = DUQClassifier().fit(X, y)
    >>> model.predict(X[[0, 60, 120]])
    array([0, 1, 2])
    >>> model.score_samples([X[0], 100 * X[0]]).round()
    array([1., 0.])
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        centroid_size: int = 16,
        length_scale: float = 0.1,
        gradient_penalty: float = 0.05,
        centroid_momentum: float = 0.99,
        temperature: float | str = "auto",
        class_weight: Any = None,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.centroid_size = centroid_size
        self.length_scale = length_scale
        self.gradient_penalty = gradient_penalty
        self.centroid_momentum = centroid_momentum
        self.temperature = temperature
        self.class_weight = class_weight
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _check_parameters(self) -> None:
        check_count("centroid_size", self.centroid_size)
        check_positive_or("temperature", self.temperature, ("auto",))
        check_positive("length_scale", self.length_scale)
        check_positive("gradient_penalty", self.gradient_penalty, zero=True)
        check_fraction("centroid_momentum", self.centroid_momentum, zero=True)

    def _fit(self, data: FitData) -> None:
        self._check_parameters()
        seed = resolve_seed(self.random_state)[0]
        frozen = isinstance(self.estimator, FrozenEstimator)
        data = weigh_classes(data, self.class_weight, self.estimator).loaded()
        data = without_splits(data, self.cv) if frozen else data.split_by(self.cv, seed)
        data.targets().require_trainable()
        net, encoder = self._make_net(data)
        table = None if encoder is None else TableEncoding(encoder)
        if table is not None:
            X_val = None if data.X_val is None else table(data.X_val)
            data = replace(data, X=table.of_training(data.X), X_val=X_val)
        splits = None if data.holdout is None or frozen else data.holdout.splits()
        data, tuned = replace(data, groups=None), isinstance(self.temperature, str)

        # The built-in net trains on all the rows, so another finds the temperature without some.
        twice = table is not None and splits is not None
        plain, context = self._fit_plain(net, data, None if twice else splits, table is not None)
        tuning = self._fit_plain(net, data, splits, True)[1] if twice and tuned else context
        if frozen:  # Its weights have learnt these rows too.
            network = context.network
            network.trainable = [name for name, _ in network.module.named_parameters()]
        self.temperature_ = _tune_temperature(tuning) if tuned else float(self.temperature)
        trained = replace(context.trained, encoding=table or context.trained.encoding)
        self._model = replace(plain._model, trained=trained)
        self._inherit(plain, "classes_", "estimator_", "net_")
        self._show(trained.encoding.columns())
        module = self.net_.module_
        self.centroids_ = (module.sums / module.counts[:, None]).double().cpu().numpy()

    def _fit_plain(
        self, net: NeuralNet, data: FitData, cv: Any, builtin: bool
    ) -> tuple[MAPClassifier, FitContext]:
        """Have a plain network validate, train and cache. Its logits are the kernel values'."""
        plain = MAPClassifier(net, cv=cv, random_state=self.random_state, memory=self.memory)
        with ExitStack() as stack:
            if builtin:
                stack.enter_context(steady_arithmetic())
            if torch.get_default_device().type != "cpu":  # Where skorch expects to be.
                stack.enter_context(torch.device("cpu"))
            return plain, plain._fit(data)

    def _make_net(self, data: FitData) -> tuple[NeuralNet, TabularEncoder | None]:
        """Return the net to train, and what encodes raw rows for it."""
        head = KernelHead(
            len(data.targets().classes),
            int(self.centroid_size),
            float(self.length_scale),
            float(self.centroid_momentum),
            float(self.gradient_penalty),
        )
        given = MAPClassifier(self.estimator)._net()
        if isinstance(given, TabularNet):
            given._refuse_to_move(type(self).__name__)
        n_rows = len(data.y if data.kept is None else data.kept)
        if isinstance(self.estimator, FrozenEstimator):
            encoder = given.encoder_ if isinstance(given, TabularNet) else None
            return wrap_frozen_net(given, head, n_rows), copy.deepcopy(encoder)
        warn_if_trained(given)
        given = cloneable(given)
        if isinstance(given, TabularNet):
            encoder = fit_for_model(
                given.encoder, data.X, data.y, data.weights, data.holdout, classes=True
            )
            return make_table_net(given, head, data.X, n_rows, len(encoder._layout.origin)), encoder
        if isinstance(given, NeuralNetBinaryClassifier):
            raise ValueError(
                "DUQ has one output for each class, which NeuralNetBinaryClassifier cannot train. "
                "Wrap the feature extractor in NeuralNetClassifier."
            )
        warn_if_instance(given)
        return wrap_own_net(given, head), None

    def _logits(self, X: Any) -> np.ndarray:
        trained = self._model.trained
        rows = trained.encode(X)
        logits = trained.network.outputs(rows).cpu().numpy()
        if not trained.encoding.raw:
            return logits
        # The encoder blanks a value it has not seen, and counts it. Each takes one column's share
        # off the kernel values.
        counts = rows.data[:, COUNTS].sum(axis=1)
        odd = counts > 0
        share = math.log1p(1 / trained.encoding.most_surprises)
        logs = log_expit(logits[odd]) - share * counts[odd, None]
        logits[odd] = logs - np.log(-np.expm1(logs))
        return logits

    @prediction
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithms of ``predict_proba``."""
        logs = _log_probabilities(self._logits(X), self.temperature_)
        return logs if self._correction is None else self._correction(logs)

    @prediction
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return ``(n_samples, n_classes)`` probabilities, uniform far from all centroids."""
        return np.exp(self.predict_log_proba(X))

    @prediction
    def predict(self, X: Any) -> np.ndarray:
        """Return each row's most probable class: until ``recalibrate``, its nearest centroid's."""
        scores = self._logits(X) if self._correction is None else self.predict_log_proba(X)
        best = scores.argmax(axis=1)
        return self.classes_[best]

    @prediction
    def score_samples(self, X: Any) -> np.ndarray:
        """Return each row's top kernel value, from 0 to 1; higher is more typical."""
        return np.asarray(expit(self._logits(X).max(axis=1)))

    def __sklearn_tags__(self) -> Tags:
        tags: Tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(MAPClassifier(self.estimator)).input_tags
        return tags
