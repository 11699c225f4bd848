"""Rays, bands and searches: the rows that are made, and the numbers drawn for them."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.stats import norm
from sklearn.compose import make_column_transformer
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, HalvingGridSearchCV, cross_val_score
from sklearn.neighbors import KernelDensity
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from sklaplace import RGPRRegressor
from sklaplace.plots import BandDisplay, RayDisplay, SearchDisplay
from tests.support import make_data, quick_builtin

close = np.testing.assert_allclose


def edges(band, x):
    """Return the lowest and highest points of a filled band at each x."""
    corners = band.get_paths()[0].vertices
    return [[f(corners[corners[:, 0] == value, 1]) for f in (min, max)] for value in x]


@pytest.fixture(scope="module")
def raw():
    """A regressor of a frame with text and gaps."""
    X, y = make_data("one_target")
    frame = pd.DataFrame({"kind": ["u", "v"] * 30, "a": X[:, 0] + 100, "b": X[:, 1]})
    frame.loc[::7, "b"] = np.nan
    return RGPRRegressor(quick_builtin(False)).fit(frame, y), frame, pd.Series(y, name="price")


def test_a_ray_draws_the_median_and_the_middle_of_the_rows(ax):
    X, y = make_data()
    model, scales = make_pipeline(StandardScaler(), LogisticRegression()).fit(X + 5, y), [9, 1, 3]
    display = RayDisplay.from_estimator(model, X + 5, scales=scales, ax=ax)
    moved = [X.mean(0) + 5 + scale * (X - X.mean(0)) for scale in (1, 3, 9)]
    expected = np.array([model.predict_proba(rows).max(1) for rows in moved])
    close(display.line_.get_xydata(), np.c_[[1, 3, 9], np.median(expected, 1)])
    close(edges(ax.collections[0], [1, 3, 9]), np.percentile(expected, [10, 90], axis=1).T)
    close(ax.lines[1].get_ydata(), 1 / 3)


def test_a_ray_moves_only_the_numbers_of_a_raw_frame(ax, raw):
    model, frame, _ = raw
    before = frame.copy()
    for columns, moving in [(None, ["a", "b"]), (["a"], ["a"])]:
        display = RayDisplay.from_estimator(model, frame, scales=[1, 1e4], columns=columns, ax=ax)
        far = frame.assign(**(frame[moving] * 1e4 - frame[moving].mean() * (1e4 - 1)))
        close(display.values[1], model.predict(far, return_std=True)[1], rtol=1e-6)
    assert ax.get_yscale() == "log"
    pd.testing.assert_frame_equal(frame, before)


def test_one_row_needs_an_origin_and_a_density_gives_its_score(ax):
    model = KernelDensity().fit([[0.0]])
    display = RayDisplay.from_estimator(model, [[2.0]], origin=0, scales=[1, 10, 100], ax=ax)
    close(display.line_.get_ydata(), norm.logpdf([2, 20, 200]))
    assert ax.get_ylim()[1] < 0
    for rows in ([[2.0]], [[0.1]] * 3):
        with pytest.raises(ValueError, match="no direction"):
            RayDisplay.from_estimator(model, rows, ax=ax)
    with pytest.raises(ValueError, match="scales must be positive"):
        RayDisplay.from_estimator(model, [[2.0]], scales=[0, 1], ax=ax)
    with pytest.raises(ValueError, match="a row for each scale"):
        RayDisplay.from_predictions([1, 2], np.ones((3, 2)), quantity="std", ax=ax)


def test_bands_of_one_column_hold_the_data_and_the_intervals(ax):
    X, y = make_data("one_target")
    model = BayesianRidge().fit(X[:, :1], y)
    display = BandDisplay.from_estimator(model, X[:, :1], y, coverage=0.8, ax=ax)
    grid, drawn = display.line_.get_data()
    mean, std = model.predict(grid[:, None], return_std=True)
    close(drawn, mean)
    close(edges(ax.collections[0], grid), np.transpose(norm.interval(0.8, mean, std)))
    close(ax.collections[-1].get_offsets(), np.c_[X[:, 0], y])
    assert grid[0] < X[:, 0].min() < X[:, 0].max() < grid[-1]


def test_bands_of_a_raw_frame_hold_the_other_columns_at_one_row(ax, raw):
    model, frame, y = raw
    display = BandDisplay.from_estimator(model, frame, y, column="a", grid=[101, 99], ax=ax)
    row = int((frame.b - frame.b.median()).abs().idxmin())
    rows = frame.iloc[[row, row]].assign(a=[99.0, 101.0])
    close(edges(ax.collections[0], [99, 101]), model.predict_interval(rows))
    mean, variance = model.predict_latent(rows)
    close(edges(ax.collections[2], [99, 101]), np.hstack(norm.interval(0.9, mean, variance**0.5)))
    assert (ax.get_xlabel(), ax.get_ylabel()) == (f"a (other columns as in row {row})", "price")
    assert display.data_y is None


def test_bands_of_a_polars_frame_through_a_pipeline(ax):
    frame = pl.DataFrame({"kind": ["u", "v"] * 5, "n": range(10)})
    encode = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    model = make_pipeline(encode, BayesianRidge()).fit(frame, np.arange(10) % 4)
    display = BandDisplay.from_estimator(model, frame, column="n", row=1, grid=[0.5], ax=ax)
    close(display.mean, model.predict(pl.DataFrame({"kind": ["v"], "n": [0.5]})))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name the one to vary"),
        ({"column": "kind"}, "not numeric"),
        ({"column": "a", "row": 60}, "from 0 to 59"),
        ({"column": "a", "coverage": 90}, r"coverage=0\.9"),
    ],
)
def test_bands_refuse_what_they_cannot_show(ax, raw, options, message):
    with pytest.raises(ValueError, match=message):
        BandDisplay.from_estimator(*raw, ax=ax, **options)


def test_the_heat_map_holds_each_pair_s_cross_validated_score(ax):
    X, y = make_data("one_target")
    grid = {"alpha": [100, 0.1, 10], "fit_intercept": [True, False]}
    scoring = {"r2": "r2", "error": "neg_mean_squared_error"}
    search = GridSearchCV(Ridge(), grid, scoring=scoring, refit="r2", cv=2)
    model = make_pipeline(StandardScaler(), search).fit(X, y + 1)
    SearchDisplay.from_estimator(FrozenEstimator(model), ax=ax)
    X = StandardScaler().fit_transform(X)
    expected = [
        [cross_val_score(Ridge(a, fit_intercept=b), X, y + 1, cv=2).mean() for a in (0.1, 10, 100)]
        for b in (True, False)
    ]
    close(ax.images[0].get_array(), expected)
    x_ticks, y_ticks = ([t.get_text() for t in a.get_ticklabels()] for a in (ax.xaxis, ax.yaxis))
    assert (x_ticks, y_ticks) == (["0.1", "10", "100"], ["True", "False"])
    column, row = (round(v) for v in ax.patches[0].get_center())
    assert [x_ticks[column], y_ticks[row]] == [str(v) for v in search.best_params_.values()]
    written = [float(text.get_text().replace("−", "-")) for text in ax.texts]
    close(written, np.ravel(expected), atol=0.005)
    with pytest.raises(ValueError, match=r"score must be one of \['r2', 'error'\]"):
        SearchDisplay.from_predictions(search.cv_results_, ax=ax)


def test_further_parameters_are_maximised_over_and_failures_are_gaps(ax):
    params = [{"a": a, "b": b, "c": c} for a in (1, 2) for b in ([1], None) for c in (0, 1)]
    scores = [1, 2, 4, 3, np.nan, 5, np.nan, np.nan]
    results = pd.DataFrame({"params": params, "mean_test_score": scores})
    display = SearchDisplay.from_predictions(results, params=("a", "b"), ax=ax)
    close(display.scores, [[2, 5], [4, np.nan]])
    assert "best over the other" in display.score_label
    with pytest.raises(ValueError, match="Name two"):
        SearchDisplay.from_predictions(results, ax=ax)
    with pytest.raises(ValueError, match="needs a fitted search"):
        SearchDisplay.from_estimator(GridSearchCV(Ridge(), {}), ax=ax)


def test_a_halving_search_shows_its_first_round(ax):
    grid = {"alpha": [0.1, 10], "fit_intercept": [False, True]}
    search = HalvingGridSearchCV(Ridge(), grid, cv=2, random_state=0).fit(*make_data("one_target"))
    assert search.n_iterations_ > 1
    display = SearchDisplay.from_estimator(search, ax=ax)
    close(display.scores.T.ravel(), search.cv_results_["mean_test_score"][:4])


def test_random_candidates_are_points_and_a_disaster_takes_no_colours(ax):
    a, b = np.logspace(-4, 3, 8), np.array([3, 1, 4, 1.5, 9, 2, 6, 5])
    scores = np.r_[-1e6, np.linspace(-2, -1, 7)]
    params = [{"a": x, "b": y} for x, y in zip(a, b, strict=True)]
    SearchDisplay.from_predictions({"params": params, "mean_test_score": scores}, ax=ax)
    points, best = ax.collections
    drawn = np.c_[points.get_offsets(), points.get_array()]
    close(drawn[drawn[:, 0].argsort()], np.c_[a, b, scores])
    close(best.get_offsets(), [[1e3, 5]])
    assert (ax.get_xscale(), ax.get_yscale(), points.get_clim()) == ("log", "linear", (-2, -1))
