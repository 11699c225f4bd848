"""Data in every form, and a clear error for each bad parameter and bad input."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

from sklaplace import (
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    RGPRClassifier,
    RGPRRegressor,
)
from tests.support import MLP, everything, frozen_net, make_data, make_net, quick_builtin

X, y = make_data(n=40)
Y = make_data("one_target", 40)[1]
FRAME = pd.DataFrame(X, columns=list("abcd"))
both_nets = pytest.mark.parametrize("builtin", [False, True])


def regressor(builtin=False, **options):
    return RGPRRegressor(quick_builtin(False) if builtin else make_net("one_target"), **options)


def classifier(builtin=False):
    return RGPRClassifier(quick_builtin(True) if builtin else make_net())


def memory_map(values, folder):
    np.save(folder / "X.npy", values)
    return np.load(folder / "X.npy", mmap_mode="r")


FORMS = {
    "float32": lambda v, _: v.astype(np.float32),
    "integers": lambda v, _: v.astype(int),
    "booleans": lambda v, _: v.astype(bool),
    "objects": lambda v, _: v.astype(object),
    "list": lambda v, _: v.tolist(),
    "fortran": lambda v, _: np.asfortranarray(v),
    "negative strides": lambda v, _: v[::-1].copy()[::-1],
    "memory map": memory_map,
    "csr_matrix": lambda v, _: sparse.csr_matrix(v),
    "csc_array": lambda v, _: sparse.csc_array(v),
    "pandas": lambda v, _: pd.DataFrame(v, columns=list("abcd")).astype({"a": "Int64"}),
    "polars": lambda v, _: pl.DataFrame(v, schema=list("abcd")),
}


@both_nets
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_rows_gives_the_same(form, builtin, tmp_path):
    clean = (X > 0).astype(float)
    rows = FORMS[form](clean, tmp_path)
    expected = everything(regressor(builtin).fit(clean, Y), clean)
    assert_allclose(everything(regressor(builtin).fit(rows, Y), rows), expected, rtol=1e-6)


@both_nets
@pytest.mark.parametrize("labels", [["no", "yes", "maybe"], [-5, 40, 7], [True, False, True]])
def test_the_original_labels_come_back(labels, builtin):
    values = np.array(labels)[y]
    classes, codes = np.unique(values, return_inverse=True)
    model = classifier(builtin).fit(X, pd.Series(values, index=np.arange(40)[::-1]))
    assert_array_equal(model.predict(X), classes[classifier(builtin).fit(X, codes).predict(X)])
    assert model.predict_proba(X).shape == (40, len(classes))


def test_one_logit_with_string_labels():
    labels = np.where(y > 0, "yes", "no")
    model = LaplaceClassifier(make_net("one_logit"), prior_precision=1e12).fit(X, labels)
    assert_allclose(model.predict_proba(X), model.net_.predict_proba(X), atol=1e-9)
    assert_array_equal(model.predict(X), np.where(model.net_.predict(X), "yes", "no"))
    frozen = LaplaceClassifier(FrozenEstimator(model.net_), prior_precision=1e12).fit(X, labels)
    assert_array_equal(frozen.predict(X), model.predict(X))


class Flat(MLP):
    def __init__(self):
        super().__init__(1)

    def forward(self, x):
        return super().forward(x).squeeze()


def test_flat_and_column_targets_and_outputs_are_the_same():
    expected = everything(regressor().fit(X, Y), X)
    assert_allclose(everything(regressor().fit(X, Y[:, None]), X), expected)
    flat = RGPRRegressor(make_net("one_target", Flat)).fit(X, Y[:, None])
    assert_allclose(everything(flat, X), expected)
    assert_allclose(everything(flat, X[:1]), expected[:1])


@both_nets
@pytest.mark.parametrize(
    ("rows", "targets"),
    [(np.ones((40, 4)), Y), (X, np.full(40, 3.0)), (X, 0 * Y), (X[:1], Y[:1]), (X[:3], Y[:3])],
    ids=["constant columns", "constant target", "zero target", "one row", "wide"],
)
@pytest.mark.parametrize("prior", ["auto", "marglik", 1e-12])
def test_degenerate_data_gives_finite_results(rows, targets, builtin, prior):
    model = regressor(builtin, prior_precision=prior).fit(rows, targets)
    assert np.isfinite(everything(model, X)).all()
    assert (model.predict(X, return_std=True)[1] > 0).all()


@pytest.mark.parametrize(
    ("task", "model"),
    [
        ("multiclass", RGPRClassifier()),
        ("multiclass", ICLAClassifier()),
        ("multiclass", LaplaceClassifier(hessian_structure="kron", prior_precision="marglik")),
        ("targets", RGPRRegressor()),
        ("one_target", LaplaceRegressor(noise="heteroscedastic", curvature="ef")),
    ],
)
def test_over_a_frozen_net_weights_count_rows(task, model):
    rows, targets = make_data(task, 40)
    model.set_params(estimator=frozen_net(task, rows, targets))
    counts = np.random.default_rng(0).integers(4, size=40)
    weighted = everything(model.fit(rows, targets, counts), rows)
    model.fit(rows.repeat(counts, 0), targets.repeat(counts, 0))
    assert_allclose(weighted, everything(model, rows), rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "name", "values"),
    [
        (LaplaceClassifier, "subset_of_weights", ["last", None]),
        (LaplaceClassifier, "hessian_structure", ["banded", ["full"]]),
        (LaplaceClassifier, "curvature", ["auto"]),
        (LaplaceClassifier, "prior_precision", [0, -1, np.nan, np.inf, "best", None, True, [1]]),
        (LaplaceClassifier, "link", ["logit"]),
        (LaplaceClassifier, "n_mc_samples", [0, 1.5, "many"]),
        (LaplaceClassifier, "ood_score", ["energy"]),
        (LaplaceClassifier, "random_state", [-1, "seed", 0.5]),
        (LaplaceClassifier, "memory", [3, True]),
        (LaplaceClassifier, "estimator", [MLP(), Ridge(), make_net("one_target")]),
        (LaplaceClassifier, "estimator", [FrozenEstimator(make_net())]),
        (LaplaceRegressor, "noise", [0, -1, np.nan, "loud", None, [], [1, 2], [[1]]]),
        (ICLAClassifier, "prior_precision", ["evidence", 0]),
        (ICLAClassifier, "tuning_curvature", ["ggn"]),
        (RGPRClassifier, "kernel_variance", [-1, np.nan, "big", None, [1, -1, 1], [1, 1]]),
        (RGPRClassifier, "layers", ["act1", None, [1], ["act1", "act1"], ["nowhere"]]),
        (RGPRClassifier, "outliers", ["far", 3]),
        (RGPRClassifier, "prior_precision", [0, "best"]),
        (RGPRClassifier, "random_state", ["seed"]),
        (RGPRClassifier, "estimator", [Ridge(), LaplaceRegressor()]),
        (RGPRClassifier, "estimator", [FrozenEstimator(LaplaceClassifier())]),
    ],
)
def test_a_bad_parameter_is_named(kind, name, values):
    net = make_net("one_target" if kind is LaplaceRegressor else "multiclass")
    for value in values:
        with pytest.raises(ValueError, match=name):
            kind(**{"estimator": net, name: value}).fit(X, y)


def spoilt(value):
    frame = FRAME.astype({"c": object}) if isinstance(value, str) else FRAME.copy()
    frame.loc[7, "c"] = value
    return frame


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": spoilt(np.nan)}, "Column 'c' of X contains NaN, first in row 7"),
        ({"X": spoilt(np.inf).to_numpy()}, "Column 2 of X contains infinity"),
        ({"X": sparse.csr_array(spoilt(np.nan))}, "Column 2 of X contains NaN"),
        ({"X": spoilt("red")}, "Column 'c' of X is not numeric.*TabularEncoder"),
        ({"X": FRAME.assign(d=pd.Timestamp(0))}, "Column 'd' of X is not numeric"),
        ({"X": X[:, :3]}, r"fails on rows of shape \(3,\)"),
        ({"X": X[:, 0]}, "Reshape your data"),
        ({"X": {"a": X}}, "unexpected keyword argument 'a'"),
        ({"y": None}, "requires y"),
        ({"y": y[:-1]}, "inconsistent numbers of samples"),
        ({"y": 0 * y}, "one class"),
        ({"y": Y}, "continuous"),
        ({"y": np.where(y, "a", None)}, "y has a missing"),
        ({"sample_weight": -np.ones(40)}, "sample_weight"),
        ({"sample_weight": np.ones(3)}, "sample_weight"),
        ({"sample_weight": np.zeros(40)}, "sample_weight"),
        ({"X_val": X}, "X_val and y_val go together"),
        ({"X_val": X, "y_val": y[:5]}, "X_val has 40 rows, but y_val has 5"),
        ({"X_val": X, "y_val": y + 1}, r"y_val has the labels \[3\]"),
        ({"X_val": spoilt(np.nan).to_numpy(), "y_val": y}, "Column 2 of X_val contains NaN"),
    ],
)
def test_bad_input_to_fit_is_named(arguments, message):
    model = classifier()
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(**{"X": X, "y": y, **arguments})
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict(spoilt(np.nan)), "Column 'c' of X contains NaN"),
        (lambda m: m.predict(FRAME[list("bacd")]), "must be in the same order"),
        (lambda m: m.predict_interval(FRAME, coverage=90), r"pass 0\.9"),
        (lambda m: m.predict_interval(FRAME, coverage=0), "coverage"),
        (lambda m: m.score_samples(spoilt(1e200)), "overflows.* on row 7"),
        (lambda m: m.fit(FRAME, np.c_[Y, Y]), r"2 target\(s\), but the module has 1"),
        (lambda m: m.fit(FRAME, np.where(y, "a", "b")), "y must be numeric"),
        (lambda m: m.fit(FRAME, np.where(y, Y, np.nan)), "y contains NaN"),
        (lambda m: RGPRRegressor(kernel_variance="ood").fit(X, Y), "needs outliers"),
        (lambda m: RGPRRegressor().set_params(estimator__max_epochs=3), "sklaplace.nets"),
    ],
)
def test_a_bad_call_is_named_and_loses_nothing(call, message):
    model = regressor().fit(FRAME, Y)
    before = everything(model, FRAME)
    with pytest.raises(ValueError, match=message):
        call(model)
    assert_array_equal(everything(model, FRAME), before)


def test_rows_on_which_a_float32_net_overflows_are_named():
    options = {"module__dtype": torch.float32, "module__activation": torch.nn.ReLU}
    model = LaplaceClassifier(make_net(**options)).fit(FRAME, y)
    with pytest.raises(ValueError, match=r"overflows.* on row 7"):
        model.predict_proba(spoilt(1e39))


@pytest.mark.parametrize("rescale", [lambda v: 50 * v + 100, lambda v: v / 100])
def test_validation_rows_on_another_scale_get_a_warning(rescale):
    with pytest.warns(UserWarning, match="X_val is on a far different scale"):
        classifier().fit(X, y, X_val=rescale(X), y_val=y)


def test_a_raw_table_with_novel_values_gets_a_wider_prediction():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=200), "kind": rng.choice(["a", "b"], 200)})
    target = frame["size"] + (frame["kind"] == "a") + 0.1 * rng.normal(size=200)
    model = RGPRRegressor().fit(frame, target)
    new = pd.DataFrame({"size": [0.0, 0.0, np.nan], "kind": ["a", "unseen", "a"]})
    usual, unseen, gap = model.predict(new, return_std=True)[1]
    assert min(unseen, gap) > 2 * usual


@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("novel", ["unseen", None])
def test_a_novel_value_raises_a_classifiers_uncertainty_above_any_known_ones(subset, novel):
    table = FRAME.assign(d=np.where(X[:, 3] > 0, "u", "v"))
    labels = X[:, 3] + 0.3 * X[:, 0] > 0  # The column matters.
    model = LaplaceClassifier(quick_builtin(True), subset_of_weights=subset).fit(table, labels)
    u, v, new = (model.predict_uncertainty(table.assign(d=d)) for d in ("u", "v", novel))
    assert new.epistemic.mean() > max(u.epistemic.mean(), v.epistemic.mean())


def test_a_net_trained_here_keeps_its_labels_when_frozen():
    labels = np.array([5, 1, 2])[y]
    model = LaplaceClassifier(make_net(), prior_precision=1.0).fit(X, labels)
    some = labels != 5
    again = LaplaceClassifier(FrozenEstimator(model.net_), prior_precision=1e12)
    assert_array_equal(again.fit(X[some], labels[some]).classes_, [1, 2, 5])
    assert_array_equal(again.predict(X), model.classes_[model.net_.predict(X)])
