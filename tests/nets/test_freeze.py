"""A module from plain torch goes in with one call, and torch's containers are refused."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sklaplace
from sklaplace import (
    LaplaceClassifier,
    LaplaceRegressor,
    MAPClassifier,
    MAPRegressor,
    NoveltyDetector,
    RGPRClassifier,
)
from sklaplace.nets import TabularNetClassifier, TabularNetRegressor, freeze
from tests.reference import DenseLaplace, diagonals
from tests.support import ALL, MLP, everything, frozen_net, make_data, make_net, quick_builtin

X, y = make_data(n=30)
VALUES, NEW = make_data("one_target", 30)[1], make_data(n=25, seed=1)[0]
WRAPPERS = [
    kind
    for name in sklaplace.__all__
    if hasattr(kind := getattr(sklaplace, name), "predict") and "estimator" in kind().get_params()
]
SMALL = {"n_iterates": 3, "steps_per_iterate": 2, "n_inducing": 8, "max_iter": 2, "memory": None}


def mlp(n_outputs=3, **options):
    torch.manual_seed(0)
    return MLP(n_outputs, **options)


def outputs(module, rows=NEW):
    return module(torch.tensor(rows).to(module.first.weight)).detach().double().numpy()


@pytest.mark.parametrize("kind", [k for k in WRAPPERS if "n_estimators" not in k().get_params()])
def test_every_estimator_takes_it_as_it_takes_a_frozen_net(kind):
    model, more = kind(), {"X_val": NEW} if kind is NoveltyDetector else {}
    model.set_params(**{key: SMALL[key] for key in SMALL.keys() & model.get_params()})
    task, target = ("multiclass", y) if is_classifier(model) or more else ("one_target", VALUES)
    if "distribution" in model.get_params():
        model.set_params(distribution="normal")
    net = frozen_net(task, X, target, max_epochs=3, module__dtype=torch.float32)
    module = copy.deepcopy(net.module_).train()
    ours = clone(model.set_params(estimator=freeze(module))).fit(X, target, **more)
    theirs = model.set_params(estimator=net).fit(X, target, **more)
    assert_array_equal(everything(pickle.loads(pickle.dumps(ours)), NEW), everything(theirs, NEW))
    torch.testing.assert_close(module.state_dict(), net.module_.state_dict(), rtol=0, atol=0)
    assert module.training
    assert all(weight.requires_grad for weight in module.parameters())


@pytest.mark.parametrize(
    ("k", "end"),
    [(3, None), (3, nn.Softmax(1)), (3, nn.LogSoftmax(1)), (1, None), (1, nn.Sigmoid())],
)
def test_any_form_of_output_gives_the_posterior_of_the_logits(k, end):
    module, labels = mlp(k), y if k > 1 else y % 2
    whole = nn.Sequential(module, nn.Dropout(), end or nn.Identity())
    model = LaplaceClassifier(freeze(whole), prior_precision=1.0).fit(X, labels)
    mean, covariance = DenseLaplace(module, X, labels, ALL, 1.0).latent(NEW)
    assert_allclose(model.predict_latent(NEW), [mean, diagonals(covariance)], 1e-7)


def test_classes_name_the_outputs_even_if_the_rows_lack_one():
    module, classes = mlp(), np.array(["wren", "auk", "owl"], object)
    model = MAPClassifier(freeze(module, classes=classes)).fit(X[y > 0], classes[y[y > 0]])
    assert_array_equal(model.classes_, ["auk", "owl", "wren"])
    assert_allclose(model.predict_proba(NEW), softmax(outputs(module), 1)[:, [1, 2, 0]])
    assert_array_equal(MAPClassifier(freeze(module)).fit(X[y > 0], y[y > 0]).classes_, [0, 1, 2])


@pytest.mark.parametrize(("subset", "names"), [("all", ALL), ("last_layer", ALL[-2:])])
def test_one_logit_may_speak_for_the_label_that_sorts_first(subset, names):
    module, classes = mlp(1), np.array(["ok", "fraud"])
    model = LaplaceClassifier(freeze(module, classes=classes), subset_of_weights=subset)
    model.set_params(prior_precision=1.0).fit(X, classes[y % 2])
    dense = DenseLaplace(module, X, y % 2, names, 1.0)
    mean, covariance = dense.latent(NEW)
    model = pickle.loads(pickle.dumps(model))
    assert_allclose(model.predict_latent(NEW), [-mean, diagonals(covariance)], 1e-7)
    assert_allclose(model.log_marginal_likelihood_, dense.evidence)
    assert_array_equal(model.predict(NEW), classes[(mean[:, 0] > 0).astype(int)])


@pytest.mark.parametrize(
    ("classes", "labels", "message"),
    [
        (None, ["a", "b", "c"], r"give nets.freeze classes="),
        (None, [1, 2, 3], r"give nets.freeze classes="),
        ([0, 1], [0, 1, 1], "given 2 classes, but the module's outputs stand for 3"),
        (["a", "b", "c"], [0, 1, 2], r"stand for \['a', 'b', 'c'\]"),
        (["a", "a", "b"], None, "distinct labels"),
        ({"a": 0, "b": 1}, None, "must be a list"),
        (3, None, "must be a list"),
    ],
)
def test_labels_are_never_guessed(classes, labels, message):
    with pytest.raises(ValueError, match=message):
        MAPClassifier(freeze(mlp(), classes=classes)).fit(X, np.array(labels)[y])


def test_classes_make_it_a_classifier():
    with pytest.raises(ValueError, match="needs a regressor"):
        LaplaceRegressor(freeze(mlp(1), classes=[0, 1])).fit(X, VALUES)
    detector = NoveltyDetector(freeze(mlp(1))).fit(X, VALUES, X_val=NEW)
    assert not is_classifier(detector.estimator_)


def test_it_is_a_copy_of_what_is_inside_data_parallel_and_goes_through_a_search():
    module = mlp(1).requires_grad_(False)
    with torch.inference_mode():
        frozen, before = freeze(nn.DataParallel(module), device="cpu"), outputs(module)
    module.last.bias += 1
    model = LaplaceRegressor(frozen, noise=1.0, prior_precision=1.0)
    search = GridSearchCV(model, {"subset_of_weights": [["last"], "all"]}, cv=2).fit(X, VALUES)
    assert_allclose(search.predict(NEW), before[:, 0])
    assert "FrozenModule(MLP)" in repr(model)
    model.set_params(estimator=pickle.loads(pickle.dumps(frozen)))
    assert_allclose(model.fit(X, VALUES).predict(NEW), before[:, 0])


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (MLP, TypeError, "the class MLP, which has no weights"),
        ({"weight": torch.zeros(1)}, TypeError, "load_state_dict"),
        (make_net(), TypeError, "a skorch net"),
        (nn.LazyLinear(3), ValueError, "no values yet"),
        (nn.Linear(4, 3, device="meta"), ValueError, "no values yet"),
        (nn.ReLU(), ValueError, "no weights"),
    ],
)
def test_what_has_no_trained_weights_is_refused(given, error, message):
    with pytest.raises(error, match=message):
        freeze(given)


def test_it_neither_predicts_nor_trains_by_itself():
    frozen = freeze(mlp())
    for method in (frozen.predict, frozen.predict_proba, frozen.partial_fit):
        with pytest.raises(TypeError, match="MAPClassifier"):
            method(X)
    with pytest.raises(ValueError, match=r"Pass FrozenEstimator\(estimator\)"):
        clone(MAPClassifier(frozen.estimator)).fit(X, y)
    with pytest.raises(ValueError, match="ensemble's members"):
        sklaplace.DeepEnsembleClassifier(frozen, class_weight="balanced").fit(X, y)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_bare_module_and_an_uninitialised_net_are_sent_to_freeze(kind):
    net = make_net("multiclass" if is_classifier(kind()) else "one_target", mlp())
    for given in (mlp(), MLP, FrozenEstimator(mlp()), FrozenEstimator(net)):
        with pytest.raises(ValueError, match=r"nets\.freeze\(module\)") as caught:
            kind(given).fit(X, y)
        assert "Fit " not in str(caught.value)


def test_a_net_that_would_train_a_module_further_names_freeze():
    with pytest.warns(UserWarning, match=r"nets\.freeze"):
        MAPClassifier(make_net(module=mlp(), max_epochs=1)).fit(X, y)


DATASET = TensorDataset(torch.tensor(X), torch.tensor(y))
NOT_ROWS = [
    (DataLoader(DATASET), r"zip\(\*loader\)"),
    (DATASET, r"zip\(\*loader\)"),
    ((X, y), r"fit\(X, y\)"),
    (list(DATASET.tensors), r"fit\(X, y\)"),
    ((X.tolist(), y.tolist()), r"fit\(X, y\)"),
    (({"x": X}, y), r"fit\(X, y\)"),
]


@pytest.mark.parametrize(
    "model",
    [
        RGPRClassifier(freeze(mlp())),
        MAPRegressor(quick_builtin(False).set_params(max_epochs=1), distribution="normal"),
        TabularNetClassifier(max_epochs=1),
        TabularNetRegressor(max_epochs=1),
        NoveltyDetector(MAPClassifier(make_net(max_epochs=1)), false_alarm_rate=0.2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_loaders_and_tuples_are_refused_with_what_to_pass(model):
    model = clone(model).fit(tuple(X), y)
    assert_array_equal(model.predict(tuple(NEW[:2])), model.predict(NEW[:2]))
    assert_array_equal(model.predict(tuple(map(tuple, NEW))), model.predict(NEW))
    for given, message in NOT_ROWS:
        for call in (model.predict, model.fit, lambda rows: model.fit(rows, y)):
            with pytest.raises(TypeError, match=message):
                call(given)
    for call in (model.predict, lambda rows: model.fit(rows, y)):
        with pytest.raises(TypeError, match="dict of arrays"):
            call((X, X))


def test_so_are_they_as_validation_rows_and_in_parts():
    model = LaplaceClassifier(freeze(mlp()))
    with pytest.raises(TypeError, match="X_val is a DataLoader"):
        model.fit(X, y, X_val=DataLoader(DATASET))
    with pytest.raises(TypeError, match="X is a DataLoader"):
        model.partial_fit(DataLoader(DATASET))


def test_a_tuple_of_images_is_rows():
    images, module = X.reshape(-1, 2, 2), mlp()
    model = MAPClassifier(freeze(nn.Sequential(nn.Flatten(), module))).fit(tuple(images[:2]), y[:2])
    assert_allclose(model.predict_proba(tuple(images[:2])), softmax(outputs(module, X[:2]), 1))
