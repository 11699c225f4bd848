"""A few rows' quantiles are searched for in fewer rounds, and are the same as among many rows."""

import numpy as np
import pytest

from sklaplace._likelihoods.regression.censored import CensoredMixture
from sklaplace._likelihoods.regression.distributions import Mixture
from sklaplace._likelihoods.regression.support import Support


@pytest.mark.parametrize(("low", "whole"), [(-np.inf, False), (0.0, False), (0.0, True)])
def test_one_row_s_interval_is_the_one_it_has_in_a_batch(low, whole):
    rng, support = (
        np.random.default_rng(0),
        Support(*np.array([[low], [np.inf]]), np.array([whole])),
    )
    weights, loc = rng.dirichlet([1, 1, 1], (2, 200, 1)), rng.normal(3, 4, (2, 200, 1, 3))

    def mixture(rows):
        parts = zip(weights[:, rows], loc[:, rows], strict=True)
        return Mixture([CensoredMixture(w, m, np.exp(m / 9), support) for w, m in parts])

    batch = mixture(slice(None))
    lower, upper = batch.interval(0.5)
    assert (batch.cdf(lower) >= 0.25).all()
    assert (batch.cdf(lower - 1e-9) < 0.25).all()
    alone = np.concatenate([mixture([row]).interval(0.5) for row in range(20)], axis=1)
    np.testing.assert_allclose(alone, [lower[:20], upper[:20]], rtol=1e-12)
    member = batch.members[0]
    np.testing.assert_array_equal(member.interval(0.5), [member.ppf(0.25), member.isf(0.25)])
