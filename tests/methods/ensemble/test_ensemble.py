"""Deep ensembles: their members, and the mixture of them."""

import functools

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklaplace import (
    DeepEnsembleClassifier,
    DeepEnsembleRegressor,
    DUQClassifier,
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    MAPClassifier,
    RGPRClassifier,
    SWAGClassifier,
)
from tests.support import MLP, everything, frozen_net, make_data, make_net, quick_builtin

X, y = make_data()
NEW = 2 * make_data(n=20, seed=1)[0]
MEMBERS = {
    "net": make_net(),
    "builtin": quick_builtin(True),
    "laplace": LaplaceClassifier(make_net(), prior_precision=1),
    "icla": ICLAClassifier(make_net()),
    "rgpr over swag": RGPRClassifier(SWAGClassifier(make_net(), n_iterates=2), kernel_variance=1),
    "duq": DUQClassifier(make_net(), temperature=1),
}


@pytest.mark.parametrize("name", MEMBERS)
def test_members_differ_and_their_probabilities_are_averaged(name):
    model = DeepEnsembleClassifier(MEMBERS[name], n_estimators=3).fit(X, np.array(list("cab"))[y])
    each = np.array([member.predict_proba(NEW) for member in model.estimators_])
    weights = [next(member.net_.module_.parameters()) for member in model.estimators_]
    assert torch.pdist(torch.stack(weights).flatten(1)).min() > 0.5
    assert_allclose(model.predict_proba(NEW), each.mean(0))
    assert_array_equal(model.predict(NEW), np.array(list("abc"))[each.mean(0).argmax(1)])

    total, aleatoric, epistemic = model.predict_uncertainty(NEW)
    disagreement = total - stats.entropy(each, axis=2).mean(0)
    assert_allclose(total, stats.entropy(each.mean(0), axis=1))
    assert_allclose(aleatoric + epistemic, total)
    if name in ("net", "builtin", "duq"):
        assert_allclose(epistemic, disagreement, atol=1e-12)
    else:
        assert (epistemic > disagreement).all()
    assert hasattr(model, "predict_latent") == (name != "duq")


def test_a_classifiers_scores():
    model = DeepEnsembleClassifier(make_net(), n_estimators=3).fit(X, y)
    each = np.array([member.predict_proba(NEW) for member in model.estimators_])
    entropy, logs = stats.entropy(each.mean(0), axis=1), np.log(each)
    expected = {
        "confidence": each.mean(0).max(1),
        "entropy": -entropy,
        "mutual_information": stats.entropy(each, axis=2).mean(0) - entropy,
        "variance": -(logs - logs.mean(2, keepdims=True)).var(0).mean(1),
        "members": each.max(2).mean(0),
    }
    for name, scores in expected.items():
        assert_allclose(model.set_params(ood_score=name).score_samples(NEW), scores)


@pytest.mark.parametrize("task", ["one_target", "targets"])
def test_a_regressor_is_the_mixture_that_sampling_gives(task):
    base = LaplaceRegressor(make_net(task), prior_precision=100, noise=0.1)
    model = DeepEnsembleRegressor(base, n_estimators=3).fit(*make_data(task))
    rng, rows = np.random.default_rng(0), NEW[:4]
    latents = [member.predict_latent(rows) for member in model.estimators_]
    clean = np.concatenate([rng.normal(m, v**0.5, (50_000, *m.shape)) for m, v in latents])
    assert_allclose(model.predict_latent(rows), (clean.mean(0), clean.var(0)), atol=2e-3)
    clean = clean.squeeze()
    noisy = clean + 0.1 * rng.normal(size=clean.shape)
    assert_allclose(model.predict(rows, return_std=True), (noisy.mean(0), noisy.std(0)), atol=2e-3)
    parts = noisy.var(0), np.full(noisy.shape[1:], 0.01), clean.var(0)
    assert_allclose(model.predict_uncertainty(rows), parts, rtol=0.02)

    ends = model.predict_interval(rows, coverage=0.8)
    each = [stats.norm(*member.predict(rows, return_std=True)) for member in model.estimators_]
    for end, share in enumerate((0.1, 0.9)):
        assert_allclose(np.mean([one.cdf(ends[..., end]) for one in each], axis=0), share)
    with pytest.raises(ValueError, match=r"pass 0\.9"):
        model.predict_interval(rows, coverage=90)


def test_a_deviation_passes_through_a_pipeline():
    model = DeepEnsembleRegressor(make_net("one_target"), n_estimators=2)
    pipeline = make_pipeline(StandardScaler(), model).fit(*make_data("one_target"))
    expected = model.predict(pipeline[0].transform(NEW), return_std=True)
    assert_array_equal(pipeline.predict(NEW, return_std=True), expected)


def test_weights_and_validation_rows_reach_every_member():
    (X, y), (X_val, y_val) = make_data("one_target"), make_data("one_target", seed=2)
    data = {"sample_weight": np.arange(60) % 3, "X_val": X_val, "y_val": y_val}
    model = DeepEnsembleRegressor(make_net("one_target"), n_estimators=2).fit(X, y, **data)
    for member in model.estimators_:
        alone = clone(member).fit(X, y, **data)
        assert_array_equal(everything(member, NEW), everything(alone, NEW))


def test_a_larger_ensemble_trains_only_its_new_members(trainings, one_search):
    for count in (2, 3):
        DeepEnsembleClassifier(make_net(), n_estimators=count).fit(X, y)
    assert len(trainings) == 3


def local_ensemble(**options):
    class Local(MLP):
        """Like a class from a notebook, it cannot be imported by a worker."""

    return DeepEnsembleClassifier(make_net(module=Local), n_estimators=3, memory=None, **options)


@functools.cache
def serial():
    return everything(local_ensemble().fit(X, y), NEW)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_workers_give_the_same_members(backend):
    with joblib.parallel_config(backend):
        model = local_ensemble(n_jobs=2).fit(X, y)
    assert_array_equal(everything(model, NEW), serial())


@pytest.mark.parametrize("verbose", [0, 1])
def test_a_dask_cluster_gives_the_same_members(verbose, capsys):
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(host="127.0.0.1", **options) as client, joblib.parallel_config("dask"):
        model = local_ensemble(n_jobs=-1, verbose=verbose).fit(X, y)
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert_array_equal(everything(model, NEW), serial())
    assert ("Fitting members" in capsys.readouterr().err) == verbose


def test_members_of_a_module_instance_start_apart():
    module = MLP()
    before = module.first.weight.clone()
    with pytest.warns(UserWarning, match="draws its trainable layers' weights anew"):
        model = DeepEnsembleClassifier(make_net(module=module), n_estimators=2).fit(X, y)
    assert model.predict_uncertainty(NEW).epistemic.mean() > 1e-3
    assert torch.equal(module.first.weight, before)


def test_members_that_come_out_alike_are_reported():
    def build():
        torch.manual_seed(0)
        return MLP()

    with pytest.warns(UserWarning, match="predict exactly alike"):
        DeepEnsembleClassifier(make_net(module=build), n_estimators=2).fit(X, y)


def test_nothing_frozen_can_be_a_member():
    net = frozen_net("multiclass", X, y)
    fitted = FrozenEstimator(MAPClassifier(net).fit(X, y))
    for given in (net, fitted, RGPRClassifier(LaplaceClassifier(net))):
        with pytest.raises(ValueError, match="cannot be or hold a FrozenEstimator"):
            DeepEnsembleClassifier(given).fit(X, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_estimators": 0}, "n_estimators must be"),
        ({"n_jobs": 0}, "n_jobs must be"),
        ({"estimator": DUQClassifier(), "ood_score": "variance"}, "ood_score must be"),
        ({"estimator": LogisticRegression()}, "got LogisticRegression"),
        ({"estimator": LaplaceRegressor()}, "needs a classifier"),
    ],
)
def test_bad_parameters_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        DeepEnsembleClassifier(**options).fit(X, y)
