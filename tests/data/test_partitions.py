"""Work on a cluster of two processes gives what work in this one does."""

import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV

from sklaplace import (
    DeepEnsembleClassifier,
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    RGPRClassifier,
    RGPRRegressor,
    scorers,
)
from sklaplace._data import rows
from tests.support import MLP, everything, frozen_net, make_data, make_net, quick_builtin

da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

NEW = make_data(n=10, seed=1)[0]
CHUNKS = (30, 0, 1, 49, 40), (3, 1)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def assert_same(model, reference, rows=NEW):
    assert_allclose(everything(model, rows), everything(reference, rows), rtol=1e-4, atol=1e-8)
    assert_allclose(model.log_marginal_likelihood_, reference.log_marginal_likelihood_, rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("task", "make"),
    [
        ("multiclass", LaplaceClassifier),
        ("multiclass", lambda net: LaplaceClassifier(net, hessian_structure="kron")),
        (
            "multiclass",
            lambda net: RGPRClassifier(ICLAClassifier(net), outliers=lambda X: X[:1] * 0 + 9),
        ),
        ("one_target", lambda net: RGPRRegressor(LaplaceRegressor(net, noise="heteroscedastic"))),
        ("targets", lambda net: LaplaceRegressor(net, prior_precision="marglik")),
    ],
)
def test_a_fit_from_chunks_equals_the_serial_one(client, task, make, monkeypatch):
    X, y = make_data(task, 120)
    weights = np.random.default_rng(0).uniform(0.5, 2, 120) * (np.arange(120) % 7 > 0)
    model = make(frozen_net(task, X, y))
    serial = clone(model).fit(X, y, weights)
    monkeypatch.setattr(rows, "MOST_GATHERED", 100)  # So the rows of positive weight stay put.
    model.fit(da.from_array(X, CHUNKS), da.from_array(y, 50), da.from_array(weights, 50))
    assert_same(model, serial)


class Watched(MLP):
    """Notes which process runs how many rows, and kills the first to be given row 100."""

    folder, fatal = None, None

    def forward(self, x):
        if self.folder:
            with Path(self.folder, f"{os.getpid()}.rows").open("a") as file:
                file.write(f"{len(x)}\n")
            if len(x) > 8 and self.fatal in x[:, 0] and not Path(self.folder, "killed").exists():
                Path(self.folder, "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)


@pytest.mark.thorough
def test_workers_sum_their_own_chunks_and_one_may_die(client, tmp_path):
    X, y = make_data(n=600)
    net = frozen_net("multiclass", X, y, Watched)
    model = LaplaceClassifier(net, subset_of_weights="last_layer", prior_precision="marglik")
    serial = clone(model).fit(X, y)
    net.module_.folder, net.module_.fatal = str(tmp_path), X[100, 0]
    assert_same(model.fit(da.from_array(X, (100, 4)), y), serial, NEW[:8])
    assert (tmp_path / "killed").exists()
    sizes = {int(path.stem): np.loadtxt(path, ndmin=1) for path in tmp_path.glob("*.rows")}
    assert sizes.pop(os.getpid()).max() <= 8
    assert sum(map(sum, sizes.values())) >= 600
    client.wait_for_workers(2)


@pytest.mark.thorough
@pytest.mark.parametrize("task", ["multiclass", "targets"])
def test_predictions_are_lazy_and_by_partition(client, task):
    X, y = make_data(task, 120)
    model = (RGPRRegressor if task == "targets" else RGPRClassifier)(make_net(task)).fit(X, y)
    chunked = da.from_array(X, CHUNKS)
    variance, scores = model.predict_latent(chunked).variance, model.score_samples(chunked)
    assert variance.chunks[0] == scores.chunks[0] == (30, 1, 49, 40)
    assert_allclose(everything(model, chunked), everything(model, X), atol=1e-12)
    assert_allclose(model.predict(chunked).compute(), model.predict(X))
    expected = model.score_samples(X)
    model.fit(X[:30], y[:30])
    assert_allclose(scores.compute(), expected)


@pytest.mark.thorough
def test_raw_frames(client):
    X, y = make_data(n=120)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(d=np.where(X[:, 3] > 0, "u", "v"))
    labels, parts = np.array(["x", "y", "z"])[y], dd.from_pandas(frame, npartitions=3)
    model = LaplaceClassifier(FrozenEstimator(quick_builtin(True).fit(frame, labels)))
    serial = clone(model).fit(frame, labels)
    assert_same(model.fit(parts, labels), serial, frame)
    assert_array_equal(model.predict(parts).compute(), serial.predict(frame))
    with pytest.raises(ValueError, match="same order"):
        model.predict(parts[list("bacd")])


def test_partial_fit_and_a_net_that_must_be_trained(client):
    X, y = make_data(n=120)
    model = LaplaceClassifier(make_net(), prior_precision=1.0).fit(da.from_array(X, CHUNKS), y)
    assert_same(model, clone(model).fit(X, y))
    again = LaplaceClassifier(FrozenEstimator(model.net_), prior_precision=1.0).fit(X[:60], y[:60])
    assert_same(again.partial_fit(da.from_array(X[60:], (25, 4)), y[60:]), model)


def test_a_bad_value_in_a_later_chunk_is_located(client):
    X, y = make_data(n=120)
    model = LaplaceClassifier(frozen_net("multiclass", X, y))
    X[85, 2] = np.nan
    with pytest.raises(ValueError, match=r"(?s)Column 2 .* row 5\..*starts at row 80"):
        model.fit(da.from_array(X, CHUNKS), y)


@pytest.mark.thorough
def test_a_search_runs_under_joblibs_backend(client):
    X, y = make_data()
    grid = {"prior_precision": [0.1, 10], "kernel_variance": [1e-3, 1]}
    search = GridSearchCV(RGPRClassifier(make_net()), grid, scoring=scorers.neg_nll, cv=2, n_jobs=2)
    serial = clone(search).set_params(n_jobs=1).fit(X, y)
    with parallel_config(backend="dask"), distributed.get_task_stream() as stream:
        search.fit(X, y)
    assert stream.data
    assert_allclose(*(each.cv_results_["mean_test_score"] for each in (search, serial)))


@pytest.mark.thorough
def test_an_ensemble_trains_its_members_on_the_workers(client):
    X, y = make_data()
    model = DeepEnsembleClassifier(make_net(), n_estimators=3, memory=None)
    serial = clone(model).fit(X, y)
    with parallel_config(backend="dask"), distributed.get_task_stream() as stream:
        model.set_params(n_jobs=2).fit(X, y)
    assert stream.data
    assert_allclose(everything(model, NEW), everything(serial, NEW))


def test_a_merged_frame_is_paired_and_stays_on_the_workers(client, tmp_path):
    X, y = make_data(n=600)
    table = pd.DataFrame(X, columns=list("abcd")).assign(key=np.arange(600), y=y)
    left, right = table.drop(columns="y"), table[["key", "y"]][::-1]
    merged = dd.from_pandas(left, npartitions=4).merge(dd.from_pandas(right, npartitions=3))
    frame = merged.sort_values("y")
    net = frozen_net("multiclass", X, y, Watched)
    model = LaplaceClassifier(net, subset_of_weights="last_layer", prior_precision="marglik")
    serial = clone(model).fit(table[list("abcd")], y)
    net.module_.folder, net.module_.fatal = str(tmp_path), np.inf
    assert_same(model.fit(frame[list("abcd")], frame.y), serial, table[list("abcd")][:8])
    assert np.loadtxt(tmp_path / f"{os.getpid()}.rows").max() <= 8
    with pytest.raises(ValueError, match="cannot be matched"):
        model.fit(merged[list("abcd")].values, merged.y.values)
