"""The main job: an estimator in a Pipeline, tuned by a plain search with our scorers."""

import numpy as np
import pytest
import sklearn
import torch
from joblib import cpu_count, parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from sklaplace import LaplaceClassifier, RGPRClassifier, RGPRRegressor, scorers, unwrap
from sklaplace.datasets import far_away, load_uci
from sklaplace.nets import TabularNetRegressor
from tests.support import MLP, make_data, make_net, quick_builtin

GRID = {"model__prior_precision": [0.1, 10, 1000], "model__kernel_variance": [1e-4, 1e-2, 1]}


def search(model, X, y, **options):
    return GridSearchCV(
        Pipeline([("scale", StandardScaler()), ("model", model)]),
        GRID,
        scoring={"nll": scorers.neg_nll, "ood": scorers.ood_auroc(far_away(X, scale=2))},
        refit="nll",
        cv=KFold(3, shuffle=True, random_state=0),
        error_score="raise",
        **options,
    ).fit(X, y)


def scores(found):
    return [found.cv_results_[f"split{i}_test_{name}"] for i in range(3) for name in ("nll", "ood")]


def concrete_module():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))


@pytest.mark.thorough
def test_a_grid_on_concrete_trains_four_times(data_home, trainings):
    X, y = load_uci("concrete", data_home=data_home, return_X_y=True)
    y = (y - y.mean()) / y.std()
    net = make_net("one_target", concrete_module, max_epochs=15)
    found = search(RGPRRegressor(net), X, y)
    assert sorted(trainings) == [686, 687, 687, 1030]
    assert_array_equal(scores(found), scores(search(RGPRRegressor(net, memory=None), X, y)))
    assert len(trainings) == 4 + 28
    assert len(set(found.cv_results_["mean_test_nll"])) == 9
    assert -found.best_score_ < 0.7  # The targets' own mean and deviation give 1.42.


@pytest.mark.thorough
def test_a_grid_trains_once_per_fold_and_scores_as_if_uncached(trainings):
    X, y = make_data(n=90)
    found = search(RGPRClassifier(make_net()), X, y)
    assert trainings == [60, 60, 60, 90]
    assert_array_equal(scores(found), scores(search(RGPRClassifier(make_net(), memory=None), X, y)))


@pytest.mark.thorough
def test_the_builtin_network_is_cached_alike(trainings, monkeypatch):
    fit = TabularNetRegressor.fit

    def counting(self, X, y, sample_weight=None):
        trainings.append(len(X))
        return fit(self, X, y, sample_weight)

    monkeypatch.setattr(TabularNetRegressor, "fit", counting)
    X, y = make_data("one_target", 90)
    found = search(RGPRRegressor(quick_builtin(False)), X, y)
    assert trainings == [60, 60, 60, 90]
    uncached = search(RGPRRegressor(quick_builtin(False), memory=None), X, y)
    assert_array_equal(scores(found), scores(uncached))
    model, rows = unwrap(found, X)
    assert_allclose(model.predict_interval(rows).mean(1), found.predict(X))


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_parallel_searches_agree_with_the_serial_one(backend, trainings, tmp_path):
    X, y = make_data(n=90)
    model = RGPRClassifier(make_net(iterator_train__shuffle=True), memory=tmp_path)
    state = torch.get_rng_state()
    with parallel_config(backend):
        found = search(model, X, y, n_jobs=2)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(trainings) == (4 if backend == "threading" else 1)
    search(model, X, y)  # The workers left their networks on disk.
    assert len(trainings) == (4 if backend == "threading" else 1)
    assert_allclose(scores(found), scores(search(model.set_params(memory=None), X, y)))


@pytest.mark.parametrize("routing", [False, True])
def test_return_std_passes_through_a_pipeline(routing):
    X, y = make_data("one_target")
    with sklearn.config_context(enable_metadata_routing=routing):
        pipeline = make_pipeline(StandardScaler(), RGPRRegressor(make_net("one_target"))).fit(X, y)
        result = pipeline.predict(X, return_std=True)
    assert_array_equal(result, pipeline[-1].predict(pipeline[0].transform(X), return_std=True))


def test_validation_rows_are_transformed_by_a_pipeline():
    (X, y), (X_val, y_val) = make_data(), make_data(seed=1)
    model = LaplaceClassifier(make_net(max_epochs=100))
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), model, transform_input=["X_val"])
        found = pipeline.fit(100 * X, y, X_val=100 * X_val, y_val=y_val)[-1].prior_precision_
    scale = pipeline[0].transform
    model.fit(scale(100 * X), y, X_val=scale(100 * X_val), y_val=y_val)
    assert model.prior_precision_ == found


def test_a_class_missing_from_a_fold_scores_finitely():
    X, y = make_data("binary")
    y = 2 * y
    y[:2] = 1
    values = cross_val_score(
        LaplaceClassifier(make_net()), X, y, scoring=scorers.neg_nll, cv=KFold()
    )
    assert np.isfinite(values).all()
    assert values[0] < -5 < values[1:].min()


class Noting(MLP):
    """Leaves a line for each training, with the number of threads that torch may use."""

    def __init__(self, notes):
        super().__init__()
        self.notes = notes

    def forward(self, x):
        if self.training and self.notes:
            with open(self.notes, "a") as file:
                file.write(f"{torch.get_num_threads()}\n")
            self.notes = None
        return super().forward(x)


@pytest.mark.thorough
def test_workers_share_each_training_and_the_cores(tmp_path, monkeypatch):
    for library in ("OMP", "MKL"):
        monkeypatch.delenv(f"{library}_NUM_THREADS", raising=False)
    net = make_net(module=Noting, module__notes=str(tmp_path / "notes"), max_epochs=100)
    (X, y), model = make_data(), LaplaceClassifier(net, memory=tmp_path)
    one_fold = [(np.arange(40), np.arange(40, 60))]
    GridSearchCV(model, {"prior_precision": [1, 2, 3]}, cv=one_fold, n_jobs=2, refit=False).fit(
        X, y
    )
    (threads,) = (tmp_path / "notes").read_text().split()
    assert int(threads) <= max(1, cpu_count() // 2)
