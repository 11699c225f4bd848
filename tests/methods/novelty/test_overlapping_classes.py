import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from sklaplace import NoveltyDetector
from sklaplace.metrics import ood_auroc_score


@pytest.mark.thorough
def test_a_model_that_cannot_tell_the_new_class_does_not_drown_the_input():
    """Breiman's waveforms: the network's layers put the third class among the other two."""
    rng, gaps = np.random.default_rng(3), []
    waves = (6 - abs(np.arange(21) - np.c_[[6, 14, 10]])).clip(0)
    y, share = rng.integers(3, size=1500), rng.random((1500, 1))
    X = share * waves[y] + (1 - share) * waves[y - 1] + rng.normal(size=(1500, 21))
    for unseen in range(3):
        (train, test), new = np.split(np.flatnonzero(y != unseen), [600]), X[y == unseen]
        detector, scale = NoveltyDetector().fit(X[train], y[train]), StandardScaler().fit(X[train])
        peer = NearestNeighbors().fit(scale.transform(X[train]))
        theirs = [-peer.kneighbors(scale.transform(rows))[0].mean(1) for rows in (X[test], new)]
        ours = map(detector.score_samples, (X[test], new))
        gaps.append(ood_auroc_score(*ours) - ood_auroc_score(*theirs))
    assert np.mean(gaps) > -0.06  # The largest of the alarms alone loses 0.14.
