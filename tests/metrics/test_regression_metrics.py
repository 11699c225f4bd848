import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import norm

from sklaplace.metrics import (
    gaussian_crps,
    gaussian_interval,
    gaussian_nll,
    interval_coverage,
    interval_width,
    regression_calibration_error,
)


def coverage(y, mean, std, **options):
    return interval_coverage(y, gaussian_interval(mean, std), **options)


def width(y, mean, std, **options):
    return interval_width(gaussian_interval(mean, std), **options)


METRICS = [gaussian_nll, gaussian_crps, regression_calibration_error, coverage, width]
rng = np.random.default_rng(0)
Y, MEAN, STD = rng.normal(size=(30, 2)), rng.normal(size=(30, 2)), rng.uniform(0.3, 2, (30, 2))


def test_nll_is_the_gaussian_density():
    assert gaussian_nll(Y, MEAN, STD) == pytest.approx(-norm.logpdf(Y, MEAN, STD).mean())
    assert gaussian_nll(Y, MEAN, 2) == pytest.approx(-norm.logpdf(Y, MEAN, 2).mean())


@pytest.mark.parametrize(("y", "mean", "std"), [(0, 0, 1), (3, 1, 0.5), (-4, 1, 7)])
def test_crps_matches_quadrature(y, mean, std):
    below = quad(lambda t: norm.cdf(t, mean, std) ** 2, -np.inf, y)[0]
    above = quad(lambda t: norm.sf(t, mean, std) ** 2, y, np.inf)[0]
    assert gaussian_crps([y], [mean], [std]) == pytest.approx(below + above)


@pytest.mark.parametrize("std", [0, 1e-320, 1e-200])
def test_crps_without_spread_is_the_absolute_error(std):
    assert gaussian_crps([1, 2, -3], [1, 0, 1], std) == pytest.approx(2)


@pytest.mark.parametrize("scale", [1e-200, 1e-6, 1e200])
def test_change_of_units(scale):
    scaled = Y * scale, MEAN * scale, STD * scale
    assert gaussian_nll(*scaled) == pytest.approx(gaussian_nll(Y, MEAN, STD) + np.log(scale))
    assert gaussian_crps(*scaled) / scale == pytest.approx(gaussian_crps(Y, MEAN, STD))


def test_intervals():
    expected = np.stack(norm.interval(0.8, MEAN, STD), axis=-1)
    np.testing.assert_allclose(gaussian_interval(MEAN, STD, coverage=0.8), expected)
    assert gaussian_interval(MEAN[:, 0], STD[:, 0]).shape == (30, 2)
    assert interval_coverage([0, 1, 2, 9], [[0, 1], [0, 1], [0, 1], [0, np.inf]]) == 0.75
    assert interval_width([[0, 1], [2, 5], [0, np.inf]], sample_weight=[3, 1, 0]) == 1.5


@pytest.mark.parametrize("stated", [0.5, 1, 3])
def test_calibration_error_matches_the_population_value(stated):
    y = norm.ppf((np.arange(4000) + 0.5) / 4000)
    levels = np.linspace(0.05, 0.95, 19)
    covered = 2 * norm.cdf(stated * norm.ppf(0.5 + levels / 2)) - 1
    error = regression_calibration_error(y, np.zeros_like(y), stated)
    assert error == pytest.approx(np.abs(covered - levels).mean(), abs=1e-3)


@pytest.mark.parametrize("metric", METRICS)
def test_targets_are_judged_one_by_one(metric):
    each = [metric(Y[:, k], MEAN[:, k], STD[:, k]) for k in range(2)]
    assert metric(Y, MEAN, STD, multioutput="raw_values") == pytest.approx(each)
    assert metric(Y, MEAN, STD) == pytest.approx(np.mean(each))
    assert metric(Y[:, :1], MEAN[:, 0], STD[:, :1]) == pytest.approx(each[0])
    assert metric(Y[:, 0], MEAN[:, :1], STD[:, 0]) == pytest.approx(each[0])


@pytest.mark.parametrize("metric", METRICS)
def test_weights_are_repeats(metric):
    weights = np.arange(30) % 4
    repeated = (np.repeat(array, weights, axis=0) for array in (Y, MEAN, STD))
    assert metric(Y, MEAN, STD, sample_weight=weights) == pytest.approx(metric(*repeated))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gaussian_nll(Y[:, 0], MEAN, STD), "y_mean and y_true .* never broadcast"),
        (lambda: gaussian_nll(Y[:2], MEAN[:2], STD[0]), "y_std and y_mean"),
        (lambda: gaussian_nll(Y, MEAN, 0), "y_std is zero"),
        (lambda: gaussian_crps(Y, STD, MEAN), "y_std is negative"),
        (lambda: gaussian_crps(Y, MEAN * np.inf, STD), "y_mean holds NaN or infinity"),
        (lambda: gaussian_crps(Y, MEAN, STD, multioutput="sum"), "multioutput"),
        (lambda: gaussian_interval(MEAN, STD, coverage=90), r"coverage=0\.9\."),
        (lambda: gaussian_interval(MEAN, STD, coverage=1), "below 1"),
        (lambda: regression_calibration_error(Y, MEAN, STD, coverage=[90]), r"coverage=0\.9\."),
        (lambda: interval_coverage(Y, np.sort(MEAN)), "y_interval and y_true"),
        (lambda: interval_width([[0, 1], [1, 0]]), "upper end in row 1"),
        (lambda: interval_width(([0, 0, 0], [1, 1, 1])), "numpy.stack"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
