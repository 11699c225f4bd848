import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from torch import nn

from sklaplace import ICLAClassifier
from tests import reference
from tests.support import MLP, NAMES, frozen_net, make_data


class NoBias(MLP):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(5, 3, bias=False, dtype=torch.float64)


@pytest.mark.parametrize(
    ("task", "module", "bias"),
    [("multiclass", MLP, 1), ("one_logit", MLP, 1), ("multiclass", NoBias, 0)],
)
def test_every_logit_has_the_papers_variance(task, module, bias):
    X, y = make_data(task)
    net = frozen_net(task, X, y, module)
    model = ICLAClassifier(net, prior_precision=3.0).fit(X, y)
    m = net.module_
    with torch.no_grad():
        features = m.act2(m.second(m.act1(m.first(torch.tensor(X)))))
        logits = m.last(features).numpy()
    variance = (features.square().sum(1).numpy() + bias) / 3.0
    expected = reference.probit(logits, variance[:, None, None] * np.eye(logits.shape[1]))
    assert_allclose(model.predict_latent(X).variance, np.outer(variance, np.ones(logits.shape[1])))
    assert_allclose(model.predict_proba(X), expected)
    assert_allclose(model.score_samples(X), expected.max(1))


def test_ef_maximises_the_evidence_under_the_diagonal_fisher():
    X, y = make_data(n=30)
    net = frozen_net("multiclass", X, y)
    model = ICLAClassifier(net, prior_precision="marglik").fit(X, y)
    best = minimize_scalar(
        lambda t: (
            -reference.DenseLaplace(
                net.module_, X, y, NAMES["last_layer"], np.exp(t), "diag", "ef"
            ).evidence
        ),
        bounds=(-8, 8),
    )
    assert_allclose(model.prior_precision_, np.exp(best.x), rtol=1e-4)
    assert_allclose(model.log_marginal_likelihood_, -best.fun)
    fixed = ICLAClassifier(net, prior_precision=model.prior_precision_).fit(X, y)
    assert_allclose(model.predict_proba(X), fixed.predict_proba(X))  # The Fisher is dropped.


def test_identity_has_a_closed_form_and_makes_no_pass_over_the_data():
    X, y = make_data(n=5000)
    net = frozen_net("multiclass", X[:60], y[:60])
    seen = []
    net.module_.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    prior = (
        ICLAClassifier(net, prior_precision="marglik", tuning_curvature="identity")
        .fit(X, y)
        .prior_precision_
    )
    theta = torch.cat([p.detach().flatten() for p in net.module_.last.parameters()])
    assert_allclose(prior * (prior + 1), len(theta) / float(theta @ theta))
    assert 0 < sum(seen) < 128
