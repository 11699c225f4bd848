"""The encoder of raw tables."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from sklaplace._checks import check_count, check_weights, on_host
from sklaplace._data.containers import require_complete
from sklaplace._data.frames import Table, check_column_order, learn_columns, require_room
from sklaplace._data.holdout import Holdout
from sklaplace._data.pairing import paired
from sklaplace._data.partitions import computed
from sklaplace._data.records import Records
from sklaplace._data.tables import is_blank_row, is_named
from sklaplace._saving.plain import Saved
from sklaplace.preprocessing._drift import Drift
from sklaplace.preprocessing._exposure import Exposure
from sklaplace.preprocessing._layout import Layout
from sklaplace.preprocessing._learning import EncoderOptions, Learner
from sklaplace.preprocessing._spelling import DATE_STYLES, NUMBER_STYLES
from sklaplace.preprocessing._targets import target_columns
from sklaplace.preprocessing._time_order import warn_if_unsorted
from sklaplace.preprocessing._values import TIMES

_SWITCHES = ("parse_text", "calendar", "robust", "target_encoding")
_READINGS = ("number", *NUMBER_STYLES, "date", *DATE_STYLES, "category", "text", "drop")


class TabularEncoder(TransformerMixin, Saved, BaseEstimator):
    """Encode a raw table as a finite float64 matrix, and flag what training never saw.

    The output has, in this order:

    1. the numbers, booleans, dates, times and durations, standardised and never clipped, with
       zero (the mean) for missing values;
    2. the categories, one-hot, with one shared column per input column for its rare values;
    3. an indicator for each column that had some, but not all, values missing in training;
    4. what ``calendar`` and ``target_encoding`` add;
    5. two counts that are zero on every training row: of the row's values that training never
       saw, and of its missing values in columns that had none.

    The four switches are ``None`` by default, which means off for an encoder on its own, and on
    for the ``encoder`` of a built-in network.

    Parameters
    ----------
    max_categories : int, default=32
        How many of a column's most frequent categories get an output column of their own.
    parse_text : bool or None, default=None
        Read text that spells numbers or dates as those, and ignore stray case and spaces in
        categories. Otherwise any text makes a column of categories, and ``"1"`` is not ``1``.
    calendar : bool or None, default=None
        Give each date its time of day, weekday, day of the month and season, where these recur.
    robust : bool or None, default=None
        Read a few wild values as gaps, with a warning, and compress long tails.
    target_encoding : bool or None, default=None
        Encode many categories and free text by their effect on ``y``, and leave identifiers out.
        Train on ``fit_transform``, which keeps each row's target out of its own encoding.
    read_as : dict or None, default=None
        Overrides, by a column's name or position: ``"number"``, ``"decimal point"``,
        ``"decimal comma"``, ``"date"``, ``"day first"``, ``"month first"``, a format such as
        ``"%y%m%d"``, ``"category"``, ``"text"`` or ``"drop"``.

    Attributes
    ----------
    readings_ : dict
        How each column is read, in words, by its name or position.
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

    _layout: Layout
    _labels: list[str] | None  # the reprs of a frame's column labels

    def __init__(
        self,
        *,
        max_categories: int = 32,
        parse_text: bool | None = None,
        calendar: bool | None = None,
        robust: bool | None = None,
        target_encoding: bool | None = None,
        read_as: Mapping[Any, str] | None = None,
    ) -> None:
        self.max_categories = max_categories
        self.parse_text = parse_text
        self.calendar = calendar
        self.robust = robust
        self.target_encoding = target_encoding
        self.read_as = read_as

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn each column's kind, and its mean and deviation or its categories.

        Parameters
        ----------
        X : frame, array-like or sparse matrix of shape (n_samples, n_features)
            The raw training rows.
        y : array-like or None, default=None
            Labels or targets. Only the switches use them. Up to 20 different integers are
            taken for labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights for the means, the deviations, the ranking of categories and the effects. Rows
            of weight zero are left out.

        Returns
        -------
        self : TabularEncoder
            The fitted encoder.
        """
        X, y, sample_weight = map(computed, paired(X, y, sample_weight))
        require_complete(y, "y")
        return self._fit(X, y, sample_weight, classes=None)

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> np.ndarray:
        """Fit, and return the rows as a model should train on them.

        That differs from ``transform`` only in that a row's effects come from the other rows, and
        that its wild cells are no surprise.
        """
        return self.fit(X, y, **fit_params)._encode(X, training=True)[0]

    def transform(self, X: Any) -> np.ndarray:
        """Encode rows.

        A row's result depends on the others only where a column that held true numbers or dates
        comes as text: the whole call then decides its convention.

        Parameters
        ----------
        X : frame, array-like or sparse matrix of shape (n_samples, n_features)
            Raw rows, with the training columns in the training order; or a list of dicts, with
            their names as keys, in any order.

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
            Distinct names, of the forms ``column``, ``column=value``, ``column:rare``,
            ``column:missing``, ``column:weekday``, ``column:effect`` and so on, then
            ``n_unseen_values`` and ``n_unexpected_gaps``.
        """
        inputs = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        names, uses = [], Counter[str]()
        for origin, suffix in self._layout.outputs:
            name = suffix if origin < 0 else f"{inputs[origin]}{suffix}"
            uses[name] += 1
            names.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
        return np.array(names, dtype=object)

    @property
    def readings_(self) -> dict[Any, str]:
        """How each column is read, in words, by its name or position."""
        check_is_fitted(self)
        names = list(getattr(self, "feature_names_in_", range(self.n_features_in_)))
        return {name: self._layout.describe(j) for j, name in enumerate(names)}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def _fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        holdout: Holdout | None = None,
        *,
        classes: bool | None,
        monotone: tuple[int, ...] = (),
        exposure: Exposure | None = None,
    ) -> Self:
        table = Table(X, type(self).__name__)
        require_room(table.data.shape, type(self).__name__)
        options, weights = (
            self._options(table, monotone),
            check_weights(sample_weight, table.n_rows),
        )
        targets = None
        if y is not None and (
            self.parse_text or self.robust or self.target_encoding or self.read_as
        ):
            targets = target_columns(y, weights > 0, classes=classes)
        if exposure is not None:
            options = replace(options, read_as=options.read_as | {exposure.position: "drop"})
        layout = Learner(table, targets, weights, options, holdout).layout()
        layout = replace(layout, exposure=exposure)
        require_room((table.n_rows, len(layout.origin)), type(self).__name__)

        # Nothing is stored until nothing else can fail.
        learn_columns(self, table.data)
        self._layout = layout
        self._labels = table.labels and [repr(label) for label in table.labels]
        return self

    def _options(self, table: Table, monotone: tuple[int, ...]) -> EncoderOptions:
        check_count("max_categories", self.max_categories)
        switches = {name: getattr(self, name) for name in _SWITCHES}
        for name, value in switches.items():
            if not isinstance(value, bool | np.bool_ | None):
                raise ValueError(f"{name} must be True, False or None; got {value!r}.")
        if not isinstance(self.read_as, Mapping | None):
            raise ValueError(
                f"read_as must be a dict, such as {{'zip': 'category'}}; got {self.read_as!r}."
            )
        read_as: dict[int, str] = {}
        for column, reading in (self.read_as or {}).items():
            if not isinstance(reading, str) or not (reading in _READINGS or "%" in reading):
                raise ValueError(
                    f"read_as takes {', '.join(map(repr, _READINGS))} or a date's format; got "
                    f"{reading!r} for {column!r}."
                )
            read_as |= dict.fromkeys(table.positions([column], "read_as"), reading)
        on = {name: bool(value) for name, value in switches.items()}
        return EncoderOptions(self.max_categories, **on, read_as=read_as, monotone=monotone)

    def _encode(self, X: Any, *, training: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return what ``Layout.encode`` does: arrays, whatever ``set_output`` says."""
        table = self._table(X)
        return self._layout.encode(table, training=training)

    def _table(self, X: Any) -> Table:
        """Check rows against the columns of ``fit``."""
        if "_layout" not in vars(self):  # scikit-learn's checks take longer than encoding a row.
            check_is_fitted(self)
        if isinstance(X := on_host(X), Records):
            names = list(getattr(self, "feature_names_in_", self._labels or ()))
            return Table(X.in_order_of(names), type(self).__name__)
        if is_named(X):
            raise TypeError("X is a dict, but must be a table. For one record, pass [record].")
        if is_blank_row(X, self.n_features_in_):  # Zero is no date, so there it is a gap.
            blank = np.where(np.isin(self._layout.kinds, TIMES), np.nan, X)
            return Table(blank, type(self).__name__)
        table = Table(X, type(self).__name__)
        if table.labels and self._labels:
            labels = [repr(label) for label in table.labels]
            if labels == self._labels:
                return table
            # Where scikit-learn knows the names, it lists the new and the missing ones.
            if not hasattr(self, "feature_names_in_") or sorted(labels) == sorted(self._labels):
                check_column_order(labels, self._labels)
        validate_data(self, table.data, reset=False, skip_check_array=True)
        return table

    def _weigh_surprises(
        self, shares: np.ndarray, drifts: dict[int, Drift], new_levels: dict[int, float]
    ) -> None:
        """From now on, count a surprise by what it does to a network's outputs."""
        self._layout = replace(self._layout, shares=shares, drifts=drifts, new_levels=new_levels)


def encode_once(X: Any, **params: Any) -> tuple[np.ndarray, Layout]:
    """Return a table's encoding and its layout, for a caller that will encode no other rows."""
    encoder = TabularEncoder(**params).fit(X)
    return encoder._encode(X)[0], encoder._layout


def fit_for_model(
    template: Any,
    X: Any,
    y: Any,
    weights: Any,
    holdout: Holdout | None = None,
    *,
    classes: bool = False,
    monotone: tuple[int, ...] = (),
    exposure: Exposure | None = None,
) -> TabularEncoder:
    """Fit a clone of a model's ``encoder``, or the default one, with its open switches on.

    Each of the ``monotone`` columns gets one output that rises with it, and any mark for its gaps.
    """
    if not isinstance(template, TabularEncoder | None):
        raise ValueError(
            f"encoder must be a TabularEncoder or None; got {type(template).__name__}. Put other "
            "transformers before the estimator, in a Pipeline."
        )
    encoder: TabularEncoder = TabularEncoder() if template is None else clone(template)
    encoder.set_params(**{name: True for name in _SWITCHES if getattr(encoder, name) is None})
    encoder._fit(X, y, weights, holdout, classes=classes, exposure=exposure, monotone=monotone)
    if holdout is not None:
        warn_if_unsorted(encoder._layout, X, holdout)
    return encoder
