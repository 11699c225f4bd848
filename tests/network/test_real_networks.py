"""Networks of the kinds that people use, on real data."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss, roc_auc_score
from skorch import NeuralNetClassifier
from torch import nn

from sklaplace import ICLAClassifier, LaplaceClassifier, RGPRClassifier
from tests.support import make_net


def last_layer_variance(module, head, train, new, prior):
    """Return the logits' variances under the exact last-layer GGN, from the head's own inputs."""
    seen = []
    module = copy.deepcopy(module).eval()
    module.get_submodule(head).register_forward_hook(lambda _, x, f: seen.append((x[0], f)))
    with torch.no_grad():
        for rows in (train, new):
            module(**rows) if isinstance(rows, dict) else module(torch.tensor(rows))
    (A, logits), (B, _) = ((np.c_[a.double(), np.ones(len(a))], f.double()) for a, f in seen)
    p = logits.softmax(1).numpy()
    H = sum(np.kron(np.diag(q) - np.outer(q, q), np.outer(a, a)) for q, a in zip(p, A, strict=True))
    k, width = p.shape[1], A.shape[1]
    covariance = np.linalg.inv(H + prior * np.eye(k * width)).reshape(k, width, k, width)
    return np.einsum("ni,kikj,nj->nk", B, covariance, B)


def exact(net, **options):
    options = {"subset_of_weights": "last_layer", "hessian_structure": "full", **options}
    return LaplaceClassifier(FrozenEstimator(net), prior_precision=2.0, memory=None, **options)


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


@pytest.mark.thorough
def test_a_lenet_on_mnist(data_home):
    digits, letters = (np.load(data_home / f"images/{name}.npz") for name in ("mnist", "notmnist"))
    X, other = (np.float32(data["X"][:2500, None] / 255) for data in (digits, letters))
    y, test = digits["y"][:2500], slice(2000, None)
    net = make_net(module=lenet, lr=3e-3, max_epochs=6, batch_size=64)
    model = RGPRClassifier(net).fit(X[:1600], y[:1600], X_val=X[1600:2000], y_val=y[1600:2000])
    plain = model.net_.predict_proba(X[test])
    assert model.layers_ == ["2", "5", "8", "10"]
    assert log_loss(y[test], model.predict_proba(X[test])) < log_loss(y[test], plain) + 0.01
    scores = np.r_[model.score_samples(X[test]), model.score_samples(other[test])]
    assert roc_auc_score(np.arange(1000) < 500, scores) > 0.8
    assert model.score_samples(1e6 * other[:20]).max() < 0.15

    variance = exact(model.net_).fit(X[:200], y[:200]).predict_latent(other[:5]).variance
    expected = last_layer_variance(model.net_.module_, "11", X[:200], other[:5], 2.0)
    assert_allclose(variance, expected, rtol=1e-3)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.stem = nn.Linear(24, 10), nn.Linear(64, 24)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.2), nn.Linear(24, 24))
            for _ in range(2)
        )

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def test_a_residual_network_with_batch_norm_and_dropout_is_left_as_it_was():
    X, y = load_digits(return_X_y=True)
    X = np.float32(X / 16)
    torch.manual_seed(0)
    net = make_net(module=Residual, max_epochs=20).fit(X[:600], y[:600])
    module = net.module_.train()
    module.stem.register_forward_hook(lambda *_: None)

    def state():
        values = [*module.state_dict().values(), *(p.grad for p in module.parameters())]
        habits = [(part.training, len(part._forward_hooks)) for part in module.modules()]
        return torch.cat([value.flatten() for value in values]).tolist(), habits

    before = state()
    model = RGPRClassifier(FrozenEstimator(net)).fit(X[:600], y[:600])
    probabilities = model.predict_proba(X[1200:])
    variance = exact(net).fit(X[:600], y[:600]).predict_latent(X[-5:]).variance
    assert state() == before
    assert model.estimator_.subset_of_weights_ == "all"
    assert log_loss(y[1200:], probabilities) < log_loss(y[1200:], net.predict_proba(X[1200:]))
    assert_allclose(variance, last_layer_variance(module, "head", X[:600], X[-5:], 2.0), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_pretrained_distilbert():
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    module = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    good, bad = ["fine", "a delight", "very moving"], ["dull", "a mess", "far too long"]
    texts = [f"The {noun} was {words}." for noun in ("film", "plot") for words in good + bad]
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    X, new = (
        dict(tokenize(t, padding="max_length", max_length=12, return_tensors="pt"))
        for t in (texts, ["What a lovely cast.", "Table 3 lists the valves."])
    )
    X, new = ({key: rows[key] for key in ("input_ids", "attention_mask")} for rows in (X, new))
    y = np.tile(np.repeat([1, 0], 3), 2)
    net = NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss).initialize()

    model = exact(net).fit(X, y)
    assert_array_equal(model.predict(X), y)
    expected = last_layer_variance(module, "classifier", X, new, 2.0)
    assert_allclose(model.predict_latent(new).variance, expected, rtol=1e-3)
    widened = RGPRClassifier(ICLAClassifier(FrozenEstimator(net), memory=None), kernel_variance=1)
    variance = widened.fit(X, y).predict_latent(new).variance
    assert (variance > widened.estimator_.predict_latent(new).variance).all()
