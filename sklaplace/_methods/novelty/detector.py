"""Flagging the rows that a model should not be trusted on."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin
from sklearn.utils import Tags, check_consistent_length, get_tags
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet

from sklaplace._base.durable import DurableEstimator
from sklaplace._base.wrapper import Wrapper, prediction
from sklaplace._checks import (
    check_count,
    check_fraction,
    check_option,
    check_weights,
    resolve_seed,
)
from sklaplace._data.containers import require_rows
from sklaplace._data.cv import check_groups, check_splitter, find_holdout, group_codes
from sklaplace._data.frames import learn_columns
from sklaplace._data.holdout import Holdout
from sklaplace._data.inputs import encode_for_own_net, require_table
from sklaplace._data.named_inputs import NamedEncoding, wrong_form
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._data.tables import count_rows, is_named, take_rows
from sklaplace._data.validation_rows import warn_if_not_new_groups, warn_if_unscaled
from sklaplace._methods.novelty import conformal, models
from sklaplace._methods.novelty.census import Census
from sklaplace._methods.novelty.inputs import as_rows
from sklaplace._methods.novelty.methods import METHODS
from sklaplace._methods.novelty.scorer import NoveltyScorer
from sklaplace._methods.novelty.training import Training
from sklaplace._saving.tags import saved
from sklaplace._training.builtin import is_own_net
from sklaplace._unwrap import thaw


@saved("novelty.detector")
@dataclass(frozen=True)
class FittedDetector:
    """What scores rows, and the calibration rows' scores.

    ``named`` packs a dict of inputs. ``census`` is what a drift report compares a batch with.
    """

    named: NamedEncoding | None
    scorer: NoveltyScorer
    calibration: conformal.Calibration
    census: Census | None = None


def checked_rows(X: Any, name: str, encoding: NamedEncoding | None) -> Any:
    """Return rows as a table, packed by ``encoding`` if they are a dict of inputs."""
    if encoding is None and is_named(X):
        raise wrong_form(name, given_dict=True)
    return as_rows(X, name) if encoding is None else encoding(X, name)


class NoveltyDetector(OutlierMixin, Wrapper):
    """Flag rows unlike the training data, at a known false-alarm rate.

    About a fifth of the rows are held back from everything else, and their scores set the
    threshold. A new row from the same source is then flagged with probability at most
    ``false_alarm_rate``. Copies of a row are held back together and count once, unless the columns
    have so few values that rows recur by chance. The fitted detector stores up to
    ``max_reference_rows`` training rows.

    Steps before it in a pipeline do see the rows held back, so put any that can overfit in
    ``estimator`` instead.

    Parameters
    ----------
    estimator : estimator, skorch net, FrozenEstimator or None, default=None
        One of this library's classifiers or regressors, or a pipeline that ends in one. A net gets
        a default :class:`RGPRClassifier` or :class:`RGPRRegressor`, and so does ``None``; but
        ``None`` without ``y`` works on the input alone. Anything frozen needs ``X_val`` in ``fit``.
    method : {"auto", "knn", "mahalanobis", "neco", "model"}, default="auto"
        ``"auto"`` combines the distances to the nearest training rows in the input, the last hidden
        layer and the logits, with how far a cell lies outside its column's range, or from what the
        row's other cells predict. The next three work on the last hidden layer, or on the input
        where there is none: the distance to the fifth nearest row, the Mahalanobis distance to the
        nearest class, and the share of a row that lies along the principal axes. ``"model"`` is the
        model's own ``score_samples``.
    false_alarm_rate : float, default=0.05
        The share of ordinary rows that may be flagged. It takes ``1 / false_alarm_rate - 1``
        calibration rows; with fewer, ``fit`` warns.
    task : {"auto", "classification", "regression"}, default="auto"
        What ``y`` is, where ``estimator`` does not say. ``"auto"`` takes text, booleans,
        categories, and whole numbers of at most 30 distinct values for classes.
    max_reference_rows : int, default=10000
        The most training rows that are stored. More than 100,000 never are.
    cv : int, splitter, list of splits or None, default=None
        Which rows set the threshold: ``TimeSeriesSplit()`` for later rows. With it, or with
        ``groups``, each split's test rows are scored by a detector fitted without them, and the
        final one learns from all the rows. A net of your own trains once, without the last split's.
        The model gets it too.
    random_state : int, RandomState or None, default=0
        Seeds the choice of calibration rows, and the default model. A given model keeps its own.
    memory : "auto", path, joblib.Memory or None, default="auto"
        Where the default model caches its training.
    verbose : int, default=0
        Whether long work shows progress bars.

    Attributes
    ----------
    estimator_ : estimator or None
        The fitted model, which did not train on rows that were held back. It is None if there
        was no ``estimator``, and no ``y`` that varies.
    layer_ : str or None
        The name of the hidden layer in use, if one is.
    readings_ : dict
        How each column is read, in words.
    offset_ : float
        The score below which a row is flagged.
    false_alarm_rate_ : float
        The rate that is guaranteed: the largest p-value that is flagged.
    n_calibration_rows_, n_reference_rows_ : int
        How many rows set the threshold, and how many are stored.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import NoveltyDetector
    >>> X, y = load_iris(return_X_y=True)
    >>> detector = NoveltyDetector().fit(X, y)
    >>> rows = [[5.0, 3.4, 1.5, 0.2], [5.0, 3.4, 15.0, 0.2]]
    >>> detector.predict(rows)
    array([ 1, -1])
    >>> int(detector.explain(rows)[1].argmax())
    2
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        method: str = "auto",
        false_alarm_rate: float = 0.05,
        task: str = "auto",
        max_reference_rows: int = 10_000,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.false_alarm_rate = false_alarm_rate
        self.task = task
        self.max_reference_rows = max_reference_rows
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        groups: Any = None,
        groups_val: Any = None,
    ) -> Self:
        """Train the model, unless it is frozen, learn what is ordinary, and set the threshold.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix or dict of arrays, of shape (n_samples, ...)
            Ordinary rows. Over a frozen model, they are taken to be the rows it was trained on.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            Labels or target values for the model.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights for the model and the reference rows. Rows of weight zero are dropped.
            Calibration rows count once each, whatever their weight.
        X_val : array-like, default=None
            Ordinary rows that set the threshold, so that all of ``X`` can train. The model never
            sees them, and a frozen one must not have been trained or tuned on them.
        y_val : array-like, default=None
            Ignored: a row's score does not depend on its target.
        groups : array-like of shape (n_samples,), default=None
            Each row's patient, shop or other group. The rate is then that for new groups.
        groups_val : array-like, default=None
            The groups of the rows of ``X_val``. A warning says if they are too few, or not new.

        Returns
        -------
        self : object
            The fitted detector. If ``fit`` fails or is interrupted, it is left as it was.
        """
        with self._draft() as draft:
            draft._fit_detector(X, y, sample_weight, X_val, groups, groups_val)
        return self

    @property
    def readings_(self) -> dict[Any, str]:
        """How each column is read, in words."""
        check_is_fitted(self)
        return self._model.scorer.reader.space.encoder.readings_

    def fit_predict(self, X: Any, y: Any = None, **params: Any) -> np.ndarray:
        """Fit, passing on ``y`` and ``params``, and flag the same rows.

        Rows that were learnt from look more ordinary than new ones, so fewer are flagged.
        """
        return self.fit(X, y, **params).predict(X)

    @prediction
    def score_samples(self, X: Any) -> np.ndarray:
        """Return how much each row is like the training data; higher is more alike."""
        return self._model.scorer(checked_rows(X, "X", self._model.named), "X")

    @prediction
    def decision_function(self, X: Any) -> np.ndarray:
        """Return ``score_samples`` minus ``offset_``, which is negative for flagged rows."""
        return self.score_samples(X) - self.offset_

    @prediction
    def predict(self, X: Any) -> np.ndarray:
        """Return −1 for each flagged row, and +1 for the others."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    @prediction
    def p_values(self, X: Any) -> np.ndarray:
        """Return each row's conformal p-value: the chance that an ordinary row scores so low.

        A row is flagged exactly if its p-value is at most ``false_alarm_rate_``.
        """
        scores = self.score_samples(X)
        return self._model.calibration.p_values(scores)

    @prediction
    def explain(self, X: Any) -> Any:
        """Return each original column's part in each row's novelty, in the shape of ``X``.

        That is the column's share of the squared distance, in the scaled input, to the three
        nearest reference rows. Under ``method="auto"``, the squared error of predicting the cell
        from the others is added first. A row's parts sum to one, or are all zero if nothing
        differs. The result is an array, or a dict of arrays if ``X`` is one.
        """
        encoding = self._model.named
        X = checked_rows(X, "X", encoding)
        parts = self._model.scorer.explain(X)
        return parts.reshape(X.shape) if encoding is None else encoding.like_rows(parts)

    def _check_parameters(self) -> None:
        check_option("method", self.method, (*METHODS, "model"))
        check_option("task", self.task, ("auto", "classification", "regression"))
        check_count("max_reference_rows", self.max_reference_rows)
        check_fraction("false_alarm_rate", self.false_alarm_rate)
        check_splitter(self.cv)
        models.check_estimator(self.estimator, self.task)

    def _fit_detector(
        self, X: Any, y: Any, sample_weight: Any, X_val: Any, groups: Any, groups_val: Any
    ) -> None:
        self._check_parameters()
        require_rows(X, n_rows=None if y is None else count_rows(y))
        if X_val is None and models.holds_trained_model(self.estimator):
            raise ValueError(
                "A frozen model has already seen X, so no part of X can set the threshold. Pass "
                "X_val: ordinary rows that the model was neither trained nor tuned on."
            )
        seed = resolve_seed(self.random_state)[0]
        X, y, sample_weight, groups, X_val, groups_val = paired(
            X, y, sample_weight, groups, validation=(X_val, groups_val)
        )
        encoding, training = self._prepare(X, computed(y), computed(sample_weight), groups, seed)
        rng, rate = np.random.default_rng(seed), self.false_alarm_rate
        if X_val is not None:
            scorer, scores = self._calibrate_on(
                checked_rows(X_val, "X_val", encoding), training, rng
            )
            if (labels := check_groups(groups_val, len(scores), "groups_val")) is not None:
                warn_if_not_new_groups(check_groups(groups, len(training.weights)), labels)
                conformal.warn_if_few_groups(group_codes(labels), rate)
        elif training.holdout is None:
            scorer, scores = self._calibrate_at_random(training, rng)
        else:
            scorer, scores = self._calibrate_by_splits(training, training.holdout, rng)

        self.layer_ = None if scorer.reader.layer is None else scorer.reader.layer.name
        self.n_reference_rows_, self.n_calibration_rows_ = scorer.n_rows, len(scores)
        calibration = conformal.Calibration.of(scores)
        self._model = FittedDetector(encoding, scorer, calibration, training.census(scorer, rng))
        self.offset_, self.false_alarm_rate_ = calibration.threshold(rate)
        if self.method == "model":
            conformal.warn_if_constant(calibration)
        conformal.warn_if_too_few(len(scores), rate, given=X_val is not None)

    def _prepare(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, seed: int
    ) -> tuple[NamedEncoding | None, Training]:
        """Check the arguments of ``fit``, and set ``estimator_`` to the model to be fitted."""
        encoding, rows = self._check_rows(X)
        check_consistent_length(rows, y)
        weights = check_weights(sample_weight, rows.shape[0])
        groups = check_groups(groups, rows.shape[0])
        self.estimator_ = self._choose_model(y, np.flatnonzero(weights))
        if self.estimator is None and self.estimator_ is not None:
            require_table(rows)
        cv = models.splitter_of(self.estimator) if self.cv is None else self.cv
        if models.holds_trained_model(self.estimator):  # X_val alone calibrates it.
            cv = groups = None
        return encoding, Training(
            X=rows,
            given=X if encoding else rows,
            fields=encoding.fields if encoding else None,
            y=y,
            labels=models.class_codes(self.estimator_, y),
            weights=weights,
            groups=groups,
            cv=cv,
            holdout=find_holdout(cv, rows, y, groups, weights, seed),
            method=self.method,
            most_rows=int(self.max_reference_rows),
        )

    def _calibrate_on(
        self, X_val: Any, training: Training, rng: np.random.Generator
    ) -> tuple[NoveltyScorer, np.ndarray]:
        """Learn from all the rows, and score those that were given for that."""
        scorer, pool = training.fit(self.estimator_, np.flatnonzero(training.weights), rng)
        scores = scorer(X_val, "X_val")
        conformal.warn_if_seen(pool.keys, X_val)
        conformal.warn_if_other_scale(scorer, X_val)
        warn_if_unscaled(training.X, X_val)
        return scorer, scores

    def _calibrate_at_random(
        self, training: Training, rng: np.random.Generator
    ) -> tuple[NoveltyScorer, np.ndarray]:
        """Learn from most of the rows, and score the others."""
        kept = np.flatnonzero(training.weights)
        rows, held_back, n_returned = conformal.split(
            kept, training.leaders(), training.labels, rng
        )
        conformal.warn_if_returned(n_returned, len(held_back), self.false_alarm_rate)
        scorer, _ = training.fit(self.estimator_, rows, rng)
        return scorer, scorer(take_rows(training.X, held_back), "X_val")

    def _calibrate_by_splits(
        self, training: Training, holdout: Holdout, rng: np.random.Generator
    ) -> tuple[NoveltyScorer, np.ndarray]:
        """Score each split's test rows without them, and then learn from all the rows.

        One split has too few groups for a threshold. And a detector that lacked the latest rows
        would find the next ones twice as far off as those that calibrated it.
        """
        holdout, counted = training.apart_from_copies(holdout)
        splits = [(train, test[counted[test]]) for train, test in holdout.splits()]
        model = self.estimator_
        if models.holds_own_net(self.estimator):
            kept = np.flatnonzero(training.weights)
            labels = None if training.labels is None else np.ravel(training.y)[kept]
            train, test = holdout.take(kept).single_split(labels)
            splits = [(kept[train], kept[test][counted[kept[test]]])]
            scorer, _ = training.fit(model, splits[0][0], rng)
            scores = scorer(take_rows(training.X, splits[0][1]), "X")
        else:
            if (classes := training.labels) is not None:  # A classifier needs two.
                splits = [split for split in splits if np.ptp(classes[split[0]])] or splits
            default = model is not None and isinstance(self.estimator, NeuralNet | None)
            cheap = default and self.method != "model"
            scores = training.score_out_of_fold(
                models.without_posterior(model) if cheap else model, splits, rng
            )
            scorer, _ = training.fit(model, np.flatnonzero(training.weights), rng)
        if holdout.groups is not None:
            tested = np.concatenate([test for _, test in splits])
            conformal.warn_if_few_groups(holdout.groups[tested], self.false_alarm_rate)
        return scorer, conformal.at_most_enough(scores, rng)

    def _check_rows(self, X: Any) -> tuple[NamedEncoding | None, Any]:
        if is_named(X):
            encoding = NamedEncoding.of(X)
            self.n_features_in_ = encoding.n_features
            return encoding, encoding(X)
        X = as_rows(X, "X")
        learn_columns(self, X)
        if not get_tags(self).input_tags.allow_nan:  # Before the split, to name the caller's rows.
            encode_for_own_net(type(self).__name__, X)
        return None, X

    def _choose_model(self, y: Any, kept: np.ndarray) -> Any:
        y = None if y is None else take_rows(y, kept)
        settings = {"random_state": self.random_state, "memory": self.memory}
        model = models.choose_model(self.estimator, y, self.task, **settings)
        if model is None and self.method == "model":
            raise ValueError(
                "method='model' needs a model, but there is no estimator, and no y that varies. "
                "Pass y, or use method='auto'."
            )
        return model

    def __sklearn_tags__(self) -> Tags:
        tags: Tags = super().__sklearn_tags__()
        inner = thaw(self.estimator)
        if isinstance(inner, DurableEstimator):
            tags.input_tags = get_tags(inner).input_tags
        else:
            tags.input_tags.sparse = True
            own_net = is_own_net(inner)
            tags.input_tags.allow_nan, tags.input_tags.three_d_array = not own_net, own_net
        return tags
