"""What the two ensembles share: fitting their members, and asking each of them."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.utils import Tags, get_tags
from skorch import NeuralNet

from sklaplace._base.estimator import GaussianEstimator
from sklaplace._base.latent import LatentMixin
from sklaplace._base.wrapper import Wrapper
from sklaplace._checks import check_count, check_n_jobs, resolve_seed
from sklaplace._data.fit_data import FitData
from sklaplace._data.tables import take_rows
from sklaplace._methods.duq.estimator import DUQClassifier
from sklaplace._methods.ensemble.members import fit_members, make_members
from sklaplace._methods.map import MAPClassifier, MAPRegressor
from sklaplace._unwrap import thaw

_SAMPLED_ROWS = 64


class DeepEnsemble(LatentMixin, Wrapper):
    """A subclass supplies the predictions, and ``_default_member``, which wraps a bare net."""

    _default_member: ClassVar[Callable[..., GaussianEstimator]]

    def _check_parameters(self) -> None:
        check_count("n_estimators", self.n_estimators)
        check_n_jobs(self.n_jobs)

    def _base(self) -> Any:
        """Return what the members are clones of."""
        given = thaw(self.estimator)
        if given is None or isinstance(given, NeuralNet):
            return type(self)._default_member(self.estimator, cv=self.cv, memory=self.memory)
        if not isinstance(given, GaussianEstimator | DUQClassifier):
            raise ValueError(
                "estimator must be one of sklaplace's Gaussian estimators, a DUQClassifier, a "
                f"skorch net or None; got {type(given).__name__}. Put preprocessing before the "
                "ensemble in a Pipeline."
            )
        self._require_same_task(given)
        return self.estimator if self.cv is None else clone(self.estimator).set_params(cv=self.cv)

    def _fit(self, data: FitData) -> None:
        self._check_parameters()
        data = data.loaded()
        X, y, options = data.X, data.y, {"X_val": data.X_val, "y_val": data.y_val}
        groups = {"groups": data.groups, "groups_val": data.groups_val}
        options |= {name: labels for name, labels in groups.items() if labels is not None}
        seed, repeatable = resolve_seed(self.random_state)
        members = make_members(self._base(), int(self.n_estimators), seed, repeatable=repeatable)
        self.estimators_ = fit_members(
            members, self.n_jobs, self.verbose, X, y, data.weights, **options
        )
        self._inherit(
            self.estimators_[0], "classes_", "n_features_in_", "feature_names_in_", "readings_"
        )

        weights = data.row_weights
        kept = np.flatnonzero(weights)
        few = kept[np.unique(np.linspace(0, len(kept) - 1, _SAMPLED_ROWS).astype(int))]
        rows = take_rows(X, few)
        for member in self.estimators_:
            if isinstance(member, MAPClassifier | MAPRegressor):
                member._expect_surprises(rows, weights[few])
        if len(self.estimators_) > 1 and (y[kept] != y[kept[0]]).any():
            self._warn_if_alike(rows)

    def _warn_if_alike(self, rows: Any) -> None:
        method = "predict_log_proba" if is_classifier(self) else "predict"
        first, second = (getattr(member, method)(rows) for member in self.estimators_[:2])
        if np.array_equal(first, second):
            warnings.warn(
                "The ensemble's members predict exactly alike, so it adds no uncertainty. Have the "
                "module draw its first weights from torch's global generator, without seeding it, "
                "or give the net iterator_train__shuffle=True.",
                stacklevel=2,
            )

    def _each(self, ask: Callable[[Any], Any]) -> np.ndarray:
        """Stack the members' answers along a new first axis."""
        return np.array([ask(member) for member in self.estimators_])

    def _latents(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        both = self._each(lambda member: member.predict_latent(X))
        return both[:, 0], both[:, 1]

    def _models(self) -> list[Any]:
        return [member._model for member in self.estimators_]

    def _sample_latent(self, X: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw each function from one member, picked at random."""
        means = self._each(lambda member: member.predict_latent(X).mean)
        # As in predict_latent, members do not disagree about a shift of all the logits.
        shifts = means.mean(2, keepdims=True) * (is_classifier(self) and means.shape[2] > 1)
        picked, draws = rng.integers(len(means), size=count), np.empty((count, *means.shape[1:]))
        for i in np.unique(picked):
            own = self.estimators_[i].sample_latent(X, np.sum(picked == i), rng)
            draws[picked == i] = own + (shifts.mean(0) - shifts[i])
        return draws

    def __sklearn_is_fitted__(self) -> bool:
        return "estimators_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags: Tags = super().__sklearn_tags__()
        own = isinstance(self.estimator, GaussianEstimator | DUQClassifier)
        member = self.estimator if own else type(self)._default_member(self.estimator)
        tags.input_tags = get_tags(member).input_tags
        tags.target_tags.multi_output = get_tags(member).target_tags.multi_output
        return tags
