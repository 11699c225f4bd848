from fractions import Fraction
from math import ceil, log

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sklaplace.metrics import brier_score, mean_confidence, negative_log_likelihood
from sklaplace.metrics import expected_calibration_error as ece

LOSSES = [ece, negative_log_likelihood, brier_score]
FORMS = [
    {"kind": kind, "strategy": strategy}
    for kind in ("top_label", "classwise")
    for strategy in ("uniform", "quantile")
]
seeds = st.integers(0, 10**6)


def twentieths(seed, n=40):
    """Three classes' probabilities, in twentieths: full of ties and of values on bin edges."""
    rng = np.random.default_rng(seed)
    return rng.integers(3, size=n), rng.multinomial(20, rng.dirichlet([0.5] * 3, n))


def exact_ece(counts, happened, n_bins):
    gaps = {}
    for count, hit in zip(counts, happened, strict=True):
        p = Fraction(int(count), 20)
        t = max(ceil(p * n_bins), 1)
        gaps[t] = gaps.get(t, 0) + p - int(hit)
    return float(sum(map(abs, gaps.values())) / len(counts))


def test_a_confidence_of_one_shares_the_last_bin():
    assert ece([0, 1], [[0.95, 0.05], [1.0, 0.0]], n_bins=10) == pytest.approx(0.475)


@given(seeds, st.sampled_from([1, 5, 10, 15, 20, 100]), st.sampled_from([np.float32, np.float64]))
def test_equal_width_ece_matches_rational_arithmetic(seed, n_bins, dtype):
    y, counts = twentieths(seed)
    proba = (counts / 20).astype(dtype)
    options = {"n_bins": n_bins, "labels": [0, 1, 2]}
    top = exact_ece(counts.max(axis=1), counts.argmax(axis=1) == y, n_bins)
    classwise = np.mean([exact_ece(counts[:, c], y == c, n_bins) for c in range(3)])
    assert ece(y, proba, **options) == pytest.approx(top, abs=1e-6)
    assert ece(y, proba, kind="classwise", **options) == pytest.approx(classwise, abs=1e-6)


def test_rounding_does_not_cross_an_edge_but_a_real_difference_does():
    top = [ece([1, 0], [[1 - p, p], [0.35, 0.65]], n_bins=10) for p in (0.7 + 1e-16, 0.7 + 1e-12)]
    assert top == pytest.approx([0.175, 0.475])


def test_equal_mass_ece_matches_sorted_chunks():
    rng = np.random.default_rng(0)
    proba, y = rng.dirichlet([1, 1, 1], 60), rng.integers(3, size=60)
    gaps = (proba.max(axis=1) - (proba.argmax(axis=1) == y))[np.argsort(proba.max(axis=1))]
    expected = np.abs(gaps.reshape(6, 10).mean(axis=1)).mean()
    assert ece(y, proba, n_bins=6, strategy="quantile") == pytest.approx(expected)


def test_equal_mass_bins_never_split_ties():
    assert ece([1, 1, 1, 0], [0.75] * 4, n_bins=4, strategy="quantile") == 0


@pytest.mark.parametrize("form", FORMS)
@given(seed=seeds)
def test_ece_ignores_row_order_and_takes_weights_as_repeats(form, seed):
    y, counts = twentieths(seed)
    rng = np.random.default_rng(seed)
    weights = rng.integers(4, size=len(y))
    rows = rng.permutation(np.repeat(np.arange(len(y)), weights))
    weighted = ece(y, counts / 20, labels=[0, 1, 2], sample_weight=weights / 10, **form)
    assert weighted == pytest.approx(ece(y[rows], counts[rows] / 20, labels=[0, 1, 2], **form))
    assert 0 <= weighted <= 1


def test_hand_computed_values():
    y, proba = ["b", "c"], [[0.2, 0.5, 0.3], [0.7, 0.2, 0.1]]
    options = {"labels": ["a", "b", "c"], "sample_weight": [3, 1]}
    nll = -(3 * log(0.5) + log(0.1)) / 4
    assert negative_log_likelihood(y, proba, **options) == pytest.approx(nll)
    assert brier_score(y, proba, **options) == pytest.approx((3 * 0.38 + 1.34) / 4)
    assert mean_confidence(proba, sample_weight=[3, 1]) == pytest.approx(0.55)
    assert brier_score([0, 1], [0.1, 0.7]) == pytest.approx(0.05)
    assert mean_confidence([0.1, 0.7]) == pytest.approx(0.8)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_an_impossible_class_costs_the_same_in_every_dtype(dtype):
    proba = np.array([[0.1, 0.9, 0]], dtype=dtype)
    assert negative_log_likelihood([2], proba, labels=[0, 1, 2]) == pytest.approx(52 * log(2))


@pytest.mark.parametrize("loss", LOSSES)
def test_labels_name_the_columns_in_any_order_and_container(loss):
    rng = np.random.default_rng(0)
    proba, y = rng.dirichlet([1, 1, 1], 30), rng.integers(3, size=30)
    expected = pytest.approx(loss(y, proba))
    names = np.array(["z", "a", "m"])
    for labels in (names[y], pl.Series(names[y]), pd.Series(names[y], index=rng.permutation(30))):
        assert loss(labels, proba, labels=names) == expected
    assert loss(pd.Categorical(y * 10 - 7), pd.DataFrame(proba)) == expected
    assert loss(y[:, None].astype(float), proba, labels=[0, 1, 2]) == expected
    assert loss(y == 1, proba[:, 1]) == pytest.approx(loss(y == 1, proba[:, [1]]))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_proba": [[2.0, -1.0], [0.3, 0.1]]}, "not logits"),
        ({"y_proba": [[0.5, 0.5], [0.3, 0.1]]}, "row 1 sums to 0.4"),
        ({"y_proba": [0.5, np.nan]}, "y_proba holds NaN or infinity, first in row 1"),
        ({"y_proba": ["a", "b"]}, "y_proba must be an array of real numbers"),
        ({"y_proba": []}, "y_proba is empty"),
        ({"y_true": [0, 0]}, "labels=model.classes_"),
        ({"y_true": [0, 1, 1]}, "y_true has 3 rows"),
        ({"y_true": [[1, 0], [0, 1]]}, "one value a row"),
        ({"y_true": [0, np.nan]}, "missing label"),
        ({"y_true": pd.array(["a", None], dtype="string")}, "missing label"),
        ({"y_true": [0, "1"]}, "mixes strings"),
        ({"labels": [0, 2]}, r"y_true holds \[1\]"),
        ({"labels": [0, 0]}, "twice"),
        ({"sample_weight": [1]}, "1 values for 2 rows"),
        ({"sample_weight": [1, -1]}, "negative"),
        ({"sample_weight": [0, 0]}, "zero for every row"),
    ],
)
def test_bad_input_is_named(loss, change, message):
    with pytest.raises(ValueError, match=message):
        loss(**{"y_true": [0, 1], "y_proba": [0.2, 0.6], **change})


@pytest.mark.parametrize(
    ("name", "value"), [("n_bins", 0), ("n_bins", 2.5), ("kind", "top"), ("strategy", "mass")]
)
def test_bad_ece_option_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        ece([0, 1], [0.2, 0.6], **{name: value})
