"""explain_uncertainty: its formula, its forms, and whether it finds a spoilt cell."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from torch import nn

import sklaplace as sl
from sklaplace._base import explanation
from sklaplace._data import rows
from tests import reference
from tests.base.test_joint import GAUSSIAN, NEW, trained
from tests.network.test_networks import linear, sequence
from tests.support import ALL, frozen_net, make_data, make_net, quick_builtin
from tests.test_every_estimator import fitted


@pytest.mark.parametrize("budget", [rows.BATCH_BUDGET, 30])
def test_the_shares_follow_the_formula_on_the_dense_reference(budget, monkeypatch):
    net, X, y = trained("multiclass")
    model = sl.LaplaceClassifier(net, prior_precision=2.0).fit(X, y)
    dense, centering = reference.DenseLaplace(net.module_, X, y, ALL, 2.0), np.eye(3) - 1 / 3

    def doubt(points):
        return np.einsum("nkk->n", centering @ dense.latent(points)[1] @ centering)

    typical, new = np.sort(X, axis=0)[[(len(X) - 1) // 2]], 2 * NEW
    without, alone = (
        np.column_stack([doubt(np.where(j, *pair)) for j in np.eye(4, dtype=bool)])
        for pair in ((typical, new), (new, typical))
    )
    own = doubt(new)[:, None]
    outside = ((new - new.clip(X.min(0), X.max(0))) / (new - typical)) ** 2
    removed, usual = (own - without).clip(0), doubt(typical)
    rest = own - (outside * removed).sum(1, keepdims=True)
    excess = 1 - np.minimum(5 * (rest - removed).clip(0), 30 * usual) / rest
    weights = np.maximum(outside, excess * (rest > usual)) + 1e-4
    parts = weights * (own - without + alone - doubt(typical)).clip(0)
    monkeypatch.setattr(rows, "BATCH_BUDGET", budget)
    assert_allclose(model.explain_uncertainty(new), parts / parts.sum(1, keepdims=True), atol=1e-9)


@pytest.mark.parametrize(("name", "builtin"), GAUSSIAN)
def test_every_estimators_shares_sum_to_one_unless_it_has_no_doubt(name, builtin):
    model = fitted(name, builtin)
    shares = model.explain_uncertainty(NEW)
    assert shares.shape == NEW.shape
    assert shares.min() >= 0
    assert_allclose(shares.sum(1), 0 if name.startswith("MAP") else 1)
    assert_allclose(model.explain_uncertainty(NEW[2:3]), shares[2:3], atol=1e-6)


def raw_table(n, seed):
    rng = np.random.default_rng(seed)
    area, town = rng.lognormal(4, 0.3, n), rng.choice(["Ely", "Rye", "Hay"], n)
    X = pd.DataFrame(
        {
            "id": [f"{seed}-house-{i}" for i in range(n)],
            "area": area,
            "rooms": np.round(area / 20 + rng.normal(size=n) / 2),
            "town": town,
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(700, size=n), "D"),
            "garden": np.where(rng.random(n) < 0.2, np.nan, rng.uniform(0, 50, n)),
        }
    )
    return X, 3 * area + 40 * (town == "Ely") + X["garden"].fillna(0) + 10 * rng.normal(size=n)


SPOILT = {
    "area": lambda X: X["area"] * 10.8,
    "rooms": lambda X: -X["rooms"] - 5,
    "town": lambda X: "Oz",
    "sold": lambda X: X["sold"] - pd.DateOffset(years=20),
    "garden": lambda X: 999.0,
}


@pytest.mark.parametrize("kind", [sl.RGPRRegressor, sl.RGPRClassifier, sl.DeepEnsembleRegressor])
def test_a_spoilt_cell_is_named_first_in_a_raw_table(kind):
    (X, y), new = raw_table(300, 0), raw_table(40, 1)[0]
    classifier = kind is sl.RGPRClassifier
    model = kind(quick_builtin(classifier)).fit(X, y > y.median() if classifier else y)
    for column, spoil in [*SPOILT.items(), ("area", lambda X: np.nan)]:
        shares = model.explain_uncertainty(new.assign(**{column: spoil}))
        assert np.mean(new.columns[shares.argmax(1)] == column) >= 0.9, column
        assert_array_equal(shares[:, 0], 0)


def test_a_value_in_its_range_is_named_if_it_does_not_go_with_the_others():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (400, 1)) + 0.02 * rng.normal(size=(400, 5))
    X[:, 4] = rng.uniform(-1, 1, 400)
    model = sl.LaplaceRegressor(quick_builtin(False), noise=0.1).fit(X, X[:, 0] + X[:, 4])
    new = np.c_[np.zeros((20, 4)), rng.uniform(-0.9, 0.9, 20)]
    new[:, 2] = 0.9
    assert np.mean(model.explain_uncertainty(new).argmax(1) == 2) >= 0.9


def test_an_unseen_value_does_not_hide_a_second_cause():
    rng = np.random.default_rng(0)
    a, junk = rng.uniform(-1, 1, 300), rng.choice(["u", "v"], 300)
    X = pd.DataFrame({"a": a, "b": a + 0.1 * rng.normal(size=300), "junk": junk})
    model = sl.RGPRRegressor().fit(X, np.sin(3 * a) + X["b"] + 0.1 * rng.normal(size=300))
    new = pd.DataFrame({"a": 0.5, "b": [0.5, -0.6, -0.6], "junk": ["w", "u", "w"]})
    variance, shares = model.predict_latent(new).variance[:, 0], model.explain_uncertainty(new)
    assert shares[0].argmax() == 2
    assert shares[2, :2].sum() == pytest.approx(variance[1] / variance[2], abs=0.25)


def test_a_module_that_fails_on_blends_is_blamed_and_not_the_rows():
    class Shares(nn.Linear):
        def forward(self, x):
            return super().forward(x / x.sum(1, keepdim=True))

    X = np.eye(3)[np.arange(30) % 3]
    model = sl.LaplaceClassifier(sl.nets.freeze(Shares(3, 3))).fit(X, X.argmax(1))
    with pytest.raises(ValueError, match="fails on blends"):
        model.explain_uncertainty(X[:2])


def test_two_spoilt_cells_both_get_a_share_even_where_the_variance_levels_off():
    X, y = make_data("one_target", 100)
    model = sl.SVGPRegressor(n_inducing=30, max_iter=5).fit(X, y)
    shares = model.explain_uncertainty(NEW / 3 + [1000, 1000, 0, 0])
    assert (shares[:, :2] > 0.4).all()


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.last = nn.Embedding(3, 2), nn.Linear(6, 3)

    def forward(self, code, picture):
        return self.last(torch.cat([self.table(code), picture.flatten(1)], 1))


def test_the_result_has_the_form_of_the_rows_and_codes_stay_whole():
    X, y = make_data()
    named = {"picture": X.reshape(-1, 2, 2).astype(np.float32), "code": np.arange(60) % 3}
    model = sl.RGPRClassifier(make_net(module=Named)).fit(named, y)
    named["picture"][:, 1, 0] = 100
    shares = model.explain_uncertainty(named)
    assert {k: v.shape for k, v in shares.items()} == {"code": (60,), "picture": (60, 2, 2)}
    assert (shares["picture"][:, 1, 0] > 0.95).all()

    module = sequence(nn.Flatten, linear(4, 3))
    model = sl.RGPRClassifier(make_net(module=module)).fit(X.reshape(-1, 2, 2), y)
    assert model.explain_uncertainty([[[0, 50], [0, 0]]])[0, 0, 1] > 0.95


def test_sparse_and_dask_rows_are_explained_as_arrays_are():
    da = pytest.importorskip("dask.array")
    model = fitted("RGPRClassifier", False)
    expected = model.explain_uncertainty(NEW)
    assert_allclose(model.explain_uncertainty(sparse.csr_array(NEW)), expected)
    assert_allclose(model.explain_uncertainty(da.from_array(NEW, chunks=4)).compute(), expected)


def test_more_rows_widen_the_range_and_a_new_fit_starts_again():
    net, X, y = trained("multiclass")
    model = sl.RGPRClassifier(net, prior_precision=1.0, kernel_variance=0.1)
    parts = model.partial_fit(X[:3] + 9, y[:3]).partial_fit(X, y)._model.typical
    whole = model.fit(X, y)._model.typical
    assert_allclose([parts.low, parts.high], [X.min(0), X[:3].max(0) + 9])
    assert_allclose([parts.row, whole.high], [whole.row, X.max(0)])


def test_rows_that_are_too_wide_or_a_model_without_a_typical_row_are_refused(monkeypatch):
    X, y = make_data()
    model = sl.LaplaceClassifier(frozen_net("multiclass", X, y)).fit(X, y)
    model._model = replace(model._model, typical=None)
    with pytest.raises(ValueError, match="Fit it again"):
        model.explain_uncertainty(NEW)
    monkeypatch.setattr(explanation, "MOST_VALUES", 3)
    with pytest.raises(ValueError, match="at most 3; these rows have 4"):
        clone(model).fit(X, y).explain_uncertainty(NEW)
