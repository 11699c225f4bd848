import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import mean_pinball_loss

from sklaplace.metrics import gaussian_crps, interval_score, quantile_crps

rng = np.random.default_rng(0)
Y, WEIGHTS = rng.normal(size=(30, 2)), rng.uniform(0, 2, 30)
ENDS = np.sort(rng.normal(size=(30, 2, 2)))


def pinball(predicted, level):
    return mean_pinball_loss(
        Y, predicted, alpha=level, sample_weight=WEIGHTS, multioutput="raw_values"
    )


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_the_interval_score_is_a_sum_of_two_pinball_losses(coverage):
    tail = (1 - coverage) / 2
    expected = (pinball(ENDS[..., 0], tail) + pinball(ENDS[..., 1], 1 - tail)) / tail
    options = {"coverage": coverage, "sample_weight": WEIGHTS}
    assert interval_score(Y, ENDS, multioutput="raw_values", **options) == pytest.approx(expected)
    assert interval_score(Y, ENDS, **options) == pytest.approx(expected.mean())
    assert interval_score(Y[:, :1], ENDS[:, 0], **options) == pytest.approx(expected[0])


def test_an_open_interval_scores_infinity_unless_it_has_no_weight():
    ends = [[0, 2], [-np.inf, np.inf]]
    assert interval_score([1, 1], ends) == np.inf
    assert interval_score([1, 1], ends, sample_weight=[1, 0]) == 2


def test_uneven_levels_weigh_what_is_nearest_to_them_in_any_order():
    levels, shares = [0.9, 0.1, 0.2], [0.45, 0.15, 0.4]
    predicted = rng.normal(size=(30, 2, 3))
    expected = 2 * sum(shares[i] * pinball(predicted[..., i], levels[i]) for i in range(3))
    found = quantile_crps(Y, predicted, levels, sample_weight=WEIGHTS, multioutput="raw_values")
    assert found == pytest.approx(expected)


def test_the_median_alone_scores_its_absolute_error():
    assert quantile_crps([1, -3], [[0], [0]], 0.5) == 2


def test_many_quantiles_give_the_exact_score():
    levels = np.linspace(0.01, 0.999, 500) ** 2
    predicted = np.tile(norm.ppf(levels, 0.3, 2), (30, 1))
    exact = gaussian_crps(Y[:, 0], np.full(30, 0.3), 2)
    assert quantile_crps(Y[:, 0], predicted, levels) == pytest.approx(exact, rel=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: interval_score(Y, ENDS, coverage=90), r"coverage=0\.9"),
        (lambda: interval_score(Y, ENDS[:, 0]), "never broadcast"),
        (lambda: interval_score([0], [[1, 0]]), "upper end in row 0"),
        (lambda: quantile_crps(Y, ENDS, [0, 0.5]), "above 0 and below 1"),
        (lambda: quantile_crps(Y, ENDS, [0.5, 0.5]), "twice"),
        (lambda: quantile_crps(Y, ENDS, [0.1, 0.5, 0.9]), r"shape \(n, 3\)"),
        (lambda: quantile_crps(Y, ENDS[:, 0], [0.1, 0.9]), "never broadcast"),
        (lambda: quantile_crps([0], [[np.nan]], [0.5]), "y_quantiles holds NaN"),
        (lambda: quantile_crps(Y, ENDS, [0.1, 0.9], sample_weight=[1]), "for 30 rows"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
