"""The penalties, and every way to train inside the estimators."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_digits
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.preprocessing import scale
from skorch import NeuralNet
from skorch.dataset import ValidSplit
from torch import nn
from torch.testing import assert_close

from sklaplace import (
    DeepKernelClassifier,
    DeepKernelRegressor,
    DUQClassifier,
    ICLAClassifier,
    LaplaceClassifier,
    LaplaceRegressor,
    ResidualGPClassifier,
    ResidualGPRegressor,
    RGPRClassifier,
    RGPRRegressor,
    SWAGClassifier,
    SWAGRegressor,
    scorers,
)
from sklaplace._training.seeding import seeded
from sklaplace._training.supervision import fit_supervised
from sklaplace.datasets import far_away, permuted_columns, uniform_noise
from sklaplace.nets import ACET, SAM, FisherPenalty, OutlierExposure, _terms
from sklaplace.nets._tabular.trainer import Trainer
from tests.support import MLP, make_data, make_net, quick_builtin

X, y = make_data()
DIGITS, UNSEEN, LABELS, UNSEEN_LABELS = train_test_split(
    load_digits().data / 16, load_digits().target, train_size=384, test_size=200, random_state=0
)
NOISE = uniform_noise(UNSEEN, random_state=1)


def fit(net, rows=X, targets=y, weights=None):
    with seeded(0):
        if hasattr(net, "n_members"):
            return net.fit(rows, targets, weights)
        fit_supervised(net, rows, targets, weights)
    return net


def layers(n_inputs=64, n_outputs=10, norm=nn.Identity):
    hidden = nn.Linear(n_inputs, 32), norm(32), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(32, n_outputs)).double()


def on_digits(kind, *penalties):
    if kind == "builtin":
        net = quick_builtin(True).set_params(max_epochs=15, width=16)
    else:
        net = make_net(module=layers, max_epochs=30)
        net.set_params(module__norm=nn.BatchNorm1d if kind == "norm" else nn.Identity)
    net = fit(net.set_params(callbacks=list(penalties)), DIGITS, LABELS)
    assert net.score(UNSEEN, UNSEEN_LABELS) > 0.85
    return net


def fisher_trace(net, rows, classifier=True):
    """The trace of the Fisher matrix over that of the outputs' own, from dense Jacobians."""
    module = net.module_.eval()
    rows = torch.tensor(net._encode(rows) if hasattr(net, "_encode") else rows)
    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    parts = torch.func.jacrev(lambda w: torch.func.functional_call(module, w, rows))(weights)
    J = torch.cat([part.flatten(2) for part in parts.values()], dim=2)
    if not classifier:
        return float(J.square().sum() / len(rows))
    p = module(rows).detach().softmax(1)[..., None]
    return float((p * (J - (p * J).sum(1, keepdim=True)).square()).sum() / (p * (1 - p)).sum())


@pytest.mark.parametrize("kind", ["plain", "norm", "builtin"])
def test_the_fisher_penalty_lowers_the_fisher_trace_for_the_confidence(kind):
    plain, flat = on_digits(kind), on_digits(kind, FisherPenalty(weight=0.7))
    assert fisher_trace(flat, UNSEEN[:20]) < 0.5 * fisher_trace(plain, UNSEEN[:20])


@pytest.mark.parametrize("builtin", [False, True])
def test_the_fisher_penalty_lowers_a_regressors_jacobian(builtin):
    rows, targets = (scale(part) for part in load_diabetes(return_X_y=True))
    net = quick_builtin(False).set_params(max_epochs=15)
    if not builtin:
        net, targets = make_net("one_target", partial(layers, 10, 1)), targets[:, None]
    plain, flat = (
        fit(clone(net).set_params(callbacks=[FisherPenalty(weight=w)]), rows, targets)
        for w in (0, 1)
    )
    assert fisher_trace(flat, rows[:30], False) < 0.8 * fisher_trace(plain, rows[:30], False)
    assert flat.score(rows, targets) > 0.4


@pytest.mark.parametrize("noise", [None, torch.tensor([0.5, 1.0, 2.0])])
def test_the_fisher_term_estimates_the_weighted_trace(noise):
    torch.manual_seed(0)
    rows, W, weights = X[:6], X[6:10, :3], np.array([0.1, 0.1, 0.2, 0.6, 1, 4])
    members = torch.tensor(W)[None].requires_grad_()
    outputs = torch.tensor(rows) @ members
    step = _terms.Step(lambda: outputs, None, torch.tensor(weights)[None], [members], noise)
    squares = [_terms.fisher_norm(step).item() ** 2 for _ in range(2500)]
    curvature = 1 - (softmax(rows @ W, 1) ** 2).sum(1) if noise is None else 4 + 1 + 0.25
    expected = np.mean(weights * curvature * (rows**2).sum(1)) / len(rows)
    assert_allclose(np.mean(squares), expected, rtol=0.1)


def worst_confidence(net, radius):
    """The mean confidence on noise, after one signed gradient step."""
    builtin = hasattr(net, "_encode")
    encode = net._encode if builtin else np.asarray
    rows = torch.tensor(encode(NOISE), requires_grad=True)
    module = net.module_.eval()
    (slope,) = torch.autograd.grad(module(rows).log_softmax(1).amax(1).sum(), rows)
    moved = rows + radius * torch.tensor(encode(DIGITS).std(0)) * slope.sign()
    return module(moved).softmax(1).amax(1).mean().item()


@pytest.mark.parametrize("kind", ["plain", "norm", "builtin"])
def test_outliers_lose_confidence_and_under_acet_so_do_their_neighbours(kind):
    plain, exposed, hardened = (
        on_digits(kind, *penalties)
        for penalties in ([], [OutlierExposure(uniform_noise)], [ACET(n_steps=2)])
    )
    assert worst_confidence(exposed, 0) < 0.5 * worst_confidence(plain, 0)
    assert worst_confidence(hardened, 0.3) < 0.8 * worst_confidence(exposed, 0.3)


@pytest.mark.parametrize("distance", [0.5, 40.0])
def test_an_exposed_step_matches_a_hand_computation(distance):
    centre = X.mean(0)
    outlier = centre + distance * np.linalg.norm(X - centre, axis=1).max() * np.eye(4)[:1]
    linear = partial(nn.Linear, 4, 3, bias=False, dtype=torch.float64)
    net = make_net(module=linear, optimizer=torch.optim.SGD, lr=0.1, max_epochs=1)
    W = fit(clone(net).set_params(lr=0.0)).module_.weight.detach().numpy()
    fit(net.set_params(callbacks=[OutlierExposure(outlier, weight=0.7)]))
    slope = (softmax(X @ W.T, 1) - np.eye(3)[y]).T @ X / len(X)
    slope += 0.7 * min(1, 1 / distance) * (softmax(outlier @ W.T, 1) - 1 / 3).T @ outlier
    assert_allclose(net.module_.weight.detach(), W - 0.1 * slope, rtol=1e-6)


def test_under_batch_norm_outliers_are_scaled_as_the_batch_is():
    outlier = np.full((1, 4), 0.5)
    build = partial(layers, 4, 3, nn.BatchNorm1d)
    net = make_net(module=build, optimizer=torch.optim.SGD, lr=0.0, max_epochs=1)
    first, norm, _, last = module = fit(clone(net)).module_
    hidden = first(torch.tensor(np.r_[X, outlier]))
    scaled = (hidden - hidden[:-1].mean(0)) / (hidden[:-1].var(0, correction=0) + norm.eps).sqrt()
    log_p = last((scaled * norm.weight + norm.bias).relu()).log_softmax(1)
    loss = -log_p[np.arange(len(X)), y].mean() - 0.5 * log_p[-1].mean()
    fit(net.set_params(callbacks=[OutlierExposure(outlier)]))
    expected = torch.autograd.grad(loss, list(module.parameters()))
    assert_close([weight.grad for weight in net.module_.parameters()], list(expected))


def test_the_search_finds_a_linear_classifiers_most_confident_corner():
    rows, reach = torch.tensor(1e3 * X)[None], torch.tensor([0.1, 0.0, 0.3, 2.0]).double()
    w = torch.tensor([[0, 1.0], [0, 2], [0, -3], [0, 0.5]]).double()
    step = _terms.Step(None, lambda x: x @ w, None, [], None)
    corner = rows + reach * w[:, 1].sign() * (rows @ w[:, 1:]).sign()
    assert_close(_terms.most_confident(step, rows, reach, 3), corner)


def test_built_in_members_see_an_outlier_as_they_see_a_training_row(monkeypatch):
    add, loss, trainers, checked = Trainer._add_penalties, OutlierExposure._loss, [], []

    def checking(self, step, pool):
        members, inputs = trainers[-1].members, trainers[-1]._rows.inputs.expand(5, -1, -1)
        encoded = inputs[..., : members.first._n_plain]
        checked.append((step.outputs_at(encoded) - members(inputs).mT).abs().max().item())
        return loss(self, step, pool)

    monkeypatch.setattr(Trainer, "_add_penalties", lambda *a: trainers.append(a[0]) or add(*a))
    monkeypatch.setattr(OutlierExposure, "_loss", checking)
    fit(quick_builtin(True).set_params(callbacks=[OutlierExposure(X)]))
    assert max(checked) < 1e-4


PENALTIES = {"fisher": FisherPenalty(), "exposure": OutlierExposure(uniform_noise), "acet": ACET()}
each_penalty = pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)


@each_penalty
@pytest.mark.parametrize(
    ("task", "last", "criterion"),
    [
        ("multiclass", nn.Softmax(1), nn.NLLLoss),
        ("multiclass", nn.LogSoftmax(1), nn.CrossEntropyLoss),
        ("one_logit", nn.Sigmoid(), nn.BCELoss),
    ],
)
def test_a_final_squash_changes_nothing(penalty, task, last, criterion):
    targets, k = (y, 3) if task == "multiclass" else ((y > 0).astype(float), 1)
    options = {"callbacks": [penalty], "max_epochs": 3}
    squashed = make_net(task, lambda: nn.Sequential(MLP(k), last), criterion=criterion, **options)
    nets = squashed, make_net(task, **options), make_net(task, max_epochs=3)
    first, second, plain = (fit(net, X, targets).predict_proba(X) for net in nets)
    assert_allclose(first, second, atol=1e-8)
    assert np.abs(first - plain).max() > 1e-5


@each_penalty
def test_batch_norm_keeps_the_statistics_of_the_training_rows(penalty):
    net = make_net(module=partial(layers, 4, 3, nn.BatchNorm1d), lr=0.0, max_epochs=3)
    penalised = clone(net).set_params(callbacks=[penalty], optimizer=SAM)
    assert_close(fit(penalised).module_.state_dict(), fit(net).module_.state_dict(), rtol=0, atol=0)


def test_the_fisher_penalty_follows_sample_weights():
    weights = np.r_[np.ones(30), np.full(30, 1e-20)]
    net = make_net(callbacks=[FisherPenalty(weight=1)])
    first, second = (fit(clone(net), rows, y, weights) for rows in (X, np.r_[X[:30], -X[30:]]))
    assert_allclose(first.predict_proba(X), second.predict_proba(X), atol=1e-6)


@each_penalty
def test_sparse_rows_and_plain_skorch_give_the_same_net(penalty):
    net = make_net(callbacks=[penalty], train_split=ValidSplit(4), max_epochs=3)
    with seeded(0):
        alone = clone(net).fit(X, y)
    assert_allclose(fit(net, sparse.csr_matrix(X)).predict_proba(X), alone.predict_proba(X))


def test_a_generator_gets_a_copy_of_the_training_rows_once():
    seen, rows = [], X.copy()

    def spoiling(given):
        seen.append(given.copy())
        given *= 2
        return given

    fit(make_net(callbacks=[OutlierExposure(spoiling)], train_split=ValidSplit(4)), rows)
    fit(quick_builtin(True).set_params(callbacks=[OutlierExposure(spoiling)]), rows)
    assert len(seen) == 2
    assert_array_equal(seen[0], X[15:])
    assert_array_equal([seen[1], rows], [X, X])


class Halves(MLP):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], dim=1))


def test_named_inputs_train_as_their_joined_array_does():
    named, weights = {"left": X[:, :1], "right": X[:, 1:]}, np.linspace(0.5, 1.5, len(X))
    options = {"callbacks": [FisherPenalty()], "optimizer": SAM, "train_split": ValidSplit(4)}
    apart = LaplaceClassifier(make_net(module=Halves, **options)).fit(named, y, weights)
    joined = LaplaceClassifier(make_net(**options)).fit(X, y, weights)
    assert_allclose(apart.predict_proba(named), joined.predict_proba(X))
    with pytest.raises(ValueError, match="needs X to be one array"):
        apart.set_params(estimator__callbacks=[ACET()]).fit(named, y)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.last = nn.Embedding(9, 4), nn.Linear(16, 3)
        self.attention = nn.TransformerEncoderLayer(4, 1, 8, dropout=0, batch_first=True)

    def forward(self, x):
        return self.last(self.attention(self.embedding(x)).flatten(1))


def test_a_module_of_codes_and_attention():
    codes, unknown = (X + 4).clip(0, 7).astype(int), np.full((1, 4), 8)
    net = make_net(module=Tokens, callbacks=[FisherPenalty(), OutlierExposure(unknown, weight=2)])
    assert fit(net.set_params(max_epochs=25), codes).predict_proba(unknown).max() < 0.4
    for penalty, message in ((ACET(), "cannot move"), (OutlierExposure(X), "fractional")):
        with pytest.raises(ValueError, match=message):
            fit(make_net(module=Tokens, callbacks=[penalty]), codes)


@pytest.mark.parametrize("kind", [OutlierExposure, ACET])
def test_the_built_in_net_takes_raw_outliers(kind):
    colours = np.array(["red", "green", "blue"])[y]
    frame = pd.DataFrame({"size": np.where(X[:, 1] > 1, np.nan, X[:, 0]), "colour": colours})
    strange = frame.assign(colour="new")
    net = quick_builtin(True).set_params(callbacks=[kind(strange), kind(far_away, weight=0.1)])
    fit(net.set_params(optimizer=SAM, width=32), frame)
    assert net.score(frame, y) > 0.9
    assert net.predict_proba(strange).max(1).mean() < 0.45
    with pytest.raises(ValueError, match="outliers must be raw rows with the columns of X"):
        fit(net, frame.rename(columns={"size": "mass"}))


WAYS = {name: {"callbacks": [("term", penalty)]} for name, penalty in PENALTIES.items()}
WAYS |= {"sam": {"optimizer": SAM}, "asam": {"optimizer": SAM, "optimizer__adaptive": True}}


def small(builtin, **options):
    net = make_net(optimizer=torch.optim.SGD, lr=0.5, optimizer__momentum=0.5)
    net = quick_builtin(True).set_params(max_epochs=15) if builtin else net
    return clone(net.set_params(**options))


@pytest.fixture
def n_trainings(trainings, monkeypatch):
    init = Trainer.__init__
    monkeypatch.setattr(Trainer, "__init__", lambda *args: trainings.append(0) or init(*args))
    return lambda: len(trainings)


@pytest.mark.parametrize("builtin", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_trains_once_for_every_posterior(way, builtin, n_trainings, one_search):
    net, weights = small(builtin, **WAYS[way]), np.linspace(0.5, 1.5, len(X))
    kinds = LaplaceClassifier, ICLAClassifier, RGPRClassifier
    models = [kind(net).fit(X, y, weights) for kind in kinds]
    for subset, structure in (("last_layer", "full"), ("all", "kron"), ("all", "diag")):
        model = LaplaceClassifier(net, subset_of_weights=subset, hessian_structure=structure)
        models.append(model.fit(X, y, weights))
    assert n_trainings() == 1
    logits = fit(clone(net), X, y, weights).forward(X).numpy()
    assert np.abs(logits - fit(small(builtin), X, y, weights).forward(X).numpy()).max() > 1e-3
    for model in models:
        assert_allclose(model.predict_latent(X).mean, logits, atol=1e-10)
        assert model.predict_latent(X).variance.min() > 0
        assert_array_equal(
            pickle.loads(pickle.dumps(model)).predict_proba(X), model.predict_proba(X)
        )
    assert_allclose(models[2].predict_proba(1e12 * X), 1 / 3, atol=0.01)


@pytest.mark.parametrize("builtin", [False, True])
@pytest.mark.parametrize("way", ["fisher", "sam", "asam"])
def test_regressors_train_once_in_each_way_that_suits_them(way, builtin, n_trainings, one_search):
    rows, targets = make_data("targets")
    plain = quick_builtin(False)
    if not builtin:
        plain = make_net("targets", optimizer=torch.optim.SGD, lr=0.2)
    net = clone(plain).set_params(**WAYS[way])
    laplace, rgpr = (kind(net).fit(rows, targets) for kind in (LaplaceRegressor, RGPRRegressor))
    assert n_trainings() == 1
    assert_array_equal(laplace.predict(rows), rgpr.predict(rows))
    usual = LaplaceRegressor(plain).fit(rows, targets)
    assert np.abs(laplace.predict(rows) - usual.predict(rows)).max() > 1e-3
    assert laplace.score(rows, targets) > 0.8 * usual.score(rows, targets) > 0


def other_bases(net, classifier=True):
    swag, deep, residual = SWAGClassifier, DeepKernelClassifier, ResidualGPClassifier
    if not classifier:
        swag, deep, residual = SWAGRegressor, DeepKernelRegressor, ResidualGPRegressor
    short = {"n_inducing": 12, "max_iter": 5}
    swag = swag(net, n_iterates=3, steps_per_iterate=5)
    return swag, deep(net, **short), residual(net, **short if classifier else {})


@pytest.mark.thorough
@pytest.mark.parametrize("builtin", [False, True])
@pytest.mark.parametrize(
    ("way", "task"),
    [(way, "multiclass") for way in WAYS] + [("fisher", "one_target"), ("sam", "one_target")],
)
def test_swag_and_the_processes_start_from_the_net_that_each_way_trains(way, task, builtin):
    (rows, targets), classifier = make_data(task), task == "multiclass"
    plain = quick_builtin(classifier).set_params(max_epochs=15)
    if not builtin:
        plain = make_net(task, optimizer=torch.optim.SGD, lr=0.2)
    net = clone(plain).set_params(**WAYS[way])
    reference = (LaplaceClassifier if classifier else LaplaceRegressor)(net).fit(rows, targets)
    for model in other_bases(net, classifier):
        assert model.fit(rows, targets).predict_latent(rows).variance.min() > 0
        assert_close(model.net_.forward(rows), reference.net_.forward(rows), rtol=0, atol=0)
        assert model.score(rows, targets) > reference.score(rows, targets) - 0.15


@pytest.mark.thorough
def test_outlier_exposure_outlasts_what_the_other_methods_do_after_it():
    aurocs = []
    for callbacks in ([], [OutlierExposure(uniform_noise)]):
        net = make_net(module=layers, max_epochs=30, callbacks=callbacks)
        models = *other_bases(net), DUQClassifier(net)
        score = scorers.ood_auroc(NOISE)
        aurocs.append([score(m.fit(DIGITS, LABELS), UNSEEN, UNSEEN_LABELS) for m in models])
    assert (np.diff(aurocs, axis=0) > 0.02).all(), aurocs


def test_the_cache_knows_a_frame_of_outliers_by_its_values(n_trainings):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(e=np.array(["p", "q", "r"])[y])
    for label, count in (("p", 1), ("q", 2), ("p", 2)):
        net = small(True, callbacks=[OutlierExposure(frame.assign(e=label))], max_epochs=2)
        LaplaceClassifier(net).fit(frame, y)
        assert n_trainings() == count


@pytest.mark.parametrize("builtin", [False, True])
def test_a_search_reaches_the_settings_and_the_cache_tells_them_apart(builtin, n_trainings):
    net = small(
        builtin, optimizer=SAM, callbacks=[FisherPenalty(), ("far", OutlierExposure(3 * X))]
    )
    grid = {
        "estimator__callbacks__FisherPenalty__weight": [0.0, 0.5],
        "estimator__callbacks__far__outliers": [3 * X, -3 * X],
        "estimator__optimizer__rho": [0.01, 0.2],
        "prior_precision": [1.0, 10.0],
    }
    folds = [(np.arange(40), np.arange(40, 60))]
    model = LaplaceClassifier(net.set_params(max_epochs=3))
    search = GridSearchCV(model, grid, scoring="neg_log_loss", cv=folds, refit=False).fit(X, y)
    assert n_trainings() == 8
    assert len(set(search.cv_results_["mean_test_score"])) == 16
    assert net.callbacks[0].weight == 0.1


@pytest.mark.parametrize("builtin", [False, True])
def test_a_weight_of_zero_is_no_penalty_and_none_keeps_rows(builtin):
    off = [FisherPenalty(weight=0), ACET(weight=0)]
    assert_array_equal(
        fit(small(builtin, callbacks=off)).forward(X), fit(small(builtin)).forward(X)
    )
    penalty = ACET(permuted_columns)
    fit(small(builtin).set_params(callbacks=[penalty]))
    assert vars(penalty) == vars(ACET(permuted_columns))


def test_built_in_penalties_have_skorchs_names():
    def keys(net):
        return {key for key in net.get_params() if key.endswith("__weight")}

    callbacks = [FisherPenalty(), ACET(), ACET(), ("mine", FisherPenalty())]
    net = small(True, callbacks=callbacks)
    assert keys(net) == keys(small(False, callbacks=callbacks).initialize())
    with pytest.raises(ValueError, match=r"Invalid parameter.*callbacks__ACET_2__radius"):
        net.set_params(callbacks__ACET__radius=1)


@pytest.mark.parametrize("builtin", [False, True])
@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        (FisherPenalty(weight=-1), "weight must be"),
        (ACET(radius="wide"), "radius must be"),
        (ACET(n_steps=0), "n_steps must be"),
        (OutlierExposure(None), "one or more rows"),
        (OutlierExposure(lambda rows: rows[:0]), "one or more rows"),
        (OutlierExposure(X[:, :3]), "outliers (has rows of shape|must be raw rows)"),
        (OutlierExposure(X * np.inf), "outliers (contains NaN|must be raw rows)"),
    ],
)
def test_bad_penalties_are_refused(penalty, message, builtin):
    with pytest.raises(ValueError, match=message):
        LaplaceClassifier(small(builtin, callbacks=[penalty])).fit(X, y)


@pytest.mark.parametrize("net", [make_net("one_target"), quick_builtin(False)])
def test_regressors_refuse_outliers(net):
    with pytest.raises(ValueError, match=r"regressor has none.*RGPRRegressor"):
        LaplaceRegressor(clone(net).set_params(callbacks=[ACET()])).fit(X, X[:, 0])


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (small(True, callbacks=[FisherPenalty]), "callbacks must be a list of"),
        (small(True, callbacks=FisherPenalty()), "callbacks must be a list of"),
        (small(False, callbacks=[OutlierExposure(pd.DataFrame(X))]), "sees no column names"),
        (make_net(optimizer=torch.optim.LBFGS, callbacks=[FisherPenalty()]), "LBFGS"),
        (NeuralNet(MLP, nn.MultiMarginLoss, callbacks=[FisherPenalty()]), "cannot tell the task"),
    ],
)
def test_what_a_penalty_cannot_serve_is_refused(net, message):
    with pytest.raises(ValueError, match=message):
        fit(net)
