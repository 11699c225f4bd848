"""skorch's callbacks, and sample weights, as they reach a net through the estimators."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch.callbacks import Checkpoint, EarlyStopping, LRScheduler
from skorch.dataset import ValidSplit
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.testing import assert_close

from sklaplace import ICLAClassifier, LaplaceClassifier, LaplaceRegressor, RGPRClassifier
from sklaplace._data.rows import BATCH_BUDGET
from tests.support import make_data, make_net

X, y = make_data()
COUNTS = np.random.default_rng(0).integers(4, size=len(X))
WHOLE_BATCH = {"batch_size": -1, "optimizer": torch.optim.SGD, "lr": 0.3}
each_kind = pytest.mark.parametrize("kind", [LaplaceClassifier, ICLAClassifier, RGPRClassifier])


def overfitting(callback):
    split = ValidSplit(3)  # The first 20 rows.
    return make_net(callbacks=[callback], train_split=split, max_epochs=40, lr=0.1, batch_size=14)


def held_out_loss(model):
    logits = torch.tensor(model.predict_latent(X[:20]).mean)
    return nn.functional.cross_entropy(logits, torch.tensor(y[:20])).item()


@each_kind
def test_the_posterior_sits_on_the_weights_that_early_stopping_restores(kind):
    model = kind(overfitting(EarlyStopping(patience=3, load_best=True))).fit(X, y)
    losses = model.net_.history[:, "valid_loss"]
    assert len(losses) == np.argmin(losses) + 4 < 40
    assert_allclose(held_out_loss(model), min(losses))


@each_kind
def test_every_fit_writes_its_checkpoint_and_uses_the_best_weights(kind, tmp_path):
    model = kind(overfitting(Checkpoint(dirname=str(tmp_path), load_best=True)))
    for _ in range(2):
        losses = model.fit(X, y).net_.history[:, "valid_loss"]
        assert len(losses) < 40
        assert_allclose(held_out_loss(model), min(losses))
        assert_close(torch.load(tmp_path / "params.pt"), model.net_.module_.state_dict())
        (tmp_path / "params.pt").unlink()


@pytest.mark.parametrize("task", ["multiclass", "targets"])
def test_a_schedule_sets_the_rate_and_is_cached_by_its_settings(task, trainings, one_search):
    rows, targets = make_data(task)
    kind = LaplaceRegressor if task == "targets" else RGPRClassifier
    schedule = LRScheduler(StepLR, step_size=2, gamma=0.5)
    model = kind(make_net(task, callbacks=[("rate", schedule)], batch_size=16))
    for gamma in (0.5, 0.0, 0.5):
        net = model.set_params(estimator__callbacks__rate__gamma=gamma).fit(rows, targets).net_
        assert_allclose(net.history[:, "event_lr"], 0.02 * gamma ** (np.arange(8) // 2))
        assert (np.ptp(net.history[2:, "train_loss"]) == 0) == (gamma == 0)
    assert len(trainings) == 2


def test_a_schedule_can_watch_the_held_out_loss():
    schedule = LRScheduler(ReduceLROnPlateau, monitor="valid_loss", patience=1)
    net = LaplaceClassifier(overfitting(schedule)).fit(X, y, COUNTS + 1).net_
    assert net.optimizer_.param_groups[0]["lr"] < 1e-3


def assert_trained_on_repeats(model, rows=slice(None)):
    counts = COUNTS[rows]
    repeated = clone(model).fit(X[rows].repeat(counts, 0), y[rows].repeat(counts))
    assert_allclose(model.net_.predict_proba(X), repeated.net_.predict_proba(X))


@each_kind
@pytest.mark.parametrize("routing", [False, True])
def test_weights_reach_the_loss_through_a_pipeline_a_search_and_folds(kind, routing):
    model, folds = kind(make_net(**WHOLE_BATCH)), [(np.arange(15, 60), np.arange(15))]
    with config_context(enable_metadata_routing=routing):
        if routing:
            model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        pipeline = Pipeline([("same", FunctionTransformer()), ("model", model)])
        params = {"sample_weight" if routing else "model__sample_weight": COUNTS}
        scores = cross_validate(pipeline, X, y, cv=folds, params=params, return_estimator=True)
        search = GridSearchCV(model, {"prior_precision": [1.0]}, cv=folds)
        search.fit(X, y, sample_weight=COUNTS)
        assert_trained_on_repeats(scores["estimator"][0][-1], folds[0][0])
        assert_trained_on_repeats(search.best_estimator_)


def test_sample_weights_combine_with_the_criterions_class_weights():
    net = make_net(criterion__weight=torch.tensor([1.0, 5.0, 0.5]).double(), **WHOLE_BATCH)
    assert_trained_on_repeats(LaplaceClassifier(net).fit(X, y, COUNTS))


def test_weighted_sparse_rows_are_never_dense_as_a_whole(monkeypatch):
    n, d, sizes, rng = 3000, 4000, [], np.random.default_rng(0)
    rows = sparse.csr_array((np.ones(n), (np.arange(n), rng.integers(d, size=n))), shape=(n, d))
    toarray = sparse.csr_array.toarray

    def recording(self, *args, **kwargs):
        sizes.append(np.prod(self.shape))
        return toarray(self, *args, **kwargs)

    for kind in (sparse.csr_array, sparse.csr_matrix):
        monkeypatch.setattr(kind, "toarray", recording)
    net = make_net(module=lambda: nn.Sequential(nn.Linear(d, 2), nn.Tanh(), nn.Linear(2, 3)))
    model = LaplaceClassifier(net.set_params(max_epochs=1), subset_of_weights="last_layer")
    model.fit(rows, rng.integers(3, size=n), rng.integers(4, size=n))
    assert max(sizes) <= BATCH_BUDGET < n * d / 2
