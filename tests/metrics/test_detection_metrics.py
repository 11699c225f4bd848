import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sklaplace.metrics import fpr_at_tpr, ood_auprc_score, ood_auroc_score

METRICS = [ood_auroc_score, ood_auprc_score, fpr_at_tpr]
scores = st.lists(
    st.sampled_from([-np.inf, -1e300, -2, 0, 1, 2, 3, 50, np.inf]), min_size=1, max_size=45
).map(np.array)


def test_raw_scores_are_not_squashed():
    assert [metric([40, 50], [20, 21]) for metric in METRICS] == [1, 1, 0]


@given(scores, scores)
def test_against_brute_force(inliers, outliers):
    wins = (inliers[:, None] > outliers) + 0.5 * (inliers[:, None] == outliers)
    pooled = np.concatenate([inliers, outliers])
    precision = [(inliers >= t).sum() / (pooled >= t).sum() for t in inliers]
    threshold = max(t for t in inliers if 100 * (inliers >= t).sum() >= 95 * len(inliers))
    expected = [wins.mean(), np.mean(precision), (outliers >= threshold).mean()]
    assert [metric(inliers, outliers) for metric in METRICS] == pytest.approx(expected)


@pytest.mark.parametrize("n", [20, 60, 100, 1000])
def test_exactly_95_percent_is_enough(n):
    ranks = np.arange(n)
    assert fpr_at_tpr(ranks, ranks, inlier_weight=np.full(n, 0.1)) == pytest.approx(0.95)
    assert fpr_at_tpr(ranks, ranks, tpr=1) == 1


@pytest.mark.parametrize("metric", METRICS)
def test_weights_are_relative_and_zero_drops_a_row(metric):
    weighted = metric([-9, 1, 3, 5], [0, 2, 4], inlier_weight=[0, 7, 7, 7])
    assert weighted == pytest.approx(metric([1, 3, 5], [0, 2, 4]))


def test_weights_by_hand():
    assert ood_auroc_score([1, 3], [2], inlier_weight=[1, 3]) == pytest.approx(0.75)
    assert ood_auprc_score([1, 3], [2], inlier_weight=[1, 3]) == pytest.approx(0.75 + 0.25 * 2 / 3)
    assert fpr_at_tpr([1, 3], [2], inlier_weight=[1, 19]) == 0
    assert fpr_at_tpr([1, 3], [2], inlier_weight=[1, 18]) == 1


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("outliers", "message"), [([], "is empty"), ([np.nan], "holds NaN"), ([[1, 2]], "must have")]
)
def test_bad_scores_are_named(metric, outliers, message):
    with pytest.raises(ValueError, match=f"outlier_scores {message}"):
        metric([1, 2], outliers)


def test_a_percentage_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"tpr=0\.95"):
        fpr_at_tpr([1], [0], tpr=95)
