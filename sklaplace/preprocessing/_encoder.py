"""The encoder of raw tables."""

import warnings
from collections import Counter
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from sklaplace._checks import check_count, check_weights
from sklaplace._data.frames import Column, Table, check_column_order
from sklaplace._saving.plain import Saved
from sklaplace.preprocessing import _categories, _values
from sklaplace.preprocessing._values import CATEGORY, EMPTY, NUMBER, Key


class TabularEncoder(TransformerMixin, Saved, BaseEstimator):
    """Encode a raw table as a finite float64 matrix, and flag what training never saw.

    The output has, in this order:

    1. the numbers, booleans, dates, times and durations, standardised and never clipped, with
       zero (the mean) for missing values;
    2. the categories, one-hot, with one shared column per input column for its rare values;
    3. an indicator for each column that had some, but not all, values missing in training;
    4. two counts that are zero on every training row: of the row's values that training never
       saw, and of its missing values in columns that had none.

    A column holds categories if it has a categorical dtype, any text, or values of several
    kinds. Categories are compared by value: ``1`` is ``1.0``, but not ``"1"``. In a column of
    identifiers, a new value counts as rare rather than unseen.

    Parameters
    ----------
    max_categories : int, default=32
        How many of a column's most frequent categories get an output column of their own.

    Attributes
    ----------
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they are all strings.

    Examples
    --------
    >>> from sklaplace.preprocessing import TabularEncoder
    >>> encoder = TabularEncoder().fit([[10, "red"], [30, "blue"], [None, "red"]])
    >>> encoder.get_feature_names_out(["size", "hue"]).tolist()
    ['size', 'hue=blue', 'hue=red', 'size:missing', 'n_unseen_values', 'n_unexpected_gaps']
    >>> encoder.transform([[40, "red"], [None, "green"]])
    array([[2., 0., 1., 0., 0., 0.],
           [0., 0., 0., 1., 1., 0.]])
    """

    _kinds: list[str]  # per input column
    _labels: list[str] | None  # the reprs of a frame's column labels
    _quantities: np.ndarray  # the input columns that are standardised
    _center: np.ndarray
    _scale: np.ndarray
    _vocabularies: dict[int, tuple[list[Key], np.ndarray | None]]  # by input column
    _had_gaps: np.ndarray  # per input column
    _indicated: np.ndarray  # the input columns whose gaps have an indicator
    _origin: np.ndarray  # per output column: its input column, or -1 for the two counts
    _numeric_mask: np.ndarray  # per output column: whether it is standardised

    def __init__(self, *, max_categories: int = 32) -> None:
        self.max_categories = max_categories

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn each column's kind, and its mean and deviation or its categories.

        Parameters
        ----------
        X : frame, array-like or sparse matrix of shape (n_samples, n_features)
            The raw training rows.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights for the means, the deviations and the ranking of categories. Rows of
            weight zero are left out.

        Returns
        -------
        self : TabularEncoder
            The fitted encoder.
        """
        check_count("max_categories", self.max_categories)
        table = Table(X, type(self).__name__)
        weights = check_weights(sample_weight, table.n_rows)
        # A power of two keeps sums in range without breaking ties between categories.
        weights = np.ldexp(weights, -np.frexp(weights.max())[1])
        rows = slice(None) if weights.all() else weights > 0
        weights = weights[rows]

        vocabularies: dict[int, tuple[list[Key], np.ndarray | None]] = {}
        matrix = table.matrix()
        if matrix is not None and np.isfinite(matrix := matrix[rows]).all():
            kinds = [NUMBER] * matrix.shape[1]
        else:
            columns = [
                column._replace(values=column.values[rows], factors=None)
                for column in table.columns()
            ]
            kinds, vocabularies, matrix = self._learn_columns(columns, weights)
        quantities = np.flatnonzero([kind not in (CATEGORY, EMPTY) for kind in kinds])
        center, scale = _moments(matrix.take(quantities, axis=1), weights)
        had_gaps = np.isnan(matrix).any(axis=0)

        # Nothing is stored until nothing else can fail.
        validate_data(self, table.data, skip_check_array=True)
        self._kinds, self._vocabularies, self._had_gaps = kinds, vocabularies, had_gaps
        self._labels = table.labels and [repr(label) for label in table.labels]
        self._quantities, self._center, self._scale = quantities, center, scale
        self._indicated = np.flatnonzero(had_gaps & [kind != EMPTY for kind in kinds])
        self._origin = np.array([origin for origin, _ in self._outputs()])
        self._numeric_mask = np.arange(len(self._origin)) < len(quantities)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Encode rows, each without regard to the others.

        Parameters
        ----------
        X : frame, array-like or sparse matrix of shape (n_samples, n_features)
            Raw rows, with the training columns in the training order.

        Returns
        -------
        ndarray of shape (n_samples, n_features_out)
            Finite float64 values.
        """
        return self._encode(X)[0]

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the output columns.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The names of the input columns; by default those seen in ``fit``, or ``x0, x1, ...``.

        Returns
        -------
        ndarray of str objects
            Distinct names, of the forms ``column``, ``column=value``, ``column:rare`` and
            ``column:missing``, then ``n_unseen_values`` and ``n_unexpected_gaps``.
        """
        inputs = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        names, uses = [], Counter[str]()
        for origin, suffix in self._outputs():
            name = suffix if origin < 0 else f"{inputs[origin]}{suffix}"
            uses[name] += 1
            names.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
        return np.array(names, dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def _learn_columns(
        self, columns: list[Column], weights: np.ndarray
    ) -> tuple[list[str], dict[int, tuple[list[Key], np.ndarray | None]], np.ndarray]:
        """Return each column's kind, the categories, and the numeric values with NaN in gaps."""
        kinds, vocabularies = [], {}
        matrix = np.empty((len(weights), len(columns)), order="F")
        for j, column in enumerate(columns):
            kind, matrix[:, j] = _values.read_quantities(column)
            if kind == CATEGORY or (column.categorical and kind != EMPTY):
                kind = CATEGORY
                codes, keys = _values.read_levels(column)
                matrix[codes < 0, j] = np.nan
                limit = self.max_categories
                vocabularies[j] = _categories.learn_vocabulary(codes, keys, weights, limit)
                undeclared = len(keys) > limit and not column.categorical
                if undeclared and _categories.look_like_measurements(keys):
                    warnings.warn(
                        f"Column {column.name!r} looks like numbers, but holds text, so it is "
                        "encoded as categories and the numbers' sizes are lost. Convert it to a "
                        "numeric dtype, or to a categorical one if that is what it is.",
                        stacklevel=3,
                    )
            kinds.append(kind)
        return kinds, vocabularies, matrix

    def _outputs(self) -> list[tuple[int, str]]:
        """Return each output's input column, and what its name adds to that column's."""
        outputs = [(j, "") for j in self._quantities.tolist()]
        for j, (common, rare) in self._vocabularies.items():
            outputs += [(j, f"={_values.describe(key)}") for key in common]
            if rare is None or len(rare):
                outputs.append((j, ":rare"))
        outputs += [(j, ":missing") for j in self._indicated.tolist()]
        return [*outputs, (-1, "n_unseen_values"), (-1, "n_unexpected_gaps")]

    def _encode(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the encoding, and a mask of the cells that are unseen values or unexpected gaps.

        Unlike ``transform``, this returns arrays whatever ``set_output`` says.
        """
        table = self._check_table(X)
        n_rows, n_columns = table.data.shape
        encoded = np.zeros((n_rows, len(self._origin)))
        unseen = np.zeros((n_rows, n_columns), dtype=bool)

        matrix = table.matrix() if self._kinds.count(NUMBER) == n_columns else None
        if matrix is not None:
            gaps = np.isnan(matrix)
            self._standardize(matrix, gaps, table, out=encoded[:, :n_columns])
        else:
            matrix = np.zeros((n_rows, n_columns), order="F")
            for j, column in enumerate(table.columns()):
                if self._kinds[j] not in (CATEGORY, EMPTY):
                    matrix[:, j] = _read_as(self._kinds[j], column)
                    continue
                codes, keys = _values.read_levels(column)
                matrix[codes < 0, j] = np.nan
                rows = np.flatnonzero(codes >= 0)
                vocabulary = self._vocabularies.get(j, ([], np.empty(0)))
                slots = _categories.look_up(keys, *vocabulary)[codes[rows]]
                known = slots != _categories.UNSEEN
                encoded[rows[known], np.argmax(self._origin == j) + slots[known]] = 1
                unseen[rows[~known], j] = True
            gaps, kept = np.isnan(matrix), self._quantities
            self._standardize(matrix[:, kept], gaps[:, kept], table, out=encoded[:, : len(kept)])

        if not (gaps.any() or unseen.any()):
            return encoded, unseen
        unexpected = gaps & ~self._had_gaps
        encoded[:, -2 - len(self._indicated) : -2] = gaps[:, self._indicated]
        encoded[:, -2] = unseen.sum(axis=1)
        encoded[:, -1] = unexpected.sum(axis=1)
        return encoded, unseen | unexpected

    def _check_table(self, X: Any) -> Table:
        check_is_fitted(self)
        table = Table(X, type(self).__name__)
        if table.labels and self._labels:
            labels = [repr(label) for label in table.labels]
            # Where scikit-learn knows the names, it lists the new and the missing ones.
            if not hasattr(self, "feature_names_in_") or sorted(labels) == sorted(self._labels):
                check_column_order(labels, self._labels)
        validate_data(self, table.data, reset=False, skip_check_array=True)
        return table

    def _standardize(
        self, matrix: np.ndarray, gaps: np.ndarray, table: Table, out: np.ndarray
    ) -> None:
        with np.errstate(over="ignore", under="ignore"):
            np.subtract(matrix, self._center, out=out)
            out /= self._scale
        out[gaps] = 0
        if np.isfinite(out).all():
            return
        row, position = np.argwhere(~np.isfinite(out))[0]
        name = table.name(self._quantities[position])
        if np.isinf(matrix[row, position]):
            raise _values.infinity_error(name)
        raise ValueError(
            f"Column {name!r} holds {matrix[row, position]:g} in row {row}, which is too large "
            "for float64 once it is standardised."
        )


def _read_as(kind: str, column: Column) -> np.ndarray:
    """Return a column's quantities, provided that they are of the kind seen in training."""
    found, values = _values.read_quantities(column)
    if found in (kind, EMPTY):
        return values
    stranger = next(key for key in _values.read_levels(column)[1] if _values.kind_of(key) != kind)
    what = "text" if isinstance(stranger, str) else _values.kind_of(stranger)
    raise ValueError(
        f"Column {column.name!r} held {kind} in fit, but now holds {what}, "
        f"such as {_values.describe(stranger)!r}."
    )


def _moments(matrix: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and deviation, ignoring NaN.

    A column that is constant up to rounding gets its absolute value as its deviation, so that its
    encoding does not depend on its unit. If that value is negligible, the deviation is 1.
    """
    if not matrix.shape[1]:
        return np.empty(0), np.empty(0)
    low, high = np.nanmin(matrix, axis=0), np.nanmax(matrix, axis=0)
    radius = high / 2 - low / 2
    middle = low + radius
    constant = radius <= 2 * np.spacing(np.abs(middle))
    radius[constant] = 1
    # On [-1, 1] no square overflows, and a small spread is not taken for rounding error.
    unit = np.ascontiguousarray((matrix - middle) / radius)
    unit[:, constant] = 0
    scaler = StandardScaler().fit(unit, sample_weight=weights)
    spreads = (radius * scaler.scale_)[~constant]
    residue = 1e-10 * min(1, *spreads) if len(spreads) else 0  # Zero, up to rounding.
    magnitude = np.where(np.abs(middle) <= residue, 1, np.abs(middle))
    return middle + radius * scaler.mean_, np.where(constant, magnitude, radius * scaler.scale_)
