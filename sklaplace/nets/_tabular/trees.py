"""The network's two partners of trees: extremely randomised ones, and boosted ones.

Each predicts the held-out rows from the members' own splits. One that earns a share is then grown
again on all the rows. Classes come as indicators, so that both predict means.

``signs`` are the inputs' monotonic constraints, which every single tree keeps.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax, xlogy
from sklearn.tree import DecisionTreeRegressor, ExtraTreeRegressor

from sklaplace._data.holdout import Folds
from sklaplace._saving.tags import saved
from sklaplace.nets._tabular.forest import Forest

#: Extra trees: how many for a split and for the model, their rows, and the model's bytes.
_N_PER_SPLIT, _N_TREES, _MOST_ROWS, _MOST_BYTES = 16, 64, 8000, 4e6
#: Boosting: the most steps, and how many in vain end it; its rate; and the rows that pick splits.
_MOST_STEPS, _PATIENCE, _RATE, _ROWS_PER_TREE = 200, 10, 0.15, 2000
#: The most columns that a split tries.
_MOST_COLUMNS = 24
#: This share of the classes' frequencies keeps the extra trees' probabilities from zero.
_SMOOTHING = 0.02


class Sample(NamedTuple):
    """Float32 rows; ``(n, k)`` targets, or the indicators of ``classes``; and weights."""

    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    classes: bool

    def take(self, rows: np.ndarray) -> "Sample":
        return Sample(self.inputs[rows], self.targets[rows], self.weights[rows], self.classes)

    def at_most(self, size: int, rng: np.random.RandomState) -> "Sample":
        n_rows = len(self.inputs)
        return self if n_rows <= size else self.take(rng.permutation(n_rows)[:size])

    @property
    def mean(self) -> np.ndarray:
        return np.average(self.targets, axis=0, weights=self.weights)


@saved("tabular.trees")
@dataclass(frozen=True)
class Trees:
    """Predicts means: ``intercept`` plus a forest, or the softmax of such ``logits``."""

    forest: Forest
    intercept: np.ndarray
    logits: bool = False

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        sums = self.intercept + self.forest(inputs)
        return softmax(sums, axis=1) if self.logits else sums


class ExtraTrees:
    """Deep trees with random thresholds, which find neighbours and interactions of any order."""

    def __init__(
        self, sample: Sample, folds: Folds, rng: np.random.RandomState, signs: np.ndarray
    ) -> None:
        self._sample, self._rng, self._signs = sample, rng, signs
        self.held_out = np.concatenate(
            [
                self._grow(sample.take(train), _N_PER_SPLIT)(sample.inputs[test])
                for train, test in folds
            ]
        )

    def on_all_rows(self) -> Trees:
        return self._grow(self._sample, _N_TREES)

    def _grow(self, sample: Sample, n_trees: int) -> Trees:
        (n_rows, width), k = sample.inputs.shape, sample.targets.shape[1]
        most_leaves = int(_MOST_BYTES / _N_TREES / (16 + 4 * k))
        options = {
            "max_features": min(max(width // 2, 1), _MOST_COLUMNS),
            "max_leaf_nodes": most_leaves if n_rows > most_leaves else None,
        }
        # Two classes are one number, and scikit-learn constrains only trees that predict one.
        grown = sample
        if sample.classes and self._signs.any():
            grown = sample._replace(targets=sample.targets[:, 1:])
        trees = [
            _fitted(
                ExtraTreeRegressor(**options, random_state=self._rng),
                grown.at_most(_MOST_ROWS, self._rng),
                self._signs,
            ).tree_
            for _ in range(n_trees)
        ]
        values = [tree.value[..., 0] for tree in trees]
        if grown is not sample:
            values = [np.hstack([1 - own, own]) for own in values]
        elif k > 1 and self._signs.any():
            values = [in_order(*pair, self._signs) for pair in zip(trees, values, strict=True)]
        smoothing = _SMOOTHING * sample.classes
        values = [own * (1 - smoothing) / n_trees for own in values]
        return Trees(Forest.of(trees, values), smoothing * sample.mean)


class _Step(NamedTuple):
    tree: DecisionTreeRegressor
    values: np.ndarray


class BoostedTrees:
    """Small trees, each a Newton step on what the others leave. They find thresholds that add up.

    The splits step together, until their held-out loss has stopped falling.
    """

    def __init__(
        self, sample: Sample, folds: Folds, rng: np.random.RandomState, signs: np.ndarray
    ) -> None:
        self._sample, self._rng, self._signs = sample, rng, signs
        parts, tests = ([sample.take(rows) for rows in side] for side in zip(*folds, strict=True))
        tested = sample.take(np.concatenate([test for _, test in folds]))
        sums = [np.tile(_start(a), (len(b.inputs), 1)) for a, b in zip(parts, tests, strict=True)]
        least, self._n_steps = np.inf, 0
        for count, steps in enumerate(zip(*map(self._steps, parts), strict=True), 1):
            for own, test, (tree, values) in zip(sums, tests, steps, strict=True):
                own += values[tree.apply(test.inputs, check_input=False)]
            means = (
                softmax(np.concatenate(sums), axis=1) if sample.classes else np.concatenate(sums)
            )
            losses = (
                -xlogy(tested.targets, means) if sample.classes else (means - tested.targets) ** 2
            )
            if (loss := tested.weights @ losses.sum(axis=1)) < least or count == 1:
                least, self._n_steps, self.held_out = loss, count, means
            if count in (_MOST_STEPS, self._n_steps + _PATIENCE):
                break

    def on_all_rows(self) -> Trees:
        steps = list(islice(self._steps(self._sample), self._n_steps))
        forest = Forest.of([step.tree.tree_ for step in steps], [step.values for step in steps])
        return Trees(forest, _start(self._sample), self._sample.classes)

    def _steps(self, sample: Sample) -> Iterator[_Step]:
        inputs, targets, weights, classes = sample
        sums, two = np.tile(_start(sample), (len(inputs), 1)), classes and targets.shape[1] == 2
        n_columns = min(max(round(0.3 * inputs.shape[1]), 1), _MOST_COLUMNS)
        while True:
            means = softmax(sums, axis=1) if classes else sums
            errors = targets - means
            curvature = means * (1 - means) * (1 + two) if classes else np.ones_like(means)
            tree = DecisionTreeRegressor(
                max_leaf_nodes=12,
                max_features=n_columns,
                min_samples_leaf=10,
                random_state=self._rng,
            )
            _fitted(
                tree,
                sample._replace(targets=errors[:, int(two) :]).at_most(_ROWS_PER_TREE, self._rng),
                self._signs,
            )
            leaves, size = tree.apply(inputs, check_input=False), tree.tree_.node_count
            pull, mass = (
                np.column_stack([np.bincount(leaves, weights * own, size) for own in part.T])
                for part in (errors, curvature)
            )
            if self._signs.any():
                pull, mass = (_with_branches(tree.tree_, part) for part in (pull, mass))
            values = _RATE * pull / (mass + 1)
            if self._signs.any():  # They come from more rows than those that chose the splits.
                way = np.array([-1, 1]) if classes else 1
                values = way * in_order(tree.tree_, way * values, self._signs)
            sums += values[leaves]
            yield _Step(tree, values)


def _start(sample: Sample) -> np.ndarray:
    return np.log(sample.mean + 1e-6) if sample.classes else sample.mean


def _fitted(tree: Any, sample: Sample, signs: np.ndarray) -> Any:
    if signs.any() and sample.targets.shape[1] == 1:
        tree.monotonic_cst = signs
    return tree.fit(sample.inputs, sample.targets, sample.weights, check_input=False)


def _with_branches(tree: Any, sums: np.ndarray) -> np.ndarray:
    """Given sums for the leaves, give each other node that of its children."""
    sums, left, right = sums.copy(), tree.children_left, tree.children_right
    for node in np.flatnonzero(left >= 0)[::-1]:  # Children come after their parent.
        sums[node] = sums[left[node]] + sums[right[node]]
    return sums


def in_order(tree: Any, values: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Clip the nodes' ``(nodes, k)`` values so that the tree is monotone.

    A split on a constrained column sets a value that all the leaves on one side stay below, and all
    on the other above. It is half way between the two sides, or their joint one if they disagree.
    """
    left, right, way = tree.children_left, tree.children_right, signs[tree.feature.clip(0)]
    below, above = np.where(way < 0, right, left), np.where(way < 0, left, right)
    middle = (values[below] + values[above]) / 2
    middle = np.where(values[below] <= values[above], middle, values)
    low, high = np.full_like(values, -np.inf), np.full_like(values, np.inf)
    nodes = np.zeros(1, int)
    while len(nodes := nodes[left[nodes] >= 0]):
        for children in (left[nodes], right[nodes]):
            low[children], high[children] = low[nodes], high[nodes]
        at = nodes[way[nodes] != 0]
        high[below[at]] = low[above[at]] = middle[at].clip(low[at], high[at])
        nodes = np.concatenate([left[nodes], right[nodes]])
    return values.clip(low, high)
