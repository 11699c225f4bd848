"""Rows that a net's ``train_split`` brings get whatever is done to the targets of ``fit``."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss
from skorch.dataset import Dataset
from skorch.helper import predefined_split
from torch.utils.data import IterableDataset, Subset, TensorDataset

import sklaplace as sl
from tests.support import make_data, make_net

(X, y), (X_val, y_val) = make_data(n=90), make_data(n=40, seed=1)


class Stream(IterableDataset):
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return len(X_val)

    def __iter__(self):
        return zip(X_val, self.labels, strict=True)


SPLITS = {
    "skorch": lambda labels: predefined_split(Dataset(X_val, labels)),
    "tensors": lambda labels: predefined_split(
        TensorDataset(torch.tensor(X_val), torch.tensor(labels))
    ),
    "subset": lambda labels: predefined_split(Subset(Dataset(X_val, labels), range(40))),
    "function": lambda labels: lambda dataset, y: (dataset, Dataset(X_val, labels)),
}


def last_loss(model):
    return model.net_.history[-1, "valid_loss"]


@pytest.mark.parametrize("how", SPLITS)
@pytest.mark.parametrize("classes", [[1, 2, 3], [-5, 0, 1], [0, 1, 2]])
def test_labels_are_recoded(how, classes):
    labels, labels_val = np.array(classes)[y], np.array(classes)[y_val]
    net = make_net(train_split=SPLITS[how](labels_val), module__dtype=torch.float32)
    model = sl.MAPClassifier(net).fit(X, labels)
    assert_allclose(last_loss(model), log_loss(labels_val, model.predict_proba(X_val)), rtol=1e-5)
    assert model.net_.history[-1, "valid_acc"] == model.score(X_val, labels_val)


@pytest.mark.parametrize("given", [np.array(list("abc"))[y_val], y_val], ids=["text", "codes"])
def test_text_labels_may_be_given_as_they_are_or_as_codes(given):
    model = sl.MAPClassifier(make_net(train_split=SPLITS["skorch"](given)))
    model.fit(X, np.array(list("abc"))[y])
    assert_allclose(last_loss(model), log_loss(y_val, model.predict_proba(X_val)))


def test_one_logit_gets_floats():
    net = make_net("one_logit", train_split=SPLITS["skorch"](1 + (y_val > 0)))
    model = sl.MAPClassifier(net).fit(X, 1 + (y > 0))
    assert_allclose(last_loss(model), log_loss(y_val > 0, model.predict_proba(X_val)))


def test_a_split_of_the_given_rows_is_not_recoded_twice():
    def split(dataset, codes):
        rows = np.flatnonzero(codes > codes.min())[:20]  # The codes 1 and 2 are labels too.
        return dataset, Dataset(dataset.X[rows], codes[rows])

    model, rows = (
        sl.MAPClassifier(make_net(train_split=split)).fit(X, y + 1),
        np.flatnonzero(y)[:20],
    )
    expected = log_loss(y[rows], model.predict_proba(X[rows]), labels=[0, 1, 2])
    assert_allclose(last_loss(model), expected)


def test_class_weights_hold_there_too():
    net, factors = make_net(train_split=SPLITS["skorch"](y_val + 1)), np.array([5.0, 1, 1])
    model = sl.MAPClassifier(net, class_weight={1: 5}).fit(X, y + 1)
    losses = -model.predict_log_proba(X_val)[np.arange(40), y_val]
    assert_allclose(last_loss(model), np.mean(factors[y_val] * losses) / factors[y].mean())


def test_targets_are_shaped_and_a_wild_one_is_left_out():
    (X, y), (rows, targets) = make_data("one_target", 90), make_data("one_target", 40, 1)
    split = predefined_split(Dataset(rows, np.where(np.arange(40) == 3, -9999, targets)))
    with pytest.warns(UserWarning, match="-9999 in row 3"):
        model = sl.MAPRegressor(make_net("one_target", train_split=split)).fit(X, y)
    assert_allclose(last_loss(model), np.delete((model.predict(rows) - targets) ** 2, 3).mean())


def test_the_cache_tells_labels_with_the_same_codes_apart(one_search):
    net = make_net(train_split=SPLITS["skorch"](1 + (y_val > 0)))
    for shift in (0, 1):
        model = sl.MAPClassifier(net).fit(X, y + shift)
        expected = log_loss(1 + (y_val > 0), model.predict_proba(X_val), labels=model.classes_)
        assert_allclose(last_loss(model), expected)


def test_what_cannot_be_recoded_is_refused():
    with pytest.raises(ValueError, match=r"train_split has the labels \[4\], which are not among"):
        sl.MAPClassifier(make_net(train_split=SPLITS["skorch"](y_val + 2))).fit(X, y + 1)
    with pytest.raises(ValueError, match=r"IterableDataset.*can be indexed"):
        sl.MAPClassifier(make_net(train_split=predefined_split(Stream(y_val + 1)))).fit(X, y + 1)
    model = sl.MAPClassifier(make_net(train_split=predefined_split(Stream(y_val)))).fit(X, y)
    assert_allclose(last_loss(model), log_loss(y_val, model.predict_proba(X_val)))
