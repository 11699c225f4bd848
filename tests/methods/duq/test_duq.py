"""DUQ against its formulas."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from skorch.dataset import ValidSplit
from torch import nn

from sklaplace import DUQClassifier, scorers
from sklaplace._methods.duq.centroids import KernelLoss, KernelModel
from sklaplace.nets import SAM, TabularNetClassifier
from tests.support import MLP, frozen_net, make_data, make_net, quick_builtin

X, y = make_data()
NEW = 2 * make_data(n=20, seed=1)[0]


def embed(module, rows):
    with torch.no_grad():
        features = module.features(torch.tensor(rows)).numpy()
        W = module.projection.weight.numpy().reshape(3, -1, features.shape[1])
    return np.einsum("csf,nf->ncs", W, features)


def kernel(module, centroids, rows, length_scale):
    return np.exp(-((embed(module, rows) - centroids) ** 2).mean(2) / (2 * length_scale**2))


def slopes(module, centroids, length_scale):
    """Return ‖∇ Σ K‖ on X, by central differences."""
    sums = [
        [kernel(module, centroids, X + h * axis, length_scale).sum(1) for axis in np.eye(4)]
        for h in (1e-6, -1e-6)
    ]
    return np.linalg.norm(np.subtract(*sums) / 2e-6, axis=0)


def test_predictions_follow_the_kernel():
    model = DUQClassifier(make_net(module__n_outputs=7), length_scale=0.3, temperature=2).fit(X, y)
    K = kernel(model.net_.module_, model.centroids_, NEW, 0.3)
    odds = (K / (1 - K)) ** (1 / 2) + 0.001
    assert_allclose(model.score_samples(NEW), K.max(1), rtol=1e-5)
    assert_allclose(model.predict_proba(NEW), odds / odds.sum(1, keepdims=True), rtol=1e-4)
    assert_array_equal(model.predict(NEW), K.argmax(1))


def test_a_step_has_the_papers_loss_and_moving_averages():
    torch.manual_seed(0)
    module = KernelModel(MLP(), 3, 2, 0.5, 0.9)
    outputs, labels = module(torch.tensor(X)), y % 2  # The third class is absent.
    sums, counts = module.sums.numpy().copy(), module.counts.numpy().copy()
    loss = KernelLoss(0.3)(outputs, torch.tensor(labels))

    K, own = kernel(module, sums / counts[:, None], X, 0.5), np.eye(3)[labels]
    penalty = (slopes(module, sums / counts[:, None], 0.5) - 1) ** 2
    expected = -np.log(np.where(own, K, 1 - K)).mean() + 0.3 * penalty.mean()
    assert loss.item() == pytest.approx(expected, rel=1e-4)
    for c in (0, 1):
        sums[c] = 0.9 * sums[c] + 0.1 * embed(module, X)[labels == c, c].sum(0)
        counts[c] = 0.9 * counts[c] + 0.1 * np.sum(labels == c)
    assert_allclose(module.sums / module.counts[:, None], sums / counts[:, None])


def test_the_penalty_pulls_the_slopes_towards_one():
    misses = []
    for penalty in (0, 1):
        net = make_net(max_epochs=40)
        model = DUQClassifier(net, gradient_penalty=penalty, temperature=1).fit(X, y)
        misses.append(np.mean((slopes(model.net_.module_, model.centroids_, 0.1) - 1) ** 2))
    assert misses[1] < misses[0] / 2


def test_held_out_rows_tune_the_temperature_and_move_no_centroid():
    net = make_net(train_split=ValidSplit(3), max_epochs=20)
    model = DUQClassifier(net).fit(X, y)
    other = DUQClassifier(net).fit(X, np.r_[np.roll(y[:20], 1), y[20:]])
    assert_array_equal(other.centroids_, model.centroids_)
    assert other.temperature_ > model.temperature_


def test_the_temperature_is_the_best_on_the_validation_rows(trainings, one_search):
    X_val, y_val = make_data(n=1000, seed=2)
    model = DUQClassifier(make_net(max_epochs=20)).fit(X, y, X_val=X_val, y_val=y_val)
    best, tuned = scorers.neg_nll(model, X_val, y_val), model.temperature_
    for factor in (0.9, 1.1):
        model.set_params(temperature=factor * tuned).fit(X, y)
        assert scorers.neg_nll(model, X_val, y_val) < best
    assert len(trainings) == 1


def test_the_loss_parameters_are_in_the_caches_key(trainings, one_search):
    changes = {"gradient_penalty": 1, "length_scale": 1, "centroid_momentum": 0, "centroid_size": 2}
    for change in ({}, *({name: value} for name, value in changes.items())):
        DUQClassifier(make_net(max_epochs=1), temperature=1, **change).fit(X, y)
    assert len(trainings) == 5


def test_a_frozen_net_supplies_fixed_features():
    net = frozen_net("multiclass", X, y, max_epochs=30)
    before = copy.deepcopy(net.module_.state_dict())
    model = DUQClassifier(net).fit(X, y)
    for module in (net.module_, model.net_.module_.features):
        assert all(torch.equal(value, before[k]) for k, value in module.state_dict().items())
    assert all(weight.requires_grad for weight in net.module_.parameters())
    assert model.score(X, y) > 0.75


def test_a_frozen_net_that_overfits_gives_useful_scores_and_probabilities():
    (rows, labels), test = make_data(n=200), make_data(n=2000, seed=1)
    options = {"module__width": 64, "module__activation": nn.ReLU, "batch_size": 200}
    net = frozen_net("multiclass", rows, labels, lr=0.01, max_epochs=150, **options)
    model = DUQClassifier(net).fit(rows, labels)
    assert net.forward(rows).abs().max() > 30
    assert np.median(model.score_samples(test[0])) > 0.5
    assert scorers.neg_nll(model, *test) > -0.9  # Guessing gives -1.1.


def test_the_temperature_is_found_beyond_a_lesser_dip():
    net, (X_val, y_val) = make_net(lr=1e-9, max_epochs=1), make_data(n=300, seed=2)
    model = DUQClassifier(net, centroid_momentum=0, length_scale=0.008)
    best = scorers.neg_nll(model.fit(X, y, X_val=X_val, y_val=y_val), X_val, y_val)
    for temperature in np.geomspace(0.25, 50, 12):
        other = scorers.neg_nll(model.set_params(temperature=temperature).fit(X, y), X_val, y_val)
        assert best > other - np.log(temperature) ** 2 / 2 / len(y_val) - 1e-6


@pytest.mark.parametrize("weights", [None, np.linspace(0.5, 1.5, len(X))])
def test_under_sam_the_centroids_move_once_a_step(weights):
    net = make_net(optimizer=SAM, max_epochs=3, batch_size=len(X))
    module = DUQClassifier(net, centroid_momentum=0.5).fit(X, y, weights).net_.module_
    assert_allclose(module.counts, 0.5**3 + (1 - 0.5**3) * np.bincount(y))


def test_a_frozen_builtin_net_reads_raw_rows():
    torch.manual_seed(0)
    net = quick_builtin(True).fit(X, y)
    model = DUQClassifier(FrozenEstimator(net)).fit(np.where(X > 2, np.nan, X), y)
    assert model.score(X, y) >= net.score(X, y) - 0.05


def test_far_rows_get_no_score_and_uniform_probabilities():
    model = DUQClassifier(TabularNetClassifier(max_epochs=40, width=8)).fit(X, y)
    assert np.median(model.score_samples(X)) > 0.5
    for scale in (1e3, 1e30):
        assert_allclose(model.score_samples(scale * NEW), 0, atol=1e-12)
        assert_allclose(model.predict_proba(scale * NEW), 1 / 3)


def test_labels_of_the_wrong_length_are_refused():
    for net in (None, make_net()):
        with pytest.raises(ValueError, match="inconsistent numbers of samples"):
            DUQClassifier(net).fit(X, y[1:])


def test_a_module_of_codes_needs_no_penalty():
    net = make_net(module=lambda: nn.Sequential(nn.Embedding(3, 4), nn.Flatten()), max_epochs=30)
    codes = np.c_[y, y[::-1]]
    with pytest.raises(ValueError, match="Set gradient_penalty=0"):
        DUQClassifier(net).fit(codes, y)
    assert DUQClassifier(net, gradient_penalty=0, length_scale=1).fit(codes, y).score(codes, y) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"centroid_size": 0}, "centroid_size must be"),
        ({"length_scale": 0}, "length_scale must be"),
        ({"gradient_penalty": -1}, "gradient_penalty must be"),
        ({"centroid_momentum": 1}, "centroid_momentum must be"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"estimator": make_net("one_logit")}, "Wrap the feature extractor"),
        ({"estimator": TabularNetClassifier(n_members=3)}, "Leave n_members at the default"),
    ],
)
def test_bad_parameters_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        DUQClassifier(**options).fit(X, y)
