"""Share a row's latent variance among the user's columns.

A column's part is the mean of two differences: what the variance loses when that column alone is
made typical, and what a typical row's gains when it takes that column alone. That is the Shapley
value wherever columns interact at most in pairs. The first finds a value that is odd beside the
row's others. The second finds one that is odd by itself, even where the variance has levelled off.

Every row has some variance, and its ordinary values all have parts in that, which say nothing of
why it is doubtful. So each part is weighted, from next to 0 up to 1, by how far it is unusual.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sklaplace._base.model import Model
from sklaplace._base.reference_row import MOST_VALUES, ReferenceRow, count_values
from sklaplace._data.encoding import COUNTS
from sklaplace._data.rows import slices
from sklaplace._data.targets import Values
from sklaplace._likelihoods.gaussian import View, directions

#: An ordinary value may multiply a row's variance by this much.
_ORDINARY_VALUE = 5
#: An ordinary row may have this many times the typical row's variance.
_ORDINARY_ROW = 30
#: The weight of an ordinary value, which decides only where nothing is unusual.
_LEAST_WEIGHT = 1e-4


class _Doubts(NamedTuple):
    """Latent variances: ``(rows, 1)`` for a row and for the typical one, and else ``(rows, d)``.

    Attributes
    ----------
    without, alone
        The row's with one column made typical, and the typical row's with that column's value.
    unseen
        What a cell adds as an unseen value or an unexpected gap.
    """

    own: np.ndarray
    typical: np.ndarray
    without: np.ndarray
    alone: np.ndarray
    unseen: np.ndarray

    def parts(self) -> np.ndarray:
        """Return each column's part in the variance, and at least what its surprise adds."""
        # A blanked cell looks more ordinary than it is, which must not cancel that.
        return np.maximum((self.own - self.without + self.alone - self.typical) / 2, self.unseen)

    def weights(self, outside: np.ndarray) -> np.ndarray:
        """Return how much each part counts, given how far its value is ``outside`` its range."""
        odd = np.maximum(self.unseen > 0, outside)
        removed = np.maximum(self.own - self.without, self.unseen)
        # One odd cell must not hide another cause, so those are judged on what it leaves.
        rest = self.own - (odd * removed).sum(1, keepdims=True)
        left = np.minimum((rest - removed).clip(0) * _ORDINARY_VALUE, self.typical * _ORDINARY_ROW)
        excess = 1 - np.divide(left, rest, out=np.ones_like(left), where=rest > self.typical)
        return np.maximum(odd, excess) + _LEAST_WEIGHT


def explain(models: Sequence[Model], X: Any) -> Any:
    """Return the columns' shares, in the form of ``X``, under an equal mixture of models."""
    members = [_Prober(model, X) for model in models]
    (n_rows, d), k = members[0].shape, models[0].posterior.network.n_outputs
    used, shares = np.any([member.used for member in members], axis=0), np.empty((n_rows, d))
    for part in slices(n_rows, 4 * (d + 1) * k * len(members)):
        means, variances = np.stack([member.probe(part) for member in members], axis=1)
        without, alone = (variances.mean(0) + means.var(0)).sum(-1).swapaxes(0, 1)
        unseen, outside = np.mean([member.oddness(part) for member in members], axis=0)
        doubts = _Doubts(without[:, d:], alone[:, d:], without[:, :d], alone[:, :d], unseen)
        parts = doubts.parts() * doubts.weights(outside) * used
        # Where no column is worse than typical, what doubt there is belongs to them all.
        parts = np.where(parts.any(1, keepdims=True), parts, used * doubts.own)
        totals = parts.sum(1, keepdims=True)
        shares[part] = parts / np.where(totals > 0, totals, 1)
    return models[0].trained.encoding.like_rows(shares)


class _Prober:
    """Runs one model on blends of the user's rows with its typical row."""

    def __init__(self, model: Model, X: Any) -> None:
        encoding = model.trained.encoding
        self.model, self._rows = model, model.trained.encode(X)
        self.shape = len(self._rows), count_values(encoding, self._rows)
        if self.shape[1] > MOST_VALUES:
            raise ValueError(
                f"explain_uncertainty predicts twice for each of a row's values, and so takes at "
                f"most {MOST_VALUES:,}; these rows have {self.shape[1]:,}. Use NoveltyDetector's "
                "explain, which has no such limit."
            )
        width = int(np.prod(self._rows.data.shape[1:]))
        if model.typical is None and not encoding.raw:
            raise ValueError(
                "This model was saved before explain_uncertainty existed, and holds no typical row "
                "to compare with. Fit it again; a Laplace or RGPR estimator can do so without "
                "training, over FrozenEstimator(model.net_)."
            )
        self._typical = model.typical or ReferenceRow.standard(width)
        self._origin, cells = encoding.origin(width), encoding.surprises(X)
        self._counts = [
            sparse.csr_array((cells.sizes * kind, (cells.rows, cells.columns)), self.shape)
            for kind in (~cells.is_gap, cells.is_gap)
        ]
        self.used = np.isin(np.arange(self.shape[1]), [*self._origin, *np.unique(cells.columns)])
        # Targets are added up in units of their deviations. The softmax ignores whatever moves
        # all the logits together.
        targets, several = model.trained.targets, model.posterior.network.n_outputs > 1
        self._scale = targets.scale / targets.deviation if isinstance(targets, Values) else 1.0
        self._view: View = "centered" if several and not isinstance(targets, Values) else "marginal"
        model.posterior.latent(self._rows)  # If a row overflows, this names it by its own number.

    def probe(self, part: slice) -> np.ndarray:
        """Return the latent means and variances, ``(2, rows, 2, d + 1, k)``, for some rows.

        They are those of each row with a column made typical, then of the typical row with that
        column's value. Column ``d`` stands for none.
        """
        x = self._flat(part)
        counts = np.stack([each[part].toarray() for each in self._counts], axis=2)
        counts = np.pad(counts, ((0, 0), (0, 1), (0, 0)))
        totals, shape, found = counts.sum(1), (len(x), 2, self.shape[1] + 1), []
        for some in slices(int(np.prod(shape)), x.shape[1]):
            row, alone, column = np.unravel_index(np.arange(some.start, some.stop), shape)
            keeps = (self._origin == column[:, None]) == alone[:, None]
            blends = np.where(keeps, x[row], self._typical.row)
            if self.model.trained.encoding.raw:
                own = counts[row, column]
                blends[:, COUNTS] = np.where(alone[:, None], own, totals[row] - own)
            found.append(self._latent(blends.reshape(-1, *self._rows.data.shape[1:])))
        return np.concatenate(found, axis=1).reshape(2, *shape, -1)

    def oddness(self, part: slice) -> np.ndarray:
        """Return each cell's unseen-value variance and share out of range: ``(2, rows, d)``."""
        sizes, x = (self._counts[0][part] + self._counts[1][part]).toarray(), self._flat(part)
        outside, own = np.zeros(sizes.shape), self._origin >= 0
        np.maximum.at(outside.T, self._origin[own], self._typical.outside(x).T[own])
        k = self.model.posterior.network.n_outputs
        unit = np.sum(np.full(k, 1 - (self._view == "centered") / k) * self._scale**2)
        return np.stack([sizes * self.model.posterior.surprise_variance * unit, outside])

    def _flat(self, part: slice) -> np.ndarray:
        return self._rows.array(part).reshape(part.stop - part.start, -1)

    def _latent(self, blends: np.ndarray) -> np.ndarray:
        posterior = self.model.posterior
        try:
            latent = posterior.latent(posterior.network.rows(blends), self._view)
        except ValueError as error:
            raise ValueError(
                "The module runs on your rows, but fails on blends of them with the training "
                "rows' median, and so cannot be explained this way. Look for a division by a sum "
                "of inputs, or use NoveltyDetector's explain."
            ) from error
        mean = (latent.mean @ directions(self._view, latent.mean)).cpu().numpy()
        return np.stack([mean * self._scale, latent.variance.cpu().numpy() * self._scale**2])
