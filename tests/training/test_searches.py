"""A search trains once a fold, and its token leaves no trace."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from sklaplace import (
    DeepEnsembleClassifier,
    DUQClassifier,
    LaplaceClassifier,
    NoveltyDetector,
    ResidualGPRegressor,
    RGPRClassifier,
)
from sklaplace._methods.laplace.approximation import Approximation
from sklaplace._training import search
from sklaplace._training.cache import DiskCache
from tests.support import MLP, frozen_net, make_data, make_net

X, y = make_data(n=90)
PRIORS = {"prior_precision": [1.0, 2.0, 3.0]}
STEPS = []


def note(path):
    with open(path, "a") as file:
        file.write(".")


class Noting(MLP):
    """Notes each training in a file. It also moves a global counter, and holds a lambda."""

    def __init__(self, path):
        super().__init__()
        self.path, self.same = path, lambda x: x

    def forward(self, x):
        STEPS.append(1)
        if self.training and len(x) > 8 and self.path:
            note(self.path)
            self.path = None
        return super().forward(self.same(x))


@pytest.fixture
def notes(tmp_path):
    (path := tmp_path / "notes").touch()
    return path


@pytest.fixture
def net(notes):
    return make_net(module=Noting, module__path=str(notes), max_epochs=2)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return lambda: list(folder.glob("sklaplace-search-*"))


@pytest.fixture
def as_a_search(monkeypatch):
    """Give the test's own clones the tokens that a search's get."""
    monkeypatch.setattr("sklaplace._base.durable._called_by_a_search", lambda: True)


def run(model, grid, kind=GridSearchCV, **options):
    options = {"cv": 2, "error_score": "raise", "scoring": typicality, **options}
    return kind(model, grid, **options).fit(X, y)


def typicality(model, X, y):
    return model.score_samples(X).mean()


def piped(model):
    return make_pipeline(StandardScaler(), model)


#: A model over a net, a grid, and the networks in each fit.
MODELS = {
    "plain": (LaplaceClassifier, PRIORS, 1),
    "pipeline": (
        lambda net: piped(LaplaceClassifier(net)),
        {"laplaceclassifier__prior_precision": [1.0, 2.0]},
        1,
    ),
    "rgpr": (
        lambda net: RGPRClassifier(LaplaceClassifier(net)),
        {"estimator__prior_precision": [1.0, 2.0], "kernel_variance": [1.0]},
        1,
    ),
    "ensemble": (DeepEnsembleClassifier, {"n_estimators": [2, 3], "n_jobs": [None]}, 3),
    "duq": (DUQClassifier, {"temperature": [1.0, 2.0]}, 1),
    "detector": (
        lambda net: NoveltyDetector(piped(LaplaceClassifier(net)), false_alarm_rate=0.2),
        {"method": ["model", "auto"]},
        1,
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["sequential", "threading", "loky"])
@pytest.mark.parametrize("name", MODELS)
def test_a_search_trains_once_a_fold(name, backend, net, notes, temporary):
    build, grid, n_networks = MODELS[name]
    with joblib.parallel_config(backend):
        found = run(build(net), grid, n_jobs=2, refit=False)
    assert len(notes.read_text()) == 2 * n_networks
    gc.collect()
    assert not temporary()
    assert np.isfinite(found.cv_results_["mean_test_score"]).all()


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_members_in_workers_belong_to_the_search(backend, net, notes):
    with joblib.parallel_config(backend):
        run(DeepEnsembleClassifier(net, n_jobs=2), {"n_estimators": [2, 3]}, refit=False)
    assert len(notes.read_text()) == 2 * 3


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_a_random_search_scores_as_if_uncached_and_the_next_trains_anew(n_jobs, net, notes):
    scores, options = [], {"n_iter": 3, "random_state": 0, "n_jobs": n_jobs}
    for memory, total in (("auto", 3), ("auto", 6), (None, 13)):
        found = run(LaplaceClassifier(net, memory=memory), PRIORS, RandomizedSearchCV, **options)
        scores.append(found.cv_results_["mean_test_score"])
        assert len(notes.read_text()) == total
    assert_array_equal(scores[:2], scores[1:])


@pytest.mark.parametrize("jobs", [(None, None), (2, None), (None, 2)])
def test_each_outer_fold_is_a_search(jobs, net, notes):
    inner = GridSearchCV(LaplaceClassifier(net), PRIORS, cv=2, n_jobs=jobs[1])
    cross_val_score(inner, X, y, cv=2, n_jobs=jobs[0])
    assert len(notes.read_text()) == 2 * 3


@pytest.mark.parametrize("folder", [False, True])
def test_counters_and_locks_do_not_stop_reuse(folder, trainings, tmp_path):
    calls, lock = [], threading.Lock()

    class Counting(MLP):
        count = 0

        def forward(self, x):
            Counting.count += 1
            calls.append(1)
            return super().forward(x)

    class Locking(MLP):
        def forward(self, x):
            with lock:
                return super().forward(x)

    model = LaplaceClassifier(make_net(max_epochs=1), memory=tmp_path if folder else "auto")
    nets = [make_net(module=module, max_epochs=1) for module in (Counting, Locking)]
    run(model, {"estimator": nets, **PRIORS}, refit=False)
    assert len(trainings) == 2 * 2


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_closures_of_one_function_are_distinct_candidates(n_jobs):
    def dropping(settings):
        return lambda: nn.Dropout(settings["rate"])

    grid = {"estimator__module__activation": [dropping({"rate": rate}) for rate in (0.0, 0.5)]}
    found = run(LaplaceClassifier(make_net(max_epochs=2)), grid, n_jobs=n_jobs, refit=False)
    assert len(set(found.cv_results_["mean_test_score"])) == 2


def test_a_frozen_nets_curvature_is_computed_once_a_fold(monkeypatch):
    calls, compute = [], Approximation.compute
    monkeypatch.setattr(Approximation, "compute", lambda *a: calls.append(1) or compute(*a))
    run(LaplaceClassifier(frozen_net("multiclass", X, y)), PRIORS, refit=False)
    assert len(calls) == 2


class NotingRidge(Ridge):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def fit(self, X, y):
        note(self.path)
        return super().fit(X, y)


@pytest.mark.parametrize("backend", ["sequential", "threading", "loky"])
def test_any_regressor_is_cross_fitted_once_a_fold(backend, notes):
    model = ResidualGPRegressor(NotingRidge(str(notes)), cv=2)
    found = GridSearchCV(model, {"noise": [0.3, 0.5, 1.0]}, cv=2, n_jobs=2, refit=False)
    with joblib.parallel_config(backend):
        found.fit(*make_data("one_target"))
    assert len(notes.read_text()) == 2 * 3


SCRIPT = """
import sys
from sklearn.model_selection import GridSearchCV
from tests.support import MLP, make_data, make_net
from sklaplace import LaplaceClassifier

STEPS, NOTES = [], sys.argv[1]

def same(x):
    return x

class Module(MLP):
    def __init__(self):
        super().__init__()
        self.same, self.noted = same, False

    def forward(self, x):
        STEPS.append(1)
        if self.training and not self.noted:
            with open(NOTES, "a") as file:
                self.noted = file.write(".")
        return super().forward(self.same(x))

model = LaplaceClassifier(make_net(module=Module))
GridSearchCV(model, {"prior_precision": [1, 2, 3, 4]}, cv=3, n_jobs=2).fit(*make_data())
"""


@pytest.mark.thorough
def test_workers_share_the_training_of_a_scripts_class(notes, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    more = {"PYTHONPATH": str(Path(__file__).parents[2]), "TMPDIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, tmp_path / "script.py", notes], check=True, env=os.environ | more
    )
    assert len(notes.read_text()) == 3 + 1
    assert not list(tmp_path.glob("sklaplace-search-*"))


@pytest.mark.usefixtures("as_a_search")
def test_tokens_do_not_show(temporary):
    model = RGPRClassifier(LaplaceClassifier(make_net()))
    base = clone(model)
    assert vars(clone(base)).keys() == vars(model).keys()
    assert repr(clone(base)) == repr(model)
    assert joblib.hash(clone(model)) == joblib.hash(clone(model))
    assert not temporary()
    assert joblib.hash(clone(base)) == joblib.hash(clone(base))
    assert [type(part) for part in clone(base).__getstate__()["_search"]] == [str, str]
    assert pickle.dumps(clone(base)).count(b"sklaplace-search-") == 1


def test_a_fitted_model_holds_no_token(temporary):
    model = RGPRClassifier(LaplaceClassifier(make_net(max_epochs=1)))
    found = run(model, {"estimator__prior_precision": [1.0]}, n_jobs=2)
    assert b"sklaplace-search-" not in pickle.dumps(found)
    gc.collect()
    assert not temporary()


@pytest.mark.usefixtures("as_a_search")
def test_copies_of_a_candidate_share_nothing(net, notes):
    candidate = clone(clone(LaplaceClassifier(net))).set_params(prior_precision=1.0)
    for duplicate in (copy.copy, copy.deepcopy, clone) * 2:
        duplicate(candidate).fit(X, y)
    assert len(notes.read_text()) == 6


@pytest.mark.parametrize("case", ["gone", "another user's", "a link", "not made"])
@pytest.mark.usefixtures("as_a_search")
def test_a_worker_without_its_folder_uses_its_own_cache(case, net, notes, temporary, monkeypatch):
    base = clone(LaplaceClassifier(net))
    if case == "not made":
        monkeypatch.setattr(tempfile, "tempdir", str(notes / "missing"))
    sent = pickle.dumps(clone(base))
    for folder in temporary():
        if case == "another user's":
            monkeypatch.setattr(os, "getuid", lambda: -1, raising=False)
        else:
            folder.rmdir()
        if case == "a link":
            folder.symlink_to(notes.parent)
    for prior in (1.0, 2.0):
        pickle.loads(sent).set_params(prior_precision=prior).fit(X, y)
    assert len(notes.read_text()) == 1
    assert not list(notes.parent.rglob("sklaplace"))


def test_a_folder_that_goes_during_a_fit_is_not_made_again(tmp_path):
    cache = DiskCache(tmp_path / "gone", create=False)
    with cache.lock("key"):
        cache.put("key", 1)
    assert not list(tmp_path.iterdir())


def test_a_search_remembers_a_bounded_number_of_objects():
    one, calls, first = search.Search(), [], object()
    for item in (first, first, *(object() for _ in range(1000)), first):
        one.once(calls.append, item)
    assert calls.count(first) == 2
