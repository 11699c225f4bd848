"""Many categories, or free text, as the effect that a ridge regression gives them on the target.

A training row's own target must not reach its own encoding, or held-out rows would look easier
than new ones. So training rows get the effects of models that were fitted without them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge, RidgeCV

from sklaplace._data.duplicates import row_hashes
from sklaplace._data.holdout import Holdout, complements
from sklaplace._saving.tags import saved
from sklaplace.preprocessing._categories import TOKEN
from sklaplace.preprocessing._values import Key

_N_HASHES, MOST_TOKENS = 2**30, 100_000
_MOST_CHARACTERS, _MOST_BENT = 10_000, 30
_N_FOLDS, _ENOUGH_ROWS = 5, 10_000
_PENALTIES = {False: (0.1, 0.3, 1, 3, 10, 30, 100), True: (0.1, 0.5, 2.5)}
#: A column is kept if it lowers the held-out error by this many standard errors.
LEAST_EVIDENCE = 2.0


def hashed(codes: np.ndarray, keys: list[Key], *, words: bool) -> Any:
    """Return a sparse row of unit length for each cell: its value, or its words and their pairs."""
    if words:
        options = {"token_pattern": TOKEN, "ngram_range": (1, 2), "binary": True}
        hasher = HashingVectorizer(n_features=_N_HASHES, alternate_sign=False, **options)
        return hasher.transform([*(str(key)[:_MOST_CHARACTERS] for key in keys), ""])[codes]
    hasher = FeatureHasher(_N_HASHES, input_type="string", alternate_sign=False)
    return hasher.transform([*([ascii(key)] for key in keys), []])[codes]


@saved("encoder.effect")
@dataclass(frozen=True)
class Effect:
    """One column's standardised effect on each target.

    Attributes
    ----------
    tokens, slopes
        The sorted hashes of the commonest values or words, and what each adds to ``offset``.
    marks_new
        Whether one more output is 1 for a value that the regression did not see.
    """

    words: bool
    marks_new: bool
    tokens: np.ndarray
    slopes: np.ndarray
    offset: np.ndarray

    @property
    def suffixes(self) -> list[str]:
        """What its outputs' names add to the column's."""
        k = len(self.offset)
        return [f":effect{i if k > 1 else ''}" for i in range(k)] + [":new"] * self.marks_new

    def __call__(self, cells: Any) -> np.ndarray:
        design = _design(cells, self.tokens)
        new = [design.getnnz(axis=1) == 0] * self.marks_new
        return np.column_stack([design @ self.slopes + self.offset, *new])


@saved("encoder.effects")
@dataclass(frozen=True)
class Effects:
    """The effects by input column, and what they were for each training row, found by its hash."""

    columns: dict[int, Effect]
    row_keys: np.ndarray
    held_out: np.ndarray

    def __call__(self, plain: np.ndarray, cells: dict[int, Any], *, training: bool) -> np.ndarray:
        """Return the outputs. In ``training``, rows that were fitted get their held-out ones."""
        found = np.hstack([effect(cells[j]) for j, effect in self.columns.items()])
        if training:
            keys = _row_keys(plain, [cells[j] for j in self.columns])
            order = keys.argsort(kind="stable")
            keys = keys[order]
            # Equal rows may differ in their targets, so the n-th of them gets the n-th output.
            at = np.searchsorted(self.row_keys, keys) + np.arange(len(keys))
            at = (at - np.searchsorted(keys, keys)).clip(max=len(self.row_keys) - 1)
            known = self.row_keys[at] == keys
            found[order[known]] = self.held_out[at[known]]
        return found


class Candidate(NamedTuple):
    """A column that may have an effect: its ``hashed`` cells, and ``Effect``'s two settings."""

    cells: Any
    words: bool
    marks_new: bool


class _RidgeTerm(NamedTuple):
    design: Any
    words: bool
    penalty: float

    def solve(self, rows: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the ridge regression's slopes, given the targets and weights of some rows."""
        design = self.design[rows]
        if not self.words:  # One-hot columns are orthogonal.
            mass = design.T @ weights + self.penalty
            return design.T @ (weights[:, None] * targets) / mass[:, None]
        ridge = Ridge(self.penalty, fit_intercept=False, solver="sparse_cg", tol=1e-3)
        return ridge.fit(design, targets, weights).coef_.reshape(targets.shape[1], -1).T


def residuals(plain: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[Any, float]:
    """Return what a ridge regression on ``plain`` leaves of the targets, and its penalty."""
    if len(plain) < 2 * _N_FOLDS or not plain.any():
        return targets, 1.0
    plain = _bent(plain)
    ridge = RidgeCV(np.logspace(0, 4, 5)).fit(plain, targets, weights)
    return targets - ridge.predict(plain).reshape(targets.shape), float(ridge.alpha_)


def _bent(plain: np.ndarray) -> np.ndarray:
    """Add hinges, if there is room, so that one column's curve does not hide another's effect."""
    graded = plain[:, ((plain != 0) & (plain != 1)).any(axis=0)]
    if graded.shape[1] > min(_MOST_BENT, len(plain) / 10):
        return plain
    return np.hstack([plain, *((graded - knot).clip(0, 3) for knot in (-1, 0, 1))])


def learn_effects(
    plain: np.ndarray,
    origin: np.ndarray,
    candidates: dict[int, Candidate],
    targets: np.ndarray,
    weights: np.ndarray,
    holdout: Holdout | None,
) -> Effects | None:
    """Fit the candidates that tell something beyond the other columns.

    ``plain`` is the table encoded without effects, and ``origin`` has each output's input column.
    """
    if len(plain) < 4 * _N_FOLDS:
        return None
    others = ~np.isin(origin, list(candidates))
    dense = plain[:, others] if others.any() else np.zeros((len(plain), 1))
    (rest, penalty), dense = residuals(dense, targets, weights), _bent(dense)
    splits = complements(
        copies_together(dense, [it.cells for it in candidates.values()], targets, holdout)
    )
    tokens = {j: _commonest(each.cells) for j, each in candidates.items()}
    terms = {
        j: term
        for j, (cells, words, _) in candidates.items()
        if len(tokens[j]) and len(splits) > 1
        if (term := _tuned(_design(cells, tokens[j]), words, rest, weights, splits))
    }
    if not terms:
        return None

    def fit(rows: np.ndarray) -> dict[int, np.ndarray]:
        return _backfit(Ridge(penalty), dense[rows], terms, rows, targets[rows], weights[rows])

    held_out = {j: np.empty((len(plain), targets.shape[1] + 1)) for j in terms}
    for train, test in splits:
        for j, slopes in fit(train).items():
            design = terms[j].design
            seen = design[test] @ design[train].getnnz(axis=0)
            held_out[j][test] = np.column_stack([design[test] @ slopes, seen == 0])
    effects, outputs = {}, []
    for j, slopes in fit(np.arange(len(plain))).items():
        values, new = held_out[j][:, :-1], held_out[j][:, -1]
        mean, scale, (_, words, marks_new) = values.mean(0), values.std(0) + 1e-9, candidates[j]
        effects[j] = Effect(words, marks_new, tokens[j], slopes / scale, -mean / scale)
        outputs += [(values - mean) / scale, *[new] * marks_new]
    keys = _row_keys(plain, [candidates[j].cells for j in effects])
    order = keys.argsort(kind="stable")
    return Effects(effects, keys[order], np.column_stack(outputs)[order].astype(np.float32))


def _tuned(
    design: Any, words: bool, rest: np.ndarray, weights: np.ndarray, splits: list[Any]
) -> _RidgeTerm | None:
    """Choose a column's penalty on held-out rows, or return ``None`` if it does not help there."""
    splits = splits[: _ENOUGH_ROWS * len(splits) // len(rest) + 1]

    def gains(term: _RidgeTerm) -> np.ndarray:
        found = []
        for train, test in splits:
            left = rest[test] - design[test] @ term.solve(train, rest[train], weights[train])
            found.append(weights[test] * (rest[test] ** 2 - left**2).sum(1))
        return np.concatenate(found)

    terms = [_RidgeTerm(design, words, penalty) for penalty in _PENALTIES[words]]
    term, gain = max(((term, gains(term)) for term in terms), key=lambda pair: pair[1].sum())
    return term if gain.mean() > LEAST_EVIDENCE * gain.std() / np.sqrt(len(gain)) else None


def _backfit(
    ridge: Ridge,
    plain: np.ndarray,
    terms: dict[int, _RidgeTerm],
    rows: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
) -> dict[int, np.ndarray]:
    """Fit the terms in turn, each to what the others leave, twice over. Return their slopes."""
    slopes, parts = {}, {j: np.zeros_like(targets) for j in terms}
    for _ in range(2):
        rest = targets - sum(parts.values())
        rest = rest - ridge.fit(plain, rest, weights).predict(plain).reshape(rest.shape)
        for j, term in terms.items():
            rest += parts[j]
            slopes[j] = term.solve(rows, rest, weights)
            parts[j] = term.design[rows] @ slopes[j]
            rest -= parts[j]
    return slopes


def copies_together(
    plain: np.ndarray, cells: list[Any], targets: np.ndarray, holdout: Holdout | None
) -> np.ndarray:
    """Number each row's fold, by the ``holdout`` or by its values. Copies of a row share one.

    Where the other columns and the target take few values, equal rows arise by chance and are no
    copies. Keeping those together would tell the model that a row's own label is absent.
    """
    others = row_hashes(np.hstack([plain, targets]).astype(np.float32))
    whole = others ^ _row_keys(plain[:, :0], cells)
    distinct, first, rank = np.unique(whole, return_index=True, return_inverse=True)
    copied = len(np.unique(others)) > 0.9 * len(distinct)
    if holdout is not None:
        blocks = holdout.blocks(_N_FOLDS)
        return blocks[first[rank]] if copied and holdout.groups is None else blocks
    if copied:
        return rank % _N_FOLDS
    return np.random.default_rng(0).permutation(len(rank))[rank.argsort().argsort()] % _N_FOLDS


def _row_keys(plain: np.ndarray, cells: list[Any]) -> np.ndarray:
    sums = [_with(each, each.indices, each.indices, _N_HASHES).sum(axis=1) for each in cells]
    return row_hashes(np.column_stack([plain.astype(np.float32), *map(np.ravel, sums)]))


def _commonest(cells: Any) -> np.ndarray:
    tokens, counts = np.unique(cells.indices, return_counts=True)
    return np.sort(tokens[np.argsort(-counts, kind="stable")[:MOST_TOKENS]])


def _design(cells: Any, tokens: np.ndarray) -> Any:
    """Return hashed cells with one column for each of the tokens. Others are dropped."""
    at = np.searchsorted(tokens, cells.indices).clip(max=len(tokens) - 1)
    design = _with(cells, cells.data * (tokens[at] == cells.indices), at, len(tokens))
    design.eliminate_zeros()
    return design


def _with(cells: Any, values: np.ndarray, columns: np.ndarray, width: int) -> Any:
    parts = values.astype(np.float64), columns, cells.indptr
    return sparse.csr_matrix(parts, shape=(cells.shape[0], width), copy=True)
