"""Modules that take a dict of inputs, return one, or end in a layer of their own."""

from collections import UserDict
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from skorch.helper import SliceDict
from torch import nn

from sklaplace import ICLAClassifier, LaplaceClassifier, RGPRClassifier, scorers
from sklaplace.datasets import far_away, permuted_columns, scaled_columns, uniform_noise
from tests.reference import DenseLaplace, diagonals, jacobians
from tests.support import MLP, everything, frozen_net, make_data, make_net, quick_builtin

X, y = make_data()
CODES = (X[:, 3] > 0) + 2 * (X[:, 2] > 0)
NAMED = {"numbers": X[:, :2], "code": CODES, "known": X[:, 1] > -1}
JOINED = np.c_[X[:, :2], CODES, NAMED["known"]]


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body = nn.Embedding(4, 2, dtype=torch.float64), MLP()

    def forward(self, numbers, code, known):
        return self.body(torch.cat([numbers.where(known[:, None], 0), self.table(code)], 1))


class Joined(Named):
    def forward(self, x):
        return super().forward(x[:, :2], x[:, 2].long(), x[:, 3].bool())


@pytest.mark.parametrize("weights", [None, np.arange(60) % 3])
@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_a_dict_gives_what_one_array_does(subset, weights):
    def fit(module, rows):
        base = LaplaceClassifier(make_net(module=module), subset_of_weights=subset)
        return RGPRClassifier(base).fit(rows, y, weights)

    reordered = {name: torch.tensor(NAMED[name]) for name in sorted(NAMED, reverse=True)}
    expected = everything(fit(Joined, JOINED), JOINED)
    assert_allclose(everything(fit(Named, NAMED), reordered), expected, rtol=1e-4, atol=1e-8)


def test_cross_validation_and_validation_rows():
    rows, model = SliceDict(**NAMED), LaplaceClassifier(make_net(module=Named))
    joined = LaplaceClassifier(make_net(module=Joined))
    ours = cross_val_predict(model, rows, y, cv=2, method="predict_proba")
    assert_allclose(ours, cross_val_predict(joined, JOINED, y, cv=2, method="predict_proba"), 1e-5)
    model.fit(rows[:40], y[:40], X_val=rows[40:], y_val=y[40:])
    joined.fit(JOINED[:40], y[:40], X_val=JOINED[40:], y_val=y[40:])
    assert_allclose(model.prior_precision_, joined.prior_precision_, rtol=1e-5)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (JOINED, "X is not a dict"),
        (NAMED | {"code": CODES[:5]}, "one length"),
        (NAMED | {"code": CODES + 0.5}, r"X\['code'\] held integers"),
        (NAMED | {"numbers": X}, "same inputs"),
        (NAMED | {"numbers": np.full((60, 2), np.nan)}, r"X\['numbers'\] contains NaN"),
        (NAMED | {"code": CODES.astype(str)}, "array of numbers"),
    ],
)
def test_other_inputs_are_refused(rows, message):
    model = ICLAClassifier(make_net(module=Named)).fit(NAMED, y)
    with pytest.raises(ValueError, match=message):
        model.predict(rows)


def test_a_frame_in_a_dict_is_not_misread():
    frame = pd.DataFrame(NAMED["numbers"], columns=["a", "b"])
    model = ICLAClassifier(make_net(module=Named)).fit(NAMED | {"numbers": frame}, y)
    with pytest.raises(ValueError, match=r"Column 'b' of X\['numbers'\] is where 'a' was"):
        model.predict(NAMED | {"numbers": frame[["b", "a"]]})


def test_outliers_may_be_a_mapping():
    named, joined = UserDict(NAMED | {"numbers": 9 * X[:, :2]}), JOINED * [9, 9, 1, 1]
    ours = RGPRClassifier(make_net(module=Named), outliers=named).fit(NAMED, y)
    theirs = RGPRClassifier(make_net(module=Joined), outliers=joined).fit(JOINED, y)
    assert_allclose(ours.kernel_variance_, theirs.kernel_variance_, rtol=1e-3)
    assert scorers.ood_auroc(named)(ours, NAMED) == scorers.ood_auroc(joined)(theirs, JOINED)


@pytest.mark.parametrize("generator", [far_away, uniform_noise, scaled_columns, permuted_columns])
def test_outliers_may_be_generated(generator):
    as_array = partial(generator, columns=[0, 1, 2] if generator is permuted_columns else [0, 1])
    ours = RGPRClassifier(make_net(module=Named), outliers=generator).fit(NAMED, y)
    theirs = RGPRClassifier(make_net(module=Joined), outliers=as_array).fit(JOINED, y)
    assert_allclose(ours.kernel_variance_, theirs.kernel_variance_, rtol=1e-3)
    for make in (scorers.ood_auroc, scorers.ood_auprc, scorers.neg_fpr95):
        assert_allclose(make(generator)(ours, NAMED), make(as_array)(theirs, JOINED))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_a_search_makes_each_folds_outliers(convert):
    rows = SliceDict(**{name: convert(part) for name, part in NAMED.items()})
    model, folds = RGPRClassifier(make_net(module=Named), outliers=far_away), KFold(2)
    grid = {"kernel_variance": [0.0, "ood"]}
    search = GridSearchCV(model, grid, scoring=scorers.ood_auroc(far_away), cv=folds).fit(rows, y)
    assert search.best_params_ == {"kernel_variance": "ood"}
    train, test = next(folds.split(X))
    fitted = clone(model).fit(rows[train], y[train])
    far = rows[test].copy()
    far["numbers"] = far_away(X[test, :2])
    scores = np.r_[fitted.score_samples(rows[test]), fitted.score_samples(far)]
    expected = roc_auc_score(np.repeat([1, 0], 30), scores)
    assert_allclose(search.cv_results_["split0_test_score"][1], expected)


def test_a_later_fit_on_a_table_forgets_the_dict():
    model = ICLAClassifier(make_net(module=Named)).fit(NAMED, y)
    model.set_params(estimator=quick_builtin(True)).fit(X, y)
    assert_allclose(everything(model, X), everything(clone(model).fit(X, y), X))


class Reporting(MLP):
    def forward(self, x):
        return {"input": x, "logits": super().forward(x)}


def test_logits_are_found_in_a_returned_dict():
    plain, reporting = frozen_net("multiclass", X, y), make_net(module=Reporting).initialize()
    reporting.module_.load_state_dict(plain.module_.state_dict())
    models = [RGPRClassifier(net).fit(X, y) for net in (plain, FrozenEstimator(reporting))]
    assert_allclose(*(everything(model, X) for model in models))


def test_a_loss_that_cannot_take_several_outputs_is_explained():
    with pytest.raises(ValueError, match=r"returned dict.*get_loss"):
        LaplaceClassifier(make_net(module=Reporting)).fit(X, y)


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.directions = nn.Parameter(torch.randn(3, 3, dtype=torch.float64))

    def forward(self, x):
        return 4 * x @ nn.functional.normalize(self.directions).T


def with_cosine_head():
    return nn.Sequential(MLP(), Cosine())


def test_the_last_layer_can_be_named():
    net = frozen_net("multiclass", X, y, with_cosine_head)
    with pytest.raises(ValueError, match="Name it with last_layer_name"):
        ICLAClassifier(net).fit(X, y)
    with pytest.raises(ValueError, match=r"last_layer_name must .* got 'head'.*'1'\]"):
        ICLAClassifier(net, last_layer_name="head").fit(X, y)
    icla = ICLAClassifier(net, last_layer_name="1", prior_precision=2.0).fit(X, y)
    J = jacobians(net.module_, X[:5], ["1.directions"])[1]
    assert_allclose(icla.predict_latent(X[:5]).variance, (J**2).sum(2) / 2)
    for name, weights in (("1", ["1.directions"]), ("0.last", ["0.last.weight", "0.last.bias"])):
        model = LaplaceClassifier(net, last_layer_name=name, prior_precision=2.0).fit(X, y)
        mean, covariance = DenseLaplace(net.module_, X, y, weights, 2.0).latent(X[:5])
        assert_allclose(model.predict_latent(X[:5]), (mean, diagonals(covariance)), rtol=1e-6)


def with_nested_head():
    module = MLP()
    module.last = nn.Sequential(nn.Flatten(), module.last)
    module.spare = nn.Linear(5, 3)
    return module


def test_a_named_container_keeps_its_layers_kronecker_factors():
    model = LaplaceClassifier(frozen_net("multiclass", X, y, with_nested_head))
    model.set_params(subset_of_weights="last_layer", hessian_structure="kron")
    expected = everything(model.fit(X, y), X)
    assert_allclose(everything(model.set_params(last_layer_name="last").fit(X, y), X), expected)


def test_a_named_layer_that_the_outputs_ignore_is_refused(trainings):
    with pytest.raises(ValueError, match="'spare', but the module's main output does not depend"):
        ICLAClassifier(make_net(module=with_nested_head), last_layer_name="spare").fit(X, y)
    assert not trainings
