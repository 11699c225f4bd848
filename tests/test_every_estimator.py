"""The promises that all estimators make. One that is added to ``sklaplace`` is added here too."""

import copy
import functools
import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import entr
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch.helper import SliceDict
from torch import nn

import sklaplace
from sklaplace import scorers, unwrap
from sklaplace._data import memory
from sklaplace._likelihoods.recalibration.tracker import Tracker
from sklaplace._network.network import Network
from tests.support import (
    MLP,
    N_OUTPUTS,
    everything,
    frozen_net,
    make_data,
    make_net,
    quick_builtin,
)

TESTED_APART = {"NoveltyDetector"}  # Neither a classifier nor a regressor.
KINDS = {
    name: kind
    for name in sklaplace.__all__
    if hasattr(kind := getattr(sklaplace, name), "predict") and name not in TESTED_APART
}
WRAPPERS = [name for name, kind in KINDS.items() if "estimator" in kind().get_params()]
CASES = [(name, False) for name in KINDS] + [(name, True) for name in WRAPPERS]
SMALL = {"n_iterates": 3, "steps_per_iterate": 2, "n_estimators": 2, "n_inducing": 8, "max_iter": 2}
X, NEW = make_data(n=30)[0], 2 * make_data(n=8, seed=1)[0]

every_kind = pytest.mark.parametrize("name", KINDS)
every_wrapper = pytest.mark.parametrize("name", WRAPPERS)
every_case = pytest.mark.parametrize(("name", "builtin"), CASES)


def task_of(name):
    return "multiclass" if is_classifier(KINDS[name]()) else "one_target"


def target_of(name):
    return make_data(task_of(name), 30)[1]


def make(name, builtin=False, **options):
    """Return a quick estimator, over a built-in net or a user's with these options."""
    model, task = KINDS[name](), task_of(name)
    net = make_net(task, **{"max_epochs": 3, "module__n_outputs": N_OUTPUTS[task], **options})
    if builtin:
        net = quick_builtin(is_classifier(model)).set_params(max_epochs=3)
        net.set_params(n_members="auto" if name == "DUQClassifier" else 2)
    params = SMALL | {"estimator": net, "memory": None}
    return model.set_params(**{key: params[key] for key in params.keys() & model.get_params()})


def over(name, net):
    """Return an estimator over a frozen net, or skip if its members must each train their own."""
    if "n_estimators" in KINDS[name]().get_params():
        pytest.skip("An ensemble takes no frozen net.")
    model = make(name)
    return model.set_params(estimator=net) if name in WRAPPERS else model


def fit(model, rows=X, **more):
    return model.fit(rows, target_of(type(model).__name__), **more)


@functools.cache
def fitted(name, builtin):
    return fit(make(name, builtin))


def answers(model, rows=NEW):
    if hasattr(model, "predict_latent"):
        return everything(model, rows)
    parts = model.predict_proba(rows), model.score_samples(rows)
    return np.column_stack([np.asarray(part) for part in parts])


@functools.cache
def expected(name, builtin=False):
    return answers(fitted(name, builtin))


@every_case
def test_copies_predict_the_same(name, builtin):
    model = fitted(name, builtin)
    with torch.inference_mode():
        served = pickle.loads(pickle.dumps(model))
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), served):
        assert_array_equal(answers(twin), expected(name, builtin))


@pytest.mark.parametrize(("name", "builtin"), [it for it in CASES if it[0] != "DUQClassifier"])
def test_totals_add_the_rows_up_and_intervals_hold_the_predictions(name, builtin):
    model = fitted(name, builtin)
    rows = model.predict_proba(NEW) if is_classifier(model) else model.predict(NEW)
    found = model.predict_total(NEW, by=np.arange(8) // 4)
    assert_allclose(found.total, [rows[:4].sum(0), rows[4:].sum(0)])
    assert ((found.low < found.total + 0.5) & (found.total - 0.5 < found.high)).all()
    if is_classifier(model):
        low, high = np.moveaxis(model.predict_proba_interval(NEW), -1, 0)
        assert ((low <= rows) & (rows <= high) & (low < high)).all()


def later_rows(name):
    """Return rows on which the level, or the first class's rate, has risen a lot."""
    rows, y = make_data(task_of(name), 200, seed=2)
    return rows, y + 5 if task_of(name) == "one_target" else y * (np.arange(200) % 5 == 0)


@every_case
def test_recalibration_reaches_every_prediction_and_is_saved(name, builtin):
    earlier, (rows, y) = fitted(name, builtin), later_rows(name)
    before, model = expected(name, builtin), copy.copy(earlier)
    with torch.inference_mode():
        assert model.recalibrate(rows, y) is model
    found = model.predict_proba(rows) if is_classifier(model) else model.predict(rows)
    if is_classifier(model):
        assert_allclose(found[:, 0].mean(), np.mean(y == 0), atol=0.05)
        assert_array_equal(model.predict(rows), found.argmax(1))
    else:
        low, high = model.predict_interval(rows).T
        assert_allclose([found.mean(), np.mean((low < y) & (y < high))], [y.mean(), 0.9], 0.06)
    if hasattr(model, "predict_latent"):
        assert_allclose(model.predict_total(rows).total[0], found.sum(0))
        total = (
            entr(found).sum(1) if is_classifier(model) else model.predict_distribution(rows).var()
        )
        assert_allclose(model.predict_uncertainty(rows).total, total, 1e-6)
    assert scorers.neg_nll(model, rows, y) > scorers.neg_nll(earlier, rows, y)
    assert np.isfinite(answers(model, 1e30 * NEW)).all()
    assert_array_equal(answers(pickle.loads(pickle.dumps(model))), answers(model))
    assert_array_equal(answers(earlier), before)


@every_kind
def test_recalibration_is_atomic_and_fit_clears_it(name, monkeypatch):
    model = copy.copy(fitted(name, False)).recalibrate(*later_rows(name))
    before = answers(model)
    with monkeypatch.context() as patch:
        patch.setattr(Tracker, "estimate", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            model.recalibrate(X, target_of(name))
    assert_array_equal(answers(model), before)
    assert_allclose(answers(fit(model)), expected(name))


LOADER = """
import sys, joblib
from tests.test_every_estimator import answers
joblib.dump([answers(model) for model in joblib.load(sys.argv[1])], sys.argv[1])
"""


@pytest.mark.thorough
def test_all_predict_the_same_in_a_new_process(tmp_path):
    joblib.dump([fitted(*case) for case in CASES], path := tmp_path / "models")
    command = [sys.executable, "-W", "error", "-c", LOADER, path]
    subprocess.run(
        command, check=True, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    )
    for case, found in zip(CASES, joblib.load(path), strict=True):
        assert_allclose(found, expected(*case), rtol=1e-9, atol=1e-12, err_msg=str(case))


@every_case
def test_threads_may_predict_at_once(name, builtin):
    model = copy.deepcopy(fitted(name, builtin))  # It has yet to make what it makes on first use.
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda rows: answers(model, rows), np.split(NEW, [1, 3, 6])))
    assert_allclose(np.vstack(parts), expected(name, builtin), atol=1e-7)


@every_case
@settings(max_examples=3)
@given(
    order=st.lists(st.integers(0, len(NEW) - 1), min_size=1, max_size=12),
    scale=st.floats(-1e30, 1e30),
)
def test_results_are_in_range_whatever_else_is_in_the_call(name, builtin, order, scale):
    model, rows = fitted(name, builtin), np.r_[NEW[order], scale * NEW[:2], 1e30 * NEW[:1]]
    found = answers(model, rows)
    assert np.isfinite(found).all()
    assert_allclose(found[: len(order)], expected(name, builtin)[order], atol=1e-7)
    if hasattr(model, "predict_latent"):
        assert model.predict_latent(rows).variance.min() >= 0
        assert np.min(model.predict_uncertainty(rows)) >= 0
    if is_classifier(model):
        assert_allclose(model.predict_proba(rows).sum(1), 1, rtol=1e-12)


@pytest.mark.parametrize("name", [n for n in KINDS if "prior_precision" in KINDS[n]().get_params()])
@settings(max_examples=4)
@given(exponents=st.lists(st.integers(-12, 12), min_size=2, max_size=2, unique=True).map(sorted))
def test_variance_never_grows_with_the_prior_precision(name, exponents):
    model = over(name, FrozenEstimator(fitted(name, False).net_))
    if "kernel_variance" in model.get_params():
        base = fitted(name, False).estimator_
        model.set_params(estimator=clone(base).set_params(estimator=model.estimator))
        model.set_params(kernel_variance=0.1)
    model.set_params(**{key: 0.5 for key in model.get_params() if key.endswith("noise")})
    loose, tight = (
        fit(model.set_params(prior_precision=10.0**exponent)).predict_latent(NEW).variance
        for exponent in exponents
    )
    assert (tight <= loose * (1 + 1e-9)).all()


def random_states():
    return pickle.dumps([torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()])  # noqa: NPY002


@every_case
def test_a_fit_repeats_in_silence_and_leaves_global_state_alone(name, builtin, capfd):
    torch.manual_seed(1)
    before = random_states()
    with torch.inference_mode():
        found = answers(fit(make(name, builtin)))
    assert random_states() == before
    assert capfd.readouterr() == ("", "")
    assert_allclose(found, expected(name, builtin))


@every_kind
def test_verbose_shows_a_bar_and_changes_nothing(name, capfd):
    model = fit(make(name).set_params(verbose=1))
    assert "%|" in capfd.readouterr().err
    assert_array_equal(answers(model), expected(name))


@every_kind
def test_a_fit_that_stops_late_changes_nothing(name, monkeypatch):
    """It stops at its last pass through a network, when nearly all is fitted."""
    used, fresh, before = copy.deepcopy(fitted(name, False)), make(name), expected(name)
    run, calls, last, error = Network.run, [], None, None

    def failing(*args):
        calls.append(None)
        if len(calls) == last:
            calls.clear()
            raise error
        return run(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Network, "run", failing)
        fit(make(name), X + 1)
        last = len(calls)
        calls.clear()
        for model, error in ((used, KeyboardInterrupt), (fresh, MemoryError)):
            with pytest.raises(error):
                fit(model, X + 1)
    assert_array_equal(answers(used), before)
    assert vars(fresh).keys() == vars(make(name)).keys()
    with pytest.raises(NotFittedError):
        fresh.predict(NEW)


class Interrupted(MLP):
    def forward(self, x):
        if self.training:
            raise KeyboardInterrupt
        return super().forward(x)


@every_wrapper
def test_training_that_is_interrupted_or_diverges_gives_no_model(name):
    with pytest.raises(KeyboardInterrupt):
        fit(make(name, module=Interrupted))
    with pytest.raises(ValueError, match="diverged"):
        fit(make(name, lr=1e6, optimizer=torch.optim.SGD, module__activation=nn.ReLU), 100 * X)


@every_kind
@pytest.mark.parametrize("builtin", [False, True])
def test_a_frozen_net_is_neither_changed_nor_followed(name, builtin):
    y, task = target_of(name), task_of(name)
    if builtin:
        net = FrozenEstimator(
            quick_builtin(task == "multiclass").set_params(max_epochs=3).fit(X, y)
        )
    else:
        net = frozen_net(task, X, y, max_epochs=3)
    model, weights = over(name, net), copy.deepcopy(net.module_.state_dict())
    before = answers(fit(model))
    torch.testing.assert_close(net.module_.state_dict(), weights, rtol=0, atol=0)
    assert not any(part._forward_hooks for part in net.module_.modules())
    net.estimator.fit(5 * X + 3, y if builtin or task == "multiclass" else y[:, None])
    assert_allclose(answers(model), before)


@every_kind
def test_moved_columns_and_infinity_are_refused_by_name(name):
    frame = pd.DataFrame(X.copy())  # Integer labels, which scikit-learn alone would not compare.
    model = fit(make(name), frame)
    assert_allclose(answers(model, pd.DataFrame(NEW)), expected(name))
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame.iloc[:, [1, 0, 2, 3]])
    frame.iloc[7, 2] = np.inf
    reads_raw_tables = name.startswith("SVGP")  # There it is a gap.
    expect, kind = (pytest.warns, UserWarning) if reads_raw_tables else (pytest.raises, ValueError)
    with expect(kind, match=r"(?i)column '?2"):
        model.predict(frame)


@every_kind
def test_dask_and_sparse_rows_are_the_same_as_arrays(name):
    chunked = functools.partial(pytest.importorskip("dask.array").from_array, chunks=5)
    model = make(name).fit(chunked(X), chunked(target_of(name)))
    assert_allclose(answers(model, chunked(NEW)), expected(name), atol=1e-7)
    assert_allclose(answers(model, sparse.csr_array(NEW)), expected(name), atol=1e-7)
    assert model.predict(chunked(NEW)).chunks[0] == (5, 3)


class Halves(MLP):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


def halves(rows):
    return SliceDict(left=rows[:, :2], right=rows[:, 2:])


@every_wrapper
def test_a_dict_is_the_same_as_an_array_through_a_pipeline_and_a_scorer(name):
    model, y = make(name, module=Halves), target_of(name)
    pipeline = make_pipeline(FunctionTransformer(halves), model).fit(X, y)
    assert_allclose(answers(*unwrap(pipeline, NEW)), expected(name), atol=1e-6)
    assert_allclose(
        scorers.neg_nll(pipeline, X, y), scorers.neg_nll(fitted(name, False), X, y), 1e-6
    )


@every_kind
def test_routed_weights_of_zero_drop_their_rows(name):
    rows, y = np.r_[X, 50 * NEW], np.r_[target_of(name), target_of(name)[: len(NEW)]]
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(make(name).set_fit_request(sample_weight=True))
        pipeline.fit(rows, y, sample_weight=np.arange(len(y)) < len(X))
        if not is_classifier(pipeline):
            assert_allclose(pipeline.predict(NEW, return_std=True)[1], expected(name)[:, 1], 1e-6)
    assert_allclose(answers(pipeline[-1]), expected(name), atol=1e-6)


@every_kind
def test_a_missing_target_is_refused_by_its_row(name):
    with pytest.raises(ValueError, match=r"y has a missing .* row 17,"):
        make(name).fit(X, np.ma.array(target_of(name), mask=np.arange(len(X)) == 17))


@pytest.mark.parametrize("name", [name for name in KINDS if task_of(name) == "one_target"])
def test_a_wild_target_is_named_and_its_row_dropped(name):
    with pytest.warns(UserWarning, match="-999 in row 30,"):
        model = make(name).fit(np.r_[X, NEW[:1]], np.r_[target_of(name), -999])
    assert_allclose(answers(model), expected(name), atol=1e-6)


@every_kind
def test_degenerate_data_gives_finite_results_or_names_the_cause(name):
    model, y = make(name), target_of(name)
    assert np.isfinite(answers(model.fit(np.ones_like(X), y))).all()
    if is_classifier(model):
        with pytest.raises(ValueError, match="one class"):
            model.fit(X, 0 * y)
    else:
        assert np.isfinite(answers(model.fit(X[:1], y[:1]))).all()
        with pytest.raises(ValueError, match=r"pass 0\.9"):
            model.predict_interval(X, coverage=90)


#: Parameters that ask for more than a megabyte.
GREEDY = {"hessian_structure": "full", "rank": 500, "n_iterates": 500, "n_inducing": 500}


@pytest.mark.parametrize("name", [n for n in KINDS if GREEDY.keys() & KINDS[n]().get_params()])
def test_work_too_large_for_the_container_is_refused_with_its_size_and_a_remedy(
    name, tmp_path, monkeypatch
):
    (tmp_path / "limit").write_text("1000000")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / "limit"])
    model = make(name, module__width=12)
    model.set_params(**{key: GREEDY[key] for key in GREEDY.keys() & model.get_params()})
    with pytest.raises(MemoryError, match=rf"needs about .* GB.*Use .*({'|'.join(GREEDY)})="):
        model.fit(*make_data(task_of(name), 500))
