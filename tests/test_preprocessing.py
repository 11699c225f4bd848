from sklearn.utils.estimator_checks import parametrize_with_checks

from sklaplace.preprocessing import TabularEncoder


@parametrize_with_checks([TabularEncoder()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)
