"""scikit-learn's own checks, on every estimator at its defaults."""

from sklearn.utils.estimator_checks import parametrize_with_checks

from sklaplace import (
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    RGPRClassifier,
    RGPRRegressor,
)

STOCHASTIC = "Repeating a row changes the batches and folds of training; weighting it does not."


@parametrize_with_checks(
    [LaplaceClassifier(), LaplaceRegressor(), ICLAClassifier(), RGPRClassifier(), RGPRRegressor()],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": STOCHASTIC,
        "check_sample_weight_equivalence_on_sparse_data": STOCHASTIC,
    },
)
def test_default_estimators(estimator, check):
    check(estimator)
