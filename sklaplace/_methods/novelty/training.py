"""Fit a detector's model and scores to some of its rows, and score the rows that were left out."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import PredefinedSplit

from sklaplace._checks import is_integer
from sklaplace._data.cv import find_holdout, group_codes
from sklaplace._data.duplicates import Duplicates
from sklaplace._data.fields import Fields
from sklaplace._data.holdout import Folds, Holdout, are_folds
from sklaplace._data.rows import working_on
from sklaplace._data.tables import take_rows
from sklaplace._methods.novelty.census import Census, tallied
from sklaplace._methods.novelty.inputs import comparable, row_keys, width_of, without_identifiers
from sklaplace._methods.novelty.reference import POOL_SIZE, Pool, rows_that_fit
from sklaplace._methods.novelty.scorer import NoveltyScorer
from sklaplace._unwrap import fit_keyword, walk


@dataclass(frozen=True)
class Training:
    """The arguments of a detector's ``fit``, and the settings that every scorer shares.

    Attributes
    ----------
    X, given
        The rows as a table, and as the model takes them. They differ for a dict of inputs.
    holdout
        What ``cv`` and ``groups`` come to, if there is either.
    """

    X: Any
    given: Any
    fields: Fields | None
    y: Any
    labels: np.ndarray | None
    weights: np.ndarray
    groups: np.ndarray | None
    cv: Any
    holdout: Holdout | None
    method: str
    most_rows: int

    def fit(
        self, model: Any, rows: np.ndarray, rng: np.random.Generator
    ) -> tuple[NoveltyScorer, Pool]:
        """Fit the model, unless it is frozen, and then the scores, to some of the rows."""
        if not (model is None or isinstance(model, FrozenEstimator)):
            self._fit_model(model, rows)
        pool = Pool(self.X, self.labels, self.weights, rng.permutation(rows)[:POOL_SIZE])
        return NoveltyScorer.of(self.method, model, pool, self.most_rows, self.fields), pool

    def leaders(self) -> np.ndarray:
        """Return each row's first copy, which is itself where rows recur by coincidence."""
        kept, leaders = np.flatnonzero(self.weights), np.arange(len(self.weights))
        X = without_identifiers(self.X)
        with working_on(kept):
            keys = row_keys(X, kept)
        if len(np.unique(keys)) < len(keys):
            copies = Duplicates.beyond_chance(
                keys, lambda at: comparable(X, kept[at]), rows_that_fit(width_of(X))
            )
            leaders[kept] = kept[copies.leaders(n_folds=2)]
        return leaders

    def apart_from_copies(self, holdout: Holdout) -> tuple[Holdout, np.ndarray]:
        """Put each row's copies in its fold, and mark the rows that stand for theirs.

        Groups, and splits in time, already say which rows are new.
        """
        own = np.arange(len(self.weights))
        if holdout.shuffled or (holdout.groups is None and are_folds(holdout.splits())):
            moved = holdout.take(leaders := self.leaders())
            if moved.splits():
                return moved, leaders == own
        return holdout, np.ones(len(own), bool)

    def score_out_of_fold(self, model: Any, splits: Folds, rng: np.random.Generator) -> np.ndarray:
        """Score each split's test rows by a detector that was fitted to its training rows."""
        scores = []
        for train, test in splits:
            scorer, _ = self.fit(None if model is None else clone(model), train, rng)
            with working_on(test):
                scores.append(scorer(take_rows(self.X, test), "X"))
        return np.concatenate(scores)

    def census(self, scorer: NoveltyScorer, rng: np.random.Generator) -> Census:
        """Tally the columns of a random sample of the rows."""
        most = min(self.most_rows, POOL_SIZE, rows_that_fit(width_of(self.X)))
        rows = np.sort(rng.permutation(np.flatnonzero(self.weights))[:most])
        groups = None if self.groups is None else group_codes(self.groups[rows])
        with working_on(rows):
            columns = tallied(scorer.reader.space, take_rows(self.X, rows), {})
            return Census({j: tally for j, tally, _ in columns}, groups, self.holdout is None)

    def _fit_model(self, model: Any, rows: np.ndarray) -> None:
        X, y, options = self.given, self.y, {}
        if len(rows) < len(self.weights):
            X, y = take_rows(X, rows), take_rows(y, rows)
        if (self.weights[rows] != 1).any():
            options[fit_keyword(model, "sample_weight")] = self.weights[rows]
        groups = None
        if self.groups is not None and len(set(self.groups[rows].tolist())) > 1:
            options[fit_keyword(model, "groups")] = groups = self.groups[rows]
        if self.cv is not None:
            list(walk(model))[-1][1].set_params(cv=self._cv_within(rows, X, y, groups))
        with working_on(rows):
            model.fit(X, y, **options)

    def _cv_within(self, rows: np.ndarray, X: Any, y: Any, groups: np.ndarray | None) -> Any:
        """Return the model's ``cv`` for some rows: the splitter, or its splits cut down to them."""
        if self.holdout is None or is_integer(self.cv):
            return self.cv
        if hasattr(self.cv, "split") and not isinstance(self.cv, PredefinedSplit):
            with suppress(ValueError):  # It may need more groups than are left.
                find_holdout(self.cv, X, y, groups, self.weights[rows], seed=0)
                return self.cv
        return self.holdout.take(rows).splits() or None
