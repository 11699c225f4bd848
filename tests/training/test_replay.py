"""A fit that is served from the cache warns as the first one did."""

import warnings
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso

from sklaplace import LaplaceClassifier, LaplaceRegressor, ResidualGPRegressor
from sklaplace._training.cache import Cache, Memo
from sklaplace._training.replay import recording
from tests.support import MLP, make_data, make_net, quick_builtin

X, y = make_data()


class Grumbling(MLP):
    def forward(self, x):
        if self.training and len(x) == len(X):
            warnings.warn("grumble", RuntimeWarning, stacklevel=1)
        return super().forward(x)


@pytest.mark.parametrize("first", ["always", "ignore"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_nets_warning_comes_again(trainings, one_search, tmp_path, on_disk, first):
    model = LaplaceClassifier(make_net(module=Grumbling), memory=tmp_path if on_disk else "auto")
    with warnings.catch_warnings(record=True, action=first) as caught:
        model.fit(X, y)
    assert len(caught) == (first == "always")
    with pytest.warns(RuntimeWarning, match="grumble"):
        model.fit(X, y)
    with pytest.raises(RuntimeWarning, match="grumble"):  # The tests' filter makes it an error.
        model.fit(X, y)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=__name__)
        model.fit(X, y)
    assert len(trainings) == 1


def test_a_regressors_warning_comes_again():
    model = ResidualGPRegressor(Lasso(alpha=1e-6, max_iter=1))
    for _ in range(2):
        with pytest.warns(ConvergenceWarning, match="Objective did not converge"):
            model.fit(*make_data("one_target"))


def test_a_shared_results_warning_comes_again(tmp_path):
    calls = []

    def compute():
        calls.append(warnings.warn("grumble", stacklevel=1))
        return 7

    for _ in range(2):
        with pytest.warns(UserWarning, match="grumble"):
            assert Memo(Cache(tmp_path, None), "scope")("key", compute) == 7
    assert len(calls) == 1


def test_another_threads_warnings_are_shown_and_not_recorded():
    with pytest.warns(UserWarning, match="aside"), recording() as notices, ThreadPool(1) as pool:
        pool.apply(warnings.warn, ["aside"])
    assert not notices


def test_a_masked_array_is_trained_on_its_gaps_after_a_fit_without_them():
    rows, values = make_data("one_target")
    mask = np.random.default_rng(0).random(rows.shape) < 0.3

    def predictions(table, **options):
        return LaplaceRegressor(quick_builtin(False), **options).fit(table, values).predict(rows)

    whole, masked = predictions(rows), predictions(np.ma.array(rows, mask=mask))
    assert_array_equal(masked, predictions(np.where(mask, np.nan, rows), memory=None))
    assert not np.allclose(masked, whole)
    with pytest.raises(ValueError, match="NaN"):
        LaplaceRegressor(make_net("one_target")).fit(np.ma.array(rows, mask=mask), values)
