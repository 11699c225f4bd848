import numpy as np
import pytest
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import GridSearchCV, HalvingGridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from sklaplace._unwrap import unwrap

X = np.random.default_rng(0).normal(5, 3, size=(40, 2))
y = X[:, 0] * X[:, 1]


def search(model, kind=GridSearchCV, **options):
    return kind(model, {}, cv=2, **options)


def scaled(model):
    return make_pipeline(StandardScaler(), model)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m,
        make_pipeline,
        scaled,
        lambda m: Pipeline([("a", "passthrough"), ("b", None), ("c", scaled(m))]),
        lambda m: make_pipeline(scaled(PolynomialFeatures()), make_pipeline(scaled(m))),
        lambda m: scaled(search(make_pipeline(PolynomialFeatures(), m))),
        lambda m: search(scaled(m), HalvingGridSearchCV, random_state=0),
        lambda m: make_pipeline(FrozenEstimator(search(scaled(m)).fit(X, y))),
    ],
)
def test_the_final_estimator_predicts_as_the_whole(wrap, routing):
    with config_context(enable_metadata_routing=routing):
        model = wrap(BayesianRidge()).fit(X, y)
        estimator, rows = unwrap(model, X)
        assert type(estimator) is BayesianRidge
        np.testing.assert_array_equal(estimator.predict(rows), model.predict(X))


@pytest.mark.parametrize("wrapper", [BaggingRegressor, TransformedTargetRegressor])
def test_wrappers_that_change_predictions_are_final(wrapper):
    model = scaled(wrapper(BayesianRidge())).fit(X, y)
    assert unwrap(model, X)[0] is model[-1]


def test_samplers_are_skipped():
    class Sampler(BaseEstimator):
        def fit_resample(self, X, y):
            return X[::2], y[::2]

    model = Pipeline([("sample", Sampler()), ("ridge", BayesianRidge().fit(X, y))])
    assert unwrap(model, X)[1] is X


@pytest.mark.parametrize("wrap", [search, scaled, make_pipeline])
def test_unfitted(wrap):
    with pytest.raises(NotFittedError):
        unwrap(wrap(BayesianRidge()), X)


@pytest.mark.parametrize("kind", [GridSearchCV, HalvingGridSearchCV])
def test_a_search_without_refit(kind):
    with pytest.raises(ValueError, match="refit=True"):
        unwrap(search(BayesianRidge(), kind, refit=False).fit(X, y), X)


def test_a_pipeline_without_a_final_estimator():
    with pytest.raises(ValueError, match="ends in 'passthrough'"):
        unwrap(scaled("passthrough").fit(X), X)
