"""A grid on the scale of what ``fit`` found."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from sklaplace import (
    ICLAClassifier,
    LaplaceClassifier,
    MAPClassifier,
    RGPRClassifier,
    SWAGClassifier,
    scorers,
)
from sklaplace.model_selection import search_grid
from tests.support import make_data, make_net

X, Y = make_data()


def test_it_brackets_what_fit_found_and_holds_the_default(trainings):
    model = Pipeline([("inner", make_pipeline(StandardScaler(), RGPRClassifier(make_net())))])
    grid, final = search_grid(model.fit(X, Y)), model[-1][-1]
    for name in ("prior_precision", "kernel_variance"):
        default, *values = grid[f"inner__rgprclassifier__{name}"]
        ratios = np.reshape(values, (len(values), -1)) / getattr(final, f"{name}_")
        assert default == "auto"
        assert (ratios.min(0) < 0.2).all()
        assert (ratios.max(0) > 5).all()

    trainings.clear()
    search = GridSearchCV(model, grid, scoring=scorers.neg_nll, cv=2, error_score="raise").fit(X, Y)
    assert trainings == [30, 30, 60]
    plain = cross_val_score(model, X, Y, scoring=scorers.neg_nll, cv=2)
    assert_allclose(search.cv_results_["mean_test_score"][0], plain.mean())
    assert search_grid(search).keys() == grid.keys()


@pytest.mark.parametrize(
    ("build", "firsts"),
    [
        (lambda net: LaplaceClassifier(net, prior_precision=3), {"prior_precision": "auto"}),
        (ICLAClassifier, {"prior_precision": "auto"}),
        (
            lambda net: RGPRClassifier(ICLAClassifier(net)),
            {"prior_precision": "auto", "kernel_variance": "auto"},
        ),
        (lambda net: SWAGClassifier(net, steps_per_iterate=1), {"covariance_scale": "auto"}),
        (lambda net: RGPRClassifier(MAPClassifier(net)), {"kernel_variance": "auto"}),
        (
            lambda net: RGPRClassifier(FrozenEstimator(LaplaceClassifier(net).fit(X, Y))),
            {"kernel_variance": "auto"},
        ),
    ],
)
def test_it_has_only_what_the_model_can_be_given(build, firsts):
    model = build(make_net()).fit(X, Y)
    grid = search_grid(model)
    assert {name: values[0] for name, values in grid.items()} == firsts
    for at in (0, -1):
        model.set_params(**{name: values[at] for name, values in grid.items()}).fit(X, Y)


def test_it_needs_a_fitted_model_with_something_to_search():
    with pytest.raises(NotFittedError, match="Fit the RGPRClassifier first"):
        search_grid(make_pipeline(RGPRClassifier()))
    with pytest.raises(ValueError, match="MAPClassifier has no prior precision"):
        search_grid(MAPClassifier(make_net()).fit(X, Y))
