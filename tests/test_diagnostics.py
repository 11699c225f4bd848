"""The diagnostics against naive computations."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklaplace import (
    DeepEnsembleClassifier,
    DUQClassifier,
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    MAPClassifier,
    RGPRClassifier,
)
from sklaplace.diagnostics import curvature_spectrum, mean_class_cosine_similarity
from tests.reference import jacobians, output_terms
from tests.support import NAMES, frozen_net, make_data, make_net, quick_builtin

X, y = make_data(n=30)


def by_pairs(embeddings, labels):
    groups = [embeddings.detach().numpy()[labels == label] for label in np.unique(labels)]
    return np.mean([1 - cdist(a, b, "cosine").mean() for a, b in itertools.combinations(groups, 2)])


def dense(net, X, y, subset="last_layer", curvature="ggn", noise=None):
    outputs, J = jacobians(net.module_, X, NAMES[subset])
    rows = zip(J, outputs, y, strict=True)
    return sum(j.T @ output_terms(f, target, curvature, noise)[1] @ j for j, f, target in rows)


def eigenvalues(matrix):
    return np.linalg.eigvalsh(matrix)[::-1]


@pytest.mark.parametrize("kind", [ICLAClassifier, RGPRClassifier])
def test_the_similarity_is_the_mean_over_pairs(kind):
    net = frozen_net("multiclass", X, y)
    embeddings = net.module_.second(net.module_.first(torch.tensor(X)).tanh()).tanh()
    model = kind(net).fit(X, y)
    for labels in (y, np.array(list("aaaabbcd"))[np.arange(30) % 8]):
        found = mean_class_cosine_similarity(model, X, labels)
        assert found == pytest.approx(by_pairs(embeddings, labels))


def test_the_similarity_of_the_builtin_net_and_of_duq():
    plain, duq = MAPClassifier(quick_builtin(True)).fit(X, y), DUQClassifier(make_net()).fit(X, y)
    for model, rows in ((plain, plain.net_.encoder_.transform(X)), (duq, X)):
        expected = by_pairs(model.net_.module_.features(torch.tensor(rows)), y)
        assert mean_class_cosine_similarity(model, X, y) == pytest.approx(expected)


@pytest.mark.parametrize("curvature", ["ggn", "ef"])
@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("task", ["multiclass", "targets"])
def test_the_spectrum_is_the_dense_curvatures(task, subset, curvature):
    X, y = make_data(task, n=20)
    net, kind = frozen_net(task, X, y), LaplaceRegressor if task == "targets" else LaplaceClassifier
    options = {"noise": "constant"} if task == "targets" else {}
    model = kind(net, subset_of_weights=subset, curvature=curvature, **options).fit(X, y)
    expected = eigenvalues(dense(net, X, y, subset, curvature, getattr(model, "noise_", None)))
    for rows in ((), (X, y)):
        assert_allclose(curvature_spectrum(model, *rows), expected, atol=1e-9 * expected[0])


def test_rows_give_a_spectrum_to_a_model_that_keeps_none():
    net = frozen_net("multiclass", X, y)
    model = ICLAClassifier(net).fit(X, y)
    before, H = model.predict_proba(X), dense(net, X, y)
    assert_allclose(curvature_spectrum(model, X, y), eigenvalues(H), atol=1e-9)
    diagonal = curvature_spectrum(model, X, y, sample_weight=[2] * 30, hessian_structure="diag")
    assert_allclose(diagonal, 2 * np.sort(np.diag(H))[::-1])
    assert_array_equal(model.predict_proba(X), before)
    with pytest.raises(ValueError, match="ICLAClassifier keeps no curvature"):
        curvature_spectrum(model)


def test_both_reach_through_searches_pipelines_and_rgpr():
    pipeline = make_pipeline(StandardScaler(), RGPRClassifier(make_net()))
    search = GridSearchCV(pipeline, {"rgprclassifier__kernel_variance": [1]}, cv=2).fit(9 * X, y)
    scaler, model = search.best_estimator_
    base, rows = model.estimator_, scaler.transform(9 * X)
    assert_array_equal(curvature_spectrum(search), curvature_spectrum(base))
    for measure in (curvature_spectrum, mean_class_cosine_similarity):
        assert_array_equal(measure(search, 9 * X, y), measure(base, rows, y))


def test_what_cannot_be_measured_is_refused():
    model = LaplaceClassifier(make_net()).fit(X, y)
    for call, error, message in [
        (lambda: mean_class_cosine_similarity(model, X, 0 * y), ValueError, "one class"),
        (lambda: mean_class_cosine_similarity(model, X, y[1:]), ValueError, "30 rows"),
        (lambda: curvature_spectrum(model, X), ValueError, "go together"),
        (lambda: curvature_spectrum(model, curvature="ef"), ValueError, "need X and y"),
        (lambda: curvature_spectrum(model, X, y, curvature="x"), ValueError, "curvature must"),
        (lambda: curvature_spectrum(LaplaceClassifier()), NotFittedError, "not fitted"),
        (lambda: curvature_spectrum(LogisticRegression()), TypeError, "not one of"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with pytest.raises(TypeError, match="Pass one of its estimators_"):
        curvature_spectrum(DeepEnsembleClassifier(make_net(), n_estimators=2).fit(X, y))


def test_the_spectrum_of_named_submodules_is_computed_again_from_rows():
    X, y = make_data()
    model = LaplaceClassifier(frozen_net("multiclass", X, y), subset_of_weights=["second"])
    kept = curvature_spectrum(model.fit(X, y))
    assert len(kept) == 30
    assert_allclose(curvature_spectrum(model, X, y), kept, atol=1e-10)
