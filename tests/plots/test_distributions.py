"""The displays that read a predictive distribution: the PIT, coverage and bands."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import BayesianRidge, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklaplace.plots import BandDisplay, CoverageDisplay, PITDisplay

close = np.testing.assert_allclose
rng = np.random.default_rng(0)
X = rng.uniform(0.2, 2, (4000, 1))
COUNTS, COSTS = rng.poisson(X[:, 0]), rng.gamma(2, X[:, 0])


class Counts:
    def predict_distribution(self, X):
        return stats.poisson(X[:, 0])


class TwoCosts:
    """Two skewed targets, of which the second is the law of ``COSTS``."""

    def predict(self, X):
        return X * [10, 2]

    def predict_distribution(self, X):
        return stats.gamma(2, scale=X * [5, 1])

    def predict_latent(self, X):
        return SimpleNamespace(variance=np.ones((len(X), 2)))


def test_the_pit_of_a_gaussian_is_a_weighted_histogram_of_its_cdf(ax):
    model, weights = make_pipeline(StandardScaler(), BayesianRidge()).fit(X, COSTS), COUNTS > 0
    display = PITDisplay.from_estimator(model, X, COSTS, n_bins=4, sample_weight=weights, ax=ax)
    pit = stats.norm.cdf(COSTS, *model.predict(X, return_std=True))
    close(display.pit, pit)
    close(
        display.line_.get_ydata()[::2],
        4 * np.bincount(np.digitize(pit[weights], [0.25, 0.5, 0.75])) / weights.sum(),
    )
    close(display.band * weights.sum() / 4, stats.binom.interval(0.95, weights.sum(), 0.25))


def test_the_pit_of_true_counts_is_uniform_and_follows_the_seed(ax):
    first, again, other = (
        PITDisplay.from_estimator(Counts(), X, COUNTS, random_state=seed, ax=ax).pit
        for seed in (1, 1, 2)
    )
    law = stats.poisson(X[:, 0])
    assert np.all((law.cdf(COUNTS - 1) <= first) & (first <= law.cdf(COUNTS)))
    assert stats.kstest(first, "uniform").pvalue > 0.01
    assert (first == again).all()
    assert (first != other).all()


def test_a_gaussian_of_no_width_has_all_its_mass_at_the_mean(ax):
    model = SimpleNamespace(predict=lambda X, return_std: (np.zeros(3), np.zeros(3)))
    low, on, high = PITDisplay.from_estimator(model, X[:3], [-1, 0, 1], ax=ax).pit
    assert 0 == low < on < high == 1


def test_coverage_shares_out_the_mass_of_a_count(ax):
    display = CoverageDisplay.from_estimator(Counts(), X, COUNTS, ax=ax)
    close(display.observed, display.promised, atol=0.02)
    close(display.calibration_error, np.abs(display.observed - display.promised).mean())
    # Zero holds the levels up to 1/2, and half of those are central. One and up lie above 1/2.
    rows = np.full((2, 1), np.log(2))
    options = {"coverage": 0.5, "sample_weight": [3, 1], "ax": ax}
    close(CoverageDisplay.from_estimator(Counts(), rows, [0, 5], **options).observed, 0.375)


def test_one_of_several_skewed_targets(ax):
    y, law = np.c_[COUNTS, COSTS], stats.gamma(2, scale=X[:, 0])
    close(PITDisplay.from_estimator(TwoCosts(), X, y, target=1, ax=ax).pit, law.cdf(COSTS))
    low, high = law.interval(0.8)
    display = CoverageDisplay.from_estimator(TwoCosts(), X, y, coverage=0.8, target=1, ax=ax)
    close(display.observed, np.mean((low <= COSTS) & (high >= COSTS)))


def test_bands_run_between_quantiles_and_stay_within_the_bounds(ax):
    display = BandDisplay.from_estimator(TwoCosts(), X, grid=[3, 0.5], target=1, ax=ax)
    close(display.mean, [1, 6])
    close(display.interval.T, stats.gamma(2, scale=[0.5, 3]).interval(0.9))
    close(display.latent_interval.T, np.maximum(stats.norm([1, 6]).interval(0.9), 0))


@pytest.mark.parametrize("kind", [PITDisplay, CoverageDisplay, BandDisplay])
def test_bad_arguments_are_named(kind, ax):
    y = np.c_[COSTS, COSTS]
    with pytest.raises(ValueError, match="Pass its position as target"):
        kind.from_estimator(TwoCosts(), X, y, ax=ax)
    bad = "n_bins" if kind is PITDisplay else "coverage"
    with pytest.raises(ValueError, match=f"{bad} must be"):
        kind.from_estimator(TwoCosts(), X, y, target=0, ax=ax, **{bad: 0})
    with pytest.raises(TypeError, match=f"{kind.__name__} needs predict"):
        kind.from_estimator(Ridge().fit(X, COSTS), X, COSTS, ax=ax)


def test_the_pit_refuses_what_is_not_a_probability(ax):
    with pytest.raises(ValueError, match="between 0 and 1, but is 3 in row 1"):
        PITDisplay.from_predictions([0.5, 3], ax=ax)
    with pytest.raises(ValueError, match="not a density"):
        PITDisplay.from_predictions([0.5], pmf=[0.8], ax=ax)
